"""Chooses the settings of a training: a profile's or the parent run's, with flags applied."""

from collections.abc import Mapping
from typing import Any

from decisiontool import flip_spec, profiles
from decisiontool.context import Context
from decisiontool.errors import InputError
from decisiontool.profiles import AUTO_FOLDS, AUTO_LEARNER, Profile
from decisiontool.runs import heads, run_lookup
from decisiontool.training import jobs
from decisiontool_store import logs
from decisiontool_store.tracking.runs import Run


def choose_profile(
    context: Context,
    log: logs.Log | None,
    name: str | None,
    parent: Run | None,
    overrides: Mapping[str, Any],
    labelled: bool,
    refining: bool,
) -> Profile:
    """Return the profile to train with, including the defaults of the learner `auto`."""
    if parent is None:
        changes = jobs.to_label_overrides(overrides) if labelled else overrides
        profile = heads.load_log_profile(context, log, name, changes)
    else:
        profile = _inherit_profile(context, parent, name, overrides, labelled)
    if labelled or profile.config.train.learner != AUTO_LEARNER:
        return profile
    # A parent's stored settings list every key, so only a rate above 0 shows that one was given.
    train = profile.config.train
    rate_given = "flip_rate" in train.model_fields_set if parent is None else bool(train.flip_rate)
    defaults: dict[str, Any] = {}
    # Refinement and `several_right` train by gradient, so a request for one fold can be met.
    keeps_one_fold = (refining or train.several_right) and "train.folds" in overrides
    if train.folds == 1 and not keeps_one_fold:
        defaults["folds"] = AUTO_FOLDS
    if not (rate_given or "train.flip_rate" in overrides or train.several_right):
        defaults["flip_rate"] = flip_spec.AUTO
    config = profile.config.model_copy(update={"train": train.model_copy(update=defaults)})
    return Profile(profile.name, profile.origin, config)


def _inherit_profile(
    context: Context, parent: Run, name: str | None, overrides: Mapping[str, Any], labelled: bool
) -> Profile:
    if name is None:
        base = run_lookup.build_run_profile(parent)
    else:
        base = profiles.load(name, context.path)
    # `[labels]` is for a new head. A head that continues from another uses the rates of `[train]`.
    tables: dict[str, Any] = base.config.model_dump() | {"labels": {}}
    if name is None:
        train = tables["train"]
        train["learner"] = profiles.LEARNER_REPLACEMENTS.get(train["learner"], train["learner"])
        default = profiles.LABEL_LEARNER if labelled else train["learner"]
        same_learner = overrides.get("train.learner", default) == parent.learner
        if not same_learner:
            tables["learner"] = {}  # The table held the settings of the parent's learner.
        if parent.learner == AUTO_LEARNER:
            # Undo the defaults of `auto`, which `choose_profile` sets again if they apply. Its
            # folds never pass to another learner, for which they would mean an ensemble.
            if train["flip_rate"] == flip_spec.AUTO:
                train["flip_rate"] = 0.0
            if train["folds"] == AUTO_FOLDS or not same_learner:
                train["folds"] = 1
        if labelled:  # The parent's folds and flip rate described its log, and not the labels.
            train |= {"folds": 1, "flip_rate": 0.0}
    changes = jobs.to_label_overrides(overrides) if labelled else overrides
    profile = profiles.build(base.name, base.origin, tables, changes)
    if profile.config.head != parent.info.head:
        raise InputError(
            f"A run that starts from {parent.name} keeps its [head] settings, but these differ. "
            "Leave out --from, or change only [train] and [learner] keys."
        )
    return profile
