import numpy as np
import pytest

from defectray.imaging.morphology import dilate
from defectray.synthesis.criminisi import inpaint_with_exemplars
from defectray.synthesis.inpainting import inpaint
from image_helpers import PIXEL_FORMATS, convert_pixel_format, generate_texture


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize(
    "box", [np.s_[50:56, 40:90], np.s_[:9, :9], np.s_[-4:, 60:80], np.s_[30:80, 40:90], np.s_[:40, -35:]]
)
def test_inpaint_removes_the_defect_and_preserves_other_pixels(pixel_format, box):
    original = convert_pixel_format(generate_texture(0), pixel_format)
    mask = np.zeros((120, 160), bool)
    mask[box] = True
    inpainted = inpaint(np.where(mask[..., None], 0, original), mask)
    assert np.abs(inpainted[mask] / original[mask] - 1).max() < 0.15
    assert (inpainted == original)[~dilate(mask, 2)].all()


@pytest.mark.parametrize("hole_side", [40, 190])
def test_inpaint_continues_stripes_and_an_edge_across_a_large_hole(hole_side):
    center = hole_side + 20
    y, x = np.indices((2 * center, 2 * center))
    stripes = 160 + 40 * (x // (hole_side // 10) % 2)
    original = np.where(y < center, 60, stripes).astype(np.uint8)[..., None]
    mask = np.maximum(abs(x - center), abs(y - center)) < hole_side // 2
    inpainted = inpaint(np.where(mask[..., None], np.uint8(255), original), mask)
    assert set(np.unique(inpainted)) == {60, 160, 200}
    assert (inpainted == original)[mask].mean() > 0.85


def test_inpaint_falls_back_to_fast_marching_without_exemplars():
    mask = np.pad(np.ones((40, 40), bool), 5)
    image = np.where(mask, 0, 90).astype(np.uint8)[..., None]
    assert inpaint_with_exemplars(image, mask) is None
    assert np.abs(inpaint(image, mask) - 90.0).max() < 8
