"""What `eval` says beyond its metrics: breakdowns, class counts, checks and speed.

Pages about how good heads are: `eval`, `report` and `demo`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, cast

from decisiontool.errors import format_count
from decisiontool.report import charts, formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label, make_interval_columns
from decisiontool.report.formatting import format_estimate, format_spread
from decisiontool.report.pages import off_policy
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import ComparisonResult
    from decisiontool.evaluation.comparison.results_table import (
        EvaluationReport,
        EvaluationRow,
        RecipeRow,
    )
    from decisiontool.evaluation.evaluate import LabelledEvaluation
    from decisiontool.evaluation.inspection import EvaluationCurves
    from decisiontool.evaluation.labelled.breakdowns import BreakdownRow
    from decisiontool.evaluation.labelled.results import EvaluationResult
    from decisiontool.evaluation.labelled.robustness import MediaCheck, SpeedResult
    from decisiontool.experiments.demo import DemoResult


_CLASSES_SHOWN, _CLASSES_UNASKED = 30, 6


def describe_details(result: LabelledEvaluation) -> Iterator[PageBlock]:
    full = result.speed is not None
    references = getattr(result.reference, "breakdowns", {})
    for by, parts in result.breakdowns.items():
        if len(parts) > 1 and (full or by != "options"):
            yield _breakdown(by, parts, references.get(by, ()))
    if full or len(result.classes) <= _CLASSES_UNASKED:
        yield from _classes(result)
    if result.media is not None:
        yield _media(result.media)
    if (order := result.order_sensitivity) is not None:
        yield (
            f"Shuffling the options changed {order.changed.count:,} of "
            f"{format_count(order.changed.of, 'answer')}, and moved {order.total_variation:.4f} of the "
            "probability."
        )
    if result.speed is not None:
        yield _speed(result.speed)
    if result.filtered:
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in result.filtered.items())
        yield f"{result.filtered_share:.1%} of the records were filtered out: {reasons}."
    yield from result.notes


def _breakdown(by: str, parts: Sequence[BreakdownRow], reference: Sequence[BreakdownRow]) -> Table:
    metrics = list(dict.fromkeys(name for part in parts for name in part.metrics))
    theirs = {part.name: part.metrics["accuracy"] for part in reference}
    beside = ["reference"] * bool(theirs) + ["majority"]
    titles = [
        "n",
        *map(formatting.format_metric_name, metrics[:1]),
        *beside,
        *map(formatting.format_metric_name, metrics[1:]),
    ]
    rows = []
    for part in parts:
        first, *rest = (part.metrics.get(name) for name in metrics)
        values = [first, *([theirs.get(part.name)] if theirs else []), part.majority, *rest]
        rows.append([part.name, f"{part.n:,}", *("" if x is None else f"{x:.3f}" for x in values)])
    return Table(f"By {by}", [label(by), *map(Column, titles)], rows, foldable=True)


def _classes(result: LabelledEvaluation) -> Iterator[PageBlock]:
    several = len({each.question for each in result.classes}) > 1
    rows = [
        [
            f"{each.question}: " * several + each.option,
            *(f"{count:,}" for count in (each.gold, each.predicted)),
            formatting.format_number(each.right / each.gold if each.gold else None),
        ]
        for each in result.classes[:_CLASSES_SHOWN]
    ]
    title = "The commonest classes" if len(result.classes) > len(rows) else "Classes"
    yield Table(title, [label("class"), *map(Column, ("gold", "predicted", "recall"))], rows)


def _media(check: MediaCheck) -> Table:
    shares = {"its own": check.right, "none": check.missing, "another record's": check.mismatched}
    rows = [(Cell(name), formatting.format_share(own)) for name, own in shares.items() if own]
    return Table(
        "Does it read the media?", [label("with"), Column("accuracy", essential=True)], rows
    )


def _speed(speed: SpeedResult) -> str:
    parts = [
        f"One record alone takes {speed.p50_ms:,.0f} ms (median), and {speed.p95_ms:,.0f} ms at "
        f"the 95th percentile, over {speed.timed_alone}."
    ]
    if speed.records_per_second is not None:
        parts.append(f"{speed.batch} at once go at {speed.records_per_second:,.1f} a second.")
    peaks = {"memory": speed.peak_memory_mb, "GPU memory": speed.peak_gpu_memory_mb}
    parts += [f"Peak {name} is {peak:,.0f} MB." for name, peak in peaks.items() if peak]
    parts.append(
        f"That is on {speed.device} with {format_count(speed.threads, 'thread')}; a record has "
        f"{speed.tokens:,.0f} tokens, {speed.files:.3g} files and {speed.fields:.3g} fields of "
        f"{speed.options:.3g} options."
    )
    return " ".join(parts)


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
    return [
        Column(formatting.format_metric_name(name), essential=name == "accuracy")
        for name in metrics
    ]


def describe_evaluations(results: Sequence[EvaluationResult]) -> Iterator[PageBlock]:
    """In a log with no labels, only a head that was trained on some has labelled results."""
    if labelled := [each for each in results if not off_policy.is_off_policy(each)]:
        yield tabulate_evaluations(labelled)
    if estimated := list(filter(off_policy.is_off_policy, results)):
        yield off_policy.tabulate_estimates(estimated)


def describe_evaluation(result: EvaluationResult) -> Iterator[PageBlock]:
    if off_policy.is_off_policy(result):
        yield from off_policy.describe_estimate(result)
        if result.reference is not None and off_policy.is_off_policy(result.reference):
            yield off_policy.tabulate_estimates([result, result.reference])
        return
    theirs = result.reference.metrics if result.reference else {}
    yield Table(
        f"{result.head} on {result.split}: {format_count(result.n, 'answer')}",
        [
            label("metric"),
            *make_interval_columns("value"),
            *[Column("reference", essential=True)] * bool(theirs),
            Column("", numeric=False),
        ],
        [
            [
                formatting.format_metric_name(name),
                formatting.format_number(estimate.value, name),
                formatting.format_interval(estimate, name) or "n/a",
                *([formatting.format_number(theirs[name].value, name)] if theirs else []),
                _MEANINGS.get(name, "share it could answer at that error rate"),
            ]
            for name, estimate in result.metrics.items()
            if not name.endswith(ENTROPY_SUFFIX)
        ],
    )
    if hasattr(result, "filtered"):
        yield from describe_details(cast("LabelledEvaluation", result))


def tabulate_evaluations(
    rows: Sequence[EvaluationResult | EvaluationRow], metrics: Sequence[str] = _OVERVIEW
) -> Table:
    """Heads that were evaluated on the same rows."""
    return Table(
        f"{rows[0].split}: {format_count(rows[0].n, 'answer')}, with 95% intervals",
        [label("head"), *_metric_columns(metrics)],
        [[row.head, *(format_estimate(row.metrics[m], m) for m in metrics)] for row in rows],
    )


def describe_report(result: EvaluationReport) -> Iterator[PageBlock]:
    if not (result.evaluations or result.estimates):
        yield "Nothing has been evaluated yet."
    for split, rows in groupby(result.evaluations, key=lambda row: row.split):
        yield tabulate_evaluations(list(rows))
        recipes = [row for row in result.recipes if row.split == split]
        if any(len(row.seeds) > 1 for row in recipes):
            yield _seed_means(split, recipes)
    if result.estimates:
        yield off_policy.tabulate_estimates(result.estimates)


def describe_curves(shapes: Mapping[str, EvaluationCurves]) -> Iterator[PageBlock]:
    if shapes:
        yield charts.build_risk_coverage(shapes)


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
                *(format_spread(row.metrics[m], m, len(row.seeds)) for m in _HEADLINE),
                _verdict(row.verdict or "baseline", row.reason),
            ]
            for row in rows
        ],
    )


def _verdict(verdict: str, reason: str | None) -> Cell:
    return Cell(verdict, f"({reason})" if reason else "")


def describe_comparison(result: ComparisonResult) -> Iterator[PageBlock]:
    seeds = len(result.first_heads), len(result.second_heads)
    yield (
        f"A is {result.first} ({format_count(seeds[0], 'head')}) and B is {result.second} "
        f"({format_count(seeds[1], 'head')}), paired on {format_count(result.n, 'answer')} of {result.split}."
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
                formatting.format_metric_name(name),
                format_spread(gap.first, name, seeds[0]),
                format_spread(gap.second, name, seeds[1]),
                format_estimate(gap, name, "+"),
                gap.verdict,
            ]
            for name, gap in result.metrics.items()
        ],
    )
    reasons: dict[str, list[str]] = {}
    for name, gap in result.metrics.items():
        if gap.reason:
            reasons.setdefault(gap.reason, []).append(formatting.format_metric_name(name))
    for reason, names in reasons.items():
        which = "" if len(names) == len(result.metrics) else f" ({', '.join(names)})"
        yield f"Unresolved{which}: {reason}."


def describe_demo(result: DemoResult) -> Iterator[PageBlock]:
    yield tabulate_evaluations(result.evaluations, _OVERVIEW[:4])
    gap = result.accuracy
    low, high = (100 * (gap.value if end is None else end) for end in (gap.low, gap.high))
    effect = "more" if gap.value >= 0 else "less"
    doubt = ", which may be chance" if low <= 0 <= high else ""
    where = "On the model-written sample, the" if result.model_written else "The"
    yield (
        f"{where} default learner, which also uses the log's "
        f"{format_count(result.failures, 'failure')}, is {abs(100 * gap.value):.1f} points {effect} "
        "accurate than fine-tuning on the successes alone "
        f"(95% interval {low:+z.1f} to {high:+z.1f}{doubt}). Its calibration error is "
        f"{result.ece.first.mean:.3f}, against {result.ece.second.mean:.3f}."
    )
