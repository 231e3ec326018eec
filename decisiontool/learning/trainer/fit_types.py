"""Defines what a training is given and what it returns, without importing torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from decisiontool.profiles import Profile, TrainSettings
from decisiontool.schema.channels import ChannelRows
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates


@dataclass(frozen=True, kw_only=True)
class CheckpointScore:
    """A checkpoint's held-out score, with the training figures since the previous checkpoint."""

    step: int
    loss: float
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    criterion: float = math.nan
    """The weighted mean log-likelihood of the held-out outcomes. It is NaN until scored."""


@dataclass(frozen=True)
class FitSettings:
    """Everything that defines a training, other than its rows and its number of steps."""

    profile: Profile
    cache: Path
    parent: Path | None = None
    """A saved head to start from, in place of the profile's untrained one."""
    channel: FlipRates = NO_FLIPS
    member: int | None = 0
    """The member to start from if the parent is an ensemble, or None for the whole ensemble."""
    auxiliary: Sequence[ChannelRows] = ()
    media: Path | None = None
    tuning: Profile | None = None
    """The profile that `train.tuning_profile` names."""

    @property
    def train(self) -> TrainSettings:
        return self.profile.config.train

    def with_paths(self, cache: Path, parent: Path | None, media: Path | None) -> "FitSettings":
        """Return a copy with the folders of the machine that will train."""
        return replace(self, cache=cache, parent=parent, media=media)

    def with_train(self, **changes: int) -> "FitSettings":
        """Return a copy with these keys of the profile's `[train]` table changed."""
        train = self.train.model_copy(update=changes)
        config = self.profile.config.model_copy(update={"train": train})
        return replace(self, profile=replace(self.profile, config=config))


@dataclass(frozen=True)
class FitResult:
    """The figures of a finished training. A criterion is a mean held-out log-likelihood."""

    steps: int
    selected_step: int
    checkpoints: list[CheckpointScore]
    criterion: float
    start_criterion: float
    gain: Estimate
    rows_trained: int
    records_trained: int
    counts: dict[str, int]
    """The learner's counts, such as `clipped` and `weights`."""
    temperature: float | None
    device: str
    processes: int = 1
    fold_steps: list[int] = field(default_factory=list)
    """The selected step of each member of an ensemble."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Further JSON values to store in the run's diagnostics."""
