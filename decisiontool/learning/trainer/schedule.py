"""How long to train, on which batches, at what rate, and when to look at held-out rows."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from decisiontool.profiles import TrainSettings
from decisiontool.stats.scores import Ints

# Batches are cut from pools sorted by length. Larger pools pad less, and are less random.
_BATCHES_PER_POOL = 16


def step_budget(records: int, settings: TrainSettings) -> int:
    """By default max(200, ceil(10 n / 32)), as published."""
    by_epochs = math.ceil(settings.epochs * records / settings.batch_size)
    return settings.steps or max(settings.min_steps, by_epochs)


def checkpoint_steps(steps: int, settings: TrainSettings) -> set[int]:
    """Every `check_every` steps and the last, never step 0.

    Steps and held-out rows both grow with the log, so without the cap on checks the cost of
    selection would grow with its square.
    """
    every = settings.check_every * math.ceil(steps / (settings.check_every * settings.max_checks))
    return {*range(every, steps, every), steps}


def warmup_steps(steps: int, settings: TrainSettings) -> int:
    share = settings.warmup_share
    return settings.warmup_steps if share is None else round(share * steps)


def learning_rate_factor(done: int, steps: int, warmup: int, decay: str = "linear") -> float:
    """A linear rise over `warmup` steps, then a fall that reaches 0 after the last."""
    if done < warmup:
        return (done + 1) / warmup
    left = (steps - done) / max(1, steps - warmup)
    return (1 - math.cos(math.pi * left)) / 2 if decay == "cosine" else left


def _order(records: int, strata: Ints | None, generator: np.random.Generator) -> Ints:
    """With `strata`, each gives as many as any other, repeating its records only when it must."""
    if strata is None:
        return generator.permutation(records)
    groups = [np.flatnonzero(strata == each) for each in np.unique(strata)]
    share = math.ceil(records / len(groups))
    drawn = np.concatenate([np.resize(generator.permutation(own), share) for own in groups])
    return generator.permutation(drawn)[:records]


def iter_batches(
    records: int, size: int, seed: int, lengths: Ints | None, strata: Ints | None = None
) -> Iterator[Ints]:
    """Endless epochs of record positions. An epoch's batches differ in size by at most one."""
    for epoch in count():
        generator = np.random.default_rng([seed, epoch])
        cut = np.array_split(_order(records, strata, generator), math.ceil(records / size))
        if lengths is not None:
            for start in range(0, len(cut), _BATCHES_PER_POOL):
                pool = cut[start : start + _BATCHES_PER_POOL]
                members = np.concatenate(pool)
                ordered = members[np.argsort(lengths[members], kind="stable")]
                cut[start : start + len(pool)] = np.array_split(ordered, len(pool))
            cut = [cut[i] for i in generator.permutation(len(cut))]
        yield from cut
