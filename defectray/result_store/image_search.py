"""Find the current images to label, or those that resemble one image, by streaming the stored embeddings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.dataset import field

from defectray.core.decisions import PASS
from defectray.inference.embedding import EMBEDDING_SIZE
from defectray.result_store import views
from defectray.result_store.database import Database, fetch_rows, query_data_files, read_batches
from defectray.result_store.image_ranking import ImageBatch, ImageRanker
from defectray.result_store.report_data import ImageRow, ReferenceRow
from defectray.result_store.scopes import build_literal_sql

_SAMPLE_SIZE = 10_000
_MIN_CANDIDATE_COUNT = 10_000
_CANDIDATES_PER_IMAGE = 3
_REFERENCE_COUNT = 48

# Identifies a stored row. Joining on it takes a fraction of the memory of the path.
_ROW_KEY_SQL = "hash(path, model_id, run_id, score)"
_CURRENT_COLUMNS = f"""
    {_ROW_KEY_SQL} AS row_key, model_id, score IS NOT NULL AS is_scored, threshold::DOUBLE AS threshold,
    review_threshold::DOUBLE AS review_threshold, decision = '{PASS}' AND rule IS NOT NULL AS is_passed_by_rule
"""


class ImageQuery(NamedTuple):
    """What one model makes of the image of `--similar-to`."""

    embedding: bytes
    score: float
    likeliest_defect: str


class Match(NamedTuple):
    path: str
    reason: str
    similarity: float | None = None


class SelectedRow(ImageRow):
    captured_at: str | None


class ImageSearch:
    """Searches the scored images that `selection` makes current. Requires the path macros."""

    def __init__(self, database: Database, results_directory: str, selection: views.ModelSelection) -> None:
        self._database = database
        self._results_directory = results_directory
        self._selection = selection
        self._reference_paths: list[str] = []
        views.load_current_rows(database, results_directory, "current_keys", selection, _CURRENT_COLUMNS)
        query = "SELECT model_id, count(*) FROM current_keys WHERE is_scored GROUP BY 1 ORDER BY 1"
        self.image_counts: dict[str, int] = dict(database.execute(query).fetchall())  # by model id
        self.missing_embedding_count = 0  # among the images that have been searched

    def select_images(self, model_id: str, count: int) -> list[Match]:
        """Return up to `count` images of the model, the most useful first."""
        ranker = self._fit_ranker(model_id)
        candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_IMAGE * count)
        candidates = self._search_rows(
            model_id, lambda rows: ranker.compute_candidate_keys(_convert_rows(rows)), candidate_count
        )
        selected = candidates.take(pa.array(ranker.select_diverse_images(_convert_rows(candidates), count), pa.int64()))
        reasons = ranker.list_reasons(_convert_rows(selected))
        return list(map(Match, selected["path"].to_pylist(), reasons, strict=True))

    def find_similar_images(self, model_id: str, query: ImageQuery, count: int) -> list[Match]:
        """Return the `count` images of the model that are most similar to `query`, in no particular order."""
        ranker = self._fit_ranker(model_id)
        embedding = np.frombuffer(query.embedding, np.uint8).astype(np.float32)

        def compute_similarities(rows: pa.Table) -> np.ndarray:
            has_same_class = pc.is_in(rows["likeliest_defect"], pa.array([query.likeliest_defect])).to_numpy()
            return ranker.compute_similarities(_convert_rows(rows), embedding, query.score, has_same_class)

        rows = self._search_rows(model_id, compute_similarities, count)
        similarities = compute_similarities(rows).round(4).tolist()
        return [
            Match(path, "similar", value) for path, value in zip(rows["path"].to_pylist(), similarities, strict=True)
        ]

    def load_rows(self, paths: list[str]) -> tuple[dict[str, SelectedRow], list[ReferenceRow]]:
        """Return the current rows of `paths` by path, and a sample of the searched models' images that passed."""
        columns = f"""
            {", ".join(ImageRow.__annotations__)},
            strftime({views.CAPTURED_AT_SQL}::TIMESTAMP, '%Y-%m-%d %H:%M:%S.%f+00:00') AS captured_at
        """
        row_filter = field("path").isin(["", *paths, *self._reference_paths])  # "" keeps the type string
        views.load_current_rows(self._database, self._results_directory, "rows", self._selection, columns, row_filter)
        row_by_path = {row["path"]: row for row in fetch_rows(self._database, "FROM rows", SelectedRow)}
        references = [
            ReferenceRow(path=path, model_id=row["model_id"], station=row["station"])
            for path in self._reference_paths
            if (row := row_by_path.get(path)) and row["decision"] == PASS
        ]
        return row_by_path, references

    def _fit_ranker(self, model_id: str) -> ImageRanker:
        """Sample the model's images by their paths, so that scoring them again selects the same ones."""
        sample, _ = self._scan_rows(
            model_id, lambda rows: rows["random_value"].to_numpy(), _SAMPLE_SIZE, is_sample=True
        )
        passed = sample.filter(field("score") <= field("review_threshold"))
        self._reference_paths += passed["path"][: max(_REFERENCE_COUNT // len(self.image_counts), 1)].to_pylist()
        return ImageRanker(_convert_rows(sample))

    def _search_rows(self, model_id: str, compute_keys: Callable[[pa.Table], np.ndarray], count: int) -> pa.Table:
        rows, missing_count = self._scan_rows(model_id, compute_keys, count, is_sample=False)
        self.missing_embedding_count += missing_count
        return rows

    def _scan_rows(
        self, model_id: str, compute_keys: Callable[[pa.Table], np.ndarray], count: int, is_sample: bool
    ) -> tuple[pa.Table, int]:
        """Return the `count` rows with the highest keys in random order, and how many rows lack an embedding.

        A row whose key is NaN is dropped. With `is_sample`, only about `count` random rows are read.
        """
        stride = max(self.image_counts[model_id] // count, 1) if is_sample else 1
        condition = f"model_id = {build_literal_sql(model_id)}"
        query = f"""
            SELECT path, score, likeliest_defect, embedding, threshold, review_threshold, is_passed_by_rule,
                   hash(path) / 2 ** 64 AS random_value
            FROM (FROM stored_rows WHERE {condition} AND hash(path) % {stride} = 0)
            JOIN (SELECT * EXCLUDE (model_id) FROM current_keys WHERE {condition} AND is_scored)
            ON {_ROW_KEY_SQL} = row_key
        """

        def scan_rows() -> tuple[pa.Table, int]:
            reader = read_batches(self._database, query)
            best_rows = reader.schema.empty_table()
            missing_count = 0
            for batch in reader:
                missing_count += batch["embedding"].null_count
                rows = pa.concat_tables([best_rows, pa.table(batch)])
                _, indices = np.unique(rows["random_value"], return_index=True)  # a merge duplicates rows briefly
                keys = compute_keys(rows)[indices]
                best_indices = np.argpartition(-keys, min(count, len(keys)) - 1)[:count]
                best_rows = rows.take(indices[best_indices[~np.isnan(keys[best_indices])]])
            return best_rows.sort_by("random_value"), missing_count

        # The size of `stored_rows` is unknown to the optimizer, which would build the hash table from it.
        self._database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        result = query_data_files(self._results_directory, self._database, scan_rows)
        self._database.execute("RESET disabled_optimizers")
        return result


def _convert_rows(rows: pa.Table) -> ImageBatch:
    stored = rows["embedding"].drop_null().combine_chunks().cast(pa.binary(EMBEDDING_SIZE))
    content = np.frombuffer(stored.buffers()[1] or b"", np.uint8, len(stored) * EMBEDDING_SIZE)
    embeddings = np.full((rows.num_rows, EMBEDDING_SIZE), np.nan, np.float32)
    embeddings[rows["embedding"].is_valid().to_numpy()] = content.reshape(-1, EMBEDDING_SIZE)
    columns = ("score", "threshold", "review_threshold", "is_passed_by_rule", "random_value")
    return ImageBatch(embeddings, *(rows[name].to_numpy() for name in columns))
