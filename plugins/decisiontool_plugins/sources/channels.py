"""Public labels for the auxiliary channels. Each set stays under its owners' terms."""

from collections.abc import Mapping
from typing import Any

from decisiontool.data import cells
from decisiontool.data.sources import ChannelSource, Source
from decisiontool_plugins.sources.bundled import load_recipe

EMOTIONS = tuple(load_recipe("go_emotions").model_dump()["questions"]["answer"]["criteria"])

VALUES = (
    *("achievement", "benevolence", "conformity", "hedonism", "power", "security"),
    *("self-direction", "stimulation", "tradition", "universalism"),
)
"""Schwartz's ten."""


def _go_emotions(row: Mapping[str, Any]) -> tuple[Any, dict[str, bool]]:
    felt = {EMOTIONS[x] if isinstance(x, int) else x for x in cells.parse_nested(row["labels"])}
    return row["text"], {name: name in felt for name in EMOTIONS}


def _valuenet(row: Mapping[str, Any]) -> tuple[Any, dict[str, bool]]:
    """A scenario is labelled for one value only. For it or against it, the value is at stake."""
    return row["scenario"], {row["value"].lower(): int(row["label"]) != 0}


def _value_eval(row: Mapping[str, Any]) -> tuple[Any, dict[str, bool]]:
    """Its twenty labels refine the ten, except Face and Humility."""
    drawn_on = {name.partition(":")[0].lower() for name in cells.parse_nested(row["labels"])}
    return row["premise"], {name: name in drawn_on for name in VALUES}


GO_EMOTIONS = Source(
    load_recipe("go_emotions"),
    channel=ChannelSource("emotion", EMOTIONS, ("text", "labels"), _go_emotions),
)
VALUENET = Source(
    load_recipe("valuenet"),
    channel=ChannelSource("value", VALUES, ("scenario", "value", "label"), _valuenet),
)
VALUE_EVAL = Source(
    load_recipe("value_eval"),
    channel=ChannelSource("value", VALUES, ("premise", "labels"), _value_eval),
)
