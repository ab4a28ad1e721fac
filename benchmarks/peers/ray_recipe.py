"""Ray's documented image recipe: `read_images`, `map` and `map_batches`, in eager torch.

    python benchmarks/peers/ray_recipe.py ARCHIVE OUT [MODEL HEIGHT WIDTH]

It runs a grayscale MODEL at HEIGHT x WIDTH, or by default ResNet-18 at 256 px.
"""

import sys
from datetime import UTC, datetime
from functools import partial
from typing import TypedDict

import numpy as np
import ray
from PIL import Image

from defectray.distributed.session import ray_session  # gives both sides the same start-up cost

_RESNET_IMAGE_SIZE = 256


class ImageRow(TypedDict):
    path: str
    image: np.ndarray


def preprocess_for_resnet(row: ImageRow) -> ImageRow:
    from torchvision import transforms

    transform = transforms.Compose(
        [
            transforms.ToTensor(),
            transforms.Resize((_RESNET_IMAGE_SIZE, _RESNET_IMAGE_SIZE)),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    return {"path": row["path"], "image": transform(row["image"]).numpy()}


def resize_image(shape: tuple[str, ...], row: ImageRow) -> ImageRow:
    height, width = map(int, shape)
    image = Image.fromarray(row["image"]).resize((width, height), Image.Resampling.BILINEAR)
    return {"path": row["path"], "image": np.asarray(image)[..., None]}


class Predictor:
    def __init__(self, model_directory: str | None) -> None:
        import torch
        import torchvision
        from eager_model import EagerModel

        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Random weights run as fast as trained ones.
        resnet = torchvision.models.resnet18().eval().requires_grad_(False).to(device)

        def compute_resnet_scores(images: np.ndarray) -> np.ndarray:
            return resnet(torch.as_tensor(images, device=device)).amax(1).cpu().numpy()

        self.compute_scores = EagerModel(model_directory) if model_directory else compute_resnet_scores

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray | list[datetime]]:
        scores = self.compute_scores(batch["image"])
        return {"path": batch["path"], "score": scores, "scored_at": [datetime.now(UTC)] * len(scores)}


def main(archive: str, output_directory: str, model_directory: str | None = None, *shape: str) -> None:
    with ray_session():
        resources = ray.cluster_resources()
        # One actor per core is fastest. Each reserves half a CPU, so that the read tasks can still be scheduled.
        options = {"num_gpus": 1, "batch_size": 256} if "GPU" in resources else {"num_cpus": 0.5, "batch_size": 16}
        pool = ray.data.ActorPoolStrategy(size=int(resources.get("GPU", resources["CPU"])))
        images = ray.data.read_images(archive, mode="L" if model_directory else "RGB", include_paths=True)
        images = images.map(partial(resize_image, shape) if model_directory else preprocess_for_resnet)
        scores = images.map_batches(Predictor, compute=pool, fn_constructor_args=[model_directory], **options)
        scores.write_parquet(output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
