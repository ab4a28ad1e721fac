"""Losses on anomaly maps (N, h, w) and defect class logits (N, classes, h, w)."""

from torch import Tensor
from torch.nn import functional

from defectray.training.examples import IGNORE_INDEX

_MASKED_LOGIT = -1e4


def compute_mask_loss(anomaly_map: Tensor, class_logits: Tensor, masks: Tensor) -> Tensor:
    """A per-cell loss in which every defect has equal weight, whatever its area. `masks` is (N, H, W)."""
    stride = masks.shape[1] // anomaly_map.shape[1]
    cell_classes = functional.max_pool2d(masks.float() * (masks != IGNORE_INDEX), stride).long()
    is_not_good = functional.max_pool2d((masks > 0).float(), stride)  # defective or ignored
    is_defect = (cell_classes > 0).float()
    is_background = 1 - functional.max_pool2d(is_not_good, 3, 1, 1)  # cells adjacent to a mask are ignored too

    targets = (cell_classes - 1).clamp(min=0)
    cell_losses = functional.softplus(-anomaly_map) + functional.cross_entropy(class_logits, targets, reduction="none")
    defect_cell_counts = is_defect.sum((1, 2))
    defect_loss = (cell_losses * is_defect).sum((1, 2)) / defect_cell_counts.clamp(min=1)
    background_loss = (functional.softplus(anomaly_map) * is_background).mean()

    # An image's score is the map's maximum, so the maximum has a loss of its own.
    defect_peaks = anomaly_map.masked_fill(is_defect == 0, _MASKED_LOGIT).amax((1, 2))
    background_peaks = anomaly_map.masked_fill(is_not_good > 0, _MASKED_LOGIT).flatten(1).topk(2).values.mean(1)
    peak_loss = functional.softplus((-defect_peaks).where(defect_cell_counts > 0, background_peaks))
    return defect_loss.mean() + 2 * background_loss + peak_loss.mean()


def compute_image_label_loss(anomaly_map: Tensor, class_logits: Tensor, classes: Tensor) -> Tensor:
    """Multiple-instance learning: at least one cell of a defective image is positive. `classes` is (N,)."""
    cell_logits = anomaly_map.flatten(1)
    is_defective = classes > 0
    detection_loss = functional.binary_cross_entropy_with_logits(cell_logits.logsumexp(1), is_defective.float())
    pooled_logits = (class_logits.flatten(2) * cell_logits.softmax(1).detach()[:, None]).sum(2)
    class_loss = functional.cross_entropy(pooled_logits, (classes - 1).clamp(min=0), reduction="none") * is_defective
    background_loss = functional.softplus(cell_logits).mean(1) * ~is_defective
    return detection_loss + class_loss.mean() + 2 * background_loss.mean()
