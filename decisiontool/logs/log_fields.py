"""Remembers the columns that a log's imports named with `--fields`.

Later files for that log are read with the same fields and types.
"""

from collections.abc import Collection, Mapping

from decisiontool.context import Context
from decisiontool.errors import join_names
from decisiontool_store import logs
from decisiontool_store.sql import Db


def get_field_types(log: logs.Log | None) -> dict[str, str]:
    """Return the type of each of the log's fields, by name."""
    return dict(log.settings.get("fields", {})) if log else {}


def save_field_types(db: Db, log: logs.Log, types: Mapping[str, str]) -> None:
    if types:
        merged = {**get_field_types(log), **types}
        logs.update_settings(db, log, log.settings | {"fields": merged})


def warn_if_absent(
    context: Context, origin: str, expected: Collection[str], present: Collection[str]
) -> None:
    if absent := [name for name in expected if name not in present]:
        names = join_names(absent, 10)
        message = f"{origin} lacks the log's fields {names}, so their values count as missing."
        context.caution(message, "missing_fields")
