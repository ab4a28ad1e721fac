"""The table and the review page that `select` writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest

from defectray import storage
from defectray.core.errors import InputError, StorageOutageError, UnreadableError, check_minimum
from defectray.core.progress import log
from defectray.data.image_bytes import read_image_bytes
from defectray.inference.artifact import ModelArtifact
from defectray.inference.backends.reference import create_reference_backend
from defectray.inference.predictor import detect_file
from defectray.reports.rendering import check_page_is_replaceable, write_page
from defectray.reports.review_gallery import build_review_gallery, get_predicted_label, load_artifacts
from defectray.result_store import layout, views
from defectray.result_store.database import open_database
from defectray.result_store.image_search import ImageQuery, ImageSearch, Match, SelectedRow
from defectray.result_store.integrity import verify_checksums
from defectray.storage import tables
from defectray.storage.entry import escape_path

_DEFAULT_COUNT = 150
_DEFAULT_SIMILAR_COUNT = 20
_MAX_COUNT = 10_000
_MAX_CARDS = 1000
# There is no `label` column, so that `train` cannot take a prediction for a label.
_COLUMNS = (
    *("image", "reason", "similarity", "decision", "predicted", "score"),
    *("group", "station", "captured_at", "model_id", "feedback"),
)
_EMBEDDING_FIX = "An earlier release scored them. Run `defectray score` with a new model, or with a new --out."


@dataclass(frozen=True)
class SelectionSummary:
    out: str  # the table
    page: str
    selected: int
    images: int  # the scored images that were searched
    without_embedding: int  # of those


class _CardRow(SelectedRow):
    sections: list[str]
    similarity: float | None


def write_selection(
    store: storage.Location,
    out: storage.Location,
    *,
    count: int | None,
    similar_to: storage.Location | None,
    model: storage.Location | None,
) -> SelectionSummary:
    """Write the .csv file `out`, and a page with the same stem. `model` is a model id or a model directory."""
    check_minimum("--count", count, 1)
    if count and count > _MAX_COUNT:
        raise InputError(f"--count cannot be {count}. The maximum is {_MAX_COUNT:,}; `results` lists every image.")
    results_directory = storage.resolve(store)
    table_location, page_location = _resolve_output_locations(out)
    selection = views.select_model(results_directory, model)
    artifacts = load_artifacts(selection, (run.model_id for run in selection.runs), model)
    query_location = None if similar_to is None else storage.resolve(similar_to)
    queries = _build_queries(query_location, artifacts) if query_location else {}

    verify_checksums(layout.list_data_files(results_directory))
    with open_database() as database:
        views.configure_path_pattern(database, None, selection.run, per_part=False)
        search = ImageSearch(database, results_directory, selection)
        model_ids = [model_id for model_id in search.image_counts if model_id in queries or not queries]
        image_count = sum(search.image_counts[model_id] for model_id in model_ids)
        if not image_count:
            raise InputError(f"{results_directory} has no current score to search. Run `defectray score` first.")
        if query_location:
            queries = {model_id: queries[model_id] for model_id in model_ids}
            matches = _find_similar_images(search, queries, query_location, count or _DEFAULT_SIMILAR_COUNT)
        else:
            matches = _select_images(search, count or _DEFAULT_COUNT)
        row_by_path, references = search.load_rows([match.path for match in matches])
    missing_count = min(search.missing_embedding_count, image_count)
    _check_embeddings(missing_count, image_count, is_required=bool(query_location))

    rows: list[_CardRow] = [
        {**row_by_path[match.path], "sections": [match.reason], "similarity": match.similarity}
        for match in matches
        if match.path in row_by_path  # a concurrent run may have marked it as deleted
    ]
    summary = SelectionSummary(table_location, page_location, len(rows), image_count, missing_count)
    write_page(
        page_location,
        "selection.html",
        run=selection.run,
        summary=summary,
        query_location=query_location,
        sections=list(dict.fromkeys(match.reason for match in matches)),
        review=build_review_gallery(results_directory, selection.run, artifacts, rows[:_MAX_CARDS], references),
    )
    tables.write_csv(table_location, _COLUMNS, map(_build_table_row, rows))
    return summary


def _resolve_output_locations(out: storage.Location) -> tuple[str, str]:
    """Return the locations of the table and the page. A table to which the user has added a column is kept."""
    table_location = storage.resolve_output(out)
    if not table_location.lower().endswith(".csv"):
        raise InputError(f"{table_location} has an unsupported extension. Use .csv.")
    if storage.is_file(table_location):
        header = storage.read(table_location).partition(b"\n")[0].strip()
        if header and header != ",".join(_COLUMNS).encode():
            raise InputError(
                f"{table_location} exists, and is not a table of `select`. Pass another --out, or remove the file."
            )
    page_location = table_location.rpartition(".")[0] + ".html"
    check_page_is_replaceable(page_location)
    return table_location, page_location


def _build_queries(location: str, artifacts: Mapping[str, ModelArtifact]) -> dict[str, ImageQuery]:
    """Score the image with each model that accepts it. The result is by model id, and is never empty."""
    queries = {}
    cause = "no model of the results was found. Pass its directory with --model"
    try:
        content = read_image_bytes(location)
    except StorageOutageError:
        raise
    except UnreadableError as error:
        raise InputError(f"--similar-to cannot read {location}: {error.detail}. Check the path.") from None
    for model_id, artifact in artifacts.items():
        try:
            _, detection = detect_file(artifact, create_reference_backend(artifact), content)
        except UnreadableError as error:
            cause = f"{error.detail}. Pass a whole image from the archive's camera"
            continue
        assert detection.embedding
        queries[model_id] = ImageQuery(detection.embedding, detection.score, detection.likeliest_defect)
    if not queries:
        raise InputError(f"--similar-to cannot score {location}: {cause}.")
    return queries


def _find_similar_images(
    search: ImageSearch, queries: Mapping[str, ImageQuery], query_location: str, count: int
) -> list[Match]:
    matches = [
        match
        for model_id, query in queries.items()
        for match in search.find_similar_images(model_id, query, count + 1)
        if match.path != escape_path(query_location)
    ]
    return sorted(matches, key=lambda match: -(match.similarity or 0))[:count]


def _select_images(search: ImageSearch, count: int) -> list[Match]:
    """Take the images of each model in turn, because their scores and embeddings are not comparable."""
    rounds = zip_longest(*(search.select_images(model_id, count) for model_id in search.image_counts))
    matches = [match for match in chain.from_iterable(rounds) if match][:count]
    if len(matches) < min(count, sum(search.image_counts.values())):
        log.info(f"Selected {len(matches):,} images, because the others are near-copies of them.")
    return matches


def _check_embeddings(missing_count: int, image_count: int, is_required: bool) -> None:
    if is_required and missing_count == image_count:
        raise InputError(f"--similar-to compares embeddings, which these results lack. {_EMBEDDING_FIX}")
    if missing_count:
        effect = "were not compared" if is_required else "were ranked by score alone, and may be near-copies"
        log.warning(
            f"{missing_count:,} of {image_count:,} images have no embedding, so they {effect}. {_EMBEDDING_FIX}"
        )


def _build_table_row(row: _CardRow) -> tuple[object, ...]:
    return (
        *(row["path"], row["sections"][0], row["similarity"], row["decision"], get_predicted_label(row), row["score"]),
        *(row["part"], row["station"], row["captured_at"], row["model_id"], True),
    )
