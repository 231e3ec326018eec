"""From what a user types as DATASET to labelled splits."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, groupby
from pathlib import Path
from tarfile import TarError
from typing import Any, TypeAlias, TypeVar

from decisiontool import registry
from decisiontool.data import files
from decisiontool.data.columns import choose_spellings
from decisiontool.data.datasets import class_folders, locations, manifests
from decisiontool.data.datasets.conversion import RecipeConverter, list_recipe_columns
from decisiontool.data.datasets.labelled_rows import (
    ExplicitQuestionExamples,
    build_column_matcher,
    parse_examples,
)
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.examples import Example
from decisiontool.data.formats import Block, Row, group_into_blocks
from decisiontool.data.recipe import Recipe
from decisiontool.errors import InputError, shorten_error
from decisiontool.events import OnEvent, ignore_event
from decisiontool.profiles import read_toml
from decisiontool_store.names import normalise_name

T = TypeVar("T")


@dataclass(frozen=True)
class ChannelSource:
    """How a data set labels an auxiliary channel."""

    name: str
    labels: tuple[str, ...]
    columns: tuple[str, ...]
    read: Callable[[Mapping[str, Any]], tuple[Any, Mapping[str, bool]]]
    """From those columns of a row: its text, and whether each label that it speaks of applies."""


@dataclass(frozen=True)
class Raw:
    """A source's folder. It notes the files that are read, for the manifest."""

    folder: Path
    read: list[Path] = field(default_factory=list)

    def files(self, pattern: str) -> list[Path]:
        found = sorted(path for path in self.folder.glob(pattern) if path.is_file())
        self.read.extend(found)
        return found

    def json(self, pattern: str) -> Iterator[Any]:
        for path in self.files(pattern):
            data = path.read_bytes()
            yield json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


Reader: TypeAlias = Callable[[Raw], Iterator[tuple[str, dict[str, Any]]]]
"""Gives each row with its split, for the recipe to go on from."""


@dataclass(frozen=True)
class Source:
    """A known data set. Its name is its entry point in `decisiontool.sources`."""

    recipe: Recipe = field(default_factory=Recipe)
    reader: Reader | None = None
    """For local files that aren't plain tables."""
    compose: "Callable[[Load], dict[str, list[Example]]] | None" = None
    """For a data set that is made of others: gives its splits, with their questions posed."""
    channel: ChannelSource | None = None
    """For a data set that labels an auxiliary channel."""

    @property
    def has_questions(self) -> bool:
        return self.channel is None or bool(self.recipe.questions)


@dataclass(frozen=True)
class Dataset:
    name: str
    splits: dict[str, list[Example]]
    source: Source
    excluded: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By split and by reason, the records that were left out."""
    files: list[Path] = field(default_factory=list)
    posed: bool = False
    """Whether the user's own rows brought whole questions."""
    notes: list[str] = field(default_factory=list)
    """What any result on it should be read with."""

    @cached_property
    def labels(self) -> list[str]:
        """Those of the rows that have no options yet, if there are any such."""
        every = [example for rows in self.splits.values() for example in rows]
        return sorted({e.label for e in every if not e.options} or {e.label for e in every})

    @cached_property
    def field_names(self) -> set[str]:
        """The names of the structured fields that any of its rows has."""
        return {name for rows in self.splits.values() for e in rows for name in e.structured}


Load: TypeAlias = Callable[[str, Source, Collection[str]], Dataset]
"""Reads some splits of a source. The name is its folder under DECISIONTOOL_DATA."""


def find(name: str) -> tuple[str, Source, bool]:
    """Its short name, its source, and whether a recipe says where it is."""
    if name in registry.list_names("source"):
        return name, registry.load("source", name), True
    if (path := Path(name).expanduser()).suffix != ".toml" or not path.is_file():
        return name, Source(), False
    if "source" in read_toml(path):
        raise InputError(f"{name} is a mixture. Run `data prepare {name}`, and name its folder.")
    recipe = Recipe.read(path)
    if recipe.hub is None and recipe.folder is None:
        recipe = recipe.model_copy(update={"folder": str(path.parent.absolute())})
    return path.stem, Source(recipe), True


