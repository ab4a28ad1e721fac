import base64

import numpy as np

from defectray.imaging.decode import decode_image, encode_png
from defectray.reports import thumbnails
from defectray.reports.feedback import build_feedback_row
from defectray.reports.thumbnails import ThumbnailRequest, render_thumbnails
from report_helpers import make_region, write_image


def decode_layer(layer):
    return decode_image(base64.b64decode(layer.url.partition(",")[2]))


def test_a_large_image_has_its_defect_and_reference_at_native_resolution(tmp_path):
    paths = {}
    for name, shape, level in [
        ("defect", (1200, 2400), 90),
        ("similar", (1200, 2400), 100),
        ("bright", (1200, 2400), 200),
        ("small", (64, 64), 90),
    ]:
        pixels = np.full((*shape, 1), level, np.uint8)
        if name == "defect":
            pixels[1100, 2300] = 0
        (tmp_path / f"{name}.png").write_bytes(encode_png(pixels))
        paths[name] = str(tmp_path / f"{name}.png")
    regions = [make_region((2290, 1090, 2310, 1110), 1.0)]
    reference_paths = [*paths.values(), str(tmp_path / "deleted.png")]

    (thumbnail,) = render_thumbnails([ThumbnailRequest(paths["defect"], None, regions, None, reference_paths)])

    patch = thumbnail.patch
    patch_pixels = decode_layer(patch)[..., 0]
    assert not thumbnail.overview.is_native
    assert np.unravel_index(patch_pixels.argmin(), patch_pixels.shape) == (1100 - patch.y, 2300 - patch.x)
    assert thumbnail.reference.path == paths["similar"]
    assert (thumbnail.reference.patch.x, thumbnail.reference.patch.y) == (patch.x, patch.y)


def test_resolution_falls_to_keep_the_gallery_within_its_size(tmp_path, monkeypatch):
    reference_path = write_image(tmp_path / "good.png", 256, 1600, seed=1)
    regions = [make_region((10, 10, 40, 40), 1.0)]
    request = ThumbnailRequest(write_image(tmp_path / "strip.png", 256, 1600), None, regions, None, [reference_path])
    assert decode_layer(render_thumbnails([request])[0].overview).shape[:2] == (256, 1600)

    monkeypatch.setattr(thumbnails, "_MAX_GALLERY_BYTES", 100_000)
    rendered = render_thumbnails([request] * 5)

    layers = [layer for item in rendered for layer in (item.overview, item.patch, item.reference.patch)]
    assert sum(len(layer.url) for layer in [*layers, rendered[0].reference.overview]) <= 100_000


def test_a_whole_image_region_is_not_a_training_box(tmp_path):
    path = write_image(tmp_path / "image.png", 32, 48)
    (thumbnail,) = render_thumbnails([ThumbnailRequest(path, None, [make_region((0, 0, 48, 32), 1.0)])])
    assert build_feedback_row(path, thumbnail, "pit", 1.0, None)["boxes"] == []
