"""Writes a review's rows to a spreadsheet, and reads the labels that a person filled in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from decisiontool.context import Context, find_log
from decisiontool.data import cells, files
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.table import InputTable
from decisiontool.errors import InputError
from decisiontool.evaluation.prediction_records import expand_state, format_question_name
from decisiontool.events import OnEvent, ignore_event
from decisiontool.review import drawing
from decisiontool.review.drawing import ReviewConfig, ReviewDraw
from decisiontool.review.session import ReviewResult
from decisiontool_store.names import OptionMismatchError
from decisiontool_store.outcome_matching import OutcomeMatcher
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.tracking import reviews
from decisiontool_store.tracking.reviews import ListedField

_COLUMNS = {"id": ("id",), "question": ("question",), "label": ("label", "answer", "correction")}


@dataclass(frozen=True)
class ReviewExportResult:
    log: str
    head: str
    review: int | None
    """The review's number, or None if no row needs a label."""
    purpose: str
    rows: int
    output: str
    options: list[str]
    """The names that a label may have."""


class _SheetRow(NamedTuple):
    id: str
    question: str | None
    label: str | None


def export_review(context: Context, config: ReviewConfig, output: str | Path) -> ReviewExportResult:
    """Write the rows to label, with a blank column `label`."""
    writer = files.find_writer(output, "csv" if str(output) == files.STDIO_PATH else None)
    draw = drawing.draw_review(context, config)
    _protect_labels(draw, output)
    rows, catalog = draw.rows, draw.history.catalog
    questions = {(row.question, row.label) for row in draw.judged.rows}
    columns = ["id", *(["question"] if len(questions) > 1 else []), "state", "label"]
    number = drawing.save_review(context, draw) if rows else None
    lines = (
        {
            "id": row.id,
            "question": format_question_name(row.question, row.label),
            "state": expand_state(context, row.state),
            "label": None,
        }
        for row in rows
    )
    files.write_rows(output, writer, columns, ({key: x[key] for key in columns} for x in lines))
    options = sorted({option.name for row in rows for option in catalog.build_field(row).options})
    log = draw.history.log.name
    return ReviewExportResult(
        log, draw.head_name, number, draw.purpose, len(rows), str(output), options
    )


def _protect_labels(draw: ReviewDraw, output: str | Path) -> None:
    """Refuse to overwrite a sheet that has labels which the log lacks."""
    filled: list[str] = []
    if Path(output).is_file():
        with suppress(InputError):  # The file isn't a review's sheet.
            filled = [row.id for row in _read_sheet(output, None, ignore_event)[1] if row.label]
    if set(filled) & {row.id for row in draw.history.logged if row.correction is None}:
        raise InputError(
            f"{output} has labels that aren't in the log yet. Run `decisiontool review import "
            f"{output}` first, or name another file."
        )


def _read_sheet(
    path: str | Path, encoding: str | None, on_event: OnEvent
) -> tuple[InputTable, list[_SheetRow]]:
    columns = ColumnMatcher(_COLUMNS, {})
    opened = files.open_input(path, columns.expected_names, encoding=encoding, on_event=on_event)
    with opened as (reader, reading):
        table = InputTable(reader.blocks(reading), columns, ("id", "label"), reading.origin)
    parsers = {"id": cells.parse_id, "question": cells.parse_text, "label": cells.parse_id}
    return table, list(map(_SheetRow, *(table.parse_field(*each) for each in parsers.items())))


def import_review(context: Context, path: str | Path, encoding: str | None) -> ReviewResult:
    """Record a sheet's labels as corrections, or none of them if any row is invalid.

    A blank row counts as skipped if the review listed it before a labelled one, and otherwise as
    not reached.
    """
    table, sheet = _read_sheet(path, encoding, context.on_event)
    filled = {position: row for position, row in enumerate(sheet) if row.label is not None}
    with context.open_log() as (db, log):
        listed = reviews.read_listed_fields(db, log.log_id)
        matcher = OutcomeMatcher.load(db, log.log_id, {row.id for row in filled.values() if row.id})
    table.raise_on_problems("Nothing was recorded. Fix them, and import the sheet again.")
    if not filled:
        raise InputError(f"{table.origin} has no label yet. Fill in its column `label`.")
    if not listed:
        raise InputError(
            f"The log {log.name} has no review. Make a sheet with `decisiontool review export`, or "
            "record other labels with `decisiontool log outcome --from FILE`."
        )
    number, fields = _find_review(listed, filled)
    answers: dict[int, str | None] = {}
    for position, row in filled.items():
        if (field := fields.get(position)) is None:
            table.reject(position, "id", f"review {number} doesn't list {row.id!r}")
            continue
        try:
            event = matcher.match(
                OutcomeEvent(field.id, field.question, field.label, None, row.label)
            )
        except OptionMismatchError as error:
            table.reject(position, "label", str(error))
            continue
        if answers.setdefault(field.position, event.correction) != event.correction:
            table.reject(position, "label", f"an earlier row gives {row.id!r} another label")
    table.raise_on_problems(
        "Nothing was recorded. Fix them, or leave a label blank to skip its row. If a label is a "
        "new option, add it with `decisiontool options add NAME`."
    )
    with context.begin_write() as db:
        log_id = find_log(db, context).log_id
        reviews.save_answers(db, log_id, number, dict.fromkeys(range(max(answers))) | answers)
        reviews.record_answers(db, log_id, number, watched=False)
        status = [row.status for row in reviews.read_rows(db, log_id) if row.number == number]
    labelled, skipped = status.count(reviews.LABELLED), status.count(reviews.SKIPPED)
    return ReviewResult(log.name, number, labelled, skipped, status.count(reviews.WAITING))


def _find_review(
    listed: Sequence[ListedField], filled: Mapping[int, _SheetRow]
) -> tuple[int, dict[int, ListedField]]:
    """Find the review that a sheet came from, and its field for each labelled row that it lists.

    Of the reviews that list the most labelled rows, that is the newest with the fewest blanks.
    """
    by_key: defaultdict[tuple[str, str | None], list[ListedField]] = defaultdict(list)
    for field in listed:
        for question in (None, format_question_name(field.question, field.label)):
            by_key[field.id, question].append(field)
    matches: dict[int, dict[int, ListedField]] = {field.number: {} for field in listed}
    for position, row in filled.items():
        found = by_key[row.id, row.question]
        for field in found:
            if sum(other.number == field.number for other in found) == 1:
                matches[field.number][position] = field

    def rank(number: int) -> tuple[int, int, int]:
        fields = matches[number].values()
        return len(fields), -max((field.position for field in fields), default=0), number

    best = max(matches, key=rank)
    return best, matches[best]
