"""Defines a labelled data set, and the source that says how to read one."""

import gzip
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from decisiontool.data.examples import Example
from decisiontool.data.recipe import Recipe


@dataclass(frozen=True)
class ChannelSource:
    """Describes how a data set labels an auxiliary channel."""

    name: str
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    read: Callable[[Mapping[str, Any]], tuple[Any, Mapping[str, bool]]]
    """Takes a row's `columns`, and returns its text and the true or false of each label."""


@dataclass(frozen=True)
class Raw:
    """A source's folder of published files. It records which files are read, for the manifest."""

    folder: Path
    read: list[Path] = field(default_factory=list)

    def files(self, pattern: str) -> list[Path]:
        paths = sorted(path for path in self.folder.glob(pattern) if path.is_file())
        self.read.extend(paths)
        return paths

    def json(self, pattern: str) -> Iterator[Any]:
        for path in self.files(pattern):
            data = path.read_bytes()
            yield json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


Reader: TypeAlias = Callable[[Raw], Iterator[tuple[str, dict[str, Any]]]]
"""A function that yields each row with the name of its split. The recipe then converts the rows."""


@dataclass(frozen=True)
class Source:
    """A known data set. Its name is its entry point in `decisiontool.sources`."""

    recipe: Recipe = field(default_factory=Recipe)
    reader: Reader | None = None
    """Reads local files that aren't plain tables."""
    compose: "Callable[[Load], dict[str, list[Example]]] | None" = None
    """Builds the splits, with their questions, of a data set that is made from other data sets."""
    channel: ChannelSource | None = None
    """Set if the data set labels an auxiliary channel."""

    @property
    def has_questions(self) -> bool:
        return self.channel is None or bool(self.recipe.questions)


@dataclass(frozen=True)
class Dataset:
    """The labelled examples of a data set, by split."""

    name: str
    splits: dict[str, list[Example]]
    source: Source
    excluded: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The number of records that were left out, by split and by reason."""
    files: list[Path] = field(default_factory=list)
    posed: bool = False
    """Whether the user's rows include their own complete questions."""
    notes: list[str] = field(default_factory=list)
    """Caveats to show with any result on this data set."""

    @cached_property
    def labels(self) -> list[str]:
        """The labels of the examples that have no options yet, or else of all examples."""
        examples = [example for rows in self.splits.values() for example in rows]
        return sorted({e.label for e in examples if not e.options} or {e.label for e in examples})

    @cached_property
    def field_names(self) -> set[str]:
        """The names of the structured fields that any example has."""
        return {name for rows in self.splits.values() for e in rows for name in e.structured}


Load: TypeAlias = Callable[[str, Source, Collection[str]], Dataset]
"""A function that loads some splits of a source, given its folder name under DECISIONTOOL_DATA."""
