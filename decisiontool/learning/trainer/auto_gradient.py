"""The parts of the learner `auto` that train by gradient, and so need torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from decisiontool.events import OnEvent
from decisiontool.learning.learner import Batch, Learner, Loss, feedback_log_likelihood
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Feedback, Rows
from decisiontool.learning.trainer import cross_fitting, loop, schedule
from decisiontool.learning.trainer.fit_types import FitResult, FitSettings
from decisiontool.learning.wrappers import storage
from decisiontool.stacking.examples import FeedbackArrays
from decisiontool_runtime.arrays import Floats, Ints
from decisiontool_runtime.schema.records import Record


def build_rows(records: Sequence[Record], feedback: FeedbackArrays, propensity: Floats) -> Rows:
    columns = (feedback.action, feedback.outcome, feedback.correction, feedback.weight)
    known = None if np.isnan(propensity).any() else torch.from_numpy(propensity).float()
    action, outcome, correction, weight = map(torch.from_numpy, columns)
    logged = Feedback(action, outcome, correction, weight, propensity=known)
    return Rows(records, logged, units=feedback.unit)


def fit_folds(
    rows: Rows,
    fold: Ints,
    settings: FitSettings,
    folder: Path,
    on_event: OnEvent,
    member: int | None,
) -> tuple[Path, FitResult]:
    """Train an ensemble, or only one member, whose work a later ensemble in `folder` reuses.

    Return the selected checkpoint's folder, and the training's figures.
    """
    fit = cross_fitting.fit_ensemble
    if member is not None:
        fit, folder = cross_fitting.fit_member, fold_folder(folder, member)
        settings = replace(settings, member=member)
    steps = schedule.step_budget(len(np.unique(rows.layout.records[fold != 0])), settings.train)
    result = fit(rows, fold, settings, folder, on_event, steps=steps)
    return checkpoint_folder(folder, result.selected_step), result


def save_with_softmax(source: Path, folder: Path, resources: Resources) -> None:
    """Save a copy of a one-vs-rest head that picks one option, as a stack assumes."""
    storage.save_head(loop.strip_one_vs_rest(storage.load_head(source, resources)), folder)


class AutoLearner(Learner):
    """The negative log-likelihood of the feedback, for the parts that `auto` trains by gradient."""

    denoises = True
    separately = True

    def loss(self, log_probabilities: Tensor, batch: Batch) -> Loss:
        likelihoods = feedback_log_likelihood(log_probabilities, batch.feedback, self.channel)
        return Loss(-batch.mean(likelihoods))
