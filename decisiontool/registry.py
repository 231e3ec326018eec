"""Plugins, found by entry point. Listing imports nothing, so a broken one harms only its users."""

from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, TypeAlias

from decisiontool.errors import DecisionToolError, build_unknown_error, shorten_error

PluginKind: TypeAlias = Literal["head", "learner", "source", "format"]


@cache
def _installed(kind: PluginKind) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"decisiontool.{kind}s")}


def list_names(kind: PluginKind) -> list[str]:
    return sorted(_installed(kind))


def require(kind: PluginKind, name: str) -> None:
    """Refuse an unknown name without paying for the plugin's imports."""
    if name not in _installed(kind):
        raise build_unknown_error(kind, name, list_names(kind))


def load(kind: PluginKind, name: str) -> Any:
    require(kind, name)
    entry = _installed(kind)[name]
    try:
        return entry.load()
    except Exception as error:
        raise DecisionToolError(
            f"The {kind} {name!r} ({entry.value}) is installed but failed to load: "
            f"{shorten_error(error)}. Reinstall the package that provides it."
        ) from error


def load_all(kind: PluginKind) -> dict[str, Any]:
    """Every plugin that loads. A broken one is reported only to whoever asks for it by name."""
    plugins = {}
    for name in list_names(kind):
        with suppress(DecisionToolError):
            plugins[name] = load(kind, name)
    return plugins
