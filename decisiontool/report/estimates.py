"""Pages about heads that are judged by logged outcomes alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeGuard

from decisiontool.errors import counted
from decisiontool.report import figures, noise
from decisiontool.report.blocks import Block, Column, Table, label, with_interval
from decisiontool.report.figures import estimate_cell

if TYPE_CHECKING:
    from decisiontool.workflows.off_policy import Estimated
    from decisiontool.workflows.report import EstimateRow
    from decisiontool.workflows.results import Evaluated

_ROWS = {
    "accuracy": ("accuracy", "the estimate to use"),
    "versus_logger": ("versus logger", "less that of the policy that logged"),
    "ece": ("ECE", "gap between confidence and accuracy; rough"),
    "dm": ("direct", "the head's own word; its interval is too narrow"),
    "ips": ("IPS", "outcomes weighted by 1 / propensity"),
    "snips": ("SNIPS", "the same, over the sum of the weights"),
    "dr": ("doubly robust", "direct, mended by weighted outcomes"),
}


def is_estimate(result: Evaluated) -> TypeGuard[Estimated]:
    return hasattr(result, "effective_n")


def estimate(result: Estimated) -> Iterator[Block]:
    rows = []
    for name, (title, meaning) in _ROWS.items():
        found, sign = result.metrics[name], "+" * (name == "versus_logger")
        if result.with_propensity or name not in ("ips", "snips", "dr"):
            interval = figures.interval(found, name, sign) or "n/a"
            rows.append([title, figures.number(found.value, name, sign), interval, meaning])
    yield Table(
        f"{result.head}, estimated from {counted(result.n, 'logged outcome')}",
        [
            label("estimate"),
            *with_interval("value"),
            Column("", numeric=False),
        ],
        rows,
    )
    yield Table(
        "If it acted only from a threshold up",
        [
            Column(title, essential=True)
            for title in ("threshold", "coverage", "estimated error rate")
        ],
        [
            [f"{p.threshold:.4f}", f"{p.coverage:.0%}", estimate_cell(p.risk, "")]
            for p in result.risk_coverage[-6:]
        ],
    )
    for key, parts in result.breakdowns.items():
        yield Table(
            f"By {key}",
            [label(key), Column("n"), *with_interval("accuracy"), Column("logged success")],
            [
                [
                    *(part.name, f"{part.n:,}", f"{part.metrics['accuracy']:.3f}"),
                    "n/a" if part.low is None else f"[{part.low:.3f}, {part.high:.3f}]",
                    f"{part.metrics['success_rate']:.3f}",
                ]
                for part in parts
            ],
        )
    yield " ".join(_about_rows(result))
    yield _bounds(result)
    if result.false_right or result.false_wrong:
        yield from noise.flips(result)
    if advice := " ".join(_exploring(result)):
        yield advice


def _exploring(result: Estimated) -> Iterator[str]:
    worth, now = result.exploring, result.metrics["accuracy"]
    if worth is None or now.low is None or now.high is None:
        return
    margin = (now.high - now.low) / 2
    if worth.margin_following >= margin:
        yield "Exploring on as few rows as these wouldn't narrow the interval."
        return
    yield (
        f"Exploring would narrow this from \u00b1{margin:.3f}. If a random {worth.share:.0%} of "
        "cases went to this head (`decide --head`), with that chance logged as their propensity, "
        f"as many rows would give about \u00b1{worth.margin_following:.3f}."
    )
    if worth.margin_random < margin:
        yield (
            f"A random option on {worth.share:.0%} (`decide --explore {worth.share:g}`) would "
            f"judge any head, to about \u00b1{worth.margin_random:.3f}, and cost "
            f"{100 * worth.cost_random:.1f} points of success."
        )


def _about_rows(result: Estimated) -> Iterator[str]:
    yield (
        f"The logger took this head's answer on {result.agreeing:,} rows, for an effective sample "
        f"size of {figures.rows(result.effective_n)}."
    )
    if any(abs(result.metrics[name].value - 0.5) > 0.5 for name in ("ips", "snips", "dr")):
        yield "An estimate outside 0 to 1 rests on a few rows of large weight."
    if not result.with_propensity:
        yield "The log has no propensities, so IPS, SNIPS and doubly robust are undefined."
    elif result.with_propensity < result.n:
        yield f"IPS, SNIPS and doubly robust use the {result.with_propensity:,} with a propensity."
    if result.corrections:
        yield f"{counted(result.corrections, 'correction')} served as labels."
    if result.out_of_fold:
        yield f"{result.out_of_fold:,} rows were answered by the fold that didn't train on them."
    if result.also_tuned:
        some = "All the rows" if result.also_tuned == result.n else f"{result.also_tuned:,} rows"
        yield f"{some} also served to tune or calibrate it, which flatters it a little."


def _bounds(result: Estimated) -> str:
    if result.bounds.withheld:
        return f"The bounds that need no propensities are withheld: {result.bounds.withheld}."
    return (
        "If exactly one option is right and outcomes are clean, its accuracy on these rows is "
        f"between {result.bounds.low:.3f} and {result.bounds.high:.3f}."
    )


def side_by_side(rows: Sequence[Estimated | EstimateRow]) -> Table:
    return Table(
        "Estimated from logged outcomes, each head on rows of its own, with 95% intervals",
        [
            label("head"),
            Column("accuracy", essential=True),
            Column("rows", essential=True),
            *map(Column, ("effective", "versus logger", "ECE")),
        ],
        [
            [
                row.head,
                estimate_cell(row.metrics["accuracy"], "accuracy"),
                f"{row.n:,}",
                figures.rows(row.effective_n),
                estimate_cell(row.metrics["versus_logger"], "", "+"),
                estimate_cell(row.metrics["ece"], "ece"),
            ]
            for row in rows
        ],
    )
