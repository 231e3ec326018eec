"""Tables and lines about a log's heads, for the dashboard.

Recipes over their seeds, as table rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import MARKERS, Cell, Column, Table, label
from decisiontool.report.pages.policies import format_confidence, format_percent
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
"""What each column of `runs` sorts by. None is the order of training."""

_BAR = 12


def list_title_fields(board: Leaderboard) -> Iterator[tuple[str, str]]:
    if board.log is not None:
        yield "log", board.log.name
    if board.split is not None:
        yield "rows", board.split
    if board.log is not None:
        yield from (("policy", str(board.policy.version)), ("live", board.live))


def format_progress(each: TrainingProgress, log: Log | None) -> str:
    filled = _BAR * each.done // max(each.total, 1)
    where = "" if log is not None and log.log_id == each.log_id else " (another log)"
    count = f" {each.done:,} of {each.total:,}" * (each.total > 1)
    bar = "\u2588" * filled + "\u2591" * (_BAR - filled)
    return f"{bar} {each.name}{where}: {each.task.lower()}{count}  {each.detail}".strip()


def tabulate_runs(
    board: Leaderboard, entries: Sequence[LeaderboardEntry], marked: Sequence[str], sort: str | None
) -> Table:
    def figure(entry: LeaderboardEntry, metric: str) -> Cell | str:
        if metric not in entry.metrics:
            return "not evaluated" * (metric == "accuracy")
        cell = formatting.format_estimate(entry.metrics[metric], metric)
        return Cell("~" * entry.is_estimate + cell.text, cell.detail)

    def cell(entry: LeaderboardEntry, key: str | None) -> Cell | str:
        if key is None:
            mark = MARKERS[marked.index(entry.name)] if entry.name in marked else " "
            return f"{mark} {'live' * entry.live}".rstrip()
        if key in _METRICS:
            return figure(entry, key)
        value = entry.value(key)
        return "" if value is None else f"{value:,}" if key == "n" else str(value)

    titles = {None: " " * 6, "name": "head", "n": "N"}
    columns = [
        Column(
            (titles.get(key) or formatting.format_metric_name(key or ""))
            + " \u25be" * (key == sort and bool(key)),
            numeric=key not in (None, "name", "learner"),
            essential=key in (None, "name", "accuracy", sort),
        )
        for key in SORT_KEYS
    ]
    count = format_count(len(board.entries), "head")
    title = count if len(entries) == len(board.entries) else f"{len(entries):,} of {count}"
    title += ", ~ estimated from logged outcomes" * any(entry.is_estimate for entry in entries)
    return Table(title, columns, [[cell(entry, key) for key in SORT_KEYS] for entry in entries])


def list_head_facts(entry: LeaderboardEntry) -> Iterator[tuple[str, str]]:
    """Its metrics, how it was made, and its settings."""
    for name, found in entry.metrics.items():
        if name in (*_METRICS, "brier", "nll"):
            yield (
                formatting.format_metric_name(name),
                f"{formatting.format_number(found.value, name)} {formatting.format_interval(found, name)}",
            )
    if entry.evaluation is not None:
        rows = "logged outcomes" if entry.is_estimate else f"rows of {entry.evaluation.split}"
        yield "judged on", f"{entry.evaluation.n:,} {rows}"
    if (run := entry.run) is None:
        return
    if is_stack(run):
        yield "stack", f"{run.settings['train']['folds']} folds, in {run.seconds:.0f} s"
    elif run.steps:
        yield "chosen step", f"{run.selected_step:,} of {run.steps:,}, in {run.seconds:.0f} s"
    if (temperature := run.diagnostics.get("temperature")) and not is_stack(run):
        yield "temperature", f"{temperature:.3f}"
    yield "made", f"{run.created_at:%Y-%m-%d %H:%M} UTC, as {run.run_id}"
    yield "profile", run.profile
    hashes = {"weights": run.weights_sha256, "data": run.data_sha256}
    yield from ((name, value[:16]) for name, value in hashes.items() if value)
    for key, value in flatten_keys(run.provenance):
        if value is not None:
            yield key.removeprefix("packages."), str(value)[: 16 if key == "commit" else None]
    tables = ("head", "train", "learner", *["labels"] * (run.kind == "labels"))
    for table in (name for name in tables if run.settings.get(name)):
        own = (f"{k}={v}" for k, v in flatten_keys(run.settings[table]) if v is not None)
        yield f"[{table}]", ", ".join(own)


def tabulate_at_coverage(
    shapes: Mapping[str, EvaluationCurves], coverage: float, markers: Sequence[str]
) -> Table:
    rows: list[list[Cell | str]] = []
    for marker, (name, shape) in zip(markers, shapes.items(), strict=True):
        i = shape.index_at_coverage(coverage)
        ends = f"[{shape.ends[0][i]:.1%}, {shape.ends[1][i]:.1%}]" if shape.ends else ""
        risk = Cell("~" * shape.estimated + f"{shape.risk[i]:.2%}", ends)
        rows.append(
            [
                marker,
                name,
                format_confidence(shape.threshold[i]),
                format_percent(shape.coverage[i]),
                risk,
            ]
        )
    numbers = (Column(title, essential=True) for title in ("threshold", "coverage", "error rate"))
    return Table(f"At the cursor, {coverage:.0%}", [label(" "), label("head"), *numbers], rows)


def format_calibration_summary(
    before: LeaderboardEntry | None, after: LeaderboardEntry | None
) -> str:
    def ece(entry: LeaderboardEntry) -> str:
        found = entry.metrics["ece"]
        return f"{'~' * entry.is_estimate}{formatting.format_number(found.value)} {formatting.format_interval(found)}"

    if before is not None and after is not None:
        return f"{before.name}: ECE {ece(before)} before correction, and {ece(after)} after."
    if before is not None and before.run is not None and is_stack(before.run):
        return f"ECE {ece(before)}. Training calibrated this head, so it needs no correction."
    if before is not None:
        return f"ECE {ece(before)}. Correct it: `decisiontool correct {before.name}`, then `eval`."
    assert after is not None
    return f"ECE {ece(after)} after correction. `decisiontool eval --all` adds the one before."


def tabulate_bins(shapes: Mapping[str, EvaluationCurves]) -> Table:
    """The most confident first, since most answers are there."""
    numbered = [
        dict(
            zip(
                confidence_bin(np.array([b.confidence for b in own.bins])).tolist(),
                own.bins,
                strict=True,
            )
        )
        for own in shapes.values()
    ]
    rows = []
    for number in sorted({key for own in numbered for key in own}, reverse=True):
        row: list[Cell | str] = [f"{number / ECE_BINS:.0%}+"]
        for found in (own.get(number) for own in numbered):
            right = found and Cell(
                f"{found.accuracy.value:.0%}", formatting.format_interval(found.accuracy)
            )
            row += [f"{found.n:,}", right] if found and right else ["", ""]
        rows.append(row)
    columns = [Column(title, essential=True) for _ in shapes for title in ("n", "right")]
    return Table(
        f"Bins: {' | '.join(shapes)}" if len(shapes) > 1 else "Bins",
        [label("from"), *columns],
        rows,
    )


def build_recipe_row(point: SeedPoint, metric: str) -> list[Cell | str]:
    seeds = len(point.evaluations)
    spread = formatting.format_spread(point.spread(metric), metric, seeds)
    figure = spread if seeds > 1 else Cell(spread.text, "(one seed)")
    return [point.recipe, f"{point.n:,}", f"{point.flip:g}", str(seeds), figure]


def build_recipe_columns(metric: str) -> list[Column]:
    figure = Column(f"{formatting.format_metric_name(metric)} (range)", essential=True)
    return [label("recipe"), Column("N", essential=True), Column("flips"), Column("seeds"), figure]


def tabulate_recipes(points: Sequence[SeedPoint], metric: str) -> Table:
    return Table(
        "By N and flip rate",
        build_recipe_columns(metric),
        [build_recipe_row(point, metric) for point in points],
    )


def tabulate_verdicts(
    points: Sequence[SeedPoint],
    metric: str,
    baseline: str,
    rivals: Sequence[SeedPoint | None],
    gaps: Sequence[MetricDifference | None],
) -> Table:
    """A gap that is None, though there is a rival, is still being worked out."""
    rows = []
    for point, rival, gap in zip(points, rivals, gaps, strict=True):
        word = "baseline" if point.recipe == baseline else "\u2026" if rival else "no pair"
        judged = [formatting.format_estimate(gap, metric, "+"), gap.verdict] if gap else ["", word]
        rows.append([*build_recipe_row(point, metric), *judged])
    own = [
        replace(column, essential=column.title != "seeds")
        for column in build_recipe_columns(metric)
    ]
    extra = [Column("gap", essential=True), label("verdict")]
    return Table(f"Means over seeds, against {baseline}", [*own, *extra], rows)


def explain_verdict(
    point: SeedPoint,
    metric: str,
    baseline: str,
    rival: SeedPoint | None,
    gap: MetricDifference | None,
) -> str:
    values = ", ".join(
        formatting.format_number(value, metric) for value in point.values(metric)[:5]
    )
    text = f"{format_count(len(point.evaluations), 'seed')}: {values}."
    if gap is not None:
        why = f": {gap.reason}" if gap.reason else ""
        difference = f"{formatting.format_number(gap.value, metric, '+')} {formatting.format_interval(gap, metric, '+')}"
        return f"{text} Paired, {difference}, so {gap.verdict}{why}."
    if rival is None and point.recipe != baseline:
        text += f" {baseline} has no run at this N and flip rate."
    return text + " `decisiontool train --seed 1` adds another." * (len(point.evaluations) == 1)
