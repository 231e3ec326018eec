"""Words and pages about flipped outcomes.

Pages about heads that are judged by logged outcomes alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard

from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label, make_interval_columns
from decisiontool.report.formatting import format_estimate
from decisiontool.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.results_table import OffPolicyRow
    from decisiontool.evaluation.labelled.results import EvaluationResult
    from decisiontool.evaluation.off_policy.estimation import OffPolicyEvaluation
    from decisiontool.evaluation.off_policy.suspects import (
        SuspectOutcomesResult,
        SuspectPicksResult,
    )
    from decisiontool.stats.flip_estimation import FlipRateEstimate


_HARDLY_BOUNDED = 0.1
_LONGEST_STATE = 100


class _HasFlipRates(Protocol):
    @property
    def false_right(self) -> float: ...
    @property
    def false_wrong(self) -> float: ...


class _HasFlipEstimate(_HasFlipRates, Protocol):
    @property
    def noise(self) -> FlipRateEstimate | None: ...


def format_flip_rates(result: _HasFlipRates) -> str:
    return (
        f"{result.false_right:.1%} of wrong actions being logged as right, and "
        f"{result.false_wrong:.1%} of right ones as wrong"
    )


def describe_flip_rates(result: _HasFlipEstimate) -> Iterator[PageBlock]:
    found, allowed = result.noise, result.false_right or result.false_wrong
    if found is None:
        if allowed:
            yield f"This allows for {format_flip_rates(result)}, as given."
    elif found.detected and allowed:
        named = {
            "wrong, logged as right": found.false_right,
            "right, logged as wrong": found.false_wrong,
        }
        yield Table(
            f"Flip rates, estimated from {format_count(found.n, 'outcome')} and allowed for",
            [
                label("action"),
                *make_interval_columns("rate"),
            ],
            [
                [name, formatting.format_number(e.value), formatting.format_interval(e)]
                for name, e in named.items()
            ],
        )
    elif not found.detected:
        highs = (found.false_right.high or 0, found.false_wrong.high or 0)
        text = "No flipped outcomes were found"
        if max(highs) > _HARDLY_BOUNDED:
            yield (
                f"{text}, but this log can't tell them from a head's own errors. "
                "If you know their rate, give --flip-rate."
            )
        else:
            yield (
                f"{text}: at most {highs[0]:.1%} of wrong actions are logged as right, and "
                f"{highs[1]:.1%} of right ones as wrong."
            )


def describe_suspects(result: SuspectOutcomesResult | SuspectPicksResult) -> Iterator[PageBlock]:
    from decisiontool.evaluation.off_policy.suspects import SuspectPicksResult

    return _picks(result) if isinstance(result, SuspectPicksResult) else _outcomes(result)


def _picks(result: SuspectPicksResult) -> Iterator[PageBlock]:
    outcomes = {True: "right", False: "wrong", None: "pending"}
    yield Table(
        f"Of {format_count(result.n, 'logged pick')}, those that {result.head} doubts most",
        [
            label("id"),
            Column("chance wrong", essential=True),
            *map(label, ("pick", "alternative")),
            Column("logged", numeric=False),
            label("state"),
        ],
        [
            [
                each.id,
                "n/a" if each.chance_wrong is None else formatting.format_number(each.chance_wrong),
                f"{each.label}: {each.action}" if each.label else each.action,
                each.answer,
                outcomes[each.outcome],
                _shortened(as_text(each.state)),
            ]
            for each in result.suspects
        ],
    )


def _outcomes(result: SuspectOutcomesResult) -> Iterator[PageBlock]:
    flipped = bool(result.false_right or result.false_wrong)
    yield Table(
        f"Of {format_count(result.n, 'outcome')}, those that {result.head} finds least believable",
        [
            label("id"),
            Column("flipped" if flipped else "surprise", essential=True),
            *map(label, ("action", "logged")),
            Column("head's answer", numeric=False),
            label("state"),
        ],
        [
            [
                each.id,
                formatting.format_number(each.chance_flipped if flipped else each.surprise),
                f"{each.label}: {each.action}" if each.label else each.action,
                "right" if each.outcome else "wrong",
                each.answer,
                _shortened(as_text(each.state)),
            ]
            for each in result.suspects
        ],
    )
    yield from describe_flip_rates(result)
    if not flipped:
        yield "So these are likelier to be the head's mistakes than the log's."


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_STATE else line[: _LONGEST_STATE - 1] + "\u2026"


_ROWS = {
    "accuracy": ("accuracy", "the estimate to use"),
    "versus_logger": ("versus logger", "less that of the policy that logged"),
    "ece": ("ECE", "gap between confidence and accuracy; rough"),
    "dm": ("direct", "the head's own word; its interval is too narrow"),
    "ips": ("IPS", "outcomes weighted by 1 / propensity"),
    "snips": ("SNIPS", "the same, over the sum of the weights"),
    "dr": ("doubly robust", "direct, mended by weighted outcomes"),
}


def is_off_policy(result: EvaluationResult) -> TypeGuard[OffPolicyEvaluation]:
    return hasattr(result, "effective_n")


def describe_estimate(result: OffPolicyEvaluation) -> Iterator[PageBlock]:
    rows = []
    for name, (title, meaning) in _ROWS.items():
        found, sign = result.metrics[name], "+" * (name == "versus_logger")
        if result.with_propensity or name not in ("ips", "snips", "dr"):
            interval = formatting.format_interval(found, name, sign) or "n/a"
            rows.append(
                [title, formatting.format_number(found.value, name, sign), interval, meaning]
            )
    yield Table(
        f"{result.head}, estimated from {format_count(result.n, 'logged outcome')}",
        [
            label("estimate"),
            *make_interval_columns("value"),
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
            [f"{p.threshold:.4f}", f"{p.coverage:.0%}", format_estimate(p.risk, "")]
            for p in result.risk_coverage[-6:]
        ],
    )
    for key, parts in result.breakdowns.items():
        yield Table(
            f"By {key}",
            [label(key), Column("n"), *make_interval_columns("accuracy"), Column("logged success")],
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
        yield from describe_flip_rates(result)
    if advice := " ".join(_exploring(result)):
        yield advice


def _exploring(result: OffPolicyEvaluation) -> Iterator[str]:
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


def _about_rows(result: OffPolicyEvaluation) -> Iterator[str]:
    yield (
        f"The logger took this head's answer on {result.agreeing:,} rows, for an effective sample "
        f"size of {formatting.format_row_count(result.effective_n)}."
    )
    if any(abs(result.metrics[name].value - 0.5) > 0.5 for name in ("ips", "snips", "dr")):
        yield "An estimate outside 0 to 1 rests on a few rows of large weight."
    if not result.with_propensity:
        yield "The log has no propensities, so IPS, SNIPS and doubly robust are undefined."
    elif result.with_propensity < result.n:
        yield f"IPS, SNIPS and doubly robust use the {result.with_propensity:,} with a propensity."
    if result.corrections:
        yield f"{format_count(result.corrections, 'correction')} served as labels."
    if result.out_of_fold:
        yield f"{result.out_of_fold:,} rows were answered by the fold that didn't train on them."
    if result.also_tuned:
        some = "All the rows" if result.also_tuned == result.n else f"{result.also_tuned:,} rows"
        yield f"{some} also served to tune or calibrate it, which flatters it a little."


def _bounds(result: OffPolicyEvaluation) -> str:
    if result.bounds.withheld:
        return f"The bounds that need no propensities are withheld: {result.bounds.withheld}."
    return (
        "If exactly one option is right and outcomes are clean, its accuracy on these rows is "
        f"between {result.bounds.low:.3f} and {result.bounds.high:.3f}."
    )


def tabulate_estimates(rows: Sequence[OffPolicyEvaluation | OffPolicyRow]) -> Table:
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
                format_estimate(row.metrics["accuracy"], "accuracy"),
                f"{row.n:,}",
                formatting.format_row_count(row.effective_n),
                format_estimate(row.metrics["versus_logger"], "", "+"),
                format_estimate(row.metrics["ece"], "ece"),
            ]
            for row in rows
        ],
    )
