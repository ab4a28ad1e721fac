"""The demo's archive of two cameras, and its inspection file."""

import cv2
import numpy as np

from defectray import storage
from defectray.core.labels import GOOD
from defectray.data.demo_data import DEFECTS, draw_part
from defectray.imaging.decode import encode_png

_STATIONS = ("top", "bottom")
_FIRST_SEED = 10_000  # above those of the training parts
_PARTS_PER_DAY = 50
_DEFECT_INTERVAL = 11  # in images; odd, so that the defects alternate between the stations
_PIN_CENTER = (30, 80)  # (x, y)
_PIN_RADIUS = 4
_PIN_LEVEL = 70
_MASK_MARGIN = 34  # the pin raises the anomaly map up to three cells around it
_INSPECTION = """\
archive: archive
results: results
path_pattern: '(?P<part>\\d+)_[a-z]+\\.png'
stations:
  - name: top
    glob: '*_top.png'
    model: model
  - name: bottom
    glob: '*_bottom.png'
    model: model
    rules:
      ignore_mask: bottom-pin.png  # this camera sees a locating pin, which looks like a pit
      classes:
        chip: {decision: review}
"""


def write_inspection(directory: str, image_count: int) -> str:
    """Write `archive/`, the ignore mask and the inspection file, and return its location. Existing images are kept."""
    archive_directory = storage.join(directory, "archive")
    existing_locations = {entry.path for entry in storage.list_files(archive_directory)}
    for index in range(image_count):
        part_index, station_index = divmod(index, len(_STATIONS))
        file_name = f"day-{part_index // _PARTS_PER_DAY + 1}/{part_index:05}_{_STATIONS[station_index]}.png"
        location = storage.join(archive_directory, file_name)
        if location not in existing_locations:
            storage.write(location, encode_png(_draw_view(index, _STATIONS[station_index])))

    mask = np.zeros_like(_draw_view(0, "bottom"))
    x, y = _PIN_CENTER
    mask[y - _MASK_MARGIN : y + _MASK_MARGIN, max(x - _MASK_MARGIN, 0) : x + _MASK_MARGIN] = 255
    storage.write(storage.join(directory, "bottom-pin.png"), encode_png(mask))
    inspection_location = storage.join(directory, "inspection.yaml")
    storage.write(inspection_location, _INSPECTION.encode())
    return inspection_location


def _draw_view(index: int, station: str) -> np.ndarray:
    defect_index, remainder = divmod(index, _DEFECT_INTERVAL)
    (pixels,), _ = draw_part(GOOD if remainder else DEFECTS[defect_index % len(DEFECTS)], _FIRST_SEED + index)
    if station == "bottom":
        cv2.circle(pixels, _PIN_CENTER, _PIN_RADIUS, _PIN_LEVEL, cv2.FILLED, cv2.LINE_AA)
    return pixels
