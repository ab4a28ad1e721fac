"""The SQL that decides stored rows, from the model's thresholds and a station's rules."""

import uuid
from collections.abc import Sequence

import pyarrow as pa
from duckdb.func import PythonUDFType

from defectray.core.decisions import PASS, REJECT, REVIEW
from defectray.inference.rules import ImageRegions, Rules, apply_rules
from defectray.result_store.database import Database
from defectray.result_store.schema import REGION_TYPE
from defectray.result_store.scopes import build_literal_sql

_REGIONS_SQL_TYPE = """
    STRUCT(x0 INTEGER, y0 INTEGER, x1 INTEGER, y1 INTEGER, label VARCHAR, score DOUBLE, area BIGINT, page INTEGER)[]
"""
_INPUT_SQL_TYPE = f"""STRUCT(
    rules_index INTEGER, regions {_REGIONS_SQL_TYPE}, omitted_score DOUBLE, height INTEGER, width INTEGER,
    score_map STRUCT(level DOUBLE, png BLOB), threshold DOUBLE, review_threshold DOUBLE
)"""
_OUTCOME_SQL_TYPE = f"STRUCT(decision VARCHAR, rule VARCHAR, regions {_REGIONS_SQL_TYPE})"
_OUTCOME_TYPE = pa.struct([("decision", pa.string()), ("rule", pa.string()), ("regions", pa.list_(REGION_TYPE))])

# `decide` in SQL, for a `score` that is finite or null.
MODEL_DECISION_SQL = f"""
    CASE WHEN score > threshold THEN '{REJECT}' WHEN score > review_threshold THEN '{REVIEW}'
         WHEN score IS NOT NULL THEN '{PASS}' END
"""
_MODEL_REGIONS_SQL = f"""
    [region FOR region IN candidates IF region.score > if(decision = '{REJECT}', threshold, review_threshold)]
"""


def build_decisions_query(database: Database, source: str, rules: Sequence[Rules]) -> str:
    """Return `source` with the columns `decision`, `rule`, `defect_label` and `deciding_regions`.

    `source` has the stored columns, `threshold`, `review_threshold`, and `rules_index`: null or an index into `rules`.
    """
    if not rules:
        return f"""
            SELECT *, {MODEL_DECISION_SQL} AS decision, NULL::VARCHAR AS rule, likeliest_defect AS defect_label,
                   {_MODEL_REGIONS_SQL} AS deciding_regions
            FROM ({source})
        """
    min_thresholds = ", ".join(build_literal_sql(station_rules.min_threshold) for station_rules in rules)
    # Only the flagged regions of flagged images pass through Python.
    outcomes = f"""
        SELECT *, least(threshold, review_threshold, [{min_thresholds}][rules_index + 1]) AS min_threshold,
               CASE WHEN rules_index IS NOT NULL AND score > min_threshold AND len(candidates) > 0
               THEN {_define_rules_function(database, rules)}(struct_pack(
                   rules_index,
                   regions := candidates[:1] || [region FOR region IN candidates[2:] IF region.score > min_threshold],
                   omitted_score, height, width, score_map, threshold, review_threshold
               )) END AS outcome
        FROM ({source})
    """
    return f"""
        SELECT *, coalesce(outcome.decision, {MODEL_DECISION_SQL}) AS decision, outcome.rule AS rule,
               coalesce(outcome.regions[1].label, likeliest_defect) AS defect_label,
               coalesce(outcome.regions, {_MODEL_REGIONS_SQL}) AS deciding_regions
        FROM ({outcomes})
    """


def _define_rules_function(database: Database, rules: Sequence[Rules]) -> str:
    """Register `apply_rules` as a SQL function, and return its name."""

    def decide_images(images: pa.ChunkedArray) -> pa.Array:
        outcomes = []
        for row in images.to_pylist():
            image = ImageRegions(row["regions"], row["omitted_score"], row["height"], row["width"], row["score_map"])
            outcome = apply_rules(rules[row["rules_index"]], image, row["threshold"], row["review_threshold"])
            outcomes.append(tuple(outcome))
        return pa.array(outcomes, _OUTCOME_TYPE)

    name = f"apply_rules_{uuid.uuid4().hex}"  # a comparison has two sets of rules in one database
    database.create_function(
        name,
        decide_images,
        [database.sqltype(_INPUT_SQL_TYPE)],
        database.sqltype(_OUTCOME_SQL_TYPE),
        type=PythonUDFType.ARROW,
    )
    return name
