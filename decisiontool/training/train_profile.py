"""The settings that a training runs with: its profile or its parent's, under the flags."""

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
    changes = jobs.to_label_overrides(overrides) if labelled else overrides
    if parent is None:
        chosen = heads.load_log_profile(context, log, name, changes)
    else:
        chosen = _going_on_from(context, parent, name, overrides, labelled)
    if labelled or chosen.config.train.learner != AUTO_LEARNER:
        return chosen
    # A parent's stored settings list every key, so only a rate above 0 shows that one was given.
    train = chosen.config.train
    stated = "flip_rate" in train.model_fields_set if parent is None else bool(train.flip_rate)
    defaults: dict[str, Any] = {}
    # Refining and `several_right` train by gradient, which can do with the one fold asked for.
    single = (refining or train.several_right) and "train.folds" in overrides
    if train.folds == 1 and not single:
        defaults["folds"] = AUTO_FOLDS
    if not (stated or "train.flip_rate" in overrides or train.several_right):
        defaults["flip_rate"] = flip_spec.AUTO
    recipe = chosen.config.model_copy(update={"train": train.model_copy(update=defaults)})
    return Profile(chosen.name, chosen.origin, recipe)


def _going_on_from(
    context: Context, parent: Run, name: str | None, overrides: Mapping[str, Any], labelled: bool
) -> Profile:
    if name is None:
        base = run_lookup.build_run_profile(parent)
    else:
        base = profiles.load(name, context.path)
    # `[labels]` is for a new head. One that goes on from another adapts at the rates of `[train]`.
    tables: dict[str, Any] = base.config.model_dump() | {"labels": {}}
    if name is None:
        train = tables["train"]
        train["learner"] = profiles.LEARNER_REPLACEMENTS.get(train["learner"], train["learner"])
        usual = profiles.LABEL_LEARNER if labelled else train["learner"]
        if overrides.get("train.learner", usual) != parent.learner:
            tables["learner"] = {}  # Those were the settings of the parent's learner.
        if parent.learner == AUTO_LEARNER and train["flip_rate"] == flip_spec.AUTO:
            train["flip_rate"] = 0.0  # The learner `auto` chose this, and chooses again.
        if parent.learner == AUTO_LEARNER and train["folds"] == AUTO_FOLDS:
            train["folds"] = 1
    changes = jobs.to_label_overrides(overrides) if labelled else overrides
    chosen = profiles.build(base.name, base.origin, tables, changes)
    if chosen.config.head != parent.info.head:
        raise InputError(
            f"A run that starts from {parent.name} keeps its [head] settings, and these differ. "
            "Leave out --from, or change only [train] and [learner] keys."
        )
    return chosen
