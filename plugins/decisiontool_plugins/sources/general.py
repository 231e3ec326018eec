"""`general`: the questions that teach a head to answer at all, and those that it never sees.

Training has CLINC150's intents and SST-5's sentiment, as choice, score and yes-or-no questions.
docs/research/studies.md lists the splits. Each data set stays under its owners' terms.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from decisiontool.data.datasets import sampling
from decisiontool.data.examples import Example
from decisiontool.data.recipe import Recipe
from decisiontool.data.sources import Dataset, Load, Source
from decisiontool.errors import InputError, join_names
from decisiontool_plugins.sources import bundled
from decisiontool_store.names import YES_NO

# With their own labels, since the questions are made here.
_SST5, _YELP = (Source(Recipe(hub=bundled.load_recipe(name).hub)) for name in ("sst5", "yelp"))

_OUT_OF_SCOPE = "oos"
_INTENTS_HELD_OUT = 20
_OPTIONS = (3, 10)
_GOLD_OFFERED = 0.8
_THREE_LEVELS = 0.3
_UNSEEN_RECORDS = 1000

_SENTIMENTS = ("very negative", "negative", "neutral", "positive", "very positive")
_STARS = ("1 star", "2 stars", "3 stars", "4 stars", "5 stars")

# For each unseen choice schema: its source, its question, and its yes-or-no question.
_UNSEEN = {
    "ag_news": (bundled.ag_news, "What is the topic of this news?", "Is the topic {}?"),
    "emotion": (bundled.emotion, "What does the writer feel?", "Does the writer feel {}?"),
    "banking77": (bundled.banking77, "What is the message about?", "Is the message about {}?"),
}


def _compose(load: Load) -> dict[str, list[Example]]:
    parts = ("train", "validation", "test")
    clinc, sst = load("clinc150", bundled.clinc150, parts), load("sst5", _SST5, parts)
    intents = [label for label in clinc.labels if label != _OUT_OF_SCOPE]
    if len(intents) < _INTENTS_HELD_OUT + _OPTIONS[1]:
        raise InputError(f"This copy of clinc150 has only {len(intents)} of its 150 intents.")
    chosen = _random("held out").permutation(len(intents))[:_INTENTS_HELD_OUT]
    unseen = [intents[i] for i in sorted(chosen)]
    seen = [intent for intent in intents if intent not in unseen]

    def intent_rows(split: str) -> list[Example]:
        # Out-of-scope rows are left out. They are a fifth of the test split, where they would make
        # `other` right so often that it fails the leak probe.
        rows = [example for example in clinc.splits[split] if example.label in seen]
        return list(_intents(rows, seen, _random(f"clinc150 {split}")))

    def sentiment_rows(split: str) -> list[Example]:
        return list(
            _sentiments(sst.splits[split], _levels(sst, _SENTIMENTS), _random(f"sst5 {split}"))
        )

    held_out = [e for split in parts for e in clinc.splits[split] if e.label in unseen]
    splits = {split: intent_rows(split) + sentiment_rows(split) for split in parts[:2]}
    splits["test"], splits["sst5"] = intent_rows("test"), sentiment_rows("test")
    splits["unseen_intents"] = list(_intents(held_out, unseen, _random("unseen intents")))
    for name, (source, *questions) in _UNSEEN.items():
        data = load(name, source, ["test"])
        rows = sampling.sample_records(data.splits["test"], _UNSEEN_RECORDS)
        count = sampling.resolve_option_count(None, data)
        splits[name] = list(_schema(name, rows, data.labels, count, *questions))
    yelp = load("yelp", _YELP, ["test"])
    reviews, stars = (
        sampling.sample_records(yelp.splits["test"], _UNSEEN_RECORDS),
        _levels(yelp, "12345"),
    )
    splits["yelp"] = [
        _score(replace(e, id=f"yelp-{e.id}"), "How many stars?", _STARS, stars[e.label])
        for e in reviews
    ]
    return splits


def _random(purpose: str) -> Generator:
    return np.random.default_rng(sampling.derive_split_seed(purpose))


def _intents(rows: Sequence[Example], intents: list[str], random: Generator) -> Iterator[Example]:
    for row in rows:
        row = replace(row, id=f"clinc150-{row.id}")
        others = [intent for intent in intents if intent != row.label]
        size = int(random.integers(_OPTIONS[0], _OPTIONS[1] + 1))
        names = [others[i] for i in random.choice(len(others), size - 1, replace=False)]
        offered = random.random() < _GOLD_OFFERED
        names = [row.label if offered else names[0], *names[1:], sampling.FILLER_OPTION]
        yield replace(
            row,
            question="intent",
            instructions="What is the message about?",
            options=tuple(names[i] for i in random.permutation(size)),
            label=row.label if offered else sampling.FILLER_OPTION,
        )
        yield _noul(row, "Is the message about {}?", others, random)


def _sentiments(
    rows: Sequence[Example], level_of: Mapping[str, int], random: Generator
) -> Iterator[Example]:
    for row in rows:
        row, level = replace(row, id=f"sst5-{row.id}"), level_of[row.label]
        side = 1 + (level > 2) - (level < 2)
        three = random.random() < _THREE_LEVELS
        levels = _SENTIMENTS[1:4] if three else _SENTIMENTS
        yield _score(row, "What is the sentiment?", levels, side if three else level)
        if side != 1:
            own, opposite = _SENTIMENTS[1 + side], _SENTIMENTS[3 - side]
            yield _noul(replace(row, label=own), "Is the sentiment {}?", [opposite], random)


def _schema(
    name: str,
    rows: Sequence[Example],
    labels: list[str],
    count: int | None,
    question: str,
    check: str,
) -> Iterator[Example]:
    random = _random(name)
    for row in sampling.assign_options(
        rows, labels, count, sampling.derive_split_seed(f"{name} options")
    ):
        assert row.options is not None
        options = tuple(row.options[i] for i in random.permutation(len(row.options)))
        row = replace(row, id=f"{name}-{row.id}")
        yield replace(row, question=name, instructions=question, options=options)
        # Drawn as often as they are gold, or asking about a common label would hint at a yes.
        others = [each.label for each in rows if each.label != row.label]
        yield _noul(row, check, others or [n for n in labels if n != row.label], random)


def _noul(row: Example, wording: str, others: Sequence[str], random: Generator) -> Example:
    """Half ask about gold, and half are negated, apart: the wording alone then says nothing."""
    about_gold, negated = (random.random(2) < 0.5).tolist()
    name = row.label if about_gold else others[int(random.integers(len(others)))]
    subject = "something other than " * negated + name.replace("_", " ")
    answer = YES_NO[about_gold != negated]
    return Example(row.id, row.state, answer, YES_NO, "check", "noul", wording.format(subject))


def _score(row: Example, question: str, levels: tuple[str, ...], level: int) -> Example:
    keys = tuple(map(str, range(len(levels))))
    return Example(row.id, row.state, keys[level], keys, "level", "score", question, levels)


def _levels(data: Dataset, names: Sequence[str]) -> dict[str, int]:
    """Copies of these data sets name the levels, or number them from 0 or from 1."""
    labels = data.labels
    if len(labels) == len(names) and all(label.isdecimal() for label in labels):
        return {label: level for level, label in enumerate(labels)}
    found = {x: i for x in labels for i, name in enumerate(names) if x.lower().startswith(name)}
    if other := [label for label in labels if label not in found]:
        raise InputError(
            f"{data.name} has the label {other[0]!r}, not one of: {join_names(names)}."
        )
    return found


GENERAL = Source(bundled.load_recipe("general"), compose=_compose)
