"""Loads the labels of an auxiliary channel, from a known data set or from CHANNEL=FILE."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from decisiontool import registry
from decisiontool.data.columns import ColumnMatcher
from decisiontool.data.datasets.loader import DatasetLoader
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.datasets.near_duplicates import fingerprint
from decisiontool.data.formats import Block
from decisiontool.data.sources import ChannelSource, Source
from decisiontool.data.state_columns import STATE_COLUMNS
from decisiontool.data.table import InputTable
from decisiontool.errors import InputError, join_names
from decisiontool.events import OnEvent
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.parsing import cells
from decisiontool_runtime.schema import claims

_LabelledTexts = list[tuple[str, Mapping[str, bool]]]

_HOLD_OUT_ONE_IN = 5


@dataclass(frozen=True)
class ChannelDataset:
    name: str
    splits: dict[str, ChannelRows]

    @property
    def training_rows(self) -> ChannelRows:
        """The rows to train on. If there is no other split, a fifth is held out for validation."""
        rows = self.splits.get("train") or self.splits.get(SINGLE_SPLIT)
        if rows is None:
            raise InputError(f"{self.name} has no train split. It has: {join_names(self.splits)}.")
        held_out = {fingerprint(t) for r in self.splits.values() if r is not rows for t in r.texts}
        keys = list(map(fingerprint, rows.texts))
        if not held_out:
            held_out = {key for key in keys if zlib.crc32(key.encode()) % _HOLD_OUT_ONE_IN == 0}
        if held_out.issuperset(keys):
            raise InputError(f"{self.name} has too few labelled texts to train on. Add more.")
        return filter_channel_rows(rows, [key not in held_out for key in keys])


def filter_channel_rows(rows: ChannelRows, mask: Sequence[bool]) -> ChannelRows:
    texts, known = list(compress(rows.texts, mask)), list(compress(rows.known, mask))
    return ChannelRows(rows.name, rows.labels, texts, known)


def merge_channel_rows(parts: Iterable[ChannelRows]) -> list[ChannelRows]:
    """Return one ChannelRows for each channel, joining the parts that share a name."""
    merged: dict[str, ChannelRows] = {}
    for part in parts:
        old = merged.get(part.name, ChannelRows(part.name, (), [], []))
        labels = tuple(dict.fromkeys(old.labels + part.labels))
        texts, known = old.texts + part.texts, old.known + part.known
        merged[part.name] = ChannelRows(part.name, labels, texts, known)
    return list(merged.values())


def parse_auxiliary_flag(value: str) -> tuple[str | None, str]:
    """Split an `--auxiliary` value into its channel, or None, and its data set."""
    match = re.fullmatch(r"([\w-]+)=(.+)", value)
    return (match[1].lower(), match[2]) if match else (None, value)


def load(value: str, on_event: OnEvent) -> ChannelDataset:
    """Load the data set that an `--auxiliary` value names."""
    channel, name = parse_auxiliary_flag(value)
    known = name in registry.list_names("source")
    source: Source = registry.load("source", name) if known else Source()
    spec = source.channel
    if (channel := channel or (spec.name if spec else None)) is None or (known and spec is None):
        names = join_names(n for n, s in registry.load_all("source").items() if s.channel)
        raise InputError(
            f"--auxiliary takes CHANNEL=FILE, as in emotion=tone.csv, or one of: {names}."
        )
    key = normalise_name(channel)
    usual = {"state": STATE_COLUMNS, "labels": (key, f"{key}s", "labels", "label")}
    columns = ColumnMatcher({column: (column,) for column in spec.columns} if spec else usual, {})
    columns.has_map_flag = False

    def read(blocks: Iterable[Block], origin: str, split: str) -> _LabelledTexts:
        table = InputTable(blocks, columns, spec.columns if spec else usual, origin)
        rows = _parse_source_rows(table, spec) if spec else _parse_file_rows(table)
        table.raise_on_problems("Fix or remove them.")
        return rows

    loader = DatasetLoader(name, source, known, on_event)
    splits, name = loader.read_splits(columns.expected_names, read), loader.short_name
    seen = {label for rows in splits.values() for _, known_labels in rows for label in known_labels}
    if not (labels := spec.labels if spec else tuple(sorted(seen))):
        raise InputError(f"No row of {name} has a label for the channel {channel}.")
    by_split = {
        split: ChannelRows(channel, labels, [row[0] for row in rows], [row[1] for row in rows])
        for split, rows in splits.items()
        if rows
    }
    return ChannelDataset(name, by_split)


def _parse_text(cell: Any) -> str:
    return claims.split_claim_state(cells.parse_state(cell))[0]


def _parse_source_rows(table: InputTable, source: ChannelSource) -> _LabelledTexts:
    texts: _LabelledTexts = []
    for position, row in enumerate(zip(*map(table.cells, source.columns), strict=True)):
        try:
            text, known = source.read(dict(zip(source.columns, row, strict=True)))
            texts.append((_parse_text(text), known))
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            table.reject(position, None, f"it doesn't have this data set's layout ({error})")
    return texts


def _parse_file_rows(table: InputTable) -> _LabelledTexts:
    """Parse a user's file.

    A list names every label that applies, so all others are false. An object covers only its own
    keys.
    """
    texts = table.parse_field("state", _parse_text)
    known = table.parse_field("labels", _parse_labels)
    all_labels = {label for labels in known for label in labels or ()}
    rows = (
        (text, labels if isinstance(labels, dict) else {n: n in labels for n in all_labels})
        for text, labels in zip(texts, known, strict=True)
        if labels is not None
    )
    return [(text, known) for text, known in rows if known]


def _parse_labels(cell: Any) -> frozenset[str] | dict[str, bool] | None:
    if cells.is_blank(cell):
        return None
    if isinstance(value := cells.parse_nested(cell), dict):
        if any(applies not in (True, False, None) for applies in value.values()):
            raise ValueError("each label in it must be true or false")
        return {
            normalise_name(cells.parse_name(k)): bool(v) for k, v in value.items() if v is not None
        }
    return frozenset(() if value == [] else map(normalise_name, cells.parse_options(value) or ()))
