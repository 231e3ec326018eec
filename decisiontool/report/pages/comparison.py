"""Tables and text that compare a log's heads and recipes, for the dashboard and the HTML report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import MARKERS, Cell, Column, Table, label
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats.metrics import ECE_BINS, confidence_bin

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
    from decisiontool.evaluation.comparison.paired_metrics import MetricDifference
    from decisiontool.evaluation.comparison.seed_curves import SeedPoint
    from decisiontool.evaluation.inspection import EvaluationCurves
    from decisiontool.training.jobs import TrainingProgress
    from decisiontool_store.logs import Log


_METRICS = ("accuracy", "ece", "aurc", "coverage_at_0.05", "macro_f1")
SORT_KEYS = (None, "name", *_METRICS[:3], "n", "seed", *_METRICS[3:], "learner")
"""The sort key of each column of `tabulate_runs`. None is the order of training."""

_BAR_WIDTH = 12


def list_title_fields(board: Leaderboard) -> Iterator[tuple[str, str]]:
    if board.log is not None:
        yield "log", board.log.name
    if board.split is not None:
        yield "rows", board.split
    if board.log is not None:
        yield from (("policy", str(board.policy.version)), ("live", board.live))


def format_progress(job: TrainingProgress, log: Log | None) -> str:
    filled = _BAR_WIDTH * job.done // max(job.total, 1)
    where = "" if log is not None and log.log_id == job.log_id else " (another log)"
    count = f" {job.done:,} of {job.total:,}" if job.total > 1 else ""
    bar = "\u2588" * filled + "\u2591" * (_BAR_WIDTH - filled)
    return f"{bar} {job.name}{where}: {job.task.lower()}{count}  {job.detail}".strip()


def tabulate_runs(
    board: Leaderboard, entries: Sequence[LeaderboardEntry], marked: Sequence[str], sort: str | None
) -> Table:
    def format_cell(entry: LeaderboardEntry, key: str | None) -> Cell | str:
        if key is None:
            mark = MARKERS[marked.index(entry.name)] if entry.name in marked else " "
            return f"{mark} live" if entry.live else mark.strip()
        if key in entry.metrics:
            return _format_metric(entry, key)
        if key in _METRICS:
            return "not evaluated" if key == "accuracy" else ""
        value = entry.value(key)
        return "" if value is None else f"{value:,}" if key == "n" else str(value)

    columns = []
    for key in SORT_KEYS:
        name = {"name": "head", "n": "N"}.get(key, fmt.format_metric_name(key)) if key else " " * 6
        name += " \u25be" if key and key == sort else ""
        numeric = key not in (None, "name", "learner")
        columns.append(Column(name, numeric, essential=key in (None, "name", "accuracy", sort)))
    count = format_count(len(board.entries), "head")
    title = count if len(entries) == len(board.entries) else f"{len(entries):,} of {count}"
    if any(entry.is_estimate for entry in entries):
        title += ", ~ estimated from logged outcomes"
    return Table(title, columns, [[format_cell(e, key) for key in SORT_KEYS] for e in entries])


def _format_metric(entry: LeaderboardEntry, metric: str) -> Cell:
    cell = fmt.format_estimate(entry.metrics[metric], metric)
    return Cell(fmt.mark_estimate(cell.text, entry.is_estimate), cell.detail)


def list_head_facts(entry: LeaderboardEntry) -> Iterator[tuple[str, str]]:
    """Yield a head's metrics, how it was made and its settings, as (name, text) pairs."""
    for name, estimate in entry.metrics.items():
        if name in (*_METRICS, "brier", "nll"):
            yield fmt.format_metric_name(name), str(fmt.format_estimate(estimate, name))
    if entry.evaluation is not None:
        rows = "logged outcomes" if entry.is_estimate else f"rows of {entry.evaluation.split}"
        yield "judged on", f"{entry.evaluation.n:,} {rows}"
    if (run := entry.run) is None:
        return
    if is_stack(run):
        yield "stack", f"{run.settings['train']['folds']} folds, in {run.seconds:.0f} s"
    elif run.steps:
        yield "chosen step", f"{run.selected_step:,} of {run.steps:,}, in {run.seconds:.0f} s"
    if (temperature := run.info.temperature) and not is_stack(run):
        yield "temperature", f"{temperature:.3f}"
    yield "made", f"{run.created_at:%Y-%m-%d %H:%M} UTC, as {run.run_id}"
    yield "profile", run.profile
    hashes = {"weights": run.weights_sha256, "data": run.data_sha256}
    yield from ((name, value[:16]) for name, value in hashes.items() if value)
    for key, value in flatten_keys(run.provenance):
        if value is not None:
            yield key.removeprefix("packages."), str(value)[: 16 if key == "commit" else None]
    for table in ("head", "train", "learner", "labels"):
        if run.settings.get(table) and (table != "labels" or run.kind == "labels"):
            pairs = (f"{k}={v}" for k, v in flatten_keys(run.settings[table]) if v is not None)
            yield f"[{table}]", ", ".join(pairs)


