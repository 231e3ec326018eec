"""Builds what a reviewer sees of a row, which is the same on the screen and in a sheet."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool_runtime.deciding.option_resolver import FieldRow
from decisiontool_runtime.names import YES_NO
from decisiontool_runtime.schema.records import Content, Field, Option, Structured, as_text

_SIDE_NAMES = dict(zip(YES_NO, ("no", "yes"), strict=True))


@dataclass(frozen=True)
class ReviewCase:
    """A row without the head's answer, the logged action or outcome, or any suggestion."""

    id: str
    state: Content
    structured: Structured
    field: Field
    options: Sequence[Option]


def list_options(catalog: OptionCatalog, row: FieldRow) -> list[Option]:
    """Return the options to label a row with, in an order that depends on no model.

    A choice's options are in alphabetical order, since a logger may list its favourite first, and
    include those added since the row was logged. A score's levels are named by their wordings.
    """
    field = catalog.build_field(row)
    if field.kind == "score":
        return [Option(o.key, as_text(o.description).strip() or o.name) for o in field.options]
    if field.kind != "choice":
        return [Option(o.key, _SIDE_NAMES[o.key], o.description) for o in reversed(field.options)]
    later = [
        Option(option.option_id, option.name, json.loads(option.description or "null"))
        for option in catalog.stored_options
        if option.question == row.question
        and option.available_from
        and not option.is_gone
        and option.option_id not in field.keys
    ]
    return sort_options([*field.options, *later])


def sort_options(options: Sequence[Option]) -> list[Option]:
    return sorted(options, key=lambda option: (option.name.casefold(), option.name))


def format_prompt(field: Field) -> str:
    """Return the question's instructions, and the label that an independent question asks about."""
    lines = [as_text(field.instructions)]
    if (label := field.label) is not None:
        lines.append(f'Does "{label.name}" apply? {as_text(label.description)}'.strip())
    return "\n".join(filter(None, lines))
