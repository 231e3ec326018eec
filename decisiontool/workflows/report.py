"""`report`: every stored evaluation of a log, and the means over seeds. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool.errors import unknown
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import SEEDS_NEEDED, TOO_FEW_SEEDS, Verdict
from decisiontool.workflows import compare, naming, recipes, results
from decisiontool.workflows.compare import Spread
from decisiontool.workflows.context import Context, optional_log, reading
from decisiontool.workflows.recipes import Group
from decisiontool_store import evaluations, runs, studies
from decisiontool_store.evaluations import Evaluation
from decisiontool_store.runs import Run


@dataclass(frozen=True)
class HeadRow:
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
    metrics: dict[str, Spread]
    baseline: str | None
    """None on the baseline's own row."""
    verdict: Verdict | None
    """On its accuracy, against the baseline's."""
    reason: str | None


@dataclass(frozen=True)
class EstimateRow(HeadRow):
    """From logged outcomes. Each head has its own rows, so only `select` compares them."""

    effective_n: float
    calibration: list[dict[str, Any]]
    risk_coverage: list[dict[str, Any]]


@dataclass(frozen=True)
class Report:
    log: str | None
    evaluations: list[HeadRow]
    estimates: list[EstimateRow]
    recipes: list[RecipeRow]
    not_evaluated: list[str]
    studies: list[str]
    """Those that have run in the workspace, the latest last. `report_studies` has their tables."""


def report(context: Context, /, *, split: str | None = None, baseline: str | None = None) -> Report:
    """Summarize the log's stored evaluations by recipe."""
    with reading(context) as db:
        log = optional_log(db, context.log)
        every = evaluations.every(db, log.log_id if log else None)
        estimated = evaluations.every(db, log.log_id if log else None, evaluations.OFF_POLICY)
        by_id = {run.run_id: run for run in runs.every(db)}
        swept = [study.name for study in studies.every(db)]
    known = dict.fromkeys(e.split for e in (*every, *estimated))
    if split is not None and split not in known:
        raise unknown("evaluated split", split, known)
    sets = recipes.by_rows([e for e in every if split in (None, e.split)])
    groups = {key: recipes.groups_of(rows, by_id) for key, rows in sets.items()}
    names = dict.fromkeys(g.name for each in groups.values() for g in each if g.run is not None)
    if baseline is not None and baseline not in names:
        raise unknown("recipe", baseline, names)
    order = {run.run_id: (run.kind != naming.START, i) for i, run in enumerate(by_id.values())}
    head_rows, recipe_rows = [], []
    for key, title in recipes.titles_of(sets).items():
        for evaluation in sorted(sets[key], key=lambda e: order.get(e.run_id or "", (True, 1e9))):
            head_rows.append(_head_row(evaluation, by_id.get(evaluation.run_id or ""), title))
        trained = [group for group in groups[key] if group.run and group.run.learner]
        recipe_rows += _recipe_rows(context, trained, baseline, title)
    estimates = [
        EstimateRow(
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
        and run.kind != naming.START
        and run.run_id not in judged
    ]
    return Report(log.name if log else None, head_rows, estimates, recipe_rows, waiting, swept)


def _head_row(evaluation: Evaluation, run: Run | None, split: str) -> HeadRow:
    return HeadRow(
        head=evaluation.name,
        run_id=evaluation.run_id,
        learner=run.learner if run else None,
        profile=run.profile if run else None,
        trained_on=run.n if run else None,
        seed=run.seed if run else None,
        split=split,
        n=evaluation.n,
        metrics=results.metrics_of(evaluation),
    )


def _recipe_rows(
    context: Context, groups: Sequence[Group], baseline: str | None, split: str
) -> list[RecipeRow]:
    if not groups:
        return []
    base = max(groups, key=lambda g: (g.name == baseline, len(g.by_seed) >= SEEDS_NEEDED))
    rows = []
    for group in groups:
        ours, theirs = list(group.by_seed.values()), list(base.by_seed.values())
        verdict: Verdict | None = None
        reason = None
        if group is not base and min(len(ours), len(theirs)) < SEEDS_NEEDED:
            verdict, reason = "unresolved", TOO_FEW_SEEDS
        elif group is not base:
            aligned = compare.paired(context, [*ours, *theirs])
            gap = compare.differences(aligned[: len(ours)], aligned[len(ours) :], ["accuracy"])
            verdict, reason = gap["accuracy"].verdict, gap["accuracy"].reason
        each = [results.metrics_of(evaluation) for evaluation in ours]
        shared = [name for name in each[0] if all(name in metrics for metrics in each)]
        rows.append(
            RecipeRow(
                recipe=group.name,
                learner=group.run.learner if group.run else None,
                trained_on=group.run.n if group.run else None,
                seeds=sorted(seed for seed in group.by_seed if seed is not None),
                split=split,
                metrics={name: Spread.of([m[name].value for m in each]) for name in shared},
                baseline=None if group is base else base.name,
                verdict=verdict,
                reason=reason,
            )
        )
    return rows
