"""`policy fit`: thresholds for one head, from rows that didn't train it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from decisiontool import flip_spec, profiles
from decisiontool.context import Context, begin_read, caution, find_log, note
from decisiontool.data.datasets.locations import CALIBRATION, VALIDATION
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.labels import labelled_data, labelled_splits
from decisiontool.labels.labelled_data import NO_DATASET, DatasetSpec, LabelSource
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs import filters
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies import calibration_set, new_options, policy_versions
from decisiontool.policies.calibration_set import CalibrationSet, FitProblem
from decisiontool.policies.fit_targets import (
    ConformalTarget,
    CostsInput,
    CostTarget,
    FitTarget,
    RiskTarget,
)
from decisiontool.routing import rule_io, threshold_search
from decisiontool.routing.ground_truth import GradedCases
from decisiontool.routing.router import route
from decisiontool.routing.rules import Costs, Rules
from decisiontool.routing.threshold_search import ThresholdGroup
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool_store import counts, logs
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run

_ESTIMATES = {
    "cost": "The cheapest threshold on these rows need not be the cheapest on others.",
    "conformal": "Sets hold the right option on average; that bounds no rate among answers taken.",
}


@dataclass(frozen=True)
class PolicyFitResult:
    policy: int | None
    """The new version. None, like `threshold`, if nothing qualifies."""
    name: str
    head: str
    head_is_live: bool
    live: bool
    """Whether the policy is."""
    method: Literal["risk", "cost", "conformal"]
    threshold: float | None
    """The lowest, where there are several. For conformal sets, what a member must reach."""
    coverage: float
    risk: float | None
    """The error rate among the answers that it takes, on these rows."""
    cost: float | None
    """For each case, where there are costs."""
    guarantee: Literal["exact", "estimated"]
    reasons: list[str]
    """Why it is only estimated."""
    max_risk: float | None
    confidence: float | None
    n: int
    data: str
    data_sha256: str
    false_right: float
    false_wrong: float
    parts: list[ThresholdGroup]
    rows_needed: int | None
    """If nothing qualifies: about how many more such rows would do, unless no number would."""


@dataclass(frozen=True, kw_only=True)
class PolicyFitConfig:
    """The arguments of `Workspace.fit_policy` other than the target."""

    head: str | None = None
    profile: str | None = None
    question: str | None = None
    data: DatasetSpec = NO_DATASET
    rows: RowFilter = ALL_ROWS
    flip_rate: flip_spec.FlipSpec | None = None
    name: str | None = None
    from_policy: str | int | None = None
    reason: str = ""
    activate: bool = False


def fit_policy(context: Context, target: FitTarget, config: PolicyFitConfig) -> PolicyFitResult:
    """Fit a head's thresholds on rows that didn't train it, and store them as a new policy."""
    data, question = config.data, config.question
    given = flip_spec.parse_flip_flag(config.flip_rate)
    asked = config.rows.scope
    if data.source is not None or data.split is not None:
        filters.reject_filter(asked, "--split" if data.source is None else "--data")
    if data.lacks_source:
        raise InputError("--options and --map describe --data, which is missing.")
    log, run, head_is_live = _head(context, config.head, config.profile, config.activate)
    with begin_read(context) as db:
        base = policy_versions.find_base_policy(db, log, config.name, config.from_policy)
        known = policy_versions.read_option_ids(db, log)
        ids = policy_versions.read_renamings(db, log, "option_id")
        named = OptionCatalog.load(db, log.log_id).get_name
    rules = threshold_search.strip_fitted_rules(policy_lookup.parse_rules(base))
    channel_validation.check_conditions(context, log, rules, run)
    labelled = None if asked else _labelled(context, log, run, data)
    for row in labelled.rows if labelled else ():
        known[row.question] = list(
            dict.fromkeys([*known.get(row.question, ()), *row.asked.option_ids])
        )
    if question is not None and question not in known:
        raise build_unknown_error("question", question, known)
    if target.costs is not None:
        rules = rules.model_copy(update={"costs": parse_costs(target.costs, known, ids)})
    if labelled and given is not None:
        raise InputError("Flip rates describe logged outcomes, and labels have none.")
    problem = FitProblem(run, rules, question, target)
    note(context, f"Fitting for {run.name}, on {labelled.name if labelled else 'logged outcomes'}.")
    if labelled:
        sample = calibration_set.build_from_labels(context, log, problem, labelled)
    else:
        sample = calibration_set.build_from_log(context, log, problem, given, asked)
    for remark in sample.remarks:
        caution(context, remark, "weak_policy_fit")
    rules = threshold_search.with_known_options(
        rules, new_options.select_known_options(context, log, sample.graded, labelled)
    )
    fit = _fit(rules, sample.graded, target)
    found = _findings(fit, sample, target.method)
    if isinstance(target, RiskTarget):
        found |= {"max_risk": target.max_risk, "confidence": target.confidence}
    else:
        found |= {"max_risk": None, "confidence": None}
    if problem.exact and found["reasons"]:
        raise InputError("These rows allow no exact guarantee.", found["reasons"])
    name, version, live = config.name or base.name, None, False
    if fit.rules is not None:
        evidence = found | {"parts": list(map(asdict, fit.parts))}
        rules = (
            threshold_search.flatten_single_question(fit.rules, *known)
            if len(known) == 1
            else fit.rules
        )
        stored = policy_versions.save_policy(
            context, name, run, rules, evidence, config.reason, config.activate
        )
        version, live = stored.policy, stored.live
    parts = [replace(p, option=p.option and named(p.question, p.option)) for p in fit.parts]
    return PolicyFitResult(version, name, run.name, head_is_live, live, **found, parts=parts)


def _fit(rules: Rules, judged: GradedCases, target: FitTarget) -> threshold_search.ThresholdFit:
    match target:
        case RiskTarget(max_risk, confidence, per_option):
            return threshold_search.fit_for_risk(rules, judged, max_risk, confidence, per_option)
        case ConformalTarget(miss_rate):
            return threshold_search.fit_conformal(rules, judged, miss_rate)
        case CostTarget(per_option=per_option):
            return threshold_search.fit_for_cost(rules, judged, rules.costs or Costs(), per_option)


def _head(
    context: Context, head: str | None, profile: str | None, activate: bool
) -> tuple[logs.Log, Run, bool]:
    """Return the log, the run to fit for, and whether that run is the live head."""
    with begin_read(context) as db:
        log = find_log(db, context)
        usual = run_lookup.LIVE if activate and not profile else None
        named = run_lookup.find_run_or_default(db, log, head or usual, profile)
        newest = run_lookup.latest_run(runs.list_all(db, log.log_id))
    run = heads.resolve_run(context, log, named, profile)
    with begin_read(context) as db:
        live = policy_lookup.find_acting_run(context, db, log)
    is_live = live is not None and live.run_id == run.run_id
    if activate and not is_live:
        raise InputError(
            f"{run.name} isn't the live head, so --activate can't put its policy to use. Fit a "
            f"draft, and then run `decisiontool select {run.name} --promote --policy latest`."
        )
    if activate and head is None and newest is not None and newest.run_id != run.run_id:
        caution(
            context,
            f"--activate fits for the live head, {run.name}, and not {newest.name}.",
            "live_head_not_newest",
        )
    return log, run, is_live


def _labelled(context: Context, log: logs.Log, run: Run, data: DatasetSpec) -> LabelledSplit | None:
    """None for the log's outcomes. A test split is read only where it is named."""
    with begin_read(context) as db:
        catalogue, totals = OptionCatalog.load(db, log.log_id), counts.count_totals(db, log.log_id)
    split = data.split
    if data.source is not None:
        dataset = labelled_data.load_dataset(context, data.source, data.columns)
        split = split or labelled_splits.choose_calibration_split(dataset, "a threshold")
        return labelled_splits.load_dataset_split(context, dataset, split, data.options, catalogue)
    if (
        split is None
        and not (totals.right or totals.wrong)
        and (taught := LabelSource.from_run(run))
    ):
        split = (
            CALIBRATION
            if CALIBRATION in labelled_data.reload_splits(context, taught).splits
            else VALIDATION
        )
    return None if split is None else labelled_splits.load_default_split(context, log, run, split)


