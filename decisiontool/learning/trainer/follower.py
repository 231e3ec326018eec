"""What a process does that doesn't lead its team. It opens no store, and writes no run."""

from contextlib import suppress
from functools import partial

from decisiontool.errors import TrainingError
from decisiontool.events import ignore_event
from decisiontool.learning.trainer import distributed, loop
from decisiontool.learning.trainer.gradient_step import GradientTrainer, TrainingStep


def run_follower() -> None:
    descent: GradientTrainer | None = None
    for order in distributed.receive_tasks():
        # Such an error is raised in every process at once. The leader reports it, and may go on.
        with suppress(TrainingError):
            if isinstance(order, TrainingStep):
                assert descent is not None
                descent.take_step(order)
            elif isinstance(order, loop.FollowerSetup):
                descent = None  # Its memory is needed.
                descent = distributed.run_on_all_ranks(partial(_descent, order))
            else:
                assert descent is not None
                descent.restore_state(order)


def _descent(task: loop.FollowerSetup) -> GradientTrainer:
    ready = loop.set_up_training(task.rows, task.settings, ignore_event)
    train = task.settings.profile.config.train
    return GradientTrainer(
        ready.head, ready.learner, ready.prepared_rows, train, task.settings.auxiliary
    )
