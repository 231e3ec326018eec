"""Pages about auxiliary channels, refinement and evidence folders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label

if TYPE_CHECKING:
    from decisiontool.artifacts.evidence_folder import EvidenceResult
    from decisiontool.evaluation.labelled.channel_validation import ChannelResult
    from decisiontool.training.refinement import RefineResult


def describe_channels(results: Sequence[ChannelResult]) -> Iterator[PageBlock]:
    columns = [
        label("label"),
        Column("known"),
        Column("applies"),
        *Column.numbers("AUROC"),
        label(""),
    ]
    for result in results:
        rows: list[list[Cell | str]] = []
        for row in result.labels:
            auroc = fmt.format_estimate(row.auroc) if row.auroc else "too few"
            status = "validated" if row.validated else ""
            rows.append([row.label, *fmt.format_counts(row.n, row.positives), auroc, status])
        texts = format_count(result.n, "text")
        yield Table(f"The {result.channel} channel, on {texts} of {result.data}", columns, rows)
        reason = "no label has ten cases where it applies and ten where it doesn't"
        if result.auroc:
            reason = f"its mean AUROC is {fmt.format_estimate(result.auroc)}"
        status = "validated" if result.validated else "not validated"
        yield f"The channel is {status} for {result.head}: {reason}."


def describe_refinement(result: RefineResult) -> Iterator[PageBlock]:
    yield Table(
        f"Errors of {result.parent} on {format_count(result.mined_from, 'training row')}",
        [label("kind"), *map(Column, ("errors", "used", "confidence", "margin"))],
        [
            [c.trait, f"{c.errors:,}", f"{c.used:,}", f"{c.confidence:.3f}", f"{c.margin:.3f}"]
            for c in result.categories
        ],
    )
    yield f"Made {result.run} in {format_count(result.steps, 'step')}."
    if result.comparison:
        rows = []
        for row in result.comparison:
            metric = row["metric"]
            values = [fmt.format_number(row[key], metric) for key in ("parent", "head")]
            difference = fmt.format_number(row["difference"], metric, "+")
            interval = fmt.format_bounds(row["low"], row["high"], metric, "+")
            rows.append([fmt.format_metric_name(metric), *values, difference, interval])
        columns = [label("metric"), Column("parent"), Column("refined")]
        columns += Column.numbers("difference", "95% interval")
        yield Table(f"On {result.split}", columns, rows)
    elif result.on_outcomes:
        gain = result.on_outcomes.accuracy_gain
        yield (
            f"On held-out outcomes it is {result.on_outcomes.verdict}, with a gain in "
            f"accuracy of {gain.value:+.4f} {fmt.format_interval(gain, sign='+')}."
        )
    else:
        yield (
            "The log has no outcome that is new to both heads. Log more outcomes, and then compare "
            f"the heads with `decisiontool select {result.run} {result.parent}`."
        )


def describe_evidence(result: EvidenceResult, written: bool) -> Iterator[PageBlock]:
    if not result.passed:
        yield Table("", [label(f"{result.path} fails")], [[text] for text in result.problems])
        return
    rows = [
        [
            fmt.format_metric_name(metric := row["metric"]),
            fmt.format_number(row["value"], metric),
            fmt.format_bounds(row["low"], row["high"], metric),
        ]
        for row in result.figures["metrics"]
    ]
    title = f"{result.head} on {result.split} ({format_count(result.n, 'answer')})"
    yield Table(title, [label("metric"), *Column.numbers("value", "95% interval")], rows)
    if written:
        files = format_count(len(result.files), "file")
        yield f"Wrote {files} to {result.path}. Start with README.md."
    else:
        yield "Every file matches the manifest, and every figure follows from the records."
    yield f"SHA-256 of the manifest: {result.manifest_sha256}"
