"""Finds and loads plugins by entry point.

Listing plugins imports none of them, so a broken plugin affects only the commands that use it.
"""

from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, TypeAlias

from decisiontool.errors import DecisionToolError, build_unknown_error, shorten_error

PluginKind: TypeAlias = Literal["head", "learner", "source", "format"]


@cache
def _find_entry_points(kind: PluginKind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"decisiontool.{kind}s")}


def list_names(kind: PluginKind) -> list[str]:
    return sorted(_find_entry_points(kind))


def require(kind: PluginKind, name: str) -> None:
    """Raise InputError if no such plugin is installed. The plugin is not imported."""
    if name not in _find_entry_points(kind):
        raise build_unknown_error(kind, name, list_names(kind))


def load(kind: PluginKind, name: str) -> Any:
    require(kind, name)
    entry = _find_entry_points(kind)[name]
    try:
        return entry.load()
    except Exception as error:
        raise DecisionToolError(
            f"The {kind} {name!r} ({entry.value}) is installed but failed to load: "
            f"{shorten_error(error)}. Reinstall the package that provides it."
        ) from error


def load_all(kind: PluginKind) -> dict[str, Any]:
    """Return the plugins that load, by name. Only `load` reports a broken one."""
    plugins = {}
    for name in list_names(kind):
        with suppress(DecisionToolError):
            plugins[name] = load(kind, name)
    return plugins
