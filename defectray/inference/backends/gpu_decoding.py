"""Decode and resize JPEGs in batches on a GPU, for nodes where CPU decoding is the bottleneck."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from defectray.core.errors import DecodingParityError, UnreadableError
from defectray.imaging.region_of_interest import RegionOfInterest
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.parity import check_parity
from defectray.inference.predictor import PreprocessedImage, build_preprocessed_image, detect_files, preprocess_file

_BATCH_SIZE = 32
_MAX_RESIZE_BATCH_VALUES = 64_000_000  # each becomes a float32
_PARITY_IMAGE_COUNT = 48

type DecodingResult = PreprocessedImage | UnreadableError


class DeviceDecoder:
    """Preprocesses JPEG files on `device`. The first `_PARITY_IMAGE_COUNT` are checked against CPU decoding."""

    def __init__(self, artifact: ModelArtifact, backend: Backend, device: str) -> None:
        self._artifact = artifact
        self._backend = backend
        self._device = device
        self._remaining_checks = _PARITY_IMAGE_COUNT

    def __call__(self, files: Sequence[bytes]) -> list[DecodingResult]:
        results: list[DecodingResult] = []
        for batch in batched(files, _BATCH_SIZE, strict=False):
            results += self._decode_batch(batch)
        for data, result in zip(files[: self._remaining_checks], results, strict=False):
            self._remaining_checks -= 1
            if isinstance(result, PreprocessedImage):
                self._require_parity(data, result)
        return results

    def _decode_batch(self, files: Sequence[bytes]) -> list[DecodingResult]:
        from torchcodec.decoders import decode_jpeg  # `--device gpu` creates a decoder too, but never calls this

        # UNCHANGED gives gray or RGB, as the file has it: other JPEGs are decoded on the CPU.
        encoded = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
        try:
            images = decode_jpeg(
                encoded, mode="UNCHANGED" if self._artifact.needs_color else "GRAY", device=self._device
            )
        except RuntimeError:  # the error identifies neither the file nor the cause
            return [self._decode_on_cpu(data) for data in files]
        area = self._artifact.preprocessing.region_of_interest
        if area and not all(area.fits_in(image.shape[1], image.shape[2]) for image in images):
            return [self._decode_on_cpu(data) for data in files]
        results: list[DecodingResult] = []
        for image, (resized, host_copy) in zip(images, self._resize_in_batches(list(images)), strict=True):
            _, height, width = image.shape
            try:
                preprocessed = build_preprocessed_image(self._artifact, host_copy, height, width)
                has_model_channels = resized.shape == preprocessed.pixels.shape
                results.append(preprocessed._replace(device_pixels=resized if has_model_channels else None))
            except UnreadableError as error:
                results.append(error.with_traceback(None))  # a traceback would keep the batch in memory
        return results

    def _resize_in_batches(self, images: Sequence[Tensor]) -> list[tuple[Tensor, np.ndarray]]:
        """Resize images of equal shape together. Return each on the device, with a host copy for the input checks."""
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        # Launch every resize before the first copy, which blocks.
        resized_batches = {
            batch: _resize_images(torch.stack([images[index] for index in batch]), self._artifact)
            for shape, indices in indices_by_shape.items()
            for batch in batched(indices, max(_MAX_RESIZE_BATCH_VALUES // shape.numel(), 1), strict=False)
        }
        resized_images: dict[int, tuple[Tensor, np.ndarray]] = {}
        for batch, resized_batch in resized_batches.items():
            for index, resized, host_copy in zip(batch, resized_batch, resized_batch.cpu().numpy(), strict=True):
                resized_images[index] = (resized, host_copy)
        return [resized_images[index] for index in range(len(images))]

    def _decode_on_cpu(self, data: bytes) -> DecodingResult:
        try:
            return preprocess_file(self._artifact, data)
        except UnreadableError as error:
            return error.with_traceback(None)

    def _require_parity(self, data: bytes, device_image: PreprocessedImage) -> None:
        cpu_image = self._decode_on_cpu(data)
        if isinstance(cpu_image, UnreadableError):
            return
        actual, expected = detect_files(self._artifact, self._backend, [[device_image], [cpu_image]])
        if isinstance(actual, UnreadableError) or isinstance(expected, UnreadableError):
            return
        parity = check_parity(actual[1].score, expected[1].score, self._artifact.score_deviation or 1.0)
        if not parity.passed:
            raise DecodingParityError(
                f"Decoding on the GPU changed a score by {parity.max_difference:.3f}, which exceeds the tolerance of "
                f"{parity.tolerance:.3f}. Use --device gpu."
            )


def _crop_images(images: Tensor, area: RegionOfInterest) -> Tensor:
    """`RegionOfInterest.crop_pixels` with torch operators, for uint8 (N, C, H, W)."""
    cropped = images[..., area.y0 : area.y1, area.x0 : area.x1]
    if area.mask is None:
        return cropped
    mask = torch.from_numpy(area.mask).to(images.device)
    means = (cropped * mask).sum((2, 3), keepdim=True) // mask.sum()
    return cropped.where(mask, means.to(torch.uint8))


def _resize_images(images: Tensor, artifact: ModelArtifact) -> Tensor:
    """Apply the model's resize plan with torch operators: uint8 (N, C, H, W) to uint8 (N, H', W', C)."""
    preprocessing = artifact.preprocessing
    _, _, height, width = images.shape
    halving_factors = preprocessing.get_halving_factors(height, width)
    if preprocessing.region_of_interest:
        images = _crop_images(images, preprocessing.region_of_interest)
    pixels = images.float()
    if artifact.reduced_decoding and (halving_count := preprocessing.count_jpeg_halvings(height, width)):
        # libjpeg rounds once for all of its steps, and has no ties.
        pixels = functional.avg_pool2d(pixels, 2**halving_count, ceil_mode=True).round()
        halving_factors = halving_factors[halving_count:]
    for factors in halving_factors:
        pixels = (functional.avg_pool2d(pixels, factors, ceil_mode=True) + 0.5).floor()  # round half up, as OpenCV does
    pixels = functional.interpolate(pixels, preprocessing.get_output_shape(height, width), mode="bilinear")
    return pixels.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
