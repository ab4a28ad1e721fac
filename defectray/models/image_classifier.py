"""The base class of architectures that classify the whole image. Their anomaly map has one cell."""

from torch import Tensor

from defectray.models.base import DefectModel, normalize_images


class ImageClassifier(DefectModel):
    resize_mode = "square"

    @property
    def class_count(self) -> int:
        return self.spec.defect_class_count + self.spec.has_good_class

    @property
    def input_size(self) -> int:
        assert self.spec.shape is not None
        return self.spec.shape[0]

    def compute_logits(self, pixels: Tensor) -> Tensor:
        """Map normalized pixels (N, C, H, W) to logits (N, classes), with `good` first if the model has that class."""
        raise NotImplementedError

    def forward(self, images: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
        pixels = normalize_images(images, brightness).to(next(self.parameters()).dtype)
        logits = self.compute_logits(pixels).float()[:, :, None, None]
        if self.spec.has_good_class:
            return logits[:, 1:].logsumexp(1) - logits[:, 0], logits[:, 1:]
        return logits.softmax(1).amax(1), logits  # every image is defective, so the score is the class confidence
