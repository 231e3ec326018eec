import numpy as np
import pytest

from decisiontool.learning.trainer import schedule
from decisiontool.profiles import TrainSettings


@pytest.mark.parametrize(("rows", "steps"), [(450, 200), (1800, 563), (4500, 1407)])
def test_the_published_step_budget(rows, steps):
    assert schedule.step_budget(rows, TrainSettings()) == steps


def test_checks_come_every_50_steps_and_at_the_last_but_are_capped():
    assert schedule.checkpoint_steps(163, TrainSettings()) == {50, 100, 150, 163}
    assert schedule.checkpoint_steps(7, TrainSettings()) == {7}
    assert len(schedule.checkpoint_steps(300_000, TrainSettings())) == 100


def test_the_rate_rises_then_falls_and_no_step_is_wasted():
    factors = [schedule.learning_rate_factor(done, steps=6, warmup=2) for done in range(6)]
    assert factors == [0.5, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("lengths", [None, np.random.default_rng(0).integers(1, 99, 1000)])
def test_an_epoch_visits_each_record_once(lengths):
    stream = schedule.iter_batches(1000, 32, 0, lengths)
    first, second = ([next(stream) for _ in range(32)] for _ in range(2))
    assert sorted(np.concatenate(first)) == list(range(1000))
    assert max(map(len, first)) <= 32
    assert not np.array_equal(np.concatenate(first), np.concatenate(second))
    if lengths is not None:
        assert sum(lengths[b].max() * len(b) for b in first) < 1.15 * lengths.sum()
