"""Fit a `KernelClassifier` in closed form."""

import torch
from torch import Tensor
from torch.nn import functional

from defectray.models.layers.kernel_classifier import KernelClassifier

_COMPONENT_COUNT = 128
_RIDGE = 0.2  # for a row of weight 1


def fit_kernel_basis(classifier: KernelClassifier, features: Tensor) -> None:
    """Fit the projection to `features` (rows, F), and make every row a reference. This uses no labels."""
    from sklearn.decomposition import PCA

    mean = features.mean(0)
    deviation = features.std(0, correction=0)
    scale = 1 / (deviation + 0.01 * deviation.mean() + 1e-6)
    pca = PCA(min(_COMPONENT_COUNT, *features.shape), svd_solver="randomized", iterated_power=3, random_state=0)
    pca.fit(((features - mean) * scale).numpy())
    classifier.feature_mean = mean
    classifier.projection = (scale[:, None] * torch.tensor(pca.components_).T).contiguous()
    classifier.references = classifier.project_features(features)


def solve_kernel_ridge(kernel: Tensor, classes: Tensor, weights: Tensor, class_count: int) -> Tensor:
    """Return the coefficients (rows, classes) for `kernel` (rows, rows). A row of weight 0 gets zeros."""
    (indices,) = weights.nonzero(as_tuple=True)
    system = kernel[indices[:, None], indices]
    system.diagonal().add_(_RIDGE / weights[indices])
    targets = functional.one_hot(classes[indices], class_count).float()
    coefficients = torch.zeros(len(classes), class_count)
    coefficients[indices] = torch.cholesky_solve(targets, torch.linalg.cholesky(system))
    return coefficients
