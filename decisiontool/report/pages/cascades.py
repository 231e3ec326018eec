"""Pages about a cascade's promise, checks and bill, and about options that have prices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from decisiontool.errors import format_count, join_names
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, Verbose, label

if TYPE_CHECKING:
    from decisiontool.evaluation.cascade_bill import CascadeBill, CascadePoint
    from decisiontool.evaluation.off_policy.priced_options import PricedEvaluation
    from decisiontool.policies.cascade.monitor import CascadeCheckResult
    from decisiontool.policies.fitting import PolicyFitResult

LLM_FAILURES = {
    "timeout": "it didn't answer in time",
    "rate_limited": "its rate limit was reached",
    "error": "the call failed",
    "budget": "the day's budget was spent",
    "busy": "too many calls were waiting",
    "invalid_reply": "its reply wasn't one of the options",
    "not_allowed": "the policy didn't allow its pick",
}


def describe_fit(result: PolicyFitResult) -> Iterator[PageBlock]:
    if result.cascade is not None:
        yield describe_promise(result)
        yield Verbose(_tabulate_curve(result.curve))
    elif result.priced is not None:
        yield tabulate_priced(result.priced)
    if result.reasons:
        rows = [[why] for why in result.reasons]
        yield Verbose(Table("", [label("why it is only estimated")], rows))


def describe_promise(result: PolicyFitResult) -> str:
    point, limit, risk = result.cascade, 100 * (result.limit or 0), result.risk or 0
    assert point is not None
    sure = f"With {'roughly ' if result.reasons else ''}{result.confidence:.0%} confidence"
    if result.method == "disagreement":
        promise = (
            f"About {risk:.1%} of the head's answers differ from the model's. {sure}, at most "
            f"{limit:g}% do. This doesn't show that either is right."
        )
    elif result.method == "no_worse":
        points = "point" if limit == 1 else "points"
        promise = (
            f"{sure}, the cascade is at worst {limit:g} {points} less accurate than the model."
        )
        if result.risk is not None:
            promise += f" It is estimated to be {-100 * risk:z.1f} points more accurate."
    else:
        promise = (
            f"About {risk:.1%} of the automated answers are wrong. {sure}, at most {limit:g}% are."
        )
    return f"{_describe_tiers(point)} {promise}"


def _describe_tiers(point: CascadePoint) -> str:
    model = max(1 - point.head - point.people, 0)
    if not point.people:
        return f"The head takes {point.head:.1%} of cases, and the language model the rest."
    return (
        f"The head takes {point.head:.1%} of cases, the language model {model:.1%}, and people "
        f"{point.people:.1%}. The model is called on {point.called:.1%}."
    )


def suggest_remedy(result: PolicyFitResult) -> str:
    if result.labels_wanted:
        rows = format_count(result.labels_wanted, "row")
        return f"Labelling about {rows} with `decisiontool review` should give a threshold."
    if result.rows_needed:
        return (
            f"That needs a looser limit, or about {format_count(result.rows_needed, 'more row')}."
        )
    if result.method == "no_worse":
        return "That needs more of the model's answers, with outcomes, or a wider --margin."
    return "That needs more of the model's answers, or a looser limit."


def _tabulate_curve(curve: list[CascadePoint]) -> Table:
    rows = [
        [
            *map(fmt.format_percent, (x.head, x.called, x.people, x.agreement, x.accuracy)),
            fmt.format_bounds(x.low, x.high),
        ]
        for x in curve
    ]
    titles = ("head", "calls", "people", "agreement", "accuracy", "95% interval")
    return Table("As the head takes more cases", Column.numbers(*titles), rows)


def describe_bill(bill: CascadeBill) -> Iterator[str]:
    if bill.cases:
        yield (
            f"Of {format_count(bill.cases, 'case')}, the head answered {bill.by_head:,}, "
            f"{join_names(bill.models)} answered {bill.by_llm:,}, and {bill.to_people:,} went to "
            "people."
        )
        yield (
            f"The head avoided {format_count(bill.calls_avoided, 'call')} "
            f"({bill.calls_avoided / bill.cases:.1%} of cases). The model got {bill.calls:,}, of "
            f"which {bill.checks:,} were checks."
        )
    if bill.spent is not None and bill.saved is not None:
        yield (
            f"Those calls cost {fmt.format_dollars(bill.spent)}, so the head saved about "
            f"{fmt.format_dollars(bill.saved)}."
        )
    elif bill.calls:
        yield "To count dollars too, give `decide` or `serve` the model's --llm-price."
    if bill.failures:
        causes = (
            f"{format_count(n, 'case')} because {LLM_FAILURES[reason]}"
            for reason, n in bill.failures.items()
        )
        yield f"The model gave no action on {'; '.join(causes)}."
    if (point := bill.chosen) is not None:
        quality = f"{fmt.format_percent(point.agreement)} agree with the model"
        if point.accuracy is not None:
            quality = (
                f"{point.accuracy:.1%} are right (95% interval {point.low:.1%} to {point.high:.1%})"
            )
        state = "The live policy" if bill.live else "The draft policy"
        yield (
            f"{state} {bill.policy} should call the model on {point.called:.1%} of cases, besides "
            f"checks. Of its automated answers, about {quality}."
        )


def describe_check(result: CascadeCheckResult) -> Iterator[PageBlock]:
    recent, promise = result.disagreement, f"at most {100 * result.limit:g}% disagreement"
    if result.method == "no_worse":
        promise = "being no worse than the language model"
    if recent.of:
        yield (
            f"The head and the language model differ on {recent.count:,} of "
            f"{format_count(recent.of, 'recent check')} ({fmt.format_percent(recent.value)})."
        )
    if result.passed is False:
        yield (
            f"Alarm: the checks since {result.since:%Y-%m-%d %H:%M} UTC break the promise of "
            f"{promise}. The head still acts. A policy from later rows clears the alarm."
        )
    elif result.passed:
        yield f"Passed: recent checks keep the promise of {promise}."
    elif result.checks_needed:
        more = format_count(result.checks_needed, "more check")
        yield f"Untested: the promise of {promise} needs {more}. --llm-check-share sets their rate."
    elif result.method == "no_worse":
        yield (
            f"Untested: the checks don't yet show the promise of {promise}. Label those on which "
            "the two differ, with `decisiontool review live --for llm`."
        )
    else:
        yield f"Untested: that is over the promise of {promise}, but may be chance."


def tabulate_priced(result: PricedEvaluation) -> Table:
    named = [(f"policy {result.policy}", result.chosen, "")]
    if result.logger is not None:
        named.append(("the logger", result.logger, ""))
    named += [
        (f"always {name}", each, fmt.format_percent(result.shares[name]))
        for name, each in result.always.items()
    ]
    rows: list[list[Cell | str]] = [
        [name, *fmt.split_estimate(each.success), f"{each.spend:.4g}", share]
        for name, each, share in named
    ]
    columns = Column.numbers("success", "95% interval", "mean price")
    return Table("Success against spend", [label(""), *columns, Column("policy's share")], rows)
