"""Runs the ranks other than 0 in distributed training. They open no store and write no run."""

from contextlib import suppress
from functools import partial

from decisiontool.errors import TrainingError
from decisiontool.events import ignore_event
from decisiontool.learning.trainer import distributed, loop
from decisiontool.learning.trainer.gradient_step import GradientTrainer, TrainingStep


def run_follower() -> None:
    """Carry out rank 0's tasks: set up a training, restore its state, or take a step."""
    trainer: GradientTrainer | None = None
    for task in distributed.receive_tasks():
        # Every rank raises a TrainingError together. Rank 0 reports it, and may send more tasks.
        with suppress(TrainingError):
            if isinstance(task, TrainingStep):
                assert trainer is not None
                trainer.take_step(task)
            elif isinstance(task, loop.FollowerSetup):
                trainer = None  # Free the previous trainer's memory first.
                trainer = distributed.run_on_all_ranks(partial(_create_trainer, task))
            else:
                assert trainer is not None
                trainer.restore_state(task)


def _create_trainer(task: loop.FollowerSetup) -> GradientTrainer:
    head, learner, _, rows = loop.set_up_training(task.rows, task.settings, ignore_event)
    return GradientTrainer(head, learner, rows, task.settings.train, task.settings.auxiliary)
