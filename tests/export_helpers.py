"""Read the decision and the boxes of an exported file."""

import json

import numpy as np
import pytest


def run_session(session, image):
    """Return the decision's name, the boxes, their scores and their labels."""
    metadata = session.get_modelmeta().custom_metadata_map
    decision, boxes, scores, indices = session.run(["decision", "boxes", "box_scores", "box_classes"], {"image": image})
    labels = [json.loads(metadata["classes"])[index] for index in indices]
    return json.loads(metadata["decisions"])[decision], boxes.tolist(), scores.tolist(), labels


def list_boxes(regions):
    return [[region[key] for key in ("x0", "y0", "x1", "y1")] for region in regions]


def assert_same_decision(session, image, prediction):
    decision, boxes, scores, labels = run_session(session, image)
    regions = prediction.regions or prediction.suspected_regions
    assert decision == prediction.decision
    assert labels == [region["label"] for region in regions]
    assert scores == pytest.approx([region["score"] for region in regions], abs=1e-3)
    np.testing.assert_allclose(boxes, list_boxes(regions), atol=1)
