"""The one selection rule: keep the checkpoint that scores best on held-out rows."""

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from decisiontool.errors import TrainingError
from decisiontool.learning.head import AnyHead
from decisiontool.learning.inference import PreparedInputs
from decisiontool.learning.paths import checkpoint_folder, checkpoint_folders
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.learning.trainer.resume import TrainingSnapshot
from decisiontool.learning.wrappers import storage
from decisiontool.stats import bootstrap
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates, log_likelihoods
from decisiontool.stats.scores import Floats, Logits

SelectionCriterion: TypeAlias = Callable[[Logits, Feedback], Floats]
"""Scores each held-out field from a head's logits. The highest weighted mean wins."""


def outcome_likelihood(logits: Logits, feedback: Feedback, channel: FlipRates = NO_FLIPS) -> Floats:
    """The log-likelihood of each logged outcome. It reads no gold."""
    return log_likelihoods(logits, feedback.observed(), channel)


@dataclass(frozen=True)
class TrainingInterval:
    """Training since the checkpoint before, up to `step`."""

    step: int
    loss: float
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CheckpointScore(TrainingInterval):
    criterion: float


class CheckpointSelector:
    """Scores checkpoints, and keeps the weights of the best one and of the last."""

    def __init__(
        self, start: AnyHead, held_out: Rows, criterion: SelectionCriterion, folder: Path
    ) -> None:
        self._predictor = PreparedInputs(start, held_out.records)
        self._feedback = held_out.feedback
        self._weights = held_out.feedback.observed().weight
        self._criterion = criterion
        self._folder = folder
        self._start_scores = self._best_scores = self._scores(start)
        self.start_criterion = float(np.average(self._start_scores, weights=self._weights))
        self.checkpoints: list[CheckpointScore] = []

    def _scores(self, head: AnyHead) -> Floats:
        return self._criterion(self._predictor.logits(head), self._feedback)

    @property
    def best(self) -> CheckpointScore:
        """The earliest, on a tie."""
        return max(self.checkpoints, key=lambda point: point.criterion)

    def gain(self) -> bootstrap.Estimate:
        """The best checkpoint's criterion less the starting head's, paired."""
        record = self._predictor.layout.records
        return bootstrap.estimate_mean(
            self._best_scores - self._start_scores, self._weights, record
        )

    def score_checkpoint(self, head: AnyHead, interval: TrainingInterval, last: bool) -> None:
        step = interval.step
        # Weights can overflow a normalisation into zeros, which gives finite, meaningless answers.
        size = float(get_total_norm(p.detach() for p in head.parameters() if p.requires_grad))
        if not math.isfinite(size):
            raise make_divergence_error("weights", size, step)
        scores = self._scores(head)
        criterion = float(np.average(scores, weights=self._weights))
        if not math.isfinite(criterion):
            raise make_divergence_error("held-out score", criterion, step)
        self.checkpoints.append(CheckpointScore(**vars(interval), criterion=criterion))
        if self.best.step == step or last:
            storage.save_head(head, checkpoint_folder(self._folder, step))
        if self.best.step == step:
            self._best_scores = scores

    def prune_checkpoints(self) -> None:
        """Delete the weights of every step but the best and the newest."""
        steps = (self.best.step, self.checkpoints[-1].step) if self.checkpoints else ()
        kept = {checkpoint_folder(self._folder, step) for step in steps}
        for path in checkpoint_folders(self._folder) - kept:
            shutil.rmtree(path)

    def snapshot(self, tensors: dict[str, Tensor]) -> TrainingSnapshot:
        """These tensors, with what the selector knows so far."""
        own = {"best_scores": torch.from_numpy(self._best_scores)}
        return TrainingSnapshot(tensors | own, [asdict(point) for point in self.checkpoints])

    def restore(self, snapshot: TrainingSnapshot) -> None:
        self.checkpoints = [CheckpointScore(**point) for point in snapshot.notes]
        self._best_scores = snapshot.tensors["best_scores"].numpy()


def make_divergence_error(what: str, value: float, step: int) -> TrainingError:
    shown = "NaN" if math.isnan(value) else "infinite"
    return TrainingError(
        f"The {what} became {shown} at step {step}, so training stopped and no run was stored. "
        "Try a lower --learning-rate."
    )
