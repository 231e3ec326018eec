"""Pages about how good heads are: `eval`, `report` and `demo`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, cast

from decisiontool.errors import counted
from decisiontool.report import charts, details, estimates, figures
from decisiontool.report.blocks import Block, Cell, Column, Table, label, with_interval
from decisiontool.report.figures import estimate_cell, spread_cell
from decisiontool.stats.metrics import BY_ENTROPY

if TYPE_CHECKING:
    from decisiontool.workflows.compare import Comparison
    from decisiontool.workflows.demo import Demo
    from decisiontool.workflows.evaluate import Measured
    from decisiontool.workflows.inspection import Shape
    from decisiontool.workflows.report import HeadRow, RecipeRow, Report
    from decisiontool.workflows.results import Evaluated

_HEADLINE = ("accuracy", "ece", "aurc")
_OVERVIEW = (*_HEADLINE, "coverage_at_0.05", "macro_f1", "brier", "nll")

_MEANINGS = {
    "accuracy": "share of top answers that are right",
    "macro_f1": "F1, with every option counting the same",
    "ece": "gap between confidence and accuracy",
    "brier": "squared error of the probabilities",
    "nll": "surprise at the right answer, in nats",
    "aurc": "error rate, averaged over all thresholds",
    "rps": "squared error that respects the levels' order",
    "mae": "levels between the score and the right one",
    "recall": "share of true yeses that it finds",
    "pr_auc": "precision of yes, averaged over recalls",
    "soft_nll": "NLL against soft labels",
    "soft_brier": "Brier against soft labels",
}


def _metric_columns(metrics: Sequence[str]) -> list[Column]:
    return [Column(figures.title(name), essential=name == "accuracy") for name in metrics]


def several(results: Sequence[Evaluated]) -> Iterator[Block]:
    """In a log with no labels, only a head that was trained on some has labelled results."""
    if labelled := [each for each in results if not estimates.is_estimate(each)]:
        yield side_by_side(labelled)
    if estimated := list(filter(estimates.is_estimate, results)):
        yield estimates.side_by_side(estimated)


def evaluation(result: Evaluated) -> Iterator[Block]:
    if estimates.is_estimate(result):
        yield from estimates.estimate(result)
        if result.reference is not None and estimates.is_estimate(result.reference):
            yield estimates.side_by_side([result, result.reference])
        return
    theirs = result.reference.metrics if result.reference else {}
    yield Table(
        f"{result.head} on {result.split}: {counted(result.n, 'answer')}",
        [
            label("metric"),
            *with_interval("value"),
            *[Column("reference", essential=True)] * bool(theirs),
            Column("", numeric=False),
        ],
        [
            [
                figures.title(name),
                figures.number(estimate.value, name),
                figures.interval(estimate, name) or "n/a",
                *([figures.number(theirs[name].value, name)] if theirs else []),
                _MEANINGS.get(name, "share it could answer at that error rate"),
            ]
            for name, estimate in result.metrics.items()
            if not name.endswith(BY_ENTROPY)
        ],
    )
    if hasattr(result, "filtered"):
        yield from details.details(cast("Measured", result))


def side_by_side(rows: Sequence[Evaluated | HeadRow], metrics: Sequence[str] = _OVERVIEW) -> Table:
    """Heads that were evaluated on the same rows."""
    return Table(
        f"{rows[0].split}: {counted(rows[0].n, 'answer')}, with 95% intervals",
        [label("head"), *_metric_columns(metrics)],
        [[row.head, *(estimate_cell(row.metrics[m], m) for m in metrics)] for row in rows],
    )


def report(result: Report) -> Iterator[Block]:
    if not (result.evaluations or result.estimates):
        yield "Nothing has been evaluated yet."
    for split, rows in groupby(result.evaluations, key=lambda row: row.split):
        yield side_by_side(list(rows))
        recipes = [row for row in result.recipes if row.split == split]
        if any(len(row.seeds) > 1 for row in recipes):
            yield _seed_means(split, recipes)
    if result.estimates:
        yield estimates.side_by_side(result.estimates)


def curves(shapes: Mapping[str, Shape]) -> Iterator[Block]:
    if shapes:
        yield charts.risk_coverage(shapes)


def _seed_means(split: str, rows: Sequence[RecipeRow]) -> Table:
    baseline = next(row.recipe for row in rows if row.baseline is None)
    return Table(
        f"{split}: means over seeds with their range, and accuracy against {baseline}",
        [
            label("recipe"),
            Column("seeds", essential=True),
            *_metric_columns(_HEADLINE),
            label("verdict"),
        ],
        [
            [
                row.recipe,
                str(len(row.seeds)),
                *(spread_cell(row.metrics[m], m, len(row.seeds)) for m in _HEADLINE),
                _verdict(row.verdict or "baseline", row.reason),
            ]
            for row in rows
        ],
    )


def _verdict(verdict: str, reason: str | None) -> Cell:
    return Cell(verdict, f"({reason})" if reason else "")


def comparison(result: Comparison) -> Iterator[Block]:
    seeds = len(result.first_heads), len(result.second_heads)
    yield (
        f"A is {result.first} ({counted(seeds[0], 'head')}) and B is {result.second} "
        f"({counted(seeds[1], 'head')}), paired on {counted(result.n, 'answer')} of {result.split}."
    )
    yield Table(
        "",
        [
            label("metric"),
            Column("A"),
            Column("B"),
            Column("A - B, 95% interval", essential=True),
            label("A is"),
        ],
        [
            [
                figures.title(name),
                spread_cell(gap.first, name, seeds[0]),
                spread_cell(gap.second, name, seeds[1]),
                estimate_cell(gap, name, "+"),
                gap.verdict,
            ]
            for name, gap in result.metrics.items()
        ],
    )
    reasons: dict[str, list[str]] = {}
    for name, gap in result.metrics.items():
        if gap.reason:
            reasons.setdefault(gap.reason, []).append(figures.title(name))
    for reason, names in reasons.items():
        which = "" if len(names) == len(result.metrics) else f" ({', '.join(names)})"
        yield f"Unresolved{which}: {reason}."


def demo(result: Demo) -> Iterator[Block]:
    yield side_by_side(result.evaluations, _OVERVIEW[:4])
    gap = result.accuracy
    low, high = (100 * (gap.value if end is None else end) for end in (gap.low, gap.high))
    effect = "more" if gap.value >= 0 else "less"
    doubt = ", which may be chance" if low <= 0 <= high else ""
    where = "On the model-written sample, the" if result.model_written else "The"
    yield (
        f"{where} default learner, which also uses the log's "
        f"{counted(result.failures, 'failure')}, is {abs(100 * gap.value):.1f} points {effect} "
        "accurate than fine-tuning on the successes alone "
        f"(95% interval {low:+z.1f} to {high:+z.1f}{doubt}). Its calibration error is "
        f"{result.ece.first.mean:.3f}, against {result.ece.second.mean:.3f}."
    )
