"""Builds `general`, a data set that teaches a head the question types and tests transfer.

Training uses CLINC150's intents and SST-5's sentiment, as choice, score and yes-or-no questions.
Other splits hold tasks that training never sees; docs/research/studies.md lists them. Each data set
remains under its owners' licence.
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
from decisiontool_runtime.names import YES_NO

# These skip the bundled recipes' questions and keep the raw labels, since the questions are built
# here.
_SST5, _YELP = (Source(Recipe(hub=bundled.load_recipe(name).hub)) for name in ("sst5", "yelp"))

_OUT_OF_SCOPE = "oos"
_INTENTS_HELD_OUT = 20
_OPTION_RANGE = (3, 10)
_GOLD_OFFERED_SHARE = 0.8
_THREE_LEVEL_SHARE = 0.3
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
    if len(intents) < _INTENTS_HELD_OUT + _OPTION_RANGE[1]:
        raise InputError(f"This copy of clinc150 has only {len(intents)} of its 150 intents.")
    chosen = _make_rng("held out").permutation(len(intents))[:_INTENTS_HELD_OUT]
    unseen = [intents[i] for i in sorted(chosen)]
    seen = [intent for intent in intents if intent not in unseen]

    def intent_rows(split: str) -> list[Example]:
        # Out-of-scope rows are left out. They are a fifth of the test split, and would make `other`
        # right so often that the split would fail the leak probe.
        rows = [example for example in clinc.splits[split] if example.label in seen]
        return list(_ask_intents(rows, seen, _make_rng(f"clinc150 {split}")))

    def sentiment_rows(split: str) -> list[Example]:
        levels = _map_levels(sst, _SENTIMENTS)
        return list(_ask_sentiments(sst.splits[split], levels, _make_rng(f"sst5 {split}")))

    held_out = [e for split in parts for e in clinc.splits[split] if e.label in unseen]
    splits = {split: intent_rows(split) + sentiment_rows(split) for split in parts[:2]}
    splits["test"], splits["sst5"] = intent_rows("test"), sentiment_rows("test")
    splits["unseen_intents"] = list(_ask_intents(held_out, unseen, _make_rng("unseen intents")))
    for name, (source, *questions) in _UNSEEN.items():
        data = load(name, source, ["test"])
        rows = sampling.sample_records(data.splits["test"], _UNSEEN_RECORDS)
        count = sampling.resolve_option_count(None, data)
        splits[name] = list(_ask_unseen_task(name, rows, data.labels, count, *questions))
    yelp = load("yelp", _YELP, ["test"])
    reviews = sampling.sample_records(yelp.splits["test"], _UNSEEN_RECORDS)
    stars = _map_levels(yelp, "12345")
    splits["yelp"] = [
        _make_score(replace(e, id=f"yelp-{e.id}"), "How many stars?", _STARS, stars[e.label])
        for e in reviews
    ]
    return splits


def _make_rng(purpose: str) -> Generator:
    return np.random.default_rng(sampling.derive_split_seed(purpose))


def _ask_intents(
    rows: Sequence[Example], intents: list[str], random: Generator
) -> Iterator[Example]:
    for row in rows:
        row = replace(row, id=f"clinc150-{row.id}")
        others = [intent for intent in intents if intent != row.label]
        size = int(random.integers(_OPTION_RANGE[0], _OPTION_RANGE[1] + 1))
        names = [others[i] for i in random.choice(len(others), size - 1, replace=False)]
        offered = random.random() < _GOLD_OFFERED_SHARE
        names = [row.label if offered else names[0], *names[1:], sampling.FILLER_OPTION]
        yield replace(
            row,
            question="intent",
            instructions="What is the message about?",
            options=tuple(names[i] for i in random.permutation(size)),
            label=row.label if offered else sampling.FILLER_OPTION,
        )
        yield _make_noul(row, "Is the message about {}?", others, random)


def _ask_sentiments(
    rows: Sequence[Example], label_levels: Mapping[str, int], random: Generator
) -> Iterator[Example]:
    for row in rows:
        row, level = replace(row, id=f"sst5-{row.id}"), label_levels[row.label]
        side = 1 + (level > 2) - (level < 2)
        three = random.random() < _THREE_LEVEL_SHARE
        levels = _SENTIMENTS[1:4] if three else _SENTIMENTS
        yield _make_score(row, "What is the sentiment?", levels, side if three else level)
        if side != 1:
            sentiment, opposite = _SENTIMENTS[1 + side], _SENTIMENTS[3 - side]
            yield _make_noul(
                replace(row, label=sentiment), "Is the sentiment {}?", [opposite], random
            )


def _ask_unseen_task(
    name: str,
    rows: Sequence[Example],
    labels: list[str],
    count: int | None,
    question: str,
    check: str,
) -> Iterator[Example]:
    random = _make_rng(name)
    seed = sampling.derive_split_seed(f"{name} options")
    for row in sampling.assign_options(rows, labels, count, seed):
        assert row.options is not None
        options = tuple(row.options[i] for i in random.permutation(len(row.options)))
        row = replace(row, id=f"{name}-{row.id}")
        yield replace(row, question=name, instructions=question, options=options)
        # Wrong labels are drawn as often as they are gold. Otherwise a question about a common
        # label would hint at a yes.
        others = [e.label for e in rows if e.label != row.label]
        yield _make_noul(row, check, others or [n for n in labels if n != row.label], random)


def _make_noul(row: Example, wording: str, others: Sequence[str], random: Generator) -> Example:
    """Return a yes-or-no question whose wording doesn't reveal its answer.

    Half of the questions ask about the gold label, and independently half are negated.
    """
    about_gold, negated = (random.random(2) < 0.5).tolist()
    name = row.label if about_gold else others[int(random.integers(len(others)))]
    subject = ("something other than " if negated else "") + name.replace("_", " ")
    answer = YES_NO[about_gold != negated]
    return Example(row.id, row.state, answer, YES_NO, "check", "noul", wording.format(subject))


def _make_score(row: Example, question: str, levels: tuple[str, ...], level: int) -> Example:
    keys = tuple(map(str, range(len(levels))))
    return Example(row.id, row.state, keys[level], keys, "level", "score", question, levels)


def _map_levels(data: Dataset, names: Sequence[str]) -> dict[str, int]:
    """Map each label to its level. A copy may name the levels, or number them from 0 or 1."""
    labels = data.labels
    if len(labels) == len(names) and all(label.isdecimal() for label in labels):
        return {label: level for level, label in enumerate(labels)}
    levels = {x: i for x in labels for i, name in enumerate(names) if x.lower().startswith(name)}
    if other := [label for label in labels if label not in levels]:
        raise InputError(
            f"{data.name} has the label {other[0]!r}, not one of: {join_names(names)}."
        )
    return levels


GENERAL = Source(bundled.load_recipe("general"), compose=_compose)
