"""`report --study`: a study's tables, from stored per-record results. No model is loaded."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from decisiontool.context import Context, begin_read
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison import paired_metrics
from decisiontool.evaluation.labelled import results, stored_answers
from decisiontool.experiments.study_spec import (
    AXES,
    FIRST,
    START,
    HeadVariant,
    StudyArm,
    StudyColumnSpec,
    StudySpec,
    StudyTableSpec,
)
from decisiontool.experiments.table_plan import ContrastTerm, TablePlan
from decisiontool.runs.run_lookup import ALL_STUDIES, TEMPERATURE_SUFFIX
from decisiontool.runs.training_stats import TRAINING_STAT_NAMES, compute_training_stats
from decisiontool.stats import bootstrap, diagnostics
from decisiontool.stats.reward_gradients import GoldLogitShift
from decisiontool.stats.scores import Floats, MetricInputs
from decisiontool.stats.verdicts import MIN_SEEDS, Verdict, judge_across_seeds
from decisiontool_store import logs
from decisiontool_store.tracking import evaluations, runs, studies
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run, RunKind


@dataclass(frozen=True)
class StudyMetric:
    value: float
    """The mean over seeds, or a difference of such means."""
    seeds: int
    min: float | None = None
    """With `max`, the range over seeds. A difference has none."""
    max: float | None = None
    low: float | None = None
    """With `high`, the 95% interval of a difference, or of a single seed."""
    high: float | None = None
    verdict: Verdict | None = None
    reason: str | None = None


@dataclass(frozen=True)
class StudyRow:
    arm: StudyArm
    seeds: list[int]
    """Those that have finished. Empty for a log's own logger, which has none."""
    figures: list[StudyMetric | None]
    """One for each column. None where the figure doesn't apply, or its cells haven't run."""
    rewards: list[GoldLogitShift]


@dataclass(frozen=True)
class StudyTable:
    title: str
    axes: list[str]
    """Those that tell its rows apart."""
    columns: list[dict[str, Any]]
    rows: list[StudyRow]


@dataclass(frozen=True)
class StudyReport:
    study: str
    description: str
    cells: int
    unfinished: int
    failures: list[str]
    left_out: dict[str, int]
    """By split, the most questions that a head deferred as too long."""
    tables: list[StudyTable]


def report_studies(
    context: Context, /, names: str | Sequence[str] = ALL_STUDIES
) -> list[StudyReport]:
    """Build the tables of studies that `sweep` has run here, by the names that it gave them."""
    with begin_read(context) as db:
        known = {study.name: study for study in studies.list_all(db)}
    if not known:
        raise InputError("No study has run in this workspace. `decisiontool sweep` lists some.")
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in (*known, ALL_STUDIES):
            raise build_unknown_error(
                "study", name, known, "Those are the ones that have run here."
            )
    wanted = known if ALL_STUDIES in names else dict.fromkeys(names)
    return [_StudyReportBuilder(context, known[name]).report() for name in wanted]


_TermEvaluations: TypeAlias = list[list[list[Evaluation]]]
"""By term, seed and split."""


class _CellRun(NamedTuple):
    log_id: int
    run: Run
    draw: int