def tabulate_at_coverage(
    by_head: Mapping[str, EvaluationCurves], coverage: float, markers: Sequence[str]
) -> Table:
    rows: list[list[Cell | str]] = []
    for marker, (name, curves) in zip(markers, by_head.items(), strict=True):
        i = curves.index_at_coverage(coverage)
        interval = f"[{curves.ends[0][i]:.1%}, {curves.ends[1][i]:.1%}]" if curves.ends else ""
        risk = Cell(fmt.mark_estimate(f"{curves.risk[i]:.2%}", curves.estimated), interval)
        threshold = fmt.format_confidence(curves.threshold[i])
        rows.append([marker, name, threshold, fmt.format_percent(curves.coverage[i]), risk])
    columns = Column.texts(" ", "head") + Column.numbers("threshold", "coverage", "error rate")
    return Table(f"At the cursor, {coverage:.0%}", columns, rows)


def format_calibration_summary(
    before: LeaderboardEntry | None, after: LeaderboardEntry | None
) -> str:
    def ece(entry: LeaderboardEntry) -> Cell:
        return _format_metric(entry, "ece")

    if before is not None and after is not None:
        return f"{before.name}: ECE {ece(before)} before correction, and {ece(after)} after."
    if before is not None and before.run is not None and is_stack(before.run):
        return f"ECE {ece(before)}. Training calibrated this head, so it needs no correction."
    if before is not None:
        return f"ECE {ece(before)}. Correct it: `decisiontool correct {before.name}`, then `eval`."
    assert after is not None
    return f"ECE {ece(after)} after correction. `decisiontool eval --all` adds the ECE before."


def tabulate_bins(by_head: Mapping[str, EvaluationCurves]) -> Table:
    """Return the calibration bins, the most confident first because it holds most answers."""
    heads = []
    for curves in by_head.values():
        indices = confidence_bin(np.array([b.confidence for b in curves.bins])).tolist()
        heads.append(dict(zip(indices, curves.bins, strict=True)))
    rows = []
    for index in sorted({index for bins in heads for index in bins}, reverse=True):
        row: list[Cell | str] = [f"{index / ECE_BINS:.0%}+"]
        for bins in heads:
            if b := bins.get(index):
                row += [
                    f"{b.n:,}",
                    Cell(f"{b.accuracy.value:.0%}", fmt.format_interval(b.accuracy)),
                ]
            else:
                row += ["", ""]
        rows.append(row)
    title = f"Bins: {' | '.join(by_head)}" if len(by_head) > 1 else "Bins"
    return Table(title, [label("from"), *Column.numbers("n", "right") * len(by_head)], rows)


def _build_recipe_row(point: SeedPoint, metric: str) -> list[Cell | str]:
    seeds = len(point.evaluations)
    spread = fmt.format_spread(point.spread(metric), metric, seeds)
    figure = spread if seeds > 1 else Cell(spread.text, "(one seed)")
    return [point.recipe, f"{point.n:,}", f"{point.flip:g}", str(seeds), figure]


def _build_recipe_columns(metric: str) -> list[Column]:
    figure = Column(f"{fmt.format_metric_name(metric)} (range)", essential=True)
    return [label("recipe"), *Column.numbers("N", "flips"), Column("seeds"), figure]


def tabulate_recipes(points: Sequence[SeedPoint], metric: str) -> Table:
    rows = [_build_recipe_row(point, metric) for point in points]
    return Table("By N and flip rate", _build_recipe_columns(metric), rows)


def tabulate_verdicts(
    points: Sequence[SeedPoint],
    metric: str,
    baseline: str,
    rivals: Sequence[SeedPoint | None],
    gaps: Sequence[MetricDifference | None],
) -> Table:
    """Return each recipe's gap to the baseline. A rival with a gap of None is still loading."""
    rows = []
    for point, rival, gap in zip(points, rivals, gaps, strict=True):
        status = "baseline" if point.recipe == baseline else "\u2026" if rival else "no pair"
        verdict = [fmt.format_estimate(gap, metric, "+"), gap.verdict] if gap else ["", status]
        rows.append([*_build_recipe_row(point, metric), *verdict])
    columns = [*_build_recipe_columns(metric), *Column.numbers("gap"), label("verdict")]
    return Table(f"Means over seeds, against {baseline}", columns, rows)


def explain_verdict(
    point: SeedPoint,
    metric: str,
    baseline: str,
    rival: SeedPoint | None,
    gap: MetricDifference | None,
) -> str:
    values = ", ".join(fmt.format_number(value, metric) for value in point.values(metric)[:5])
    text = f"{format_count(len(point.evaluations), 'seed')}: {values}."
    if gap is not None:
        reason = f": {gap.reason}" if gap.reason else ""
        difference = fmt.format_estimate(gap, metric, "+")
        return f"{text} Paired gap: {difference}, so {gap.verdict}{reason}."
    if rival is None and point.recipe != baseline:
        text += f" {baseline} has no run at this N and flip rate."
    if len(point.evaluations) == 1:
        text += " `decisiontool train --seed 1` adds another seed."
    return text
