"""Pages about how good heads are: `eval`, `report` and `demo`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, Verbose, label
from decisiontool.report.pages import cascades, off_policy
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import ComparisonResult
    from decisiontool.evaluation.comparison.results_table import (
        EvaluationReport,
        EvaluationRow,
        RecipeRow,
    )
    from decisiontool.evaluation.evaluate import LabelledEvaluation
    from decisiontool.evaluation.labelled.breakdowns import BreakdownRow
    from decisiontool.evaluation.labelled.results import EvaluationResult
    from decisiontool.evaluation.labelled.robustness import SpeedResult
    from decisiontool.experiments.demo import DemoResult

_MAX_CLASSES, _MAX_CLASSES_WITHOUT_FULL = 30, 6
_HEADLINE = ("accuracy", "ece", "aurc")
_OVERVIEW = (*_HEADLINE, "coverage_at_0.05", "macro_f1", "brier", "nll")
_BRIEF = ("accuracy", "ece", "coverage_at_0.05", "mae", "recall")
"""The metrics that `eval` shows without --verbose, if the questions have them."""
_MEANINGS = {
    "accuracy": "share of top answers that are right",
    "macro_f1": "F1, with every option counting the same",
    "ece": "gap between confidence and accuracy",
    "brier": "squared error of the probabilities",
    "nll": "surprise at the right answer, in nats",
    "aurc": "error rate, averaged over all thresholds",
    "rps": "squared error that respects the levels' order",
    "mae": "levels between the score and the right one",
    "recall": "share of true yeses that the head finds",
    "pr_auc": "precision of yes, averaged over recalls",
    "soft_nll": "NLL against soft labels",
    "soft_brier": "Brier against soft labels",
}


def describe_evaluation(result: EvaluationResult) -> Iterator[PageBlock]:
    from decisiontool.evaluation.evaluate import LabelledEvaluation
    from decisiontool.evaluation.off_policy.estimation import OffPolicyEvaluation

    if isinstance(result, OffPolicyEvaluation):
        yield from off_policy.describe_estimate(result)
        if isinstance(result.reference, OffPolicyEvaluation):
            yield off_policy.tabulate_estimates([result, result.reference])
        return
    metrics = [name for name in result.metrics if not name.endswith(ENTROPY_SUFFIX)]
    brief = [name for name in metrics if name in _BRIEF]
    yield Verbose(_tabulate_metrics(result, metrics), _tabulate_metrics(result, brief))
    if isinstance(result, LabelledEvaluation):
        yield from describe_details(result)


def _tabulate_metrics(result: EvaluationResult, metrics: Sequence[str]) -> Table:
    references = [result.reference.metrics] if result.reference else []
    rows = [
        [
            fmt.format_metric_name(name),
            *fmt.split_estimate(result.metrics[name], name),
            *(fmt.format_number(reference[name].value, name) for reference in references),
            _MEANINGS.get(name, "share it could answer at that error rate"),
        ]
        for name in metrics
    ]
    figures = Column.numbers("value", "95% interval", *("reference" for _ in references))
    title = f"{result.head} on {result.split}: {format_count(result.n, 'answer')}"
    return Table(title, [label("metric"), *figures, Column("", numeric=False)], rows)


def describe_details(result: LabelledEvaluation) -> Iterator[PageBlock]:
    """Yield what `eval` shows beyond its metrics: breakdowns, classes, checks and speed."""
    from decisiontool.evaluation.labelled.results import DetailedEvaluation

    full, reference = result.speed is not None, result.reference
    references = reference.breakdowns if isinstance(reference, DetailedEvaluation) else {}
    for by, parts in result.breakdowns.items():
        if len(parts) > 1 and (full or by != "options"):
            yield _tabulate_breakdown(by, parts, references.get(by, ()))
    if full:
        yield _tabulate_classes(result)
    elif len(result.classes) <= _MAX_CLASSES_WITHOUT_FULL:
        yield Verbose(_tabulate_classes(result))
    if (media := result.media) is not None:
        shares = {
            "its own": media.right,
            "none": media.missing,
            "another record's": media.mismatched,
        }
        rows = [(Cell(name), fmt.format_estimate(share)) for name, share in shares.items() if share]
        yield Table(
            "Does the head use the media?", [label("with"), *Column.numbers("accuracy")], rows
        )
    if (order := result.order_sensitivity) is not None:
        yield (
            f"Shuffling the options changed {order.changed.count:,} of "
            f"{format_count(order.changed.of, 'answer')}, and moved {order.total_variation:.4f} of "
            "the probability."
        )
    if result.speed is not None:
        yield " ".join(_list_speed_facts(result.speed))
    if result.filtered:
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in result.filtered.items())
        yield f"{result.filtered_share:.1%} of the records were filtered out: {reasons}."
    yield from result.notes


def get_command_after_evaluation(result: EvaluationResult) -> list[str]:
    """Return the next command. After an estimate from the log, that is a review or a policy."""
    from decisiontool.evaluation.off_policy.estimation import OffPolicyEvaluation

    if result.run_id is None or not isinstance(result, OffPolicyEvaluation):
        return ["report"]
    if result.priced is not None:
        return ["select", result.head, "--promote", "--policy", str(result.priced.policy)]
    if result.labels_wanted:
        return ["review", result.head, "--n", str(result.labels_wanted)]
    return ["policy", "fit", result.head, "--max-risk", "0.05"]


def _tabulate_breakdown(
    by: str, parts: Sequence[BreakdownRow], reference: Sequence[BreakdownRow]
) -> Table:
    metrics = dict.fromkeys(name for part in parts for name in part.metrics)
    columns = [
        (fmt.format_metric_name(m), [part.metrics.get(m) for part in parts]) for m in metrics
    ]
    columns.insert(1, ("majority", [part.majority for part in parts]))
    if accuracies := {part.name: part.metrics["accuracy"] for part in reference}:
        columns.insert(1, ("reference", [accuracies.get(part.name) for part in parts]))
    titles, values = zip(*columns, strict=True)
    rows = [
        [part.name, f"{part.n:,}", *("" if value is None else f"{value:.3f}" for value in row)]
        for part, *row in zip(parts, *values, strict=True)
    ]
    return Table(f"By {by}", [label(by), *map(Column, ("n", *titles))], rows, foldable=True)


def _tabulate_classes(result: LabelledEvaluation) -> Table:
    several_questions = len({row.question for row in result.classes}) > 1
    rows = [
        [
            fmt.format_option(row.question if several_questions else None, row.option),
            *fmt.format_counts(row.gold, row.predicted),
            fmt.format_number(row.right / row.gold if row.gold else None),
        ]
        for row in result.classes[:_MAX_CLASSES]
    ]
    title = "The most common classes" if len(result.classes) > len(rows) else "Classes"
    return Table(title, [label("class"), *map(Column, ("gold", "predicted", "recall"))], rows)


def _list_speed_facts(speed: SpeedResult) -> Iterator[str]:
    yield (
        f"One record alone takes {speed.p50_ms:,.0f} ms (median), and {speed.p95_ms:,.0f} ms at "
        f"the 95th percentile, over {speed.timed_alone} timings."
    )
    if speed.records_per_second is not None:
        yield f"Batches of {speed.batch} run at {speed.records_per_second:,.1f} records a second."
    peaks = {"memory": speed.peak_memory_mb, "GPU memory": speed.peak_gpu_memory_mb}
    yield from (f"Peak {name} is {peak:,.0f} MB." for name, peak in peaks.items() if peak)
    yield (
        f"This was measured on {speed.device} with {format_count(speed.threads, 'thread')}. A "
        f"record has {speed.tokens:,.0f} tokens, {speed.files:.3g} files and {speed.fields:.3g} "
        f"fields of {speed.options:.3g} options."
    )


def _make_metric_columns(metrics: Sequence[str]) -> list[Column]:
    return [Column(fmt.format_metric_name(name), essential=name == "accuracy") for name in metrics]


def describe_evaluations(results: Sequence[EvaluationResult]) -> Iterator[PageBlock]:
    """Yield a table of the results on labels, and a table of the off-policy estimates.

    A log with no labels can have both, because a head that was trained on labels has its own.
    """
    from decisiontool.evaluation.off_policy.estimation import OffPolicyEvaluation

    if labelled := [result for result in results if not isinstance(result, OffPolicyEvaluation)]:
        yield _tabulate_evaluations(labelled)
    if estimated := [result for result in results if isinstance(result, OffPolicyEvaluation)]:
        yield off_policy.tabulate_estimates(estimated)


def _tabulate_evaluations(
    rows: Sequence[EvaluationResult | EvaluationRow], metrics: Sequence[str] = _OVERVIEW
) -> Table:
    """Return a table of heads that were all evaluated on the same rows."""
    return Table(
        f"{rows[0].split}: {format_count(rows[0].n, 'answer')}, with 95% intervals",
        [label("head"), *_make_metric_columns(metrics)],
        [[row.head, *(fmt.format_estimate(row.metrics[m], m) for m in metrics)] for row in rows],
    )


def describe_report(result: EvaluationReport) -> Iterator[PageBlock]:
    if result.bill is not None:
        yield from cascades.describe_bill(result.bill)
    elif not (result.evaluations or result.estimates):
        yield "Nothing has been evaluated yet."
    for split, rows in groupby(result.evaluations, key=lambda row: row.split):
        yield _tabulate_evaluations(list(rows))
        recipes = [row for row in result.recipes if row.split == split]
        if any(len(row.seeds) > 1 for row in recipes):
            yield _tabulate_seed_means(split, recipes)
    if result.estimates:
        yield off_policy.tabulate_estimates(result.estimates)


def _tabulate_seed_means(split: str, recipes: Sequence[RecipeRow]) -> Table:
    baseline = next(row.recipe for row in recipes if row.baseline is None)
    rows: list[list[Cell | str]] = []
    for row in recipes:
        means = (fmt.format_spread(row.metrics[m], m, len(row.seeds)) for m in _HEADLINE)
        verdict = Cell(row.verdict or "baseline", f"({row.reason})" if row.reason else "")
        rows.append([row.recipe, str(len(row.seeds)), *means, verdict])
    columns = [label("recipe"), *Column.numbers("seeds"), *_make_metric_columns(_HEADLINE)]
    title = f"{split}: means over seeds with their range, and accuracy against {baseline}"
    return Table(title, [*columns, label("verdict")], rows)


def describe_comparison(result: ComparisonResult) -> Iterator[PageBlock]:
    seeds_a, seeds_b = len(result.first_heads), len(result.second_heads)
    yield (
        f"A is {result.first} ({format_count(seeds_a, 'head')}) and B is {result.second} "
        f"({format_count(seeds_b, 'head')}), paired on {format_count(result.n, 'answer')} of "
        f"{result.split}."
    )
    rows: list[list[Cell | str]] = []
    unresolved: dict[str, list[str]] = {}
    for metric, gap in result.metrics.items():
        title = fmt.format_metric_name(metric)
        a = fmt.format_spread(gap.first, metric, seeds_a)
        b = fmt.format_spread(gap.second, metric, seeds_b)
        rows.append([title, a, b, fmt.format_estimate(gap, metric, "+"), gap.verdict])
        if gap.reason:
            unresolved.setdefault(gap.reason, []).append(title)
    columns = [label("metric"), Column("A"), Column("B"), *Column.numbers("A - B, 95% interval")]
    yield Table("", [*columns, label("A is")], rows)
    for reason, titles in unresolved.items():
        which = "" if len(titles) == len(rows) else f" ({', '.join(titles)})"
        yield f"Unresolved{which}: {reason}."


def describe_demo(result: DemoResult) -> Iterator[PageBlock]:
    yield _tabulate_evaluations(result.evaluations, _OVERVIEW[:4])
    gap = result.accuracy
    low, high = (100 * (gap.value if end is None else end) for end in (gap.low, gap.high))
    direction = "more" if gap.value >= 0 else "less"
    caveat = ", which may be chance" if low <= 0 <= high else ""
    opening = "On the model-written sample, the" if result.model_written else "The"
    yield (
        f"{opening} default learner, which also uses the log's "
        f"{format_count(result.failures, 'failure')}, is {abs(100 * gap.value):.1f} points "
        f"{direction} accurate than fine-tuning on the successes alone "
        f"(95% interval {low:+z.1f} to {high:+z.1f}{caveat}). Its calibration error is "
        f"{result.ece.first.mean:.3f}, against {result.ece.second.mean:.3f}."
    )
