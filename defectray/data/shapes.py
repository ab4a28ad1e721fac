"""Annotation shapes and their rasterization. Coordinates are in pixels from the image's top left corner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from defectray.core.errors import UnreadableError
from defectray.imaging.masks import decode_mask_pixels

BOX = "box"  # bounds a defect without outlining it
_POLYGON = "polygon"
_LINE = "line"
_ROW_MAJOR_RLE = "row_major_rle"
_COLUMN_MAJOR_RLE = "column_major_rle"
_BITMAP = "bitmap"
_PIXEL_RUNS = "pixel_runs"  # Kaggle's run lengths, which do not record the image size

_LINE_THICKNESS_FRACTION = 0.008  # of sqrt(height * width)
_MIN_LINE_THICKNESS = 3
_ELLIPSE_VERTEX_COUNT = 64
_SUBPIXEL_BITS = 3
_MAX_COORDINATE = 1 << 20
_MAX_RLE_AREA_RATIO = 4  # relative to the image; bounds the memory that decoding allocates


@dataclass(frozen=True)
class Shape:
    kind: str
    points: tuple[float, ...]  # x, y, x, y, ...; two corners for a box, a bitmap or a run-length mask
    data: bytes = b""  # an encoded bitmap, uint32 run lengths, or the uint32 vertex counts of a polygon's rings
    normalized: bool = False  # coordinates are fractions of the image's width and height, as in YOLO

    @property
    def bounding_box_area(self) -> float:
        x0, y0, x1, y1 = _compute_bounds(self.points)
        return (x1 - x0) * (y1 - y0)

    @property
    def approximate_area(self) -> float:
        """The pixel count of a run-length mask, and the bounding box area of any other shape."""
        if self.kind in (_ROW_MAJOR_RLE, _COLUMN_MAJOR_RLE, _PIXEL_RUNS):
            return float(np.frombuffer(self.data, np.uint32)[1::2].sum())
        return self.bounding_box_area


def make_box(corners: Iterable[float], normalized: bool = False) -> Shape:
    points = _validate_points(corners, min_point_count=2)
    return Shape(BOX, _compute_bounds(points), normalized=normalized)


def make_polygon(coordinates: Iterable[float], normalized: bool = False) -> Shape:
    """Fewer than three vertices make a line."""
    points = _validate_points(coordinates, min_point_count=1)
    return Shape(_POLYGON if len(points) > 4 else _LINE, points, normalized=normalized)


def make_polygon_with_holes(exterior: Sequence[float], holes: Sequence[Sequence[float]]) -> Shape:
    if not holes:
        return make_polygon(exterior)
    rings = [_validate_points(ring, min_point_count=1) for ring in (exterior, *holes)]
    vertex_counts = np.array([len(ring) // 2 for ring in rings], np.uint32)
    return Shape(_POLYGON, tuple(value for ring in rings for value in ring), vertex_counts.tobytes())


def make_convex_hull(coordinates: Iterable[float]) -> Shape:
    points = np.array(_validate_points(coordinates, min_point_count=1), np.float32).reshape(-1, 2)
    return make_polygon(cv2.convexHull(points).ravel())


def make_line(coordinates: Iterable[float]) -> Shape:
    return Shape(_LINE, _validate_points(coordinates, min_point_count=1))


def make_points(coordinates: Iterable[float]) -> list[Shape]:
    points = _validate_points(coordinates, min_point_count=1)
    return [make_line(points[index : index + 2]) for index in range(0, len(points), 2)]


def normalize_shape(shape: Shape, width: float, height: float) -> Shape:
    """Convert a vector shape's coordinates to fractions of `width` and `height`."""
    points = np.reshape(shape.points, (-1, 2)) / (width, height)
    return replace(shape, points=tuple(points.ravel().tolist()), normalized=True)


def make_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float, degrees: float = 0.0) -> Shape:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    offsets = np.column_stack([radius_x * np.cos(angles), radius_y * np.sin(angles)])
    return _make_rotated_polygon(offsets, center_x, center_y, degrees)


def make_corner_rotated_box(x: float, y: float, width: float, height: float, degrees: float) -> Shape:
    """Rotate a box around its top left corner."""
    if degrees % 360 == 0:
        return make_box((x, y, x + width, y + height))
    return _make_rotated_polygon(np.array([[0, 0], [width, 0], [width, height], [0, height]]), x, y, degrees)


def make_rotated_box(x0: float, y0: float, x1: float, y1: float, degrees: float) -> Shape:
    if degrees % 180 == 0:
        return make_box((x0, y0, x1, y1))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (x1 - x0, y1 - y0) / 2
    return _make_rotated_polygon(offsets, (x0 + x1) / 2, (y0 + y1) / 2, degrees)


def make_run_length_mask(counts: Sequence[int], x: int, y: int, width: int, height: int, column_major: bool) -> Shape:
    """`counts` alternates between background and foreground runs, starting with background."""
    if min(counts) < 0 or sum(counts) != width * height:
        raise ValueError(f"a run-length mask has {sum(counts):,} pixels, but is {width}x{height}")
    corners = _validate_points((x, y, x + width, y + height), min_point_count=2)
    kind = _COLUMN_MAJOR_RLE if column_major else _ROW_MAJOR_RLE
    return Shape(kind, corners, np.array(counts, np.uint32).tobytes())


