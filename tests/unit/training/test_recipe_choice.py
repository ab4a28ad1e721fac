import pytest

from defectray.data.sample import Sample
from defectray.training.config import resolve_config
from defectray.training.request import TrainingRequest


@pytest.mark.parametrize(
    ("architecture", "recipe", "use_gpu", "good_part_count", "expected"),
    [
        ("defect-map", "auto", True, 10, ("gpu", 4000, 6)),
        ("defect-map", "auto", False, 10, ("default", 2000, 4)),
        ("defect-map", "auto", True, 1, ("default", 2000, 1)),
        ("defect-map", "default", True, 10, ("default", 2000, 4)),
        ("patch-memory", "auto", True, 10, ("default", 0, 1)),
    ],
)
def test_gpu_recipe_is_chosen_only_by_default_on_a_gpu(architecture, recipe, use_gpu, good_part_count, expected):
    samples = [Sample(f"{index}.png", "good") for index in range(good_part_count)] + [Sample("", "pit", "mask")]
    request = TrainingRequest(architecture, recipe, {}, "none", 0.01, 0, None, None, None, None, "auto")
    config = resolve_config(architecture, request, samples, use_gpu)
    assert (config.recipe_name, config.steps, config.network_count) == expected
