"""Per-image metadata that later stages need, computed from a single read of each sample."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from defectray.core.errors import StorageError, UnreadableError
from defectray.data.loading import LoadedSample, load_mask, load_sample
from defectray.data.near_duplicates import Signature, compute_signature
from defectray.data.sample import FROM_MASK, Sample, ValidationIssue
from defectray.imaging.decode import count_pages
from defectray.imaging.masks import is_binary_image, is_mask_like

_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # full scale at 8, 10, 12, 14 and 16 bits
_MIN_DEFECT_SIDE = 6  # pixels, after resizing
_MIN_IMAGE_SIZE = 384
_DEFAULT_DOWNSCALE_FACTOR = 3  # used when no mask or shape gives a defect size


@dataclass(frozen=True)
class ImageMetadata:
    digest: str  # SHA-256 of the image file
    mask_digest: str  # empty unless a mask or shape localizes a defect
    defect_pixels: int
    height: int
    width: int
    is_color: bool
    brightest_16_bit: int  # maximum pixel value; 0 for an 8-bit image
    pixels_by_class: dict[str, int] = field(default_factory=dict)  # keyed by mask value while the label is FROM_MASK
    signature: Signature = field(default=Signature(b"", b""), repr=False)
    mask_background: str = ""  # "black", "white", or empty if undetermined
    issue_kinds: frozenset[str] = frozenset()  # `validation.find_issues` turns these into messages
    is_binary: bool = False  # has the pixel values of a mask


def get_content_key(sample: Sample, metadata: ImageMetadata) -> tuple[object, ...]:
    """Return the properties of `sample` that affect a run's output, excluding file paths.

    `balance.json` stores a hash of the result, so its keys, values and order must not change.
    """
    content = {
        "digest": metadata.digest,
        "mask_digest": metadata.mask_digest,
        "defect_pixels": metadata.defect_pixels,
        "height": metadata.height,
        "width": metadata.width,
        "is_colour": metadata.is_color,
        "brightest_16_bit": metadata.brightest_16_bit,
    }
    key: list[object] = [sample.label, sample.group, sample.split, content]
    if sample.other_annotations or sample.shapes:
        key += [metadata.pixels_by_class, sample.labels]
    if sample.feedback or sample.false_positive_box:
        key += [sample.feedback, sample.false_positive_box]
    return tuple(key)


def read_metadata(sample: Sample) -> ImageMetadata | ValidationIssue:
    """Return an issue if the files of `sample` are unreadable. A storage outage raises instead."""
    try:
        loaded = load_sample(sample)
    except UnreadableError as error:
        if isinstance(error, StorageError) and error.status == "unavailable":
            raise
        return ValidationIssue(error.status, sample.image, error.detail)

    class_masks = loaded.class_masks
    mask_digest = ""
    defect_pixels = 0
    if class_masks:
        defect_mask = np.logical_or.reduce(list(class_masks.values()))  # (height, width)
        mask_digest = hashlib.sha256(np.packbits(defect_mask).tobytes()).hexdigest()
        defect_pixels = int(np.count_nonzero(defect_mask))
        if sample.label == FROM_MASK:
            class_masks = _merge_masks_by_value(sample, loaded)
    issue_kinds = _detect_issue_kinds(sample, loaded)  # loads a good image's mask, which `mask_background` needs
    pixels = loaded.pixels
    subsampled = pixels[::4, ::4]
    return ImageMetadata(
        digest=hashlib.sha256(loaded.data).hexdigest(),
        mask_digest=mask_digest,
        defect_pixels=defect_pixels,
        height=pixels.shape[0],
        width=pixels.shape[1],
        is_color=bool((subsampled != subsampled[..., :1]).any()),
        brightest_16_bit=int(pixels.max()) if pixels.dtype == np.uint16 else 0,
        pixels_by_class={name: int(np.count_nonzero(mask)) for name, mask in class_masks.items()},
        signature=compute_signature(pixels),
        mask_background=next((mask.background for mask in loaded.masks.values()), ""),
        issue_kinds=issue_kinds,
        is_binary="looks_like_mask" in issue_kinds or is_binary_image(subsampled),
    )


def get_digests(metadata: dict[str, ImageMetadata]) -> dict[str, str]:
    return {image: image_metadata.digest for image, image_metadata in metadata.items()}


def compute_white_level(metadata: Iterable[ImageMetadata]) -> int:
    """Infer the sensor's full-scale value from the 16-bit images, such as 4095 for 12 bits."""
    max_value = max(image_metadata.brightest_16_bit for image_metadata in metadata) or _WHITE_LEVELS[-1]
    return next(level for level in _WHITE_LEVELS if level >= max_value)


def choose_image_size(metadata: Sequence[ImageMetadata]) -> int:
    """Return the square root of the pixel count at which 90% of localized defects reach `_MIN_DEFECT_SIDE`."""
    image_sizes = np.sqrt([image.height * image.width for image in metadata])
    required_sizes = [
        _MIN_DEFECT_SIDE * (image.height * image.width / image.defect_pixels) ** 0.5
        for image in metadata
        if image.defect_pixels
    ]
    if required_sizes:
        target_size = np.quantile(required_sizes, 0.9)
    else:
        target_size = np.median(image_sizes) / _DEFAULT_DOWNSCALE_FACTOR
    max_size = np.ceil(image_sizes.max())
    return max(int(min(target_size, max_size)), _MIN_IMAGE_SIZE)


def _merge_masks_by_value(sample: Sample, loaded: LoadedSample) -> dict[str, np.ndarray]:
    """With `sample.mask_labels`, a mask's label takes the place of its values."""
    mask_by_value: dict[str, np.ndarray] = {}
    for index, annotation in enumerate(sample.class_annotations):
        mask = loaded.masks[annotation.mask]
        if mask.foreground.any():
            value_masks = {sample.mask_labels[index]: mask.foreground} if sample.mask_labels else mask.split_by_value()
            for value, value_mask in value_masks.items():
                mask_by_value[value] = value_mask | mask_by_value.get(value, False)
    return mask_by_value


def _detect_issue_kinds(sample: Sample, loaded: LoadedSample) -> frozenset[str]:
    kinds = set()
    if is_mask_like(loaded.pixels):
        kinds.add("looks_like_mask")
    if count_pages(loaded.data) > 1:
        kinds.add("several_pages")
    height, width = loaded.pixels.shape[:2]
    orientation_keeps_shape = loaded.orientation <= 4 or height == width  # EXIF 5 to 8 swap the axes
    if loaded.masks and loaded.orientation != 1 and orientation_keeps_shape:
        kinds.add("unsure_orientation")
    if sample.is_good and sample.mask and not sample.synthetic and _mask_shows_defect(sample, loaded):
        kinds.add("marked_good")
    return frozenset(kinds)


def _mask_shows_defect(good_sample: Sample, loaded: LoadedSample) -> bool:
    try:
        mask = load_mask(good_sample.mask, good_sample, loaded)
    except UnreadableError:  # harmless, because no later stage reads a good image's mask
        return False
    return bool(0 < mask.foreground.mean() < 1)