def make_pixel_runs(starts: np.ndarray, lengths: np.ndarray) -> Shape:
    """`starts` are ascending 0-based pixel indices, counted down each column."""
    ends = starts + lengths
    counts = np.column_stack([starts - np.r_[0, ends[:-1]], lengths]).ravel()
    if counts.min() < 0 or ends[-1] >= 1 << 32:
        raise ValueError("the runs overlap, are not ascending, or are outside any image")
    return Shape(_PIXEL_RUNS, (0, 0, 0, 0), counts.astype(np.uint32).tobytes())


def make_bitmap(encoded_image: bytes, corners: Iterable[float]) -> Shape:
    return Shape(_BITMAP, make_box(corners).points, encoded_image)


def draw_shape(shape: Shape, canvas: np.ndarray) -> None:
    """Set the pixels of `shape` to 1 in `canvas`, a (height, width) uint8 array. The shape is clipped to it."""
    height, width = canvas.shape
    scale = (width, height) if shape.normalized else 1
    points = np.reshape(shape.points, (-1, 2)) * scale  # (point_count, 2)
    if shape.kind == BOX:
        x0, y0, x1, y1 = np.round(points).astype(int).ravel()
        canvas[max(y0, 0) : max(y1, y0 + 1, 0), max(x0, 0) : max(x1, x0 + 1, 0)] = 1
    elif shape.kind == _POLYGON:
        ring_starts = np.frombuffer(shape.data, np.uint32).cumsum(dtype=int)[:-1]
        rings = np.split(_convert_to_fixed_point(points), ring_starts)  # the outline, then its holes
        cv2.fillPoly(canvas, rings, 1, shift=_SUBPIXEL_BITS)
    elif shape.kind == _PIXEL_RUNS:
        canvas |= _decode_pixel_runs(shape, height, width)
    elif shape.kind == _LINE:
        _draw_line(_convert_to_fixed_point(points), canvas)
    else:
        x, y = points[0].astype(int)
        _paste_patch(_decode_patch(shape, canvas.size), x, y, canvas)


def _convert_to_fixed_point(points: np.ndarray) -> np.ndarray:
    # OpenCV's origin is the center of the first pixel.
    return np.round((points - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)


def _expand_runs(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts)


def _decode_pixel_runs(shape: Shape, height: int, width: int) -> np.ndarray:
    counts = np.frombuffer(shape.data, np.uint32)
    end_index = int(counts.sum())
    if end_index > height * width:
        raise UnreadableError("mask_size", f"it is {width}x{height}, but its run lengths reach pixel {end_index:,}")
    flat_mask = np.pad(_expand_runs(counts), (0, height * width - end_index))
    # Adjacent runs of one region are one column apart. If they are one row apart, the table counts along rows.
    column_overlap = np.count_nonzero(flat_mask[height:] & flat_mask[:-height])
    row_overlap = np.count_nonzero(flat_mask[width:] & flat_mask[:-width])
    if len(counts) > 4 and row_overlap > max(1.5 * column_overlap, 0.6 * flat_mask.sum()):
        raise UnreadableError("not_a_mask", "its run lengths count along rows, but must count down columns")
    return flat_mask.reshape((height, width), order="F")


def _draw_line(vertices: np.ndarray, canvas: np.ndarray) -> None:
    thickness = max(_MIN_LINE_THICKNESS, round(_LINE_THICKNESS_FRACTION * math.sqrt(canvas.size)))
    vertices = np.vstack([vertices, vertices[-1:]])  # so that a single point is drawn too
    cv2.polylines(canvas, [vertices], isClosed=False, color=1, thickness=thickness, shift=_SUBPIXEL_BITS)


def _decode_patch(shape: Shape, image_pixel_count: int) -> np.ndarray:
    if shape.kind == _BITMAP:
        return decode_mask_pixels(shape.data).max(axis=2) > 0
    if shape.bounding_box_area > _MAX_RLE_AREA_RATIO * image_pixel_count:
        raise UnreadableError("mask_size", f"a run-length mask is over {_MAX_RLE_AREA_RATIO} times the image's area")
    x0, y0, x1, y1 = map(int, shape.points)
    flat_mask = _expand_runs(np.frombuffer(shape.data, np.uint32))
    return flat_mask.reshape((y1 - y0, x1 - x0), order="F" if shape.kind == _COLUMN_MAJOR_RLE else "C")


def _paste_patch(patch: np.ndarray, x: int, y: int, canvas: np.ndarray) -> None:
    source = patch[max(-y, 0) :, max(-x, 0) :]
    target = canvas[max(y, 0) :, max(x, 0) :]
    height = min(source.shape[0], target.shape[0])
    width = min(source.shape[1], target.shape[1])
    target[:height, :width] |= source[:height, :width]


def _make_rotated_polygon(offsets: np.ndarray, center_x: float, center_y: float, degrees: float) -> Shape:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    vertices = offsets @ [[cos, sin], [-sin, cos]] + (center_x, center_y)  # (vertex_count, 2)
    return make_polygon(vertices.ravel())


def _compute_bounds(points: tuple[float, ...]) -> tuple[float, float, float, float]:
    xs = points[0::2]
    ys = points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _validate_points(coordinates: Iterable[float], min_point_count: int) -> tuple[float, ...]:
    points = tuple(map(float, coordinates))
    if len(points) % 2 or len(points) < 2 * min_point_count:
        raise ValueError(f"a shape has {len(points)} coordinates, but needs {min_point_count} or more (x, y) pairs")
    for coordinate in points:
        if math.isnan(coordinate) or abs(coordinate) >= _MAX_COORDINATE:
            raise ValueError(f"a shape has the coordinate {coordinate:g}, which is not a valid pixel position")
    return points
