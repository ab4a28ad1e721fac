from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from defectray.core.errors import InputError
from defectray.data.sample import Sample
from defectray.models.encoders import get_backbone_names, load_pretrained_encoders
from defectray.models.layers.kernel_classifier import KernelClassifier
from defectray.models.layers.memory_bank import MemoryBank
from defectray.models.pretrained import read_pretrained_weights
from defectray.models.verified_defect_map import EvidenceFusion
from defectray.training.examples import make_example
from defectray.training.fusion import OutOfFoldCandidates, compute_image_scores, fit_fusion
from defectray.training.kernel_ridge import fit_kernel_basis, solve_kernel_ridge
from defectray.training.methods.cross_fitting import select_member_examples
from defectray.training.methods.normality import NormalityMapFitting, compute_cell_features, fit_normality_scale
from defectray.training.prediction import to_model_inputs
from defectray.training.recipes import TRAINING_SPECS
from small_models import make_config, make_examples, make_preprocessing


def compute_auroc(scores, is_defective):
    return float((scores[is_defective, None] > scores[~is_defective]).float().mean())


@pytest.mark.parametrize("informative_index", [0, 1])
@pytest.mark.parametrize("seed", range(2))
def test_fusion_weights_the_informative_evidence_and_not_the_noise(informative_index, seed):
    generator = torch.Generator().manual_seed(seed)
    is_defective = torch.arange(600) < 150
    proposal_scores = torch.randn(600, 2, generator=generator) + 2 * is_defective[:, None] - torch.tensor([0, 99])
    evidence = torch.randn(600, 2, 2, generator=generator)
    evidence[is_defective, :, informative_index] += 3
    candidates = OutOfFoldCandidates(proposal_scores, evidence, torch.full((600,), -9.0), torch.arange(600))
    fusion = EvidenceFusion()
    fit_fusion(fusion, candidates, is_defective, 150)
    assert fusion.weights[informative_index] > 3 * fusion.weights[1 - informative_index]
    fused_error = 1 - compute_auroc(compute_image_scores(fusion, candidates), is_defective)
    assert fused_error < 0.7 * (1 - compute_auroc(proposal_scores[:, 0], is_defective))


def test_fused_score_is_continuous_at_the_gate():
    fusion = EvidenceFusion()
    fusion.weights.fill_(1)
    scores = fusion(torch.tensor([[1e-4, -1e-4], [2.0, 1e-4]]), torch.full((2, 2, 2), 5.0))
    assert scores.flatten().tolist() == pytest.approx([0, 0, 12, 0], abs=0.01)


def test_verifier_needs_ten_good_parts():
    with pytest.raises(InputError, match="needs 10 good training parts, but the data has 9"):
        make_config("defect-map", good_part_count=9, verifier=True)


def test_a_fold_network_trains_on_no_pixel_of_its_parts():
    with torch.device("meta"):
        model = make_config("defect-map", good_part_count=10).create_model(make_preprocessing("defect-map"))
    real = make_examples(range(24))
    synthetic = [replace(real[1], synthetic=True, part=part, source_part=source) for part, source in np.ndindex(3, 3)]
    assert len(select_member_examples(model, real + synthetic, 0)) == 33
    for fold in range(3):
        selected = select_member_examples(model, real + synthetic, 1 + fold)
        assert len(selected) == 16 + 4
        assert all(example.part % 3 != fold and example.source_part != fold for example in selected)


def test_verifier_is_the_default_before_the_groups_are_inferred():
    samples = [Sample(f"{index}.png", "good") for index in range(10)] + [Sample("pit.png", "pit", "mask.png")]
    assert TRAINING_SPECS["defect-map"].infer_settings(samples)["verifier"]
    assert not TRAINING_SPECS["defect-map"].infer_settings(samples[1:])["verifier"]


