"""Pages about a log's options, and about changes to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import join_names
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Column, PageBlock, Table
from decisiontool_runtime.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.policies.option_edits import OptionChange, OptionSummary

_MAX_DESCRIPTION_LENGTH = 60


def describe_options(options: Sequence[OptionSummary]) -> Iterator[PageBlock]:
    if not options:
        yield "The log has no options yet. Add some with `log import` or `options add`."
        return
    several_questions = len({option.question for option in options}) > 1
    rows = [
        [
            fmt.format_option(option.question if several_questions else None, option.name),
            _format_status(option),
            f"{option.confirmed:,}",
            ", ".join(option.former_names),
            as_text(option.description)[:_MAX_DESCRIPTION_LENGTH],
        ]
        for option in options
    ]
    columns = [*Column.texts("option", "status"), *Column.numbers("confirmed")]
    columns += Column.texts("formerly", "description", essential=False)
    used = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    yield Table("", [columns[i] for i in used], [[row[i] for i in used] for row in rows])


def _format_status(option: OptionSummary) -> str:
    if option.status == "merged":
        return f"merged into {option.merged_into}"
    if option.retired_at is not None:
        return f"retired {option.retired_at:%Y-%m-%d}"
    status = f"since {option.available_from:%Y-%m-%d}" if option.available_from else "active"
    return f"{status}, deferred because it is new" if option.defers else status


def _now_or_already(result: OptionChange) -> str:
    return "now" if result.changed else "already"


def describe_addition(result: OptionChange) -> Iterator[PageBlock]:
    option = result.option
    text = f"{option.name} is {_now_or_already(result)} offered."
    if option.defers:
        text += " The live policy defers it until you fit a new policy on rows that include it."
    if option.description is None and not option.confirmed:
        text += " Heads know only its name, so a --description would help."
    yield text


def describe_rename(result: OptionChange) -> Iterator[PageBlock]:
    text = f"The option is {_now_or_already(result)} called {result.option.name}."
    if result.option.former_names:
        text += f" Requests and files may still say {join_names(result.option.former_names)}."
    yield text


def describe_merge(result: OptionChange) -> Iterator[PageBlock]:
    yield f"{result.option.name} is {_now_or_already(result)} part of {result.option.merged_into}."


def describe_retirement(result: OptionChange) -> Iterator[PageBlock]:
    yield f"{result.option.name} is {_now_or_already(result)} retired."