def parse_costs(
    given: CostsInput, known: Mapping[str, list[str]], ids: Mapping[tuple[str, str], str]
) -> Costs:
    origin, table = "--costs", given
    if isinstance(given, str) and "=" in given and not Path(given).is_file():
        try:
            pairs = (each.split("=") for each in given.split(","))
            table = {key.strip(): float(value) for key, value in pairs}
        except ValueError:
            raise InputError(f"--costs takes wrong=10,defer=1 or a file, not {given!r}.") from None
    if not isinstance(table, Mapping):
        origin, table = str(table), profiles.read_toml(Path(table))
    table = table["costs"] if isinstance(table.get("costs"), dict) else table
    names = [name for each in known.values() for name in each]
    costs = rule_io.rename_options(Rules(costs=profiles.validate(Costs, table, origin)), ids).costs
    return rule_io.resolve_cost_names(costs or Costs(), list(set(names)), origin)


def _findings(
    fit: threshold_search.ThresholdFit, sample: CalibrationSet, method: str
) -> dict[str, Any]:
    judged, reasons = sample.graded, list(sample.reasons)
    if fit.dependent:
        reasons.append("Some rows share a record or a group, so they aren't independent.")
    if method in _ESTIMATES:
        reasons.append(_ESTIMATES[method])
    rules = fit.rules or Rules(require_threshold=True)
    acts, cost = route(rules, judged.cases).acts, None
    if rules.costs is not None:
        cost = float(
            np.average(np.where(acts, *judged.expected_costs(rules.costs)), weights=judged.weight)
        )
    risk = (
        np.average(judged.worst_case_wrong[acts], weights=judged.weight[acts])
        if acts.any()
        else None
    )
    needed = [p.rows_needed * len(acts) / p.n for p in fit.parts if p.rows_needed is not None]
    return {
        "method": method,
        "threshold": min((p.threshold for p in fit.parts if p.threshold is not None), default=None),
        "coverage": float(np.average(acts, weights=judged.weight)),
        "risk": None if risk is None else float(np.clip(risk, 0, 1)),
        "cost": cost,
        "guarantee": "estimated" if reasons else "exact",
        "reasons": reasons,
        "n": len(acts),
        "data": sample.name,
        "data_sha256": sample.sha256,
        **vars(sample.channel),
        "rows_needed": round(min(needed)) if needed and fit.rules is None else None,
    }
