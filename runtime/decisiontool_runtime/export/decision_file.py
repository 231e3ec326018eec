"""Appends decisions to a JSON Lines file, as the records that `decisiontool log import` reads."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from decisiontool_runtime.deciding.action_selection import DecisionSetup, RecordDecision
from decisiontool_runtime.errors import InputError
from decisiontool_runtime.names import YES_NO
from decisiontool_runtime.parsing import json_values
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_runtime.schema.questions import Choice, Question
from decisiontool_runtime.schema.records import DEFAULT_QUESTION, Record


class DecisionFile:
    """Each batch is one append to a newly opened file, so processes can share it or rotate it."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.append([])

    def append(self, rows: Sequence[dict[str, Any]]) -> None:
        """Return once the rows are on disk. Raise InputError if they can't be written."""
        data = json_values.dump_lines(rows)
        try:
            with self._path.open("a+b", buffering=0) as file:
                if not file.seek(0, os.SEEK_END):
                    _sync_folder(self._path.parent)
                elif data and _read_last_byte(file) != b"\n":
                    data = b"\n" + data  # A crash left half a line, which mustn't spoil this one.
                while data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"Can't write the log {self._path}: {error.strerror}.") from error


def _read_last_byte(file: Any) -> bytes:
    file.seek(-1, os.SEEK_END)
    return bytes(file.read(1))


def _sync_folder(folder: Path) -> None:
    """Make a new file's name survive a power cut. Windows can't open a folder, and needn't."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def build_rows(
    setup: DecisionSetup, request: DecisionRequest, record: Record, decision: RecordDecision
) -> Iterator[dict[str, Any]]:
    """Yield a row for each field, with the options named as the request named them."""
    time = datetime.now(UTC).isoformat(timespec="microseconds")
    asked = (
        (question, label, YES_NO if label else question.names())
        for question in request.questions.values()
        for label in (question.names() if question.type == "independent" else [None])
    )
    for field, taken, (question, label, names) in zip(
        record.fields, decision.fields, asked, strict=True
    ):
        suggested = record.suggestions.get((field.question, field.label.key if field.label else ""))
        optional = {
            "fields": record.structured if record.structured or not record.state else None,
            "question_name": None if field.question == DEFAULT_QUESTION else field.question,
            "label": label,
            "suggestion": suggested and names[field.keys.index(suggested)],
            "group": request.group,
            "subject": request.subject,
            "meta": request.meta,
        }
        yield {
            "id": record.id,
            "state": record.state,
            **_describe_question(question),
            "action": None if taken.action is None else names[taken.action],
            "propensity": taken.propensity,
            "outcome": None,
            "time": time,
            "recommendation": names[taken.top],
            "route": taken.route,
            **{name: value for name, value in optional.items() if value is not None},
            "head": setup.head_name,
            "policy": setup.policy_version,
        }


def _describe_question(question: Question) -> dict[str, Any]:
    is_plain = isinstance(question, Choice) and question.instructions is None
    if is_plain and all(option.description is None for option in question.options()):
        return {"options": question.names()}
    return {"question": question.model_dump()}
