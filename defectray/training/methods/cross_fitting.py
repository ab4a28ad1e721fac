"""Cross-fitting of an ensemble: each good part is held out from one member, whose scores of it are then unbiased."""

from collections.abc import Sequence

from defectray.data.sample import Sample
from defectray.models.base import DefectModel
from defectray.models.ensemble import Ensemble
from defectray.training.cross_validation import CrossValidatedModel
from defectray.training.examples import GOOD_CLASS, NO_PART, Example
from defectray.training.prediction import predict_maps
from defectray.training.preparation import TrainingRow
from defectray.training.stages import FitStage, OutOfFoldScores


def select_member_examples(model: DefectModel, examples: Sequence[Example], member_index: int) -> list[Example]:
    """Drop the examples that show good pixels of this member's held-out parts. Real defects are too scarce to drop."""
    if isinstance(model, CrossValidatedModel):
        return model.select_member_examples(examples, member_index)
    member_count = len(model.get_members())

    def is_held_out(part: int) -> bool:
        return member_count > 1 and part != NO_PART and part % member_count == member_index

    def shows_held_out_part(example: Example) -> bool:
        if example.class_index == GOOD_CLASS:
            return is_held_out(example.part) or is_held_out(example.source_part)
        return example.synthetic and is_held_out(example.part)

    return [example for example in examples if not shows_held_out_part(example)]


class OutOfFoldScoring(FitStage[DefectModel, OutOfFoldScores]):
    description = "Cross-fitting"
    max_images = 1500
    good_images_only = True

    @classmethod
    def applies_to(cls, model: DefectModel) -> bool:
        return isinstance(model, Ensemble)

    def summarize(self, examples: Sequence[Example]) -> OutOfFoldScores:
        members = self.model.get_members()
        scores = {}
        for example in examples:
            anomaly_map, _ = predict_maps(members[example.part % len(members)], example)
            scores[example.row_index] = float(anomaly_map.max())
        return scores

    def merge(self, first: OutOfFoldScores, second: OutOfFoldScores) -> OutOfFoldScores:
        return first | second

    def finalize(self, summary: OutOfFoldScores) -> OutOfFoldScores:
        return summary


def select_calibration_scores(scores: OutOfFoldScores, rows: list[TrainingRow]) -> dict[Sample, float]:
    """Drop feedback rows, and good views of parts whose defects were trained on, since those scores are biased.

    Such views are kept if they are the majority: then a part's views show different locations.
    """
    defective_parts = {row.part for row in rows if not (row.sample.is_good or row.sample.synthetic)}
    scored_rows = [rows[index] for index in scores if not rows[index].sample.feedback]
    unbiased_rows = [row for row in scored_rows if row.part not in defective_parts]
    selected_rows = unbiased_rows if 2 * len(unbiased_rows) > len(scored_rows) else scored_rows
    return {row.sample: scores[row.row_index] for row in selected_rows}
