"""Render a gallery's images: an overview, a native-resolution patch, an anomaly map, and a similar good image."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from defectray.core.errors import UnreadableError
from defectray.core.regions import Region
from defectray.data.image_bytes import read_image_bytes
from defectray.imaging.decode import decode_pages
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.base import Backend
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.postprocessing import Detection
from defectray.inference.predictor import detect_file
from defectray.reports.image_encoding import (
    Box,
    Layer,
    compute_crop_window,
    render_overlay,
    render_overview,
    render_patch,
)

_MAX_GALLERY_BYTES = 40_000_000  # of all data URLs
_MAX_IMAGE_BYTES = 800_000
# The fractions of one image's bytes. The last applies twice: to the image, and to its reference.
_OVERVIEW_FRACTION = 0.45
_OVERLAY_FRACTION = 0.1
_PATCH_FRACTION = 0.22

_DESCRIPTOR_SIZE = 16
_SCORE_TOLERANCE = 0.5  # GPU scores differ slightly from the reference backend's
_MAX_THREADS = 4


class ThumbnailModel(NamedTuple):
    """The model that recomputes an image's anomaly map."""

    artifact: ModelArtifact
    threshold: float


class ThumbnailRequest(NamedTuple):
    path: str
    score: float | None  # the stored score, used to detect a changed file; None for no anomaly map
    regions: Sequence[Region]  # highest score first
    model: ThumbnailModel | None = None  # None for no anomaly map
    reference_paths: Sequence[str] = ()  # good images of the same product, of which the most similar is displayed
    load_mask: Callable[[], np.ndarray | None] | None = None  # loads the ground truth mask to outline


@dataclass(frozen=True)
class Reference:
    """A good image. Several thumbnails may share its `overview`."""

    path: str
    overview: Layer
    patch: Layer | None  # at the thumbnail's `focus`


class _Descriptor(NamedTuple):
    shape: tuple[int, int]  # height, width
    intensities: np.ndarray  # (_DESCRIPTOR_SIZE, _DESCRIPTOR_SIZE)


@dataclass
class Thumbnail:
    overview: Layer | None = None  # None if the file is unreadable
    patch: Layer | None = None  # around `focus`, if `overview` is downscaled
    anomaly_map_url: str = ""
    focus: Box | None = None  # the labeled defect, or else the highest-scoring region
    crop_window: Box | None = None  # around `focus`, if that is small enough to need magnification
    page: int = 1
    regions: Sequence[Region] = ()  # those of the request that are on `page`
    warning: str = ""
    digest: str = ""  # of the file's content
    reference: Reference | None = None
    descriptor: _Descriptor | None = field(default=None, repr=False)


