"""Estimates how long a training will take, before its first step."""

from collections.abc import Collection

from decisiontool.errors import format_count
from decisiontool.events import Forecast, OnEvent
from decisiontool.learning.trainer.gradient_step import GradientTrainer

MIN_ETA_SECONDS = 60

# Answering a record skips the backward pass, which is a little over half of training on it.
_INFERENCE_COST_RATIO = 0.45


def report_eta(
    trainer: GradientTrainer, done: int, checks: Collection[int], held_out: int, on_event: OnEvent
) -> None:
    """Time a trial batch, and emit a `Forecast` if the remaining steps will take long.

    `done` counts the steps already taken, `checks` lists the checkpoint steps, and `held_out`
    counts the records that each checkpoint is scored on.
    """
    scored = held_out * (1 + sum(step > done for step in checks))
    records = (max(checks) - done) * trainer.records_per_step + _INFERENCE_COST_RATIO * scored
    # The first trial includes warm-up time, so a long estimate is checked with a second trial.
    for _ in range(2):
        if (seconds := records * trainer.time_trial_batch()) < MIN_ETA_SECONDS:
            return
    text = f"Estimated time: about {format_duration(seconds)} for {max(checks) - done:,} steps."
    on_event(Forecast(text, seconds))


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return format_count(minutes, "minute") if minutes < 100 else f"{seconds / 3600:.1f} hours"