def load(
    name: str,
    on_event: OnEvent,
    mapped: Mapping[str, str] | None = None,
    encoding: str | None = None,
    unpacked: Path | None = None,
    log_fields: Mapping[str, str] | None = None,
) -> Dataset:
    """A known name, a recipe, a file, a folder, one under DECISIONTOOL_DATA, or a Hub id.

    Media that aren't files of their own are written to `unpacked`. `log_fields` gives the types of
    the columns that are structured fields, by name. It doesn't apply to a known data set.
    """
    loader = DatasetLoader(*find(name), on_event, encoding, unpacked, log_fields=log_fields or {})
    return loader.load(mapped or {})


@dataclass
class DatasetLoader:
    name: str
    source: Source
    known: bool
    on_event: OnEvent = ignore_event
    encoding: str | None = None
    unpacked: Path | None = None
    wanted: Collection[str] | None = None
    read: list[Path] = field(default_factory=list)
    log_fields: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def path(self) -> Path | None:
        found = locations.find_local_path(self.name, self.source.recipe, self.known)
        if found is not None:
            locations.verify_hashes(
                found if found.is_dir() else found.parent,
                self.source.recipe.sha256,
                "Fetch it again, or update the hash.",
            )
        return found

    @property
    def short_name(self) -> str:
        if self.known or self.path is None:
            return self.name
        return (
            "stdin" if self.name == files.STDIO_PATH else files.strip_suffixes(self.path.resolve())
        )

    def load(self, mapped: Mapping[str, str]) -> Dataset:
        source, recipe = self.source, self.source.recipe
        if not source.has_questions:
            raise InputError(f"{self.name} labels a channel only. Give it to --auxiliary.")
        if mapped and (source.compose or recipe.questions):
            raise InputError(f"{self.name} has a recipe for its columns, so it takes no --map.")
        notes = manifests.list_caveats({self.name: recipe.model_dump()})
        if source.compose is not None:
            return Dataset(self.name, source.compose(self._part), source, notes=notes)
        excluded: Mapping[str, Mapping[str, int]] = {}
        if recipe.questions:
            splits, excluded = self._converted()
        else:
            if self.path is not None and (prepared := manifests.read_verified(self.path)):
                notes, excluded = (
                    manifests.list_caveats(prepared["sources"]),
                    manifests.count_exclusions(prepared),
                )
            splits = self._plain(recipe.columns | dict(mapped))
        posed = any(isinstance(rows, ExplicitQuestionExamples) for rows in splits.values())
        chosen = choose_spellings(
            e.label for rows in splits.values() for e in rows if e.kind == "choice"
        )
        splits = {split: respell_labels(rows, chosen) for split, rows in splits.items() if rows}
        splits = _each_with_its_own_labels(splits)
        return Dataset(self.short_name, splits, source, excluded, self.read, posed, notes)

    def _part(self, name: str, source: Source, wanted: Collection[str]) -> Dataset:
        found = DatasetLoader(
            name, source, True, self.on_event, wanted=wanted, read=self.read
        ).load({})
        if missing := [split for split in wanted if split not in found.splits]:
            raise InputError(f"{self.name} needs the {missing[0]} split of {name}, which has none.")
        return found

    def _plain(self, mapped: Mapping[str, str]) -> dict[str, list[Example]]:
        columns = build_column_matcher(mapped, {} if self.known else self.log_fields)
        recipe = self.source.recipe

        def read(blocks: Iterable[Block], origin: str, split: str) -> list[Example]:
            return parse_examples(blocks, columns, origin, split, self.unpacked, self.on_event)

        found = self.read_splits(columns.expected_names, read)
        names = recipe.splits or {split: split for split in found}
        return {
            locations.normalise_split(names[s]): rows for s, rows in found.items() if s in names
        }

    def _converted(self) -> tuple[dict[str, list[Example]], Mapping[str, Counter[str]]]:
        converter = RecipeConverter(self.name, self.source.recipe, self.unpacked)
        if self.path is not None and self.source.reader is not None:
            for split, rows in groupby(self._reader_rows(self.path), key=lambda pair: pair[0]):
                converter.add((row for _, row in rows), split, str(self.path), self.path)
        else:
            for split, origin, own in self._tables():
                if isinstance(own, Path):
                    own = self._file_rows(own)
                converter.add(own, split, origin, Path(origin).parent)
        converter.finish(self.on_event)
        return converter.splits, converter.excluded

    def _file_rows(self, path: Path) -> Iterator[Row]:
        if not self.source.recipe.quoting and ".tsv" in path.suffixes:
            return locations.read_unquoted_tsv(path)
        named = list_recipe_columns(self.source.recipe)
        return files.read_rows(path, named, encoding=self.encoding, on_event=self.on_event)

    def _reader_rows(self, folder: Path) -> Iterator[tuple[str, Row]]:
        assert self.source.reader is not None
        layout = f"docs/research/data-recipes.md says which files {self.name} needs."
        number = 0
        try:
            for number, (split, row) in enumerate(self.source.reader(Raw(folder, self.read)), 1):
                yield locations.normalise_split(split), Row(number, row)
        except (ValueError, LookupError, TypeError, EOFError, OSError, TarError) as error:
            why = f"{type(error).__name__}: {shorten_error(error)}"
            raise InputError(f"{folder} isn't laid out as published ({why}). {layout}") from error
        if not number:
            raise InputError(f"{folder} has none of the published files. {layout}")

    def read_splits(
        self, expected: Collection[str], read: Callable[[Iterable[Block], str, str], T]
    ) -> dict[str, T]:
        """`read(blocks, origin, split)` for each split."""
        found = {}
        for split, origin, own in self._tables():
            if split in found:
                raise InputError(f"{self.name} has several files for the {split} split. Join them.")
            if not isinstance(own, Path):
                if (first := next(own, None)) is not None:
                    found[split] = read(group_into_blocks(chain([first], own)), origin, split)
                continue
            given: dict[str, Any] = {"encoding": self.encoding, "on_event": self.on_event}
            with files.open_input(own, expected, **given) as (reader, reading):
                found[split] = read(reader.blocks(reading), reading.origin, split)
        return found

    def _tables(self) -> Iterator[tuple[str, str, Path | Iterator[Row]]]:
        """Each one's split and origin, and its file or its rows."""
        if (path := self.path) is None:
            hub = locations.load_from_hub(self.name, self.source.recipe, self.on_event, self.wanted)
            yield from ((split, f"{self.name} ({split})", rows) for split, rows in hub)
            return
        own = self.name not in registry.list_names("source")
        tables = locations.find_split_files(path, self.source.recipe, own) if path.is_dir() else []
        if not path.is_dir() and class_folders.find_archive(path) is None:
            tables = [(SINGLE_SPLIT, path)]
        for split, file in tables:
            if self.wanted is None or split in self.wanted:
                self.read.append(file)
                yield split, str(file), file
        if tables:
            return
        if not (by_folder := class_folders.read_class_folders(path, self.unpacked)):
            raise InputError(
                f"{path} has no train.* or test.* file, and no folders of media. Add them, or "
                "name one file."
            )
        self.read += filter(None, [class_folders.find_archive(path)])
        yield from ((split, f"{path} ({split})", iter(rows)) for split, rows in by_folder.items())