class _StudyReportBuilder:
    def __init__(self, context: Context, stored: studies.StoredStudy) -> None:
        self._context, self._stored = context, stored
        self._layout = TablePlan(StudySpec.model_validate(stored.definition))
        with begin_read(context) as db:
            log_ids = {log.name: log.log_id for log in logs.list_all(db)}
            every = {run.run_id: run for run in runs.list_all(db)}
            cells = [c for c in stored.cells if c["run_id"] in every and c["log"] in log_ids]
            used = {log_ids[cell["log"]] for cell in cells}
            self._evaluations = {log_id: evaluations.list_all(db, log_id) for log_id in used}
            self._points = {c["run_id"]: runs.read_checkpoints(db, c["run_id"]) for c in cells}
        self._named = {(run.log_id, run.name): run for run in every.values()}
        self._cells: dict[StudyArm, dict[int | None, _CellRun]] = {a: {} for a in self._layout.arms}
        for cell in cells:
            arm = StudyArm(**{axis: cell[axis] for axis in AXES})
            self._cells[arm][cell["seed"]] = _CellRun(
                log_ids[cell["log"]], every[cell["run_id"]], arm.draw
            )
        self._columns: dict[str, dict[str, Any]] = {}
        self._results: dict[object, MetricInputs] = {}
        self._resampled: dict[object, Floats] = {}

    def report(self) -> StudyReport:
        study, cells = self._layout.study, self._stored.cells
        used = [
            [self._evaluation(place, head, split) for head, split in needs]
            for arm, needs in self._layout.required_evaluations().items()
            for place in self._cells[arm].values()
        ]
        left_out: Counter[str] = Counter()
        for each in filter(None, chain.from_iterable(used)):
            left_out |= Counter({each.split: each.summary.get(results.LEFT_OUT_KEY, 0)})
        return StudyReport(
            study=self._stored.name,
            description=study.description,
            cells=len(cells),
            unfinished=len(cells) - sum(map(all, used)),
            failures=list(dict.fromkeys(cell["error"] for cell in cells if cell["error"])),
            left_out=dict(left_out),
            tables=list(map(self._table, study.tables)),
        )

    def _table(self, table: StudyTableSpec) -> StudyTable:
        arms = self._layout.rows(table)
        rows = [
            StudyRow(
                arm,
                [seed for seed in self._cells[arm] if seed is not None],
                [self._figure(arm, column) for column in table.columns],
                self._rewards(arm, table.rewards_on) if table.rewards_on else [],
            )
            for arm in arms
        ]
        varied = [
            a for a in AXES if a == "learner" or len({getattr(x, a) for x in arms} - {None}) > 1
        ]
        return StudyTable(table.title, varied, list(map(self._described, table.columns)), rows)

    def _described(self, column: StudyColumnSpec) -> dict[str, Any]:
        def spelt(axis: str, value: object) -> object:
            value = self._layout.first_value(axis) if value == FIRST else value
            return Path(str(value)).name if axis == "profile" else value

        against = [{k: spelt(k, v) for k, v in change.items()} for change in column.against or ()]
        return column.model_dump() | {"against": against}

    def _evaluation(self, place: _CellRun, head: HeadVariant, split: str) -> Evaluation | None:
        log_id, run, draw = place
        found = (
            self._named.get((log_id, run.name + TEMPERATURE_SUFFIX))
            if head == "temperature"
            else run
        )
        if found is None:
            return None
        rows = self._stored.splits[str(draw)][split]
        return results.find_newest(self._evaluations[log_id], found, rows, last=head == "last")

    def _rewards(self, arm: StudyArm, split: str) -> list[GoldLogitShift]:
        places = self._cells[arm].values()
        found = [e for place in places if (e := self._evaluation(place, "selected", split))]
        if not found:
            return []
        return stored_answers.simulate_reward_movements(
            self._context, found, next(iter(places)).run
        )

    def _figure(self, arm: StudyArm, column: StudyColumnSpec) -> StudyMetric | None:
        terms = self._layout.terms(arm, column)
        if not terms:
            return None
        if column.metric in TRAINING_STAT_NAMES:
            values = [self._facts(term.arm, column.metric) for term in terms]
            return _plain(terms, values) if all(values) else None

        splits = self._layout.splits(column)
        sides: _TermEvaluations = []
        for term in terms:
            places = self._cells[term.arm].values()
            found = ([self._evaluation(place, term.head, s) for s in splits] for place in places)
            sides.append([[e for e in seed if e] for seed in found if all(seed)])
        if not all(sides):
            return None
        samples = self._samples(arm, terms, sides, column)
        if samples is None:
            return None
        values = [[float(seed[0]) for seed in side] for side in samples]
        total = sum(t.sign * np.mean(side, axis=0) for t, side in zip(terms, samples, strict=True))
        estimate = bootstrap.summarise(np.asarray(total))
        if math.isnan(estimate.value):
            return None
        figure = replace(_plain(terms, values), low=estimate.low, high=estimate.high)
        if len(terms) == 2 and column.metric in diagnostics.LOWER_IS_BETTER_BY_METRIC:
            ours, theirs = (
                side * MIN_SEEDS if self._is_given(term.arm, other.arm) else side
                for term, other, side in zip(terms, terms[::-1], values, strict=True)
            )
            judged = judge_across_seeds(
                ours,
                theirs,
                estimate,
                lower_is_better=diagnostics.LOWER_IS_BETTER_BY_METRIC[column.metric],
            )
            return replace(figure, verdict=judged.verdict, reason=judged.reason or None)
        return figure

    def _is_given(self, arm: StudyArm, other: StudyArm) -> bool:
        """Whether an arm brings no luck of training: it is untrained, or the other's one parent."""
        own = [place.run for place in self._cells[arm].values()]
        parents = {place.run.parent_id for place in self._cells[other].values()}
        return None in self._cells[arm] and (
            own[0].kind == RunKind.START or parents == {own[0].run_id}
        )

    def _facts(self, arm: StudyArm, name: str) -> list[float]:
        trained = [] if arm.learner == START else [place.run for place in self._cells[arm].values()]
        facts = (
            getattr(compute_training_stats(run, self._points[run.run_id]), name, None)
            for run in trained
        )
        return [value for value in facts if value is not None]

    def _samples(
        self,
        arm: StudyArm,
        terms: Sequence[ContrastTerm],
        sides: _TermEvaluations,
        column: StudyColumnSpec,
    ) -> list[list[Floats]] | None:
        """By term and seed: the mean over splits, on the data and then on any resamples."""
        resample, splits = len(terms) > 1 or len(sides[0]) == 1, len(sides[0][0])
        totals: list[list[Floats]] = [[np.zeros(1) for _ in side] for side in sides]
        for stream in range(splits):
            chosen = [seed[stream] for side in sides for seed in side]
            aligned = self._aligned(chosen, column.kind)
            if not len(aligned[0].record):
                return None
            rows = (column.kind, stream, frozenset(each.data_sha256 for each in chosen))
            each = iter(zip(chosen, aligned, strict=True))
            for term, side in zip(terms, totals, strict=True):
                # With `of`, another arm's answers are judged at this row's flip rate.
                flip = arm.flip if column.of else term.arm.flip
                metric = diagnostics.find_metric(column.metric, flip)
                assert metric is not None
                for i in range(len(side)):
                    evaluation, scored = next(each)
                    key = (evaluation.evaluation_id, column.metric, flip, rows)
                    if resample and key not in self._resampled:
                        self._resampled[key] = bootstrap.resample_metric(scored, metric, stream)
                    once = np.ones((1, len(scored.record)))
                    values = self._resampled[key] if resample else metric(scored, once)
                    side[i] = side[i] + values / splits
        return totals

    def _aligned(self, chosen: Sequence[Evaluation], kind: str | None) -> list[MetricInputs]:
        if missing := [e.evaluation_id for e in chosen if e.evaluation_id not in self._columns]:
            with begin_read(self._context) as db:
                self._columns |= {each: evaluations.read_results(db, each) for each in missing}
        if len({evaluation.data_sha256 for evaluation in chosen}) > 1:
            return paired_metrics.align_results(
                chosen, [self._columns[e.evaluation_id] for e in chosen], kind
            )
        for each in chosen:
            if (key := (each.evaluation_id, kind)) not in self._results:
                (self._results[key],) = paired_metrics.align_results(
                    [each], [self._columns[key[0]]], kind
                )
        return [self._results[each.evaluation_id, kind] for each in chosen]


def _plain(terms: Sequence[ContrastTerm], values: Sequence[Sequence[float]]) -> StudyMetric:
    """From each term's value for each seed."""
    value = sum(term.sign * fmean(side) for term, side in zip(terms, values, strict=True))
    if len(terms) > 1:
        return StudyMetric(value, len(values[0]))
    return StudyMetric(value, len(values[0]), min(values[0]), max(values[0]))
