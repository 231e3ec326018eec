"""Reading the labels of an auxiliary channel: a known data set, or CHANNEL=FILE."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool import registry
from decisiontool.data import cells, sources
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.datasets.near_duplicates import fingerprint
from decisiontool.data.formats import Block
from decisiontool.data.sources import ChannelSource, Source
from decisiontool.data.state_columns import STATE_COLUMNS
from decisiontool.data.table import InputTable
from decisiontool.errors import InputError, join_names
from decisiontool.events import OnEvent
from decisiontool.schema import claims
from decisiontool.schema.channels import ChannelRows
from decisiontool_store.names import normalise_name

_LabelledTexts = list[tuple[str, Mapping[str, bool]]]

_ONE_HELD_OUT_IN = 5


@dataclass(frozen=True)
class ChannelDataset:
    name: str
    splits: dict[str, ChannelRows]

    @property
    def training_rows(self) -> ChannelRows:
        """Where the data has no other split, a fifth of its texts is kept back to validate on."""
        rows = self.splits.get("train") or self.splits.get(SINGLE_SPLIT)
        if rows is None:
            raise InputError(f"{self.name} has no train split. It has: {join_names(self.splits)}.")
        held = {fingerprint(t) for r in self.splits.values() if r is not rows for t in r.texts}
        keys = list(map(fingerprint, rows.texts))
        if not held:
            held = {key for key in keys if zlib.crc32(key.encode()) % _ONE_HELD_OUT_IN == 0}
        if held.issuperset(keys):
            raise InputError(f"{self.name} has too few labelled texts to train on. Add more.")
        return filter_channel_rows(rows, [key not in held for key in keys])


def filter_channel_rows(rows: ChannelRows, wanted: Sequence[bool]) -> ChannelRows:
    places = [place for place, keep in enumerate(wanted) if keep]
    texts, known = [rows.texts[i] for i in places], [rows.known[i] for i in places]
    return ChannelRows(rows.name, rows.labels, texts, known)


def merge_channel_rows(parts: Iterable[ChannelRows]) -> list[ChannelRows]:
    """One for each channel."""
    found: dict[str, ChannelRows] = {}
    for part in parts:
        old = found.get(part.name, ChannelRows(part.name, (), [], []))
        labels = tuple(dict.fromkeys(old.labels + part.labels))
        found[old.name] = ChannelRows(
            old.name, labels, old.texts + part.texts, old.known + part.known
        )
    return list(found.values())


def parse_auxiliary_flag(given: str) -> tuple[str | None, str]:
    """The channel, if one is named, and the data."""
    found = re.fullmatch(r"([\w-]+)=(.+)", given)
    return (found[1].lower(), found[2]) if found else (None, given)


def load(given: str, on_event: OnEvent) -> ChannelDataset:
    channel, name = parse_auxiliary_flag(given)
    known = name in registry.list_names("source")
    source: Source = registry.load("source", name) if known else Source()
    own = source.channel
    if (channel := channel or (own.name if own else None)) is None or (known and own is None):
        bundled = [n for n, each in registry.load_all("source").items() if each.channel]
        raise InputError(
            f"--auxiliary takes CHANNEL=FILE, as in emotion=tone.csv, or one of: {join_names(bundled)}."
        )
    usual = {
        "state": STATE_COLUMNS,
        "labels": (normalise_name(channel), f"{normalise_name(channel)}s", "labels", "label"),
    }
    columns = ColumnMatcher({column: (column,) for column in own.columns} if own else usual, {})
    columns.has_map_flag = False

    def read(blocks: Iterable[Block], origin: str, split: str) -> _LabelledTexts:
        table = InputTable(blocks, columns, own.columns if own else usual, origin)
        rows = _of_source(table, own) if own else _of_file(table)
        table.raise_on_problems("Fix or remove them.")
        return rows

    loader = sources.DatasetLoader(name, source, known, on_event)
    splits, name = loader.read_splits(columns.expected_names, read), loader.short_name
    labels = (
        own.labels if own else tuple(sorted({k for r in splits.values() for _, x in r for k in x}))
    )
    if not labels:
        raise InputError(f"No row of {name} has a label for the channel {channel}.")
    return ChannelDataset(
        name,
        {
            split: ChannelRows(channel, labels, [text for text, _ in rows], [x for _, x in rows])
            for split, rows in splits.items()
            if rows
        },
    )


def _text(cell: Any) -> str:
    return claims.split_claim_state(cells.parse_state(cell))[0]


def _of_source(table: InputTable, source: ChannelSource) -> _LabelledTexts:
    found: _LabelledTexts = []
    for position, row in enumerate(zip(*map(table.cells, source.columns), strict=True)):
        try:
            text, known = source.read(dict(zip(source.columns, row, strict=True)))
            found.append((_text(text), known))
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            table.reject(position, None, f"it isn't laid out as this data set's rows are ({error})")
    return found


def _of_file(table: InputTable) -> _LabelledTexts:
    """A list names all the labels that apply. An object speaks only for its own keys."""
    texts, given = table.parse_field("state", _text), table.parse_field("labels", _labels_of)
    every = {label for labels in given for label in labels or ()}
    rows = (
        (text, labels if isinstance(labels, dict) else {name: name in labels for name in every})
        for text, labels in zip(texts, given, strict=True)
        if labels is not None
    )
    return [(text, known) for text, known in rows if known]


def _labels_of(cell: Any) -> frozenset[str] | dict[str, bool] | None:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return None
    if isinstance(value := cells.parse_nested(cell), dict):
        if any(each not in (True, False, None) for each in value.values()):
            raise ValueError("each label in it must be true or false")
        return {
            normalise_name(cells.parse_name(k)): bool(v) for k, v in value.items() if v is not None
        }
    return frozenset(() if value == [] else map(normalise_name, cells.parse_options(value) or ()))
