"""`report --compare`: two heads or two recipes on the same records, paired."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_read, find_optional_log
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.evaluation.labelled import results
from decisiontool.runs import run_lookup, seed_groups
from decisiontool.stats import bootstrap
from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS
from decisiontool.stats.scores import MetricInputs
from decisiontool.stats.verdicts import Verdict, judge_across_seeds
from decisiontool_store import logs
from decisiontool_store.sql import Db
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation


@dataclass(frozen=True)
class SeedSpread:
    """A metric over seeds."""

    mean: float
    min: float
    max: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "SeedSpread":
        return cls(fmean(values), min(values), max(values))


@dataclass(frozen=True)
class MetricDifference:
    first: SeedSpread
    second: SeedSpread
    value: float
    """The first's mean less the second's, with its paired interval."""
    low: float | None
    high: float | None
    verdict: Verdict
    """On the first."""
    reason: str | None
    """Why it is unresolved."""


@dataclass(frozen=True)
class ComparisonResult:
    first: str
    second: str
    first_heads: list[str]
    second_heads: list[str]
    split: str
    n: int
    metrics: dict[str, MetricDifference]


def compare_heads(
    context: Context, /, first: str, second: str, *, split: str | None = None
) -> ComparisonResult:
    """Compare two heads, files of predictions, or recipes as `report` lists them."""
    with begin_read(context) as db:
        log = find_optional_log(db, context.log)
        sides = [_candidates(db, log, name, split) for name in (first, second)]
    pairs = [(a, b) for a in sides[0] for b in sides[1] if _same_rows(a[0], b[0])]
    if not pairs:
        raise InputError(
            f"{first} and {second} weren't evaluated on the same rows. "
            "Run `decisiontool eval` on each with the same --data or --split."
        )
    ours, theirs = max(
        pairs, key=lambda p: ("test" in (p[0][0].split, p[1][0].split), p[0][0].created_at)
    )
    n, differences = compare_evaluations(context, ours, theirs, METRICS)
    return ComparisonResult(
        first=first,
        second=second,
        first_heads=[evaluation.name for evaluation in ours],
        second_heads=[evaluation.name for evaluation in theirs],
        split=(ours if ours[0].run_id else theirs)[0].split,
        n=n,
        metrics=differences,
    )


def compare_evaluations(
    context: Context, left: Sequence[Evaluation], right: Sequence[Evaluation], names: Iterable[str]
) -> tuple[int, dict[str, MetricDifference]]:
    """Return the number of rows that all share, and each metric's `left` minus `right` on them.

    Each side has one evaluation for each seed.
    """
    chosen, stored, found = [*left, *right], [], {}
    for evaluation in chosen:
        # One transaction for each, so that a large comparison doesn't hold the store for long.
        with begin_read(context) as db:
            stored.append(evaluations.read_results(db, evaluation.evaluation_id))
    aligned = align_results(chosen, stored)
    first, second = aligned[: len(left)], aligned[len(left) :]
    once = np.ones((1, len(first[0].record)))
    for name, gap in bootstrap.estimate_differences(first, second, names).items():
        ours, theirs = (
            [float(METRICS[name](r, once)[0]) for r in side] for side in (first, second)
        )
        judged = judge_across_seeds(ours, theirs, gap, lower_is_better=name in LOWER_IS_BETTER)
        found[name] = MetricDifference(
            SeedSpread.from_values(ours),
            SeedSpread.from_values(theirs),
            **vars(gap),
            verdict=judged.verdict,
            reason=judged.reason or None,
        )
    return once.size, found


def align_results(
    chosen: Sequence[Evaluation], stored: Sequence[Mapping[str, Any]], kind: str | None = None
) -> list[MetricInputs]:
    """Put the rows that all the evaluations share in one order. `kind` keeps one question type."""
    rows = [np.arange(len(columns["id"])) for columns in stored]
    if len({evaluation.data_sha256 for evaluation in chosen}) > 1:
        keys = _keys(stored)
        shared = [key for key in keys[0] if all(key in others for others in keys)]
        rows = [np.array([places[key] for key in shared], dtype=np.int64) for places in keys]
        answers = {tuple(columns["gold"][each]) for columns, each in zip(stored, rows, strict=True)}
        if not shared or len(answers) > 1:
            raise InputError(
                f"{chosen[0].name} and {chosen[-1].name} can't be paired: they need rows with the "
                "same ids and labels, or with no ids and the same labels in the same order."
            )
    if kind is not None:
        rows = [each[c["kind"][each] == kind] for c, each in zip(stored, rows, strict=True)]
    return [results.build_results(c).take(each) for c, each in zip(stored, rows, strict=True)]


def _keys(stored: Sequence[Mapping[str, Any]]) -> list[dict[object, int]]:
    """Rows are matched by id. If a file has none, they are matched by position, all or nothing."""
    unnamed = any(columns["id"][0].startswith(results.ROW_ID_PREFIX) for columns in stored)
    keys: list[dict[object, int]] = []
    for columns in stored:
        size = len(columns["id"])
        named = zip(columns["id"], columns["question"], columns["label"], strict=True)
        keys.append({(size, i) if unnamed else key: i for i, key in enumerate(named)})
    return keys


def _same_rows(first: Evaluation, second: Evaluation) -> bool:
    """Predictions carry no states, so whether they match is found only by pairing them."""
    return first.data_sha256 == second.data_sha256 or None in (first.run_id, second.run_id)


def _candidates(
    db: Db, log: logs.Log | None, name: str, split: str | None
) -> list[list[Evaluation]]:
    """What the name refers to, once for each set of rows that it was evaluated on."""
    every = evaluations.list_all(db, log.log_id if log else None)
    by_id = {run.run_id: run for run in runs.list_all(db)}
    groups = [
        group
        for rows in seed_groups.group_by_data_hash(every).values()
        for group in seed_groups.group_seeds(rows, by_id)
    ]
    found = [[evaluation] for evaluation in every if evaluation.name == name]
    found = found or [list(group.by_seed.values()) for group in groups if group.name == name]
    if not found:
        if variants := {g.name for g in groups if g.run and g.run.learner == name}:
            raise InputError(f"Say which {name} recipe: {join_names(map(repr, sorted(variants)))}.")
        try:
            run = run_lookup.find_run(db, log, name)
        except InputError:
            names = [*(each.name for each in every), *(group.name for group in groups)]
            raise build_unknown_error("run or recipe", name, dict.fromkeys(names)) from None
        wanted = [
            e for e in every if (results.is_for_run(e, run) if run else e.name == run_lookup.START)
        ]
        found = [[evaluation] for evaluation in wanted]
    found = [each for each in found if split in (None, each[0].split) or each[0].run_id is None]
    if not found:
        flag = f" --split {split}" if split else ""
        raise InputError(
            f"{name} hasn't been evaluated on labels. If the log has none, compare heads with "
            f"`decisiontool select A B`. Otherwise run `decisiontool eval {name}{flag}`."
        )
    return found
