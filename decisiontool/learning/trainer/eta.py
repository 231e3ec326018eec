"""How long a training will take, said before it starts."""

from collections.abc import Collection

from decisiontool.errors import format_count
from decisiontool.events import Forecast, OnEvent
from decisiontool.learning.trainer.gradient_step import GradientTrainer

MIN_ETA_SECONDS = 60

# Answering a record skips the backward pass, which is a little over half of training on it.
_INFERENCE_COST_RATIO = 0.45


def report_eta(
    descent: GradientTrainer, done: int, checks: Collection[int], held_out: int, on_event: OnEvent
) -> None:
    """Time a trial batch, and say what the steps after `done` will take if that is long."""
    scored = held_out * (1 + sum(step > done for step in checks))
    records = (max(checks) - done) * descent.records_per_step + _INFERENCE_COST_RATIO * scored
    # A first pass pays for warming up, so only a second can show that a run is long.
    for _ in range(2):
        if (seconds := records * descent.time_trial_batch()) < MIN_ETA_SECONDS:
            return
    text = f"Estimated time: about {format_duration(seconds)} for {max(checks) - done:,} steps."
    on_event(Forecast(text, seconds))


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return format_count(minutes, "minute") if minutes < 100 else f"{seconds / 3600:.1f} hours"