def _each_with_its_own_labels(splits: dict[str, list[Example]]) -> dict[str, list[Example]]:
    """Where several choices list no options, one must not be offered another's labels."""
    open_ended = {(e.question, e.label) for rows in splits.values() for e in rows if not e.options}
    by_name = groupby(sorted(open_ended), key=lambda pair: pair[0])
    menus = {name: tuple(label for _, label in own) for name, own in by_name}
    if len(menus) < 2:
        return splits
    return {
        split: [e if e.options else replace(e, options=menus[e.question]) for e in rows]
        for split, rows in splits.items()
    }


def respell_labels(examples: list[Example], chosen: Mapping[str, str]) -> list[Example]:
    """With each label and option in the spelling that `chosen` gives for its folded name."""

    @cache
    def spell(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(chosen.get(normalise_name(name), name) for name in names)

    def changed(e: Example) -> Example:
        (label,), options = spell((e.label,)), e.options and spell(e.options)
        if e.suggestion is not None:
            e = replace(e, suggestion=spell((e.suggestion,))[0])
        if not options or len(set(options)) == len(options):
            return replace(e, label=label, options=options)
        # Two of its options have been merged.
        described = dict(zip(options, e.descriptions or [None] * len(options), strict=True))
        pairs = list(zip(options, e.soft or (), strict=False))
        soft = e.soft and tuple(sum(p for key, p in pairs if key == own) for own in described)
        texts = e.descriptions and tuple(described.values())
        return replace(e, label=label, options=tuple(described), descriptions=texts, soft=soft)

    return [changed(e) if e.kind == "choice" else e for e in examples]
