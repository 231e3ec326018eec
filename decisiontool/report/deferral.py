"""Pages about auxiliary channels, refinement and evidence folders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Column, Table, label, with_interval
from decisiontool.stats.bootstrap import Estimate

if TYPE_CHECKING:
    from decisiontool.workflows.channels import ChannelResult
    from decisiontool.workflows.dossier import Evidence
    from decisiontool.workflows.refine import Refined


def channels(results: Sequence[ChannelResult]) -> Iterator[Block]:
    for each in results:
        yield Table(
            f"The {each.channel} channel, on {counted(each.n, 'text')} of {each.data}",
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
                    figures.estimate_cell(row.auroc, "") if row.auroc else "too few",
                    "validated" * row.validated,
                ]
                for row in each.labels
            ],
        )
        why = "no label has ten cases of each kind"
        if each.auroc:
            why = f"its mean AUROC is {each.auroc.value:.3f} {figures.interval(each.auroc)}"
        yield f"For {each.head} it is {'' if each.validated else 'not '}validated: {why}."


def refined(result: Refined) -> Iterator[Block]:
    yield Table(
        f"Errors of {result.parent} on {counted(result.mined_from, 'training row')}",
        [label("kind"), *map(Column, ("errors", "used", "confidence", "margin"))],
        [
            [c.trait, f"{c.errors:,}", f"{c.used:,}", f"{c.confidence:.3f}", f"{c.margin:.3f}"]
            for c in result.categories
        ],
    )
    yield f"Made {result.run}, in {counted(result.steps, 'step')}."
    if result.comparison:
        yield Table(
            f"On {result.split}",
            [label("metric"), Column("parent"), Column("refined"), *with_interval("difference")],
            [
                [
                    figures.title(name := row["metric"]),
                    *(figures.number(row[key], row["metric"]) for key in ("parent", "head")),
                    figures.number(row["difference"], name, "+"),
                    figures.interval(Estimate(0.0, row["low"], row["high"]), name, "+"),
                ]
                for row in result.comparison
            ],
        )
    elif result.on_outcomes:
        gain = result.on_outcomes.gain
        yield (
            f"On held-out outcomes it is {result.on_outcomes.verdict}, with a gain in "
            f"log-likelihood of {gain.value:+.4f} {figures.interval(gain, '', '+')}."
        )
    else:
        yield (
            f"The log has no outcome that is new to both heads. Log more, and then compare them "
            f"with `decisiontool select {result.run} {result.parent}`."
        )


def evidence(result: Evidence, written: bool) -> Iterator[Block]:
    what = f"{result.head} on {result.split} ({counted(result.n, 'answer')})"
    if not result.passed:
        yield Table("", [label(f"{result.path} fails")], [[each] for each in result.problems])
        return
    yield Table(
        what,
        [label("metric"), *with_interval("value")],
        [
            [
                figures.title(name := row["metric"]),
                figures.number(row["value"], name),
                figures.interval(Estimate(0.0, row["low"], row["high"]), name),
            ]
            for row in result.figures["metrics"]
        ],
    )
    if written:
        yield f"Wrote {counted(len(result.files), 'file')} to {result.path}. Start with README.md."
    else:
        yield "Every file matches the manifest, and every figure follows from the records."
    yield f"SHA-256 of the manifest: {result.manifest_sha256}"
