"""Turning a labelled data set into the questions that a head is asked."""

import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.datasets.near_duplicates import find_components, fingerprint
from decisiontool.data.examples import Example
from decisiontool.data.media_files import identify_file
from decisiontool.data.sources import Dataset
from decisiontool.errors import InputError, join_names
from decisiontool.events import Caution, Note, OnEvent
from decisiontool.schema.media import list_media_files, list_media_keys
from decisiontool.schema.records import as_text
from decisiontool_store.names import match_name, normalise_name

FILLER_OPTION = "other"
"""Offered in every sampled question, as published, and never right."""

_TEST_SHARE = 0.2


def resolve_option_count(options: int | str | None, dataset: Dataset) -> int | None:
    """How many options each question offers, from `--options`. None offers every label."""
    if options is None:
        options = dataset.source.recipe.options or "all"
    if options == "all":
        return None
    if not str(options).isdecimal() or int(options) < 3:
        raise InputError(f"--options is {options!r}, but must be `all` or a number from 3 up.")
    return int(options) if int(options) < len(dataset.labels) else None


def assign_options(
    examples: Sequence[Example], labels: Sequence[str], count: int | None, seed: Sequence[int]
) -> list[Example]:
    """Give options to each example that has none.

    With a `count`, they are its label, others drawn uniformly, and FILLER, in a random order.
    """
    generator = np.random.default_rng(seed)
    every = tuple(labels)
    filler = [] if FILLER_OPTION in map(normalise_name, labels) else [FILLER_OPTION]
    place = {label: i for i, label in enumerate(labels)}

    def options_for(label: str) -> tuple[str, ...]:
        if count is None:
            return every
        drawn = generator.choice(len(labels) - 1, count - 1 - len(filler), replace=False)
        names = [label, *(labels[i + (i >= place[label])] for i in drawn), *filler]
        return tuple(names[i] for i in generator.permutation(count))

    def offered(e: Example) -> Example:
        options = options_for(e.label)
        try:
            pick = e.suggestion and match_name(e.suggestion, every, "suggestion")
        except ValueError as error:
            raise InputError(
                f"Record {e.id!r}: the suggestion {error}. Mend it, list the options with "
                "--options, or ignore the column with --map suggestion=."
            ) from None
        # A sample of the options may leave the suggested one out.
        return replace(e, options=options, suggestion=pick if pick in options else None)

    return [e if e.options else offered(e) for e in examples]


def derive_split_seed(split: str) -> list[int]:
    """A held-out split is posed the same way in every log, so that their heads can be paired."""
    return [zlib.crc32(split.encode())]


def list_leakage_keys(record: Sequence[Example]) -> list[str]:
    """What no two splits may share: its state, any media file, and its groups."""
    state = record[0].state
    files = (f"file/{identify_file(file)}" for _, file in list_media_files(state))
    return [
        fingerprint(state, record[0].structured),
        *files,
        *(f"group/{name}" for name in record[0].groups),
    ]


def fingerprint_questions(record: Sequence[Example]) -> Hashable:
    """A state is a repeat only where it is asked the same."""
    return frozenset((e.question, as_text(e.instructions), e.item, _menu(e)) for e in record)


def _menu(example: Example) -> Hashable:
    if example.item or not example.options:
        return None
    wordings = map(as_text, example.descriptions or [None] * len(example.options))
    return hash(frozenset(zip(example.options, wordings, strict=True)))


@dataclass(frozen=True)
class DatasetSplits:
    train: list[Example]
    """With no repeats, and no text that a held-out split has."""
    held_out: dict[str, list[Example]]
    repeats: int
    overlaps: int


