"""Turning a labelled data set into the questions that a head is asked."""

import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.data.labelled import Example
from decisiontool.data.sources import WHOLE_FILE, Dataset
from decisiontool.errors import InputError, listed
from decisiontool.events import Note, OnEvent
from decisiontool.schema.records import as_text
from decisiontool_store.names import fold

FILLER = "other"
"""Offered in every sampled question, as published, and never right."""

_TEST_SHARE = 0.2


def option_count(options: int | str | None, dataset: Dataset) -> int | None:
    """How many options each question offers, from `--options`. None offers every label."""
    if options is None:
        options = dataset.source.options or "all"
    if options == "all":
        return None
    if not str(options).isdecimal() or int(options) < 3:
        raise InputError(f"--options is {options!r}, but must be `all` or a number from 3 up.")
    return int(options) if int(options) < len(dataset.labels) else None


def offer(
    examples: Sequence[Example], labels: Sequence[str], count: int | None, seed: Sequence[int]
) -> list[Example]:
    """Give options to each example that has none.

    With a `count`, they are its label, others drawn uniformly, and FILLER, in a random order.
    """
    generator = np.random.default_rng(seed)
    every = tuple(labels)
    filler = [] if FILLER in map(fold, labels) else [FILLER]
    place = {label: i for i, label in enumerate(labels)}

    def options_for(label: str) -> tuple[str, ...]:
        if count is None:
            return every
        drawn = generator.choice(len(labels) - 1, count - 1 - len(filler), replace=False)
        names = [label, *(labels[i + (i >= place[label])] for i in drawn), *filler]
        return tuple(names[i] for i in generator.permutation(count))

    return [e if e.options else replace(e, options=options_for(e.label)) for e in examples]


def split_seed(split: str) -> list[int]:
    """A held-out split is posed the same way in every log, so that their heads can be paired."""
    return [zlib.crc32(split.encode())]


def fingerprint(example: Example) -> str:
    """Equal for texts that differ only in case, punctuation, currency signs and spacing."""
    text = as_text(example.state)
    # By category, since a regular expression's \W would also drop emoji and Indic vowel signs.
    kept = (" " if unicodedata.category(c).startswith(("P", "Sc")) else c for c in text.casefold())
    return " ".join("".join(kept).split()) or text


@dataclass(frozen=True)
class Partition:
    train: list[Example]
    """With no repeats, and no text that a held-out split has."""
    held_out: dict[str, list[Example]]
    repeats: int
    overlaps: int


def partition(dataset: Dataset, on_event: OnEvent) -> Partition:
    held_out = dict(dataset.splits)
    rows = held_out.pop("train", None) or held_out.pop(WHOLE_FILE, None)
    if rows is None:
        raise InputError(
            f"{dataset.name} has no train split to log. It has: {listed(held_out)}. "
            "Name one of its files instead."
        )
    first: dict[str, Example] = {}
    for example in rows:
        first.setdefault(fingerprint(example), example)
    distinct = list(first.values())
    if "test" not in held_out and (size := int(len(distinct) * _TEST_SHARE)):
        chosen = np.random.default_rng(split_seed("test")).choice(len(distinct), size, False)
        held_out["test"] = [distinct[i] for i in sorted(chosen)]
        for example in held_out["test"]:
            del first[fingerprint(example)]
        on_event(Note(f"{dataset.name} has no test split, so {size:,} rows are set aside as one."))
    seen = {fingerprint(example) for split in held_out.values() for example in split}
    train = [example for key, example in first.items() if key not in seen]
    return Partition(train, held_out, len(rows) - len(distinct), len(first) - len(train))
