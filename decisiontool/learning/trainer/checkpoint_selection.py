"""Selects the checkpoint under which the held-out outcomes are most likely.

Selection reads logged outcomes only, and never gold labels.
"""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from decisiontool.errors import TrainingError
from decisiontool.learning.head import AnyHead
from decisiontool.learning.inference import PreparedInputs
from decisiontool.learning.paths import checkpoint_folder, checkpoint_folders
from decisiontool.learning.rows import Rows
from decisiontool.learning.trainer.fit_types import CheckpointScore
from decisiontool.learning.trainer.resume import TrainingSnapshot
from decisiontool.learning.wrappers import storage
from decisiontool.stats import bootstrap
from decisiontool.stats.outcome_likelihood import FlipRates, log_likelihoods
from decisiontool_runtime.arrays import Floats


class CheckpointSelector:
    """Scores checkpoints, and keeps the weights of the best one and of the last one."""

    def __init__(self, start: AnyHead, held_out: Rows, channel: FlipRates, folder: Path) -> None:
        self._inputs = PreparedInputs(start, held_out.records)
        self._observed, self._channel, self._folder = held_out.feedback.observed(), channel, folder
        self._units = held_out.number_units()
        self._start_scores = self._best_scores = self._score_rows(start)
        self.start_criterion = float(np.average(self._start_scores, weights=self._observed.weight))
        self.checkpoints: list[CheckpointScore] = []

    def _score_rows(self, head: AnyHead) -> Floats:
        return log_likelihoods(self._inputs.answer(head).logits, self._observed, self._channel)

    @property
    def best(self) -> CheckpointScore:
        """The checkpoint with the highest criterion. The earliest one wins a tie."""
        return max(self.checkpoints, key=lambda point: point.criterion)

    def estimate_gain(self) -> bootstrap.Estimate:
        """Estimate the best checkpoint's criterion minus the starting head's, paired by row."""
        gains = self._best_scores - self._start_scores
        return bootstrap.estimate_mean(gains, self._observed.weight, self._units)

    def score_checkpoint(self, head: AnyHead, point: CheckpointScore, last: bool) -> None:
        """Record `point` with the head's criterion, and save the head if it is best or last."""
        # Huge weights can overflow a normalisation to zeros, giving finite but meaningless answers.
        norm = float(get_total_norm(p.detach() for p in head.parameters() if p.requires_grad))
        check_finite("weights", norm, point.step)
        scores = self._score_rows(head)
        criterion = float(np.average(scores, weights=self._observed.weight))
        check_finite("held-out score", criterion, point.step)
        self.checkpoints.append(replace(point, criterion=criterion))
        if self.best.step == point.step or last:
            storage.save_head(head, checkpoint_folder(self._folder, point.step))
        if self.best.step == point.step:
            self._best_scores = scores

    def prune_checkpoints(self) -> None:
        """Delete the weights of every step but the best and the newest."""
        steps = (self.best.step, self.checkpoints[-1].step) if self.checkpoints else ()
        needed = {checkpoint_folder(self._folder, step) for step in steps}
        for path in checkpoint_folders(self._folder) - needed:
            shutil.rmtree(path)

    def save_snapshot(self, trainer_state: dict[str, Tensor]) -> None:
        """Save the trainer's state with the selector's, so that training can resume from here."""
        tensors = trainer_state | {"best_scores": torch.from_numpy(self._best_scores)}
        TrainingSnapshot(tensors, self.checkpoints).save(self._folder)

    def restore(self, snapshot: TrainingSnapshot) -> None:
        self.checkpoints = list(snapshot.checkpoints)
        self._best_scores = snapshot.tensors["best_scores"].numpy()


def check_finite(name: str, value: float, step: int) -> None:
    """Raise TrainingError if `value` shows that training has diverged."""
    if not math.isfinite(value):
        raise TrainingError(
            f"The {name} became {'NaN' if math.isnan(value) else 'infinite'} at step {step}, so "
            "training stopped and no run was stored. Try a lower --learning-rate."
        )
