"""Pages about off-policy estimates, flip rates, and outcomes that may be logged wrongly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, Verbose, label
from decisiontool.report.pages import cascades
from decisiontool_runtime.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.results_table import OffPolicyRow
    from decisiontool.evaluation.off_policy.estimation import OffPolicyEvaluation
    from decisiontool.evaluation.off_policy.suspects import (
        SuspectOutcome,
        SuspectOutcomesResult,
        SuspectPick,
        SuspectPicksResult,
    )
    from decisiontool.stats.flip_estimation import FlipRateEstimate

_MAX_USEFUL_FLIP_BOUND = 0.1
_MANY_PENDING = 0.1
_MAX_STATE_LENGTH = 100
_OUTCOMES = {True: "right", False: "wrong", None: "pending"}
_ESTIMATES = {
    "accuracy": ("accuracy", "share of top answers that are right"),
    "versus_logger": ("versus logger", "accuracy minus the logger's"),
    "ece": ("ECE", "rough gap between confidence and accuracy"),
    "dm": ("direct", "the head's own confidence, recalibrated"),
    "ips": ("IPS", "outcomes weighted by 1 / propensity"),
    "snips": ("SNIPS", "IPS divided by the mean weight"),
    "dr": ("doubly robust", "direct, corrected by weighted outcomes"),
}
"""The title and the meaning of each estimate. The first three are the headline figures."""
_WEIGHTED_ESTIMATES = ("ips", "snips", "dr")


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


def format_tuning_caveat(tuned: int, total: int) -> str:
    rows = "All of the rows" if tuned == total else f"{tuned:,} of the rows"
    return f"{rows} were also used to tune or calibrate the head, so its figures are a little high."


def describe_flip_rates(result: _HasFlipEstimate) -> Iterator[PageBlock]:
    estimate, corrected = result.noise, result.false_right or result.false_wrong
    if estimate is None:
        if corrected:
            yield f"This allows for {format_flip_rates(result)}, as you specified."
    elif estimate.detected and corrected:
        yield (
            f"This allows for flip rates that were estimated from {estimate.n:,} outcomes: "
            f"{fmt.format_estimate(estimate.false_right)} of wrong actions are logged as right, "
            f"and {fmt.format_estimate(estimate.false_wrong)} of right ones as wrong."
        )
    elif not estimate.detected:
        bounds = (estimate.false_right.high or 0, estimate.false_wrong.high or 0)
        if max(bounds) > _MAX_USEFUL_FLIP_BOUND:
            yield (
                "No wrongly logged outcomes were found, but in this log they would look like the "
                "head's own errors. If you know their rate, give --flip-rate."
            )
        else:
            yield Verbose(
                f"No wrongly logged outcomes were found: at most {bounds[0]:.1%} of wrong actions "
                f"are logged as right, and {bounds[1]:.1%} of right ones as wrong."
            )


def describe_suspects(result: SuspectOutcomesResult | SuspectPicksResult) -> Iterator[PageBlock]:
    from decisiontool.evaluation.off_policy.suspects import SuspectPicksResult

    if isinstance(result, SuspectPicksResult):
        noun = "logged pick"
        score = "chance wrong"
        scores = [s.chance_wrong for s in result.suspects]
    elif result.false_right or result.false_wrong:
        noun, score, scores = "outcome", "flipped", [s.chance_flipped for s in result.suspects]
    else:
        noun, score, scores = "outcome", "surprise", [s.surprise for s in result.suspects]
    suspects: Sequence[SuspectOutcome | SuspectPick] = result.suspects
    rows = []
    for value, suspect in zip(scores, suspects, strict=True):
        row = [
            suspect.id,
            fmt.format_number(value),
            fmt.format_option(suspect.label, suspect.action),
        ]
        state = truncate_line(as_text(suspect.state), _MAX_STATE_LENGTH)
        rows.append([*row, _OUTCOMES[suspect.outcome], suspect.answer, state])
    columns = [label("id"), *Column.numbers(score)]
    columns += Column.texts("action", "logged", "head's answer", "state")
    yield Table(
        f"Of {format_count(result.n, noun)}, those that {result.head} doubts most", columns, rows
    )
    if not isinstance(result, SuspectPicksResult):
        yield from describe_flip_rates(result)
        if score == "surprise":
            yield "With no flips, these are more likely the head's mistakes than the log's."


def describe_estimate(result: OffPolicyEvaluation) -> Iterator[PageBlock]:
    rows = []
    for name, (title, meaning) in _ESTIMATES.items():
        if result.with_propensity or name not in _WEIGHTED_ESTIMATES:
            sign = "+" if name == "versus_logger" else ""
            rows.append([title, *fmt.split_estimate(result.metrics[name], name, sign), meaning])
    table = Table(
        f"{result.head}, estimated from {format_count(result.n, 'logged outcome')}",
        [label("estimate"), *Column.numbers("value", "95% interval"), Column("", numeric=False)],
        rows,
    )
    yield Verbose(table, brief=replace(table, rows=rows[:3]))
    if result.priced is not None:
        yield cascades.tabulate_priced(result.priced)
    points: list[list[Cell | str]] = [
        [f"{point.threshold:.4f}", f"{point.coverage:.0%}", fmt.format_estimate(point.risk)]
        for point in result.risk_coverage[-6:]
    ]
    columns = Column.numbers("threshold", "coverage", "estimated error rate")
    yield Verbose(Table("If the head acted only at or above a threshold", columns, points))
    for key, parts in result.breakdowns.items():
        rows = []
        for part in parts:
            accuracy, success = (f"{part.metrics[m]:.3f}" for m in ("accuracy", "success_rate"))
            interval = fmt.format_bounds(part.low, part.high) or "n/a"
            rows.append([part.name, f"{part.n:,}", accuracy, interval, success])
        columns = [label(key), Column("n"), *Column.numbers("accuracy", "95% interval")]
        yield Table(f"By {key}", [*columns, Column("logged success")], rows)
    if unknowns := " ".join(_list_unknowns(result)):
        yield unknowns
    yield Verbose(" ".join(_list_caveats(result)))
    yield Verbose(" ".join(_list_method_notes(result)))
    if result.false_right or result.false_wrong:
        yield from describe_flip_rates(result)
    if advice := " ".join(_list_exploration_advice(result)):
        yield Verbose(advice)


def format_review_advice(labels: int, gain: str, purpose: str | None = None) -> str:
    command = f"decisiontool review --n {labels}" + (f" --for {purpose}" if purpose else "")
    return f"About {format_count(labels, 'label')} should {gain}: `{command}`."


def _list_unknowns(result: OffPolicyEvaluation) -> Iterator[str]:
    """Say why the interval is as wide as it is, and what would narrow it."""
    accuracy = result.metrics["accuracy"]
    if result.unknown:
        pending = f", and {result.pending:,} have no outcome" if result.pending else ""
        how = f"The {result.reviewed:,} reviewed rows stand for them"
        yield (
            f"On {format_count(result.unknown, 'row')} the log doesn't show whether the head was "
            f"right{pending}. {how if result.reviewed else 'The interval allows for that'}."
        )
    if result.labels_wanted:
        yield format_review_advice(result.labels_wanted, "narrow the interval", "accuracy")
    if (assumed := result.if_one_right) and (assumed.low, assumed.high) != (
        accuracy.low,
        accuracy.high,
    ):
        yield (
            f"If each case has exactly one right option, the interval is {assumed.low:.3f} to "
            f"{assumed.high:.3f}. Say so with `decisiontool log assume --one-right`."
        )
    if result.labels_wanted and result.n and result.pending > _MANY_PENDING * result.n:
        yield "If the outcomes are a random sample, or silence means right, see `log assume`."


def _list_caveats(result: OffPolicyEvaluation) -> Iterator[str]:
    yield (
        f"The logger took this head's answer on {result.agreeing:,} rows, for an effective sample "
        f"size of {fmt.format_row_count(result.effective_n)}."
    )
    if any(abs(result.metrics[name].value - 0.5) > 0.5 for name in _WEIGHTED_ESTIMATES):
        yield "A few rows have such large weights that a weighted estimate is outside 0 to 1."
    if not result.with_propensity:
        yield "The log has no propensities, so the weighted estimates, such as IPS, are undefined."
    if result.also_tuned:
        yield format_tuning_caveat(result.also_tuned, result.n)


def _list_method_notes(result: OffPolicyEvaluation) -> Iterator[str]:
    if 0 < result.with_propensity < result.n:
        yield f"The weighted estimates use the {result.with_propensity:,} rows with a propensity."
    if result.corrections:
        yield f"{format_count(result.corrections, 'correction')} served as labels."
    if result.out_of_fold:
        yield f"{result.out_of_fold:,} rows were answered by the fold that didn't train on them."
    if result.bounds.withheld:
        yield f"The bounds that need no propensities are withheld: {result.bounds.withheld}."
    else:
        assumed = "exactly one option is right and " if result.one_right else ""
        yield (
            f"If {assumed}no outcome is logged wrongly, the accuracy on "
            f"these rows is between {result.bounds.low:.3f} and {result.bounds.high:.3f}."
        )


def _list_exploration_advice(result: OffPolicyEvaluation) -> Iterator[str]:
    forecast, accuracy = result.exploring, result.metrics["accuracy"]
    if forecast is None or accuracy.low is None or accuracy.high is None:
        return
    margin, share = (accuracy.high - accuracy.low) / 2, forecast.share
    if forecast.margin_following >= margin:
        yield "Exploring on as few rows as these wouldn't narrow the interval."
        return
    yield (
        f"Exploring would narrow this interval from \u00b1{margin:.3f}. If a random {share:.0%} of "
        "cases went to this head (`decide --head`), with that chance logged as their propensity, "
        f"the same number of rows would give about \u00b1{forecast.margin_following:.3f}."
    )
    if forecast.margin_random < margin:
        yield (
            f"Taking a random option on {share:.0%} of cases (`decide --explore {share:g}`) would "
            f"measure any head to about \u00b1{forecast.margin_random:.3f}, and would cost "
            f"{100 * forecast.cost_random:.1f} points of success."
        )


def tabulate_estimates(rows: Sequence[OffPolicyEvaluation | OffPolicyRow]) -> Table:
    columns = [label("head"), *Column.numbers("accuracy", "rows")]
    return Table(
        "Estimated from logged outcomes, each head on its own rows, with 95% intervals",
        [*columns, *map(Column, ("effective", "versus logger", "ECE"))],
        [
            [
                row.head,
                fmt.format_estimate(row.metrics["accuracy"]),
                f"{row.n:,}",
                fmt.format_row_count(row.effective_n),
                fmt.format_estimate(row.metrics["versus_logger"], sign="+"),
                fmt.format_estimate(row.metrics["ece"]),
            ]
            for row in rows
        ],
    )