@pytest.mark.parametrize("seed", range(3))
def test_kernel_classifier_separates_nonlinear_classes_and_ignores_rows_of_weight_zero(seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(600, 2, generator=generator) * torch.tensor([1.0, 50.0]) + 7
    classes = ((features - 7).prod(1) > 0).long()
    classifier = KernelClassifier(2, 2)
    fit_kernel_basis(classifier, features)
    is_training = torch.arange(600) < 300
    inverted_classes = classes.where(is_training, 1 - classes)
    kernel = classifier.compute_kernel(features)
    classifier.coefficients = solve_kernel_ridge(kernel, inverted_classes, is_training.float(), 2)
    assert (classifier(features[300:]).argmax(1) == classes[300:]).float().mean() > 0.9


def test_score_does_not_depend_on_which_other_images_are_verified():
    model = create_pretrained_model().model
    images = torch.tensor(np.stack([example.pixels for example in make_examples(range(4))]))
    brightness = torch.full((4,), 150.0)
    with torch.no_grad():
        proposal_scores = model.proposer(images, brightness)[0].amax((1, 2))
        model.fusion.gates.fill_(proposal_scores.quantile(0.5))
        model.fusion.weights.fill_(5)
        scores = model(images, brightness)[0].amax((1, 2))
        single_scores = torch.stack([model(image[None], brightness[:1])[0].max() for image in images])
    torch.testing.assert_close(scores, single_scores, atol=1e-4, rtol=0)
    assert torch.equal(scores > proposal_scores, proposal_scores > model.fusion.gates[0])


@pytest.mark.parametrize(("verified_fraction", "second_fraction"), [(0.3, 0), (0.6, 0.2), (1.0, 1 / 3)])
def test_gates_pass_the_requested_fraction_of_first_candidates_and_fewer_second(verified_fraction, second_fraction):
    generator = torch.Generator().manual_seed(0)
    proposal_scores = torch.randn(400, 2, generator=generator).sort(descending=True).values
    evidence = torch.randn(400, 2, 2, generator=generator)
    candidates = OutOfFoldCandidates(proposal_scores, evidence, torch.full((400,), -9.0), torch.arange(400))
    fusion = EvidenceFusion()
    fit_fusion(fusion, candidates, torch.zeros(400, dtype=torch.bool), 0, verified_fraction)
    fractions = (proposal_scores > fusion.gates).float().mean(0)
    assert fractions.tolist() == pytest.approx([verified_fraction, second_fraction], abs=0.01)
    assert fusion.compute_gate_factors(torch.tensor([50.0, 50.0])).tolist() == [1, second_fraction > 0]


def create_pretrained_model():
    torch.manual_seed(0)
    model = make_config("defect-map", good_part_count=10).create_model(make_preprocessing("defect-map")).eval()
    load_pretrained_encoders(model, {name: read_pretrained_weights(name, None) for name in get_backbone_names(model)})
    return model.requires_grad_(False)


def make_part_with_holes(seed):
    pixels = np.random.default_rng(seed).normal(150, 3, (96, 256, 1)).astype(np.uint8)
    for x in (48, 208):
        cv2.circle(pixels, (x, 48), 14, 40, cv2.FILLED)
    return replace(make_example(pixels, 0, None, False), row_index=seed, part=seed)


def test_normality_map_proposes_a_defect_that_the_network_misses_as_unknown():
    training_model = create_pretrained_model()
    model = training_model.model
    model.proposer.classifier.weight.zero_()  # the network scores every cell equally
    examples = [make_part_with_holes(seed) for seed in range(20)]
    stage = NormalityMapFitting(training_model)
    stage.finalize(stage.merge(stage.summarize(examples[:10]), stage.summarize(examples[10:])))
    max_distances = [
        float(model.normality.compute_distances(compute_cell_features(training_model, example), example.part).max())
        for example in examples
    ]
    fit_normality_scale(model.normality, max_distances)
    model.fusion.novelty_base.fill_(-2)
    model.fusion.novelty_range.fill_(4)

    good = make_part_with_holes(100)
    defective = make_part_with_holes(101)
    cv2.line(defective.pixels, (110, 30), (140, 70), 250, 3)
    assert model.propose_regions(*to_model_inputs(good))[0].max() < -1
    (proposal_map,), (class_logits,) = model.propose_regions(*to_model_inputs(defective))
    row, column = divmod(int(proposal_map.argmax()), proposal_map.shape[1])
    assert 0 < proposal_map.max() < 2
    assert 100 < 8 * column < 150
    assert class_logits[:, row, column].tolist() == pytest.approx([0, 10])  # pit and unknown


def test_a_defect_is_verified_beside_a_higher_peak():
    model = create_pretrained_model().model
    model.fusion.weights.fill_(5)
    proposal_map = torch.full((1, 12, 32), -8.0)
    proposal_map[0, 6, [6, 26]] = torch.tensor([9.0, 1.0])
    model.propose_regions = lambda images, brightness: (proposal_map, torch.zeros(1, 2, 12, 32))
    anomaly_map, _ = model(*to_model_inputs(make_part_with_holes(0)))
    assert anomaly_map[0, 6, [6, 26]].tolist() == pytest.approx([14, 6], abs=0.01)  # the empty bank's distance is 1


@pytest.mark.parametrize("excluded_part", [None, 1])
def test_nested_distances_match_two_separate_searches(excluded_part):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(50, 8, generator=generator)
    queries = torch.randn(3, 7, 8, generator=generator)
    parts = torch.arange(50) % 3
    bank = MemoryBank(8)
    bank.set_entries(vectors, parts)
    included = vectors if excluded_part is None else vectors[parts != excluded_part]
    for distances, channel_count in zip(bank.compute_nested_distances(queries, excluded_part), (4, 8), strict=True):
        expected = (queries[..., None, :] - included)[..., :channel_count].square().sum(-1).amin(-1)
        torch.testing.assert_close(distances, expected)
