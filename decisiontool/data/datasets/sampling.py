"""Splits a labelled data set, samples its records, and chooses the options of its questions."""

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
from decisiontool.errors import InputError, check_positive, join_names
from decisiontool.events import Caution, Note, OnEvent
from decisiontool_runtime.names import match_name, normalise_name
from decisiontool_runtime.schema.media import list_media_files, list_media_keys
from decisiontool_runtime.schema.records import as_text

FILLER_OPTION = "other"
"""An option that is never right. Every sampled question offers it, as in the published setup."""

_TEST_SHARE = 0.2


def resolve_option_count(options: int | str | None, dataset: Dataset) -> int | None:
    """Return how many options each question offers, given `--options`, or None for every label."""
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

    With a `count`, the options are the example's label, other labels drawn uniformly, and
    FILLER_OPTION, in a random order. Otherwise they are all the labels.
    """
    generator = np.random.default_rng(seed)
    all_labels = tuple(labels)
    filler = [] if FILLER_OPTION in map(normalise_name, labels) else [FILLER_OPTION]
    index = {label: i for i, label in enumerate(labels)}

    def draw_options(label: str) -> tuple[str, ...]:
        if count is None:
            return all_labels
        drawn = generator.choice(len(labels) - 1, count - 1 - len(filler), replace=False)
        names = [label, *(labels[i + (i >= index[label])] for i in drawn), *filler]
        return tuple(names[i] for i in generator.permutation(count))

    def add_options(e: Example) -> Example:
        options = draw_options(e.label)
        try:
            pick = e.suggestion and match_name(e.suggestion, all_labels, "suggestion")
        except ValueError as error:
            raise InputError(
                f"Record {e.id!r}: the suggestion {error}. Correct it, list the options with "
                "--options, or ignore the column with --map suggestion=."
            ) from None
        # A sample of the options may leave the suggested one out.
        return replace(e, options=options, suggestion=pick if pick in options else None)

    return [e if e.options else add_options(e) for e in examples]


def derive_split_seed(split: str) -> list[int]:
    """Return a split's seed.

    It is the same in every log, so that their heads get the same questions.
    """
    return [zlib.crc32(split.encode())]


def list_leakage_keys(record: Sequence[Example]) -> list[str]:
    """Return the keys that no two splits may share: a record's state, media files and groups."""
    state = record[0].state
    files = (f"file/{identify_file(file)}" for _, file in list_media_files(state))
    groups = (f"group/{name}" for name in record[0].groups)
    return [fingerprint(state, record[0].structured), *files, *groups]


def fingerprint_questions(record: Sequence[Example]) -> Hashable:
    """Return a key for a record's questions. A state is a repeat only if this key matches too."""
    return frozenset((e.question, as_text(e.instructions), e.item, _hash_offer(e)) for e in record)


def _hash_offer(example: Example) -> Hashable:
    if example.item or not example.options:
        return None
    wordings = map(as_text, example.descriptions or [None] * len(example.options))
    return hash(frozenset(zip(example.options, wordings, strict=True)))


@dataclass(frozen=True)
class DatasetSplits:
    train: list[Example]
    """The training examples, without repeats and without any text that a held-out split has."""
    held_out: dict[str, list[Example]]
    repeats: int
    overlaps: int


def split_dataset(
    dataset: Dataset, on_event: OnEvent, needed: str = "test", share: float = _TEST_SHARE
) -> DatasetSplits:
    """Separate the training and held-out examples, dropping repeats and overlaps from training.

    If the data set lacks the `needed` split, a `share` of its training groups becomes that split.
    """
    held_out = dict(dataset.splits)
    rows = held_out.pop("train", None) or held_out.pop(SINGLE_SPLIT, None)
    if rows is None:
        raise InputError(
            f"{dataset.name} has no train split. It has: {join_names(held_out)}. "
            "A mixture with `resplit = true` can divide it; see docs/research/data-recipes.md."
        )
    records = group_by_record(rows)
    others = [record for split in held_out.values() for record in group_by_record(split)]
    keys = list(map(list_leakage_keys, others + records))
    first: dict[Hashable, tuple[int, list[Example]]] = {}
    groups = find_components(keys)[len(others) :]
    for record, record_keys, group in zip(records, keys[len(others) :], groups, strict=True):
        first.setdefault((record_keys[0], fingerprint_questions(record)), (group, record))
    clean = [(group, record) for group, record in first.values() if group >= len(others)]
    repeats, overlaps = len(records) - len(first), len(first) - len(clean)
    candidates, chosen = list(dict.fromkeys(group for group, _ in clean)), set()
    if needed not in held_out and (size := int(len(candidates) * share)):
        generator = np.random.default_rng(derive_split_seed(needed))
        drawn = generator.choice(len(candidates), size, replace=False)
        chosen = {candidates[i] for i in drawn}
        held_out[needed] = [e for group, record in clean if group in chosen for e in record]
        count = len(group_by_record(held_out[needed]))
        message = f"{dataset.name} has no {needed} split, so {count:,} rows are set aside as one."
        on_event(Note(message))
    train = [example for group, record in clean if group not in chosen for example in record]
    return DatasetSplits(train, held_out, repeats, overlaps)


def _refuse_overlaps(dataset: Dataset) -> None:
    first_seen: dict[str, tuple[str, str]] = {}
    for split, rows in dataset.splits.items():
        for record in group_by_record(rows):
            record_id, (state, *others) = record[0].id, list_leakage_keys(record)
            for kind, key in (("id", record_id), ("state", state), *(("group", k) for k in others)):
                first_split, earlier = first_seen.setdefault(f"{kind}/{key}", (split, record_id))
                if first_split != split:
                    kind = "media file" if key.startswith("file/") else kind
                    raise InputError(
                        f"{dataset.name}: record {record_id!r} of {split} has the same {kind} as "
                        f"record {earlier!r} of {first_split}. Splits mustn't overlap. Remove one, "
                        "or let `data prepare` divide the rows."
                    )


def check_and_split(
    dataset: Dataset, on_event: OnEvent, needed: str = "test", share: float = _TEST_SHARE
) -> DatasetSplits:
    """Return `split_dataset` of a data set, after checking that there is something to learn."""
    labels, examples = dataset.labels, [e for rows in dataset.splits.values() for e in rows]
    if len(labels) < 2 and not any(e.soft for e in examples):
        raise InputError(
            f"{dataset.name} has only the label {labels[0]!r}, so there is nothing to decide."
        )
    numbered = all(label.lstrip("-").isdecimal() for label in labels)
    if numbered and not all(e.descriptions or list_media_keys(e.state) for e in examples):
        message = "The labels are numbers, so a head starts at chance. Names work better."
        on_event(Caution(message, "numeric_labels"))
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
    """Group the rows that share an id, in order of first appearance."""
    records: dict[str, list[_Row]] = {}
    for row in rows:
        records.setdefault(row.id, []).append(row)
    return list(records.values())


def shuffle_records(rows: Sequence[_Row], generator: np.random.Generator) -> list[_Row]:
    records = group_by_record(rows)
    return [row for i in generator.permutation(len(records)) for row in records[i]]


def sample_records(rows: Sequence[_Row], size: int | None) -> list[_Row]:
    """Return a fixed sample of `size` records, in their original order.

    A larger sample contains every smaller one.
    """
    records = group_by_record(rows)
    return [row for i in sample_indices(len(records), size) for row in records[i]]


def sample_indices(count: int, size: int | None) -> list[int]:
    check_positive("--sample", size)
    order = np.random.default_rng(derive_split_seed("sample")).permutation(count)
    return sorted(order[:size].tolist())