def render_thumbnails(requests: Sequence[ThumbnailRequest]) -> list[Thumbnail]:
    """Render one thumbnail per request. Their resolution falls as their count grows, to bound the page's size."""
    if not requests:
        return []
    artifacts = {request.model.artifact.id: request.model.artifact for request in requests if request.model}
    backends = {model_id: create_reference_backend(artifact, threads=1) for model_id, artifact in artifacts.items()}
    reference_paths = list(dict.fromkeys(path for request in requests for path in request.reference_paths))
    image_count = len(requests) + min(len(reference_paths), len(requests))
    max_bytes = min(_MAX_GALLERY_BYTES // image_count, _MAX_IMAGE_BYTES)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        thumbnails = list(pool.map(partial(_render_request, backends=backends, max_bytes=max_bytes), requests))
        descriptors = dict(zip(reference_paths, pool.map(_describe_file, reference_paths), strict=True))
        thumbnails_by_reference = defaultdict(list)
        for request, thumbnail in zip(requests, thumbnails, strict=True):
            reference_path = _find_most_similar(request, thumbnail, descriptors)
            if reference_path:
                thumbnails_by_reference[reference_path].append(thumbnail)
        attach = partial(_attach_reference, max_bytes=max_bytes)
        list(pool.map(attach, thumbnails_by_reference, thumbnails_by_reference.values()))
    return thumbnails


def _render_request(request: ThumbnailRequest, backends: dict[str, Backend], max_bytes: int) -> Thumbnail:
    try:
        image_bytes = read_image_bytes(request.path)
        detection = None
        if request.model and request.score is not None:
            detection = _rescore_image(image_bytes, request.model.artifact, backends[request.model.artifact.id])
        # The anomaly map is that of the top region's page.
        top_regions = request.regions or (detection.regions if detection else ())
        page, pixels = _decode_page(image_bytes, top_regions[0].get("page") if top_regions else None)
    except UnreadableError as error:
        return Thumbnail(warning=f"No image: {error}")
    height, width = pixels.shape[:2]
    mask = request.load_mask() if request.load_mask and page == 1 else None
    overview = render_overview(pixels, int(max_bytes * _OVERVIEW_FRACTION), mask)
    digest = hashlib.sha256(image_bytes).hexdigest()[:16]
    thumbnail = Thumbnail(overview, page=page, digest=digest, descriptor=_describe_pixels(pixels))

    if request.model and request.score is not None:
        if detection is None or abs(detection.score - request.score) > _SCORE_TOLERANCE:
            thumbnail.warning = "The file has changed since it was scored."
            return thumbnail
        # The map is that of the model's top region. If a rule ignores that region, it may be on another page.
        if detection.anomaly_map.size > 1 and detection.regions[0].get("page") in (page, None):
            overlay_bytes = int(max_bytes * _OVERLAY_FRACTION)
            thumbnail.anomaly_map_url = render_overlay(detection.anomaly_map, request.model.threshold, overlay_bytes)
    thumbnail.regions = [region for region in request.regions if _is_localized(region, page, height, width)]

    if mask is not None:
        thumbnail.focus = _find_largest_component(mask)
    elif top_regions and _is_localized(top_regions[0], page, height, width):
        thumbnail.focus = get_box(top_regions[0])
    if thumbnail.focus:
        x0, y0, x1, y1 = thumbnail.focus
        if max(x1 - x0, y1 - y0) < max(height, width) / 4:
            thumbnail.crop_window = compute_crop_window(thumbnail.focus, height, width)
        if not overview.is_native:
            thumbnail.patch = render_patch(pixels, thumbnail.focus, int(max_bytes * _PATCH_FRACTION), mask)
    return thumbnail


def get_box(region: Region) -> Box:
    return region["x0"], region["y0"], region["x1"], region["y1"]


def _is_localized(region: Region, page: int, height: int, width: int) -> bool:
    """Whether `region` is a proper part of this page. A classifier's only region is the whole image."""
    is_inside = region["x1"] <= width and region["y1"] <= height
    return region.get("page") in (page, None) and is_inside and get_box(region) != (0, 0, width, height)


def _find_largest_component(mask: np.ndarray) -> Box:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    x, y, width, height = cv2.boundingRect(max(contours, key=cv2.contourArea))
    return x, y, x + width, y + height


def _decode_page(image_bytes: bytes, page_number: int | None) -> tuple[int, np.ndarray]:
    """Return the number and pixels of the page `page_number`, or of the first full page if it is None."""
    for number, pixels in decode_pages(image_bytes):
        if page_number in (number, None):
            return number, pixels
    raise UnreadableError("corrupt", f"the file no longer has page {page_number}")


def _rescore_image(image_bytes: bytes, artifact: ModelArtifact, backend: Backend) -> Detection | None:
    """Run the model again, because anomaly maps are not stored."""
    try:
        return detect_file(artifact, backend, image_bytes)[1]
    except UnreadableError:
        return None


def _load_first_page(path: str) -> np.ndarray | None:
    try:
        return _decode_page(read_image_bytes(path), None)[1]
    except UnreadableError:
        return None


def _describe_file(path: str) -> _Descriptor | None:
    pixels = _load_first_page(path)
    return None if pixels is None else _describe_pixels(pixels)


def _describe_pixels(pixels: np.ndarray) -> _Descriptor:
    resized = cv2.resize(pixels, (_DESCRIPTOR_SIZE, _DESCRIPTOR_SIZE), interpolation=cv2.INTER_AREA)
    return _Descriptor((pixels.shape[0], pixels.shape[1]), np.atleast_3d(resized).mean(axis=2, dtype=np.float32))


def _find_most_similar(
    request: ThumbnailRequest, thumbnail: Thumbnail, descriptors: dict[str, _Descriptor | None]
) -> str | None:
    """Return the reference path with the closest size, and among those the closest downsampled image."""
    target = thumbnail.descriptor
    distances = []
    for path in request.reference_paths:
        candidate = descriptors[path]
        if target is None or candidate is None or path == request.path:
            continue
        size_distance = math.dist(np.log2(target.shape), np.log2(candidate.shape))
        intensity_distance = float(np.abs(target.intensities - candidate.intensities).mean())
        distances.append((round(2 * size_distance), intensity_distance, path))
    return min(distances)[2] if distances else None


def _attach_reference(path: str, thumbnails: list[Thumbnail], max_bytes: int) -> None:
    """Decode the file again, so that each thread holds one image at a time."""
    pixels = _load_first_page(path)
    if pixels is None:
        return
    overview = render_overview(pixels, int(max_bytes * _OVERVIEW_FRACTION))
    for thumbnail in thumbnails:
        patch = None
        if thumbnail.focus and not overview.is_native:
            patch = render_patch(pixels, thumbnail.focus, int(max_bytes * _PATCH_FRACTION))
        thumbnail.reference = Reference(path, overview, patch)
