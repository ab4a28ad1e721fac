from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from defectray.core.errors import InputError
from defectray.data.sample import Sample
from defectray.distributed.jobs.inherited_splits import drop_biased_scores, find_initial_folds
from defectray.inference.artifact import load_package
from defectray.inference.backends.torch_backend import restore_model
from defectray.training.preparation import index_rows
from defectray.training.request import TrainingRequest
from defectray.training.warm_start import (
    inherit_request,
    keep_initial_folds,
    load_initial_weights,
    resolve_warm_start_config,
)
from support import ROOT

REQUEST = TrainingRequest("auto", "default", {}, "none", 0.01, 0, None, None, None, None, "cpu")


@pytest.fixture(scope="module")
def initial():
    return load_package(ROOT / "tests/stored/model-3")


def test_known_classes_keep_their_logits_when_a_new_class_sorts_before_them(initial):
    samples = [Sample("", "good"), Sample("", "abrasion", "mask")]
    config = resolve_warm_start_config(inherit_request(REQUEST, initial), samples, initial.artifact)
    assert config.classes == ["good", "abrasion", *initial.artifact.classes[1:]]
    assert config.steps == 500

    model = config.create_model(initial.artifact.preprocessing)
    load_initial_weights(model, config.classes, initial)
    torch.manual_seed(0)
    inputs = (
        torch.randint(256, (1, 64, 64, initial.artifact.preprocessing.channels), dtype=torch.uint8),
        torch.tensor([128.0]),
    )
    with torch.no_grad():
        _, class_logits = model.eval()(*inputs)
        _, expected_logits = restore_model(initial.artifact)(*inputs)
    torch.testing.assert_close(class_logits[:, 1:], expected_logits)


@pytest.mark.parametrize(
    ("changes", "option"),
    [
        ({"architecture": "classifier"}, "--model"),
        ({"recipe": "strong"}, "--recipe"),
        ({"image_size": 512}, "--image-size"),
        ({"settings": {"members": 3}}, "the setting members"),
    ],
)
def test_option_that_changes_the_network_is_refused(initial, changes, option):
    with pytest.raises(InputError, match=f"With --init, {option} comes from"):
        inherit_request(replace(REQUEST, **changes), initial)


def test_other_architecture_is_refused(initial):
    with pytest.raises(InputError, match="only from a defect-map"):
        inherit_request(REQUEST, replace(initial, artifact=replace(initial.artifact, architecture="patch-memory")))


def test_verifier_without_its_fold_networks_is_refused(initial):
    artifact = replace(initial.artifact, settings={**initial.artifact.settings, "verifier": True})
    with pytest.raises(InputError, match=r"needs the model's folds\.safetensors"):
        inherit_request(REQUEST, replace(initial, artifact=artifact))


def test_known_parts_keep_their_folds_and_a_part_that_spans_two_does_not_calibrate(initial):
    held_out = [{"groups": [], "sha256": digests} for digests in (["a", "d"], ["b"], ["c", "e"])]
    provenance = {"splits": {"train": {"groups": [], "sha256": list("abcde")}}, "folds": {"held_out": held_out}}
    package = replace(initial, provenance=provenance)
    groups = {"new": "new", "c": "c", "b": "b", "a": "a", "d": "merged", "e": "merged"}
    samples = [Sample(image, "good", group=group) for image, group in groups.items()]
    metadata = {image: SimpleNamespace(digest=image) for image in groups}

    rows = index_rows(samples, {image: image for image in groups})
    rows = keep_initial_folds(rows, find_initial_folds(samples, metadata, package), fold_count=3)

    assert [row.part % 3 for row in rows[1:4]] == [2, 1, 0]
    assert len({row.part for row in rows}) == 5
    scores = drop_biased_scores(dict.fromkeys(samples, 0.0), samples, metadata, package)
    assert [sample.image for sample in scores] == ["new", "c", "b", "a"]
