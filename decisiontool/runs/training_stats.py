"""Summarizes how a training went, from the run's checkpoints and counters."""

from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.profiles import AUTO_LEARNER
from decisiontool_store.tracking.runs import Run, RunKind, StoredCheckpoint


@dataclass(frozen=True)
class TrainingStats:
    steps: int
    selected_step: int
    epochs: float | None
    """The number of passes over the rows that the learner kept."""
    selected_epochs: float | None
    criterion: float
    last_criterion: float
    criterion_growth: float
    """The criterion at the selected step minus that at the last step. It shows overfitting."""
    clipped: int | None
    weights: int | None
    """The number of importance weights, of which `clipped` were clipped."""


TRAINING_STAT_NAMES = tuple(TrainingStats.__annotations__)


def is_stack(run: Run) -> bool:
    """Return whether the learner `auto` fitted the run as a stack, which has only one step.

    The settings decide, because an imported run has no diagnostics.
    """
    train = run.info.train
    cross_fitted = train.get("folds", 1) > 1 and not train.get("several_right")
    return run.learner == AUTO_LEARNER and run.kind != RunKind.CORRECT and cross_fitted


def compute_training_stats(
    run: Run, checkpoints: Sequence[StoredCheckpoint]
) -> TrainingStats | None:
    """Return the statistics, or None for a head that wasn't trained in this workspace."""
    if not checkpoints:
        return None
    best, last = max(point.criterion for point in checkpoints), checkpoints[-1].criterion
    per_epoch, counts = None if is_stack(run) else run.info.steps_per_epoch, run.info.counts
    return TrainingStats(
        steps=run.steps,
        selected_step=run.selected_step,
        epochs=run.steps / per_epoch if per_epoch else None,
        selected_epochs=run.selected_step / per_epoch if per_epoch else None,
        criterion=best,
        last_criterion=last,
        criterion_growth=best - last,
        clipped=counts.get("clipped"),
        weights=counts.get("weights"),
    )
