"""Tables and lines about a log's heads, for the dashboard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.dotted import flattened
from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import MARKERS, Cell, Column, Table, label
from decisiontool.report.policies import level, percent
from decisiontool.stats.metrics import ECE_BINS, confidence_bin
from decisiontool.workflows.training_facts import is_stack

if TYPE_CHECKING:
    from decisiontool.workflows.board import Board, Entry
    from decisiontool.workflows.inspection import Shape
    from decisiontool.workflows.progress import Training
    from decisiontool_store.logs import Log

_METRICS = ("accuracy", "ece", "aurc", "coverage_at_0.05", "macro_f1")
SORTS = (None, "name", *_METRICS[:3], "n", "seed", *_METRICS[3:], "learner")
"""What each column of `runs` sorts by. None is the order of training."""

_BAR = 12


def heading(board: Board) -> Iterator[tuple[str, str]]:
    if board.log is not None:
        yield "log", board.log.name
    if board.split is not None:
        yield "rows", board.split
    if board.log is not None:
        yield from (("policy", str(board.policy.version)), ("live", board.live))


def training(each: Training, log: Log | None) -> str:
    filled = _BAR * each.done // max(each.total, 1)
    where = "" if log is not None and log.log_id == each.log_id else " (another log)"
    count = f" {each.done:,} of {each.total:,}" * (each.total > 1)
    bar = "\u2588" * filled + "\u2591" * (_BAR - filled)
    return f"{bar} {each.name}{where}: {each.task.lower()}{count}  {each.detail}".strip()


def runs(board: Board, entries: Sequence[Entry], marked: Sequence[str], sort: str | None) -> Table:
    def figure(entry: Entry, metric: str) -> Cell | str:
        if metric not in entry.metrics:
            return "not evaluated" * (metric == "accuracy")
        cell = figures.estimate_cell(entry.metrics[metric], metric)
        return Cell("~" * entry.estimated + cell.text, cell.detail)

    def cell(entry: Entry, key: str | None) -> Cell | str:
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
            (titles.get(key) or figures.title(key or "")) + " \u25be" * (key == sort and bool(key)),
            numeric=key not in (None, "name", "learner"),
            essential=key in (None, "name", "accuracy", sort),
        )
        for key in SORTS
    ]
    count = counted(len(board.entries), "head")
    title = count if len(entries) == len(board.entries) else f"{len(entries):,} of {count}"
    title += ", ~ estimated from logged outcomes" * any(entry.estimated for entry in entries)
    return Table(title, columns, [[cell(entry, key) for key in SORTS] for entry in entries])


def facts(entry: Entry) -> Iterator[tuple[str, str]]:
    """Its metrics, how it was made, and its settings."""
    for name, found in entry.metrics.items():
        if name in (*_METRICS, "brier", "nll"):
            yield (
                figures.title(name),
                f"{figures.number(found.value, name)} {figures.interval(found, name)}",
            )
    if entry.evaluation is not None:
        rows = "logged outcomes" if entry.estimated else f"rows of {entry.evaluation.split}"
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
    for key, value in flattened(run.provenance):
        if value is not None:
            yield key.removeprefix("packages."), str(value)[: 16 if key == "commit" else None]
    tables = ("head", "train", "learner", *["labels"] * (run.kind == "labels"))
    for table in (name for name in tables if run.settings.get(name)):
        own = (f"{k}={v}" for k, v in flattened(run.settings[table]) if v is not None)
        yield f"[{table}]", ", ".join(own)


def at_coverage(shapes: Mapping[str, Shape], coverage: float, markers: Sequence[str]) -> Table:
    rows: list[list[Cell | str]] = []
    for marker, (name, shape) in zip(markers, shapes.items(), strict=True):
        i = shape.at(coverage)
        ends = f"[{shape.ends[0][i]:.1%}, {shape.ends[1][i]:.1%}]" if shape.ends else ""
        risk = Cell("~" * shape.estimated + f"{shape.risk[i]:.2%}", ends)
        rows.append([marker, name, level(shape.threshold[i]), percent(shape.coverage[i]), risk])
    numbers = (Column(title, essential=True) for title in ("threshold", "coverage", "error rate"))
    return Table(f"At the cursor, {coverage:.0%}", [label(" "), label("head"), *numbers], rows)


def corrected(before: Entry | None, after: Entry | None) -> str:
    def ece(entry: Entry) -> str:
        found = entry.metrics["ece"]
        return f"{'~' * entry.estimated}{figures.number(found.value)} {figures.interval(found)}"

    if before is not None and after is not None:
        return f"{before.name}: ECE {ece(before)} before correction, and {ece(after)} after."
    if before is not None and before.run is not None and is_stack(before.run):
        return f"ECE {ece(before)}. Training calibrated this head, so it needs no correction."
    if before is not None:
        return f"ECE {ece(before)}. Correct it: `decisiontool correct {before.name}`, then `eval`."
    assert after is not None
    return f"ECE {ece(after)} after correction. `decisiontool eval --all` adds the one before."


def bins(shapes: Mapping[str, Shape]) -> Table:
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
            right = found and Cell(f"{found.accuracy.value:.0%}", figures.interval(found.accuracy))
            row += [f"{found.n:,}", right] if found and right else ["", ""]
        rows.append(row)
    columns = [Column(title, essential=True) for _ in shapes for title in ("n", "right")]
    return Table(
        f"Bins: {' | '.join(shapes)}" if len(shapes) > 1 else "Bins",
        [label("from"), *columns],
        rows,
    )
