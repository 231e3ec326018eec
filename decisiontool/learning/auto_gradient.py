"""The gradient training that the learner `auto` does where a frozen encoder isn't enough."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from decisiontool.events import Note
from decisiontool.learning import folds, schedule, storage
from decisiontool.learning.head import AnyHead, Resources
from decisiontool.learning.inference import predict
from decisiontool.learning.loop import FitSettings
from decisiontool.learning.paths import checkpoint_folder, fold_folder
from decisiontool.learning.rows import Rows
from decisiontool.stacking import scoring
from decisiontool.stacking.examples import Feedback
from decisiontool.stacking.training import Stacks
from decisiontool.stats.scores import Flags, Ints


@dataclass(frozen=True)
class FoldEnsemble:
    """An ensemble that is trained by gradient on some of the rows, with the stack's own folds."""

    every: Rows
    fold: Ints
    wanted: Flags
    settings: FitSettings
    folder: Path

    @property
    def rows(self) -> Rows:
        return self.every.keep(torch.from_numpy(self.wanted))

    @property
    def can_train(self) -> bool:
        """Each member needs rows in its own fold, to choose its checkpoint."""
        count = self.settings.profile.recipe.train.folds
        return set(range(count)) <= set(self.fold[self.wanted].tolist())

    @property
    def steps(self) -> int:
        records = len(np.unique(self.every.layout.records[self.wanted & (self.fold != 0)]))
        return schedule.step_budget(records, self.settings.profile.recipe.train)

    def fit(self, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = folds.fit(self.rows, self.fold[self.wanted], *given, steps=self.steps)
        return storage.load(checkpoint_folder(self.folder, fitted.selected_step), resources)

    def fit_member(self, number: int, resources: Resources) -> AnyHead:
        given = (self.settings, self.folder, resources.on_event)
        fitted = folds.fit_member(
            self.rows, self.fold[self.wanted], number, *given, steps=self.steps
        )
        own = fold_folder(self.folder, number)
        return storage.load(checkpoint_folder(own, fitted.selected_step), resources)


def tuning_settings(settings: FitSettings) -> FitSettings:
    """The settings of the tuning profile, with this run's seed and folds."""
    assert settings.tuning is not None
    own, recipe = settings.profile.recipe.train, settings.tuning.recipe
    train = recipe.train.model_copy(update={"seed": own.seed, "folds": own.folds})
    profile = replace(settings.tuning, recipe=recipe.model_copy(update={"train": train}))
    return replace(settings, profile=profile, parent=None)


def tuning_pays(
    tuning: FoldEnsemble, stacks: Stacks, feedback: Feedback, resources: Resources
) -> bool:
    """Tune one member, and see whether it improves the stack on the fold that it left out."""
    if not tuning.can_train:
        return False
    count = tuning.settings.profile.recipe.train.folds
    resources.on_event(
        Note("The frozen encoder explains these outcomes poorly, so tuning is tried.")
    )
    # The last fold is the newest, where rows have times.
    held = stacks.judged & tuning.wanted & (tuning.fold == count - 1)
    records = tuning.every.keep(torch.from_numpy(held)).records
    tuned = predict(tuning.fit_member(count - 1, resources), records)
    pays = scoring.improves(stacks.logits[held, : tuned.shape[1]], tuned, feedback.take(held))
    verdict = "pays, so every fold is tuned" if pays else "doesn't pay, so the encoder stays frozen"
    resources.on_event(Note(f"On held-out outcomes, tuning {verdict}."))
    return pays
