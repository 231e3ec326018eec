"""`log export`: a log's interactions, or one of its labelled splits, as a file."""

import json
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from decisiontool.context import Context, begin_read, caution, find_log, get_media_folder
from decisiontool.data import files, media_files
from decisiontool.data.datasets import sampling
from decisiontool.data.examples import has_numeric_levels
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.logs import filters
from decisiontool.logs.filters import RowFilter
from decisiontool.logs.option_catalog import FieldRow, OptionCatalog
from decisiontool.schema.records import DEFAULT_QUESTION, Field, Kind
from decisiontool.schema.stored_states import unpack_state
from decisiontool_store import gold, interactions

_QUESTION_COLUMNS = ("id", "state", "fields", "options", "question", "question_name")
_REQUIRED_COLUMNS = ("action", "propensity", "outcome", "correction", "time")
_OPTIONAL_COLUMNS = (
    *("group", "source", "language", "subject", "weight", "meta", "outcome_time"),
    *("recommendation", "route", "inferred", "suggestion"),
)


@dataclass(frozen=True)
class LogExportResult:
    log: str
    rows: int
    output: str


def export_log(
    context: Context,
    output: str | Path,
    format: str | None,
    split: str | None,
    sample: int | None,
    row_filter: RowFilter,
) -> LogExportResult:
    """Write the log's interactions, oldest first and without gold labels."""
    if sample is not None and split is None:
        raise InputError("--sample goes with --split, which is missing.")
    writer = files.find_writer(output, format)
    asked = row_filter.scope
    if split is not None:
        filters.reject_filter(asked, "--split")
    with begin_read(context) as db:
        log = find_log(db, context)
    scope = filters.resolve_for_reading(context, log, asked)
    with begin_read(context) as db:
        describer = _ExportRowBuilder(OptionCatalog.load(db, log.log_id), get_media_folder(context))
        if split is not None and split not in (known := gold.count_by_split(db, log.log_id)):
            raise build_unknown_error("split", split, known)
        logged = interactions.read(db, log.log_id, scope) if split is None else []
        labelled = [] if split is None else gold.read(db, log.log_id, split)
    labelled = sampling.sample_records(labelled, sample)
    questions = groupby(labelled, key=lambda row: (row.id, row.question))
    rows = [*map(describer.interaction, logged), *(describer.example(*own) for _, own in questions)]
    total, rows = (
        len(rows),
        [r for r in rows if all(r.get(key) is not None for key in writer.needs)],
    )
    if len(rows) < total:
        lacking = f"That format needs each row's {' and '.join(writer.needs)}"
        if not rows:
            raise InputError(f"{lacking}, and no row here has them. Use jsonl or csv.")
        caution(
            context,
            f"{lacking}, so {total - len(rows):,} of {total:,} rows are left out.",
            "rows_not_exported",
        )
    present = {"id", "state", *(_REQUIRED_COLUMNS if split is None else ())}.union(*rows)
    columns = [
        name
        for name in (*_QUESTION_COLUMNS, "label", *_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)
        if name in present
    ]
    files.write_rows(output, writer, columns, rows)
    return LogExportResult(log.name, len(rows), str(output))


class _ExportRowBuilder:
    def __init__(self, catalogue: OptionCatalog, kept: Path) -> None:
        self._catalogue, self._kept = catalogue, kept
        self._questions: dict[tuple[str, str], dict[str, Any]] = {}

    def interaction(self, row: interactions.Interaction) -> dict[str, Any]:
        row = self._catalogue.remap_interaction(row)
        field = self._catalogue.build_field(row)
        optional = {
            "label": field.label and field.label.name,
            "group": row.group_id,
            "subject": row.subject,
            "weight": None if row.weight == 1 else row.weight,
            "meta": row.meta and json.loads(row.meta),
            "outcome_time": _time(row.outcome_time),
            "recommendation": _name(field, row.recommendation),
            "route": row.route,
            "inferred": row.inferred or None,
            "suggestion": _name(field, row.suggestion),
        }
        return (
            self._asked(row)
            | {
                "action": _name(field, row.action),
                "propensity": row.propensity,
                "outcome": row.outcome,
                "correction": _name(field, row.correction),
                "time": _time(row.time),
            }
            | {name: value for name, value in optional.items() if value is not None}
        )

    def example(self, *rows: gold.GoldLabel) -> dict[str, Any]:
        """One question of one record."""
        labels: dict[str, Any] = {}
        picks: dict[str, Any] = {}
        for row in rows:
            field = self._catalogue.build_field(row)
            label: Any = _name(field, row.answer)
            if row.soft_target:
                label = {o.name: p for o, p in zip(field.options, row.soft_target, strict=True)}
            if has_numeric_levels(field.kind, (option.description for option in field.options)):
                label = list(row.soft_target or (int(key == row.answer) for key in field.keys))
            labels[field.label.name if field.label else ""] = label
            if row.suggestion is not None:
                picks[field.label.name if field.label else ""] = _name(field, row.suggestion)
        first = rows[0]
        tags = {"group": first.group_id, "source": first.source, "language": first.language}
        tags["meta"] = first.meta and json.loads(first.meta)
        tags["suggestion"] = picks.get("", picks)
        known = {name: value for name, value in tags.items() if value}
        return self._asked(first) | {"label": labels.get("", labels)} | known

    def _asked(self, row: FieldRow) -> dict[str, Any]:
        key = (row.question, row.asked.question_id)
        if key not in self._questions:
            self._questions[key] = self._question(row)
        state, structured = unpack_state(row.state)
        return {
            "id": row.id,
            "state": media_files.expand_stored_paths(state, self._kept),
            # Without a state, a row must have `fields` to be imported, even if all are gaps.
            **({"fields": structured} if structured or not state else {}),
            **self._questions[key],
        }

    def _question(self, row: FieldRow) -> dict[str, Any]:
        from decisiontool.schema.questions import build_question

        options = self._catalogue.build_options(row.question, row.asked)
        instructions = json.loads(row.asked.instructions)
        named = {} if row.question == DEFAULT_QUESTION else {"question_name": row.question}
        plain = instructions is None and all(option.description is None for option in options)
        if row.asked.kind == "choice" and plain:
            return {"options": [option.name for option in options], **named}
        question = build_question(cast(Kind, row.asked.kind), instructions, options)
        return {"question": question.model_dump(), **named}


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat() + "Z"


def _name(field: Field, key: str | None) -> str | None:
    return next((option.name for option in field.options if option.key == key), key)
