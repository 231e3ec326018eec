"""Tables and lines about thresholds that are moved by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.policies.manual_thresholds import CONFIDENCE, get_effective_threshold
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.pages.diagnosis import format_correctness
from decisiontool.report.pages.policies import format_confidence, format_percent, summarise_rules

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
    from decisiontool.evaluation.inspection import EvaluationRecords
    from decisiontool.policies.manual_thresholds import OperatingPoint, ThresholdKey, ThresholdRow
    from decisiontool.policies.policy_versions import PolicySummary
    from decisiontool.routing.rules import Costs, Rules
    from decisiontool.stats.scores import Flags, Ints

_MOST_CHANGES = 100


def format_heading(
    entry: LeaderboardEntry, part: ThresholdKey, title: str, rules: Rules, edited: bool
) -> str:
    which = f"for {title or 'all options'}"
    unseen = ", auxiliary rules aside" * bool(rules.conditions)
    value = get_effective_threshold(rules, part)
    threshold = "No threshold" if value is None else f"Threshold {format_confidence(value)}"
    return f"{threshold} {which}{' (changed)' * edited}: {entry.title}{unseen}"


def build_tiles(
    reading: OperatingPoint, costs: Costs, estimated: bool
) -> list[tuple[str, str, str]]:
    """Each has a title, a figure and a remark."""
    about, bound = (
        "~" * estimated,
        f"\u2264 {format_percent(reading.bound)} ({CONFIDENCE:.0%} sure)",
    )
    prices = "by the matrix" if costs.matrix else f"error {costs.wrong:g}, defer {costs.defer:g}"
    risk = "n/a" if reading.risk is None else f"{about}{reading.risk:.2%}"
    return [
        ("automated", format_percent(reading.coverage), f"of {format_count(reading.n, 'answer')}"),
        ("wrong among those", risk, "none is taken" if reading.risk is None else bound),
        ("deferrals", f"{1000 * (1 - reading.coverage):.0f}", "per 1,000"),
        ("cost per 1,000", f"{about}{1000 * reading.cost:,.1f}", prices),
    ]


def tabulate_options(rules: Rules, whole: OperatingPoint, rows: Sequence[ThresholdRow]) -> Table:
    def threshold(row: ThresholdRow) -> str:
        shown = format_confidence(row.threshold) if row.own else "\u00b7"
        return "defers" if row.threshold is None and rules.require_threshold else shown

    figures = [Column(title, essential=True) for title in ("from", "auto", "wrong")]
    first = [
        "All options",
        format_confidence(rules.threshold),
        f"{whole.coverage:.0%}",
        format_percent(whole.risk),
        f"{whole.n:,}",
    ]
    rest = (
        [r.title, threshold(r), f"{r.coverage:.0%}", format_percent(r.risk), f"{r.n:,}"]
        for r in rows
    )
    return Table("By answer", [label("option"), *figures, Column("answers")], [first, *rest])


def tabulate_route_changes(inspected: EvaluationRecords, rows: Ints, acts: Flags) -> Table:
    records = map(inspected.record, rows[:_MOST_CHANGES].tolist())
    cells = [
        [
            "act" if taken else "defer",
            format_correctness(r),
            format_confidence(r.confidence),
            r.state or r.id,
            truncate_line(r.answer, 28),
        ]
        for r, taken in zip(records, acts, strict=False)
    ]
    title = f"{len(rows):,} change route" if len(rows) else "No route changes"
    title += f": {int((~acts).sum()):,} defer, {int(acts.sum()):,} act" * bool(
        0 < acts.sum() < len(acts)
    )
    columns = [
        label("now"),
        label(" "),
        Column("conf."),
        label("state"),
        Column("answer", numeric=False),
    ]
    return Table(title, columns, cells)


def tabulate_heads(every: Mapping[str, tuple[Rules, OperatingPoint]]) -> Table:
    titles = ("from", "auto", "wrong", "bound", "cost")
    rows = [
        [
            name,
            format_confidence(rules.threshold),
            *map(format_percent, (r.coverage, r.risk, r.bound)),
            f"{1000 * r.cost:,.1f}",
        ]
        for name, (rules, r) in every.items()
    ]
    columns = [label("head"), *(Column(title, essential=True) for title in titles)]
    return Table("Marked heads: h moves to the next", columns, rows)


def format_proposal(
    entry: LeaderboardEntry, name: str, reason: str, rules: Rules, reading: OperatingPoint
) -> str:
    rows = (
        entry.evaluation.split if entry.evaluation and not entry.is_estimate else "logged outcomes"
    )
    lines = [
        f"{name}, for {entry.name}: {summarise_rules(rules.as_table())}.",
        f"Reason: {reason}",
        "",
        f"On {rows} it automates {format_percent(reading.coverage)}, with {format_percent(reading.risk)} of "
        "those wrong. Chosen by eye, it carries no guarantee; `decisiontool policy fit` gives one.",
    ]
    return "\n".join(
        lines + ["", "This head isn't live, so its policy can only be a draft."] * (not entry.live)
    )


def format_saved_policy(policy: PolicySummary, entry: LeaderboardEntry) -> str:
    if policy.live:
        return f"Policy {policy.policy} is live."
    command = "policy activate" if entry.live else f"select {entry.name} --promote --policy"
    return f"Policy {policy.policy} is a draft. To use it: decisiontool {command} {policy.policy}"
