"""Fit softmax regression with weight decay and optional PCA, folded into one linear layer."""

from typing import NamedTuple

import numpy as np
import torch

from defectray.models.layers.softmax_regression import SoftmaxRegression

_ABSENT_CLASS_LOGIT = -30.0


class LabeledFeatures(NamedTuple):
    features: np.ndarray  # (rows, C)
    classes: np.ndarray  # (rows,)

    def merge(self, other: LabeledFeatures) -> LabeledFeatures:
        features = np.concatenate([self.features, other.features])
        return LabeledFeatures(features, np.concatenate([self.classes, other.classes]))


def fit_softmax_regression(
    layer: SoftmaxRegression,
    features: np.ndarray,
    classes: np.ndarray,
    weight_decay: float,
    component_count: int | None = None,
) -> None:
    """All classes have equal weight. `weight_decay` is per row."""
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LogisticRegression

    present_classes = np.unique(classes).tolist()
    layer.weight.zero_()
    layer.bias.fill_(_ABSENT_CLASS_LOGIT)
    layer.bias[present_classes] = 0
    if len(present_classes) < 2:
        return
    mean = features.mean(0, dtype=float)
    deviation = features.std(0, dtype=float)
    scale = 1 / (deviation + 1e-3 * deviation.mean() + 1e-4 * np.abs(mean) + 1e-12)  # does not amplify rounding errors
    inputs = (features - mean) * scale
    components = None  # (components, C)
    if component_count:
        pca = PCA(min(component_count, *features.shape), svd_solver="randomized", random_state=0)
        pca.fit(inputs)
        components = pca.components_ / np.sqrt(pca.explained_variance_.mean() + 1e-12)
        inputs = inputs @ components.T
    regression = LogisticRegression(alpha=weight_decay * len(classes), class_weight="balanced", max_iter=2000)
    regression.fit(inputs, classes)
    weight = scale * (regression.coef_ if components is None else regression.coef_ @ components)
    fitted_classes = present_classes[-len(weight) :]  # with two classes, there is one row
    layer.weight[fitted_classes] = torch.tensor(weight).float()
    layer.bias[fitted_classes] = torch.tensor(regression.intercept_ - weight @ mean).float()