def split_dataset(
    dataset: Dataset, on_event: OnEvent, needed: str = "test", share: float = _TEST_SHARE
) -> DatasetSplits:
    """If the data set lacks the `needed` split, a `share` of its training records becomes one."""
    held_out = dict(dataset.splits)
    rows = held_out.pop("train", None) or held_out.pop(SINGLE_SPLIT, None)
    if rows is None:
        raise InputError(
            f"{dataset.name} has no train split. It has: {join_names(held_out)}. "
            "A mixture with `resplit = true` can divide it; see docs/research/data-recipes.md."
        )
    records, others = (
        group_by_record(rows),
        [r for own in held_out.values() for r in group_by_record(own)],
    )
    keys = list(map(list_leakage_keys, others + records))
    first: dict[Hashable, tuple[int, list[Example]]] = {}
    groups = find_components(keys)[len(others) :]
    for record, own, group in zip(records, keys[len(others) :], groups, strict=True):
        first.setdefault((own[0], fingerprint_questions(record)), (group, record))
    kept = [(group, record) for group, record in first.values() if group >= len(others)]
    repeats, overlaps = len(records) - len(first), len(first) - len(kept)
    free, chosen = list(dict.fromkeys(group for group, _ in kept)), set()
    if needed not in held_out and (size := int(len(free) * share)):
        drawn = np.random.default_rng(derive_split_seed(needed)).choice(len(free), size, False)
        chosen = {free[i] for i in drawn}
        held_out[needed] = [e for group, record in kept if group in chosen for e in record]
        aside = len(group_by_record(held_out[needed]))
        on_event(
            Note(f"{dataset.name} has no {needed} split, so {aside:,} rows are set aside as one.")
        )
    train = [example for group, record in kept if group not in chosen for example in record]
    return DatasetSplits(train, held_out, repeats, overlaps)


def _refuse_overlaps(dataset: Dataset) -> None:
    homes: dict[str, tuple[str, str]] = {}
    for split, rows in dataset.splits.items():
        for record in group_by_record(rows):
            own, (state, *others) = record[0].id, list_leakage_keys(record)
            for what, key in (("id", own), ("state", state), *(("group", k) for k in others)):
                home, earlier = homes.setdefault(f"{what}/{key}", (split, own))
                if home != split:
                    what = "media file" if key.startswith("file/") else what
                    raise InputError(
                        f"{dataset.name}: record {own!r} of {split} has the same {what} as record "
                        f"{earlier!r} of {home}. Splits must share none. Remove one, or let "
                        "`data prepare` divide the rows."
                    )


def check_and_split(
    dataset: Dataset, on_event: OnEvent, needed: str = "test", share: float = _TEST_SHARE
) -> DatasetSplits:
    """The partition of a data set that has something to learn."""
    labels, every = dataset.labels, [e for rows in dataset.splits.values() for e in rows]
    if len(labels) < 2 and not any(e.soft for e in every):
        raise InputError(f"{dataset.name} has only the label {labels[0]!r}, so nothing to decide.")
    numbered = all(label.lstrip("-").isdecimal() for label in labels)
    if numbered and not all(e.descriptions or list_media_keys(e.state) for e in every):
        on_event(
            Caution(
                "The labels are numbers, so a head starts at chance. Names work better.",
                "numeric_labels",
            )
        )
    if dataset.posed:
        _refuse_overlaps(dataset)
    parts = split_dataset(dataset, on_event, needed, share)
    if not parts.train:
        raise InputError(f"Every training text of {dataset.name} is in a held-out split too.")
    return parts


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


_Row = TypeVar("_Row", bound=_HasId)


def group_by_record(rows: Iterable[_Row]) -> list[list[_Row]]:
    """Rows that share an id, together."""
    records: dict[str, list[_Row]] = {}
    for row in rows:
        records.setdefault(row.id, []).append(row)
    return list(records.values())


def shuffle_records(rows: Sequence[_Row], generator: np.random.Generator) -> list[_Row]:
    records = group_by_record(rows)
    return [row for i in generator.permutation(len(records)) for row in records[i]]


def sample_records(rows: Sequence[_Row], size: int | None) -> list[_Row]:
    """The same `size` records every time, in their own order. A larger sample holds a smaller."""
    records = group_by_record(rows)
    return [row for i in sample_indices(len(records), size) for row in records[i]]


def sample_indices(count: int, size: int | None) -> list[int]:
    if size is not None and size < 1:
        raise InputError(f"--sample is {size}, but must be at least 1.")
    return sorted(
        np.random.default_rng(derive_split_seed("sample")).permutation(count)[:size].tolist()
    )
