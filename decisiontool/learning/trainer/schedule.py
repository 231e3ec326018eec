"""Plans the number of steps, the batches, the learning rate and the checkpoints of a training."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from decisiontool.profiles import TrainSettings
from decisiontool_runtime.arrays import Ints

# Batches are cut from pools sorted by length. Larger pools pad less, and are less random.
_BATCHES_PER_POOL = 16


def step_budget(records: int, settings: TrainSettings) -> int:
    """Return the number of steps. The default is the published max(200, ceil(10 n / 32))."""
    by_epochs = math.ceil(settings.epochs * records / settings.batch_size)
    return settings.steps or max(settings.min_steps, by_epochs)


def checkpoint_steps(steps: int, settings: TrainSettings) -> set[int]:
    """Return the steps to score: multiples of `check_every`, and the last step, but never step 0.

    The interval grows to keep within `max_checks`. Steps and held-out rows both grow with the log,
    so the cost of selection would otherwise be quadratic.
    """
    every = settings.check_every * math.ceil(steps / (settings.check_every * settings.max_checks))
    return {*range(every, steps, every), steps}


def warmup_steps(steps: int, settings: TrainSettings) -> int:
    share = settings.warmup_share
    return settings.warmup_steps if share is None else round(share * steps)


def learning_rate_factor(done: int, steps: int, warmup: int, decay: str = "linear") -> float:
    """Return a factor that rises linearly for `warmup` steps, and reaches 0 after the last step."""
    if done < warmup:
        return (done + 1) / warmup
    remaining = (steps - done) / max(1, steps - warmup)
    return (1 - math.cos(math.pi * remaining)) / 2 if decay == "cosine" else remaining


def _shuffle(records: int, strata: Ints | None, generator: np.random.Generator) -> Ints:
    """Return one epoch's record indices. Strata get equal shares, so small ones repeat records."""
    if strata is None:
        return generator.permutation(records)
    groups = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    share = math.ceil(records / len(groups))
    drawn = np.concatenate([np.resize(generator.permutation(group), share) for group in groups])
    return generator.permutation(drawn)[:records]


def iter_batches(
    records: int, size: int, seed: int, lengths: Ints | None, strata: Ints | None = None
) -> Iterator[Ints]:
    """Yield batches of record indices forever. An epoch's batches differ in size by at most one."""
    for epoch in count():
        generator = np.random.default_rng([seed, epoch])
        batches = np.array_split(_shuffle(records, strata, generator), math.ceil(records / size))
        if lengths is not None:
            for start in range(0, len(batches), _BATCHES_PER_POOL):
                pool = batches[start : start + _BATCHES_PER_POOL]
                members = np.concatenate(pool)
                ordered = members[np.argsort(lengths[members], kind="stable")]
                batches[start : start + len(pool)] = np.array_split(ordered, len(pool))
            batches = [batches[i] for i in generator.permutation(len(batches))]
        yield from batches
