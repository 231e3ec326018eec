"""Pages about logs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import listed
from decisiontool.report.blocks import Block, Column, Table, label
from decisiontool.report.figures import counted
from decisiontool.schema.records import DEFAULT_QUESTION

if TYPE_CHECKING:
    from decisiontool.workflows.logs import LogStats, LogSummary, OptionStats
    from decisiontool.workflows.simulate import Simulated

_MOST_OPTIONS = 12


def _share(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def simulated(result: Simulated) -> Iterator[Block]:
    opening = "Made the log" if result.created else "That simulation is already in the log"
    splits = ", ".join(f"{name} ({size:,})" for name, size in result.splits.items()) or "none"
    yield (
        f"{opening} {result.log}: {counted(result.interactions, 'interaction')} with "
        f"{result.settings['options']} options, {result.right:,} right and {result.wrong:,} wrong. "
        f"Labelled splits: {splits}."
    )


def listing(summaries: Sequence[LogSummary]) -> Iterator[Block]:
    if not summaries:
        yield "There are no logs yet."
        return
    yield Table(
        "",
        [
            label("log"),
            Column("interactions", essential=True),
            Column("runs", essential=True),
            label("source"),
        ],
        [
            [s.name + " (current)" * s.current, f"{s.interactions:,}", str(s.runs), _source(s)]
            for s in summaries
        ],
    )


def _source(summary: LogSummary) -> str:
    if not summary.simulated:
        return "real"
    given = summary.settings
    details = ", ".join(f"{key} {given[key]}" for key in ("options", "epsilon", "flip", "seed"))
    return f"simulated {given['dataset']}: {details}"


def stats(result: LogStats, every_option: bool) -> Iterator[Block]:
    propensities = "unknown"
    if result.with_propensity:
        propensities = f"{result.min_propensity:.3g} to {result.max_propensity:.3g}"
        propensities += f", known for {result.with_propensity:,}"
    yield Table(
        f"The log {result.log}: {counted(result.interactions, 'interaction')}",
        [Column(name, essential=True) for name in ("right", "wrong", "pending", "success")]
        + [Column("corrections"), Column("orphan outcomes")],
        [
            [
                *(f"{count:,}" for count in (result.right, result.wrong, result.pending)),
                _share(result.success_rate),
                *(f"{count:,}" for count in (result.corrections, result.orphan_outcomes)),
            ]
        ],
    )
    if result.options:
        yield _by_option(result.options, every_option)
    untried = [_option_name(option) for option in result.options if not option.taken]
    unconfirmed = [_option_name(o) for o in result.options if o.wrong and not o.right]
    yield " ".join(
        [f"Propensities: {propensities}."]
        + [f"Never tried: {listed(untried, _MOST_OPTIONS)}."] * bool(untried)
        + [f"Tried but never right: {listed(unconfirmed, _MOST_OPTIONS)}."] * bool(unconfirmed)
    )


def _by_option(options: Sequence[OptionStats], every_option: bool) -> Table:
    title = "By option"
    if not every_option and len(options) > _MOST_OPTIONS:
        title = f"The {_MOST_OPTIONS} most taken of {len(options):,} options (--all lists them all)"
        options = sorted(options, key=lambda option: -option.taken)[:_MOST_OPTIONS]
    return Table(
        title,
        [label("option"), *map(Column, ("offered", "taken", "right", "wrong", "success"))],
        [
            [
                _option_name(o),
                *(f"{count:,}" for count in (o.offered, o.taken, o.right, o.wrong)),
                _share(o.success_rate),
            ]
            for o in options
        ],
    )


def _option_name(option: OptionStats) -> str:
    question = None if option.question == DEFAULT_QUESTION else option.question
    return " / ".join(filter(None, [question, option.label, option.option]))
