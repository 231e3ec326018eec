"""`report`: every stored evaluation of a log, and the means over seeds. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool.context import Context, begin_read, find_optional_log
from decisiontool.errors import build_unknown_error
from decisiontool.evaluation.comparison import paired_metrics
from decisiontool.evaluation.comparison.paired_metrics import SeedSpread
from decisiontool.evaluation.labelled import results
from decisiontool.runs import seed_groups
from decisiontool.runs.seed_groups import SeedGroup
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import MIN_SEEDS, TOO_FEW_SEEDS, Verdict
from decisiontool_store.tracking import evaluations, runs, studies
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run, RunKind


@dataclass(frozen=True)
class EvaluationRow:
    head: str
    run_id: str | None
    learner: str | None
    profile: str | None
    trained_on: int | None
    seed: int | None
    split: str
    n: int
    metrics: dict[str, Estimate]


@dataclass(frozen=True)
class RecipeRow:
    recipe: str
    learner: str | None
    trained_on: int | None
    seeds: list[int]
    split: str
    metrics: dict[str, SeedSpread]
    baseline: str | None
    """None on the baseline's own row."""
    verdict: Verdict | None
    """On its accuracy, against the baseline's."""
    reason: str | None


@dataclass(frozen=True)
class OffPolicyRow(EvaluationRow):
    """From logged outcomes. Each head has its own rows, so only `select` compares them."""

    effective_n: float
    calibration: list[dict[str, Any]]
    risk_coverage: list[dict[str, Any]]


@dataclass(frozen=True)
class EvaluationReport:
    log: str | None
    evaluations: list[EvaluationRow]
    estimates: list[OffPolicyRow]
    recipes: list[RecipeRow]
    not_evaluated: list[str]
    studies: list[str]
    """Those that have run in the workspace, the latest last. `report_studies` has their tables."""


def build_report(
    context: Context, /, *, split: str | None = None, baseline: str | None = None
) -> EvaluationReport:
    """Summarize the log's stored evaluations by recipe."""
    with begin_read(context) as db:
        log = find_optional_log(db, context.log)
        every = evaluations.list_all(db, log.log_id if log else None)
        estimated = evaluations.list_all(db, log.log_id if log else None, evaluations.OFF_POLICY)
        by_id = {run.run_id: run for run in runs.list_all(db)}
        swept = [study.name for study in studies.list_all(db)]
    known = dict.fromkeys(e.split for e in (*every, *estimated))
    if split is not None and split not in known:
        raise build_unknown_error("evaluated split", split, known)
    sets = seed_groups.group_by_data_hash([e for e in every if split in (None, e.split)])
    groups = {key: seed_groups.group_seeds(rows, by_id) for key, rows in sets.items()}
    names = dict.fromkeys(g.name for each in groups.values() for g in each if g.run is not None)
    if baseline is not None and baseline not in names:
        raise build_unknown_error("recipe", baseline, names)
    order = {run.run_id: (run.kind != RunKind.START, i) for i, run in enumerate(by_id.values())}
    head_rows, recipe_rows = [], []
    for key, title in seed_groups.name_evaluation_sets(sets).items():
        for evaluation in sorted(sets[key], key=lambda e: order.get(e.run_id or "", (True, 1e9))):
            head_rows.append(_head_row(evaluation, by_id.get(evaluation.run_id or ""), title))
        trained = [group for group in groups[key] if group.run and group.run.learner]
        recipe_rows += _recipe_rows(context, trained, baseline, title)
    estimates = [
        OffPolicyRow(
            **vars(_head_row(each, by_id.get(each.run_id or ""), each.split)),
            **{key: each.summary[key] for key in ("effective_n", "calibration", "risk_coverage")},
        )
        for each in sorted(estimated, key=lambda e: order.get(e.run_id or "", (True, 1e9)))
        if split in (None, each.split)
    ]
    judged = {row.run_id for row in (*head_rows, *estimates)}
    waiting = [
        run.name
        for run in by_id.values()
        if log
        and run.log_id == log.log_id
        and run.kind != RunKind.START
        and run.run_id not in judged
    ]
    return EvaluationReport(
        log.name if log else None, head_rows, estimates, recipe_rows, waiting, swept
    )


def _head_row(evaluation: Evaluation, run: Run | None, split: str) -> EvaluationRow:
    return EvaluationRow(
        head=evaluation.name,
        run_id=evaluation.run_id,
        learner=run.learner if run else None,
        profile=run.profile if run else None,
        trained_on=run.n if run else None,
        seed=run.seed if run else None,
        split=split,
        n=evaluation.n,
        metrics=results.read_metrics(evaluation),
    )


def _recipe_rows(
    context: Context, groups: Sequence[SeedGroup], baseline: str | None, split: str
) -> list[RecipeRow]:
    if not groups:
        return []
    named = [group for group in groups if group.name == baseline]
    base = seed_groups.choose_baseline(named or groups, lambda group: len(group.by_seed))
    rows = []
    for group in groups:
        ours, theirs = list(group.by_seed.values()), list(base.by_seed.values())
        verdict: Verdict | None = None
        reason = None
        if group is not base and min(len(ours), len(theirs)) < MIN_SEEDS:
            verdict, reason = "unresolved", TOO_FEW_SEEDS
        elif group is not base:
            _, gap = paired_metrics.compare_evaluations(context, ours, theirs, ["accuracy"])
            verdict, reason = gap["accuracy"].verdict, gap["accuracy"].reason
        each = [results.read_metrics(evaluation) for evaluation in ours]
        shared = [name for name in each[0] if all(name in metrics for metrics in each)]
        rows.append(
            RecipeRow(
                recipe=group.name,
                learner=group.run.learner if group.run else None,
                trained_on=group.run.n if group.run else None,
                seeds=sorted(seed for seed in group.by_seed if seed is not None),
                split=split,
                metrics={
                    name: SeedSpread.from_values([m[name].value for m in each]) for name in shared
                },
                baseline=None if group is base else base.name,
                verdict=verdict,
                reason=reason,
            )
        )
    return rows
