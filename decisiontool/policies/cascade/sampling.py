"""Gathers the logged rows that a language model answered, weighted to stand for all traffic."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import InputError, format_count
from decisiontool.evaluation.off_policy import judged_rows
from decisiontool.evaluation.off_policy.holdout import OutcomeHistory
from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.policies import calibration_set
from decisiontool.policies.calibration_set import CalibrationSet, FitProblem, LogInputs
from decisiontool.policies.fit_targets import DisagreementTarget
from decisiontool_runtime.arrays import NO_OPTION, Ints
from decisiontool_store.interactions import Interaction
from decisiontool_store.serving.llm_calls import CascadeField


class LlmPick(NamedTuple):
    option: str
    weight: float


@dataclass(frozen=True)
class CascadeSample:
    calibration: CalibrationSet
    """The head's answers, graded by outcomes and reviews."""
    head: JudgedRows
    llm: JudgedRows
    """The same rows, with the model's picks judged in place of the head's."""
    model: str | None
    """The model's name, or None if all its answers were imported."""

    @property
    def picks(self) -> Ints:
        return self.llm.replay.top


def collect_picks(
    rows: Sequence[Interaction], fields: Sequence[CascadeField]
) -> dict[int, LlmPick]:
    """Return the newest model's pick on each row that it answered, by seq.

    The model sees every deferred case but only a random few of the head's, so each row is weighted
    by 1 / its chance of being sent. The rows of each policy, head and check share then stand for
    all traffic. Each such period is scaled to its effective size, so that a month of rare checks
    can't drown out a week in which the model answered everything.

    Another system's logged actions count as those of the cascade's first model.
    """
    models = _list_models(fields)
    model = models[-1] if models else None
    periods = defaultdict[tuple[int, str, float], list[CascadeField]](list)
    for field in fields:
        if field.model == model:
            periods[field.policy_version, field.run_id, field.check_share].append(field)
    picks: dict[int, LlmPick] = {}
    for period in periods.values():
        if any(field.head_acts and not field.chance for field in period):
            continue  # With no checks, the model saw only the hard cases.
        if sent := [field for field in period if field.chance]:
            scale = len(sent) / sum(1 / field.chance for field in sent)
            picks |= {x.seq: LlmPick(x.answer, scale / x.chance) for x in sent if x.answer}
    if not models or models[0] == model:
        picks |= {r.seq: LlmPick(r.action, 1.0) for r in rows if r.action and _is_outside_pick(r)}
    return picks


def _list_models(fields: Sequence[CascadeField]) -> list[str]:
    return [field.model for field in fields if field.answer]


def _is_outside_pick(row: Interaction) -> bool:
    """An imported cascade's rows don't count, since they lack their chances of being sent."""
    return row.route == "shadow" or (row.route is None and row.recommendation is None)


def build_sample(context: Context, problem: FitProblem, inputs: LogInputs) -> CascadeSample:
    """Have the head answer the rows that the model answered and that didn't train the head."""
    history, is_imitation = inputs.history, isinstance(problem.target, DisagreementTarget)
    catalog, picks = history.catalog, collect_picks(history.logged, inputs.cascade_fields)
    rows, options = [], {}
    for row in history.logged:
        if (pick := picks.get(row.seq)) and problem.covers(catalog, row):
            picked = catalog.remap_interaction(row._replace(action=pick.option))
            if picked.action in catalog.build_field(picked).keys:
                rows.append(row._replace(weight=row.weight * pick.weight))
                options[row.seq] = picked.action
    models = _list_models(inputs.cascade_fields)
    if others := sum(name != models[-1] for name in models):
        context.caution(
            f"The log's newest answer is from {models[-1]}, so the fit leaves out "
            f"{format_count(others, 'answer')} from other models.",
            "llm_changed",
        )
    if not rows and any(row.route == "llm" for row in history.logged):
        raise InputError(
            "None of the language model's answers is a fair sample of the traffic, because they "
            "were exported from another log or were decided with --llm-check-share 0."
        )
    if not rows:
        raise InputError(
            f"The log {history.log.name} has no answer from a language model. Import the model's "
            "log, or run `decisiontool decide --llm-url URL --llm-model NAME`."
        )
    history = replace(history, logged=rows)
    judged = judged_rows.judge_head(
        context, _keep_pending(history) if is_imitation else history, inputs.made, inputs.rates
    )
    pick_indices = judged.predictions.find_options([options[row.seq] for row in judged.rows])
    recent = (_grade_against(judged, pick_indices) if is_imitation else judged).keep_recent()
    kept = np.arange(len(judged))[-len(recent) :]
    judged = replace(judged.take(kept), drift=recent.drift)
    name = f"the language model in the log {history.log.name}"
    calibration = calibration_set.build_from_all_rows(context, problem, inputs, judged, name)
    llm = judged.judge_picks(pick_indices[kept])
    return CascadeSample(calibration, judged, llm, models[-1] if models else None)


def _keep_pending(history: OutcomeHistory) -> OutcomeHistory:
    log = replace(history.log, settings=history.log.settings | {"random_outcomes": False})
    return replace(history, log=log, keeps_unreported_period=True)


def _grade_against(judged: JudgedRows, picks: Ints) -> JudgedRows:
    """Grade the head as if the model's picks were the right answers."""
    none, unknown = np.full(len(picks), NO_OPTION), np.full(len(picks), np.nan)
    observed = replace(judged.logged.observed, action=none, outcome=unknown)
    logged = replace(
        judged.logged,
        observed=observed,
        propensity=unknown,
        correction=picks,
        sample=None,
        label=None,
    )
    return JudgedRows.grade(judged.predictions, judged.noise_model, logged, one_right=True)
