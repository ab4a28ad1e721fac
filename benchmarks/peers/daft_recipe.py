"""Daft's documented image recipe, running a grayscale MODEL in eager torch. It needs the peers' environment.

python benchmarks/peers/daft_recipe.py ARCHIVE OUT MODEL HEIGHT WIDTH
"""

import os
import sys
import time

import numpy as np
from eager_model import EagerModel


def main(archive: str, output_directory: str, model_directory: str, height: str, width: str) -> None:
    os.environ.update(DO_NOT_TRACK="true", DAFT_ANALYTICS_ENABLED="0", DAFT_PROGRESS_BAR="0")  # read on import
    import daft
    from daft import DataType, functions

    result_type = DataType.struct({"score": DataType.float64(), "scored_at": DataType.float64()})

    @daft.cls
    class Predictor:
        def __init__(self) -> None:
            self.compute_scores = EagerModel(model_directory)

        @daft.method.batch(return_dtype=result_type, batch_size=16)
        def predict(self, images: daft.Series) -> list[dict[str, float]]:
            scores = self.compute_scores(np.stack([np.atleast_3d(image) for image in images.to_pylist()]))
            return [{"score": float(score), "scored_at": time.time()} for score in scores]

    files = daft.from_glob_path(f"{archive}/*").into_batches(64)
    images = functions.decode_image(functions.download(files["path"]), mode="L")
    images = functions.resize(images, int(width), int(height))
    files.select("path", functions.unnest(Predictor().predict(images))).write_parquet(output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
