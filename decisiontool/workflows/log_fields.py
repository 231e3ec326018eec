"""The columns that a log's imports named with `--fields`, by which its other files are read."""

from collections.abc import Collection, Mapping

from decisiontool.errors import listed
from decisiontool.workflows.context import Context, caution
from decisiontool_store import logs
from decisiontool_store.sql import Db

SETTING = "fields"


def of(log: logs.Log | None) -> dict[str, str]:
    """The type of each column, by name."""
    return dict(log.settings.get(SETTING, {})) if log else {}


def remember(db: Db, log: logs.Log, types: Mapping[str, str]) -> None:
    if types:
        logs.change_settings(db, log, log.settings | {SETTING: of(log) | dict(types)})


def warn_if_absent(
    context: Context, origin: str, expected: Collection[str], found: Collection[str]
) -> None:
    if absent := [name for name in expected if name not in found]:
        caution(context, f"{origin} lacks the log's fields {listed(absent, 10)}, so they are gaps.")
