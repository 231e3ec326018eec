"""Pages about auxiliary channels, refinement and evidence folders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label, make_interval_columns
from decisiontool.stats.bootstrap import Estimate

if TYPE_CHECKING:
    from decisiontool.artifacts.evidence_folder import EvidenceResult
    from decisiontool.evaluation.labelled.channel_validation import ChannelResult
    from decisiontool.training.refinement import RefineResult


def describe_channels(results: Sequence[ChannelResult]) -> Iterator[PageBlock]:
    for each in results:
        yield Table(
            f"The {each.channel} channel, on {format_count(each.n, 'text')} of {each.data}",
            [
                label("label"),
                Column("known"),
                Column("applies"),
                Column("AUROC", essential=True),
                label(""),
            ],
            [
                [
                    *(row.label, f"{row.n:,}", f"{row.positives:,}"),
                    formatting.format_estimate(row.auroc, "") if row.auroc else "too few",
                    "validated" * row.validated,
                ]
                for row in each.labels
            ],
        )
        why = "no label has ten cases of each kind"
        if each.auroc:
            why = (
                f"its mean AUROC is {each.auroc.value:.3f} {formatting.format_interval(each.auroc)}"
            )
        yield f"For {each.head} it is {'' if each.validated else 'not '}validated: {why}."


def describe_refinement(result: RefineResult) -> Iterator[PageBlock]:
    yield Table(
        f"Errors of {result.parent} on {format_count(result.mined_from, 'training row')}",
        [label("kind"), *map(Column, ("errors", "used", "confidence", "margin"))],
        [
            [c.trait, f"{c.errors:,}", f"{c.used:,}", f"{c.confidence:.3f}", f"{c.margin:.3f}"]
            for c in result.categories
        ],
    )
    yield f"Made {result.run}, in {format_count(result.steps, 'step')}."
    if result.comparison:
        yield Table(
            f"On {result.split}",
            [
                label("metric"),
                Column("parent"),
                Column("refined"),
                *make_interval_columns("difference"),
            ],
            [
                [
                    formatting.format_metric_name(name := row["metric"]),
                    *(
                        formatting.format_number(row[key], row["metric"])
                        for key in ("parent", "head")
                    ),
                    formatting.format_number(row["difference"], name, "+"),
                    formatting.format_interval(Estimate(0.0, row["low"], row["high"]), name, "+"),
                ]
                for row in result.comparison
            ],
        )
    elif result.on_outcomes:
        gain = result.on_outcomes.gain
        yield (
            f"On held-out outcomes it is {result.on_outcomes.verdict}, with a gain in "
            f"log-likelihood of {gain.value:+.4f} {formatting.format_interval(gain, '', '+')}."
        )
    else:
        yield (
            f"The log has no outcome that is new to both heads. Log more, and then compare them "
            f"with `decisiontool select {result.run} {result.parent}`."
        )


def describe_evidence(result: EvidenceResult, written: bool) -> Iterator[PageBlock]:
    what = f"{result.head} on {result.split} ({format_count(result.n, 'answer')})"
    if not result.passed:
        yield Table("", [label(f"{result.path} fails")], [[each] for each in result.problems])
        return
    yield Table(
        what,
        [label("metric"), *make_interval_columns("value")],
        [
            [
                formatting.format_metric_name(name := row["metric"]),
                formatting.format_number(row["value"], name),
                formatting.format_interval(Estimate(0.0, row["low"], row["high"]), name),
            ]
            for row in result.figures["metrics"]
        ],
    )
    if written:
        yield f"Wrote {format_count(len(result.files), 'file')} to {result.path}. Start with README.md."
    else:
        yield "Every file matches the manifest, and every figure follows from the records."
    yield f"SHA-256 of the manifest: {result.manifest_sha256}"
