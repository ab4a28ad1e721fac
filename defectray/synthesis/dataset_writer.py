"""Write the image and mask files of a balanced dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import imagecodecs
import numpy as np

from defectray import storage
from defectray.core.labels import GOOD
from defectray.data.loading import build_file_name, convert_to_table_row, fits_table_row
from defectray.data.sample import Sample
from defectray.synthesis.generator import DefectGenerator, SyntheticImage
from defectray.synthesis.outcomes import Failure
from defectray.synthesis.planning import SynthesisRequest

COPY_METHOD = "copy"  # in the `method` column, for a duplicate of a real image


class DatasetWriter:
    """Writes the files of table rows, and returns the rows with paths relative to `output_directory`.

    `generator` must index `train_samples`. If it is None or fails, a request is served by duplicating a real image.
    """

    def __init__(
        self, output_directory: str, train_samples: Sequence[Sample], generator: DefectGenerator | None
    ) -> None:
        self._output_directory = output_directory
        self._train_samples = train_samples
        self._generator = generator

    def write_group(
        self, requests: Sequence[SynthesisRequest], row_indices: Mapping[SynthesisRequest, int]
    ) -> Iterator[tuple[Sample, Failure | None]]:
        """Yield the row of each request in a group from `pair_requests`, and why its blend failed, if it did."""
        results = self._generator.generate_group(requests) if self._generator else [None] * len(requests)
        for request, result in zip(requests, results, strict=True):
            if isinstance(result, SyntheticImage):
                yield self._write_synthetic_image(result, row_indices[request]), None
            else:
                yield self._write_duplicate(request, row_indices[request]), result

    def _write_duplicate(self, request: SynthesisRequest, row_index: int) -> Sample:
        class_samples = [sample for sample in self._train_samples if sample.label == request.label]
        source = class_samples[request.index_in_class % len(class_samples)]
        return _add_provenance(self.copy_sample(source, row_index), COPY_METHOD, source, background=source)

    def _write_synthetic_image(self, image: SyntheticImage, row_index: int) -> Sample:
        source = self._train_samples[image.source_index]
        background = self._train_samples[image.background_index]
        name = build_file_name(image.label, row_index, image.method)
        row = Sample(f"images/{name}.png", image.label, f"masks/{name}.png", background.group, "train")
        mask_level = np.uint8(0 if image.label == GOOD else 255)
        self._write_file(row.image, _encode_png(image.pixels))
        self._write_file(row.mask, _encode_png(image.mask * mask_level))
        return _add_provenance(row, image.method, source, background)

    def copy_sample(self, sample: Sample, row_index: int) -> Sample:
        name = build_file_name(sample.label, row_index, PurePosixPath(sample.image).stem)
        if not fits_table_row(sample):
            return convert_to_table_row(sample, self._output_directory, name, copy_image=True)
        image_path = self._copy_file(sample.image, f"images/{name}")
        mask_path = self._copy_file(sample.mask, f"masks/{name}") if sample.mask else ""
        return replace(sample, image=image_path, mask=mask_path)

    def _copy_file(self, location: str, path_without_suffix: str) -> str:
        relative_path = path_without_suffix + PurePosixPath(location).suffix
        self._write_file(relative_path, storage.read(location))
        return relative_path

    def _write_file(self, relative_path: str, data: bytes) -> None:
        storage.write(storage.join(self._output_directory, relative_path), data)


def _encode_png(pixels: np.ndarray) -> bytes:
    """Four times as fast as OpenCV's encoder, with files that are no larger."""
    options = imagecodecs.PNG
    encoded = imagecodecs.png_encode(pixels, level=1, strategy=options.STRATEGY.RLE, filter=options.FILTER.UP)
    return bytes(encoded)


def _add_provenance(row: Sample, method: str, source: Sample, background: Sample) -> Sample:
    extra = {"method": method, "source_image": source.image, "background_image": background.image}
    return replace(row, synthetic=True, source_group=source.group, background_group=background.group, extra=extra)
