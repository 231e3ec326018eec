"""Tables and text for the dashboard's view where a threshold is set by hand."""

from collections.abc import Mapping, Sequence

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationRecords
from decisiontool.policies import manual_thresholds
from decisiontool.policies.manual_thresholds import OperatingPoint, ThresholdKey, ThresholdRow
from decisiontool.policies.policy_versions import PolicySummary
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.pages.policies import summarise_rules
from decisiontool.report.pages.records import format_correctness
from decisiontool_runtime.arrays import Flags, Ints
from decisiontool_runtime.routing.rules import Costs, Rules

_MAX_CHANGES = 100


def format_heading(
    entry: LeaderboardEntry, part: ThresholdKey, title: str, rules: Rules, edited: bool
) -> str:
    value = manual_thresholds.get_effective_threshold(rules, part)
    threshold = "No threshold" if value is None else f"Threshold {fmt.format_confidence(value)}"
    changed = " (changed)" if edited else ""
    caveat = ", ignoring auxiliary rules" if rules.conditions else ""
    return f"{threshold} for {title or 'all options'}{changed}: {entry.title}{caveat}"


def build_tiles(point: OperatingPoint, costs: Costs, estimated: bool) -> list[tuple[str, str, str]]:
    """Return the title, the figure and the remark of each tile."""
    risk, bound = "n/a", "none is taken"
    if point.risk is not None:
        risk = fmt.mark_estimate(f"{point.risk:.2%}", estimated)
        bound = "an estimate"
    if point.bound is not None:
        bound = (
            f"\u2264 {fmt.format_percent(point.bound)} ({manual_thresholds.CONFIDENCE:.0%} sure)"
        )
    prices = "by the matrix" if costs.matrix else f"error {costs.wrong:g}, defer {costs.defer:g}"
    return [
        ("automated", fmt.format_percent(point.coverage), f"of {format_count(point.n, 'answer')}"),
        ("wrong among those", risk, bound),
        ("deferrals", f"{1000 * (1 - point.coverage):.0f}", "per 1,000"),
        ("cost per 1,000", fmt.mark_estimate(f"{1000 * point.cost:,.1f}", estimated), prices),
    ]


def tabulate_options(rules: Rules, whole: OperatingPoint, rows: Sequence[ThresholdRow]) -> Table:
    def format_figures(row: OperatingPoint | ThresholdRow) -> list[str]:
        return [f"{row.coverage:.0%}", fmt.format_percent(row.risk), f"{row.n:,}"]

    cells = [["All options", fmt.format_confidence(rules.threshold), *format_figures(whole)]]
    for row in rows:
        threshold = fmt.format_confidence(row.threshold) if row.is_explicit else "\u00b7"
        if row.threshold is None and rules.require_threshold:
            threshold = "defers"
        cells.append([row.title, threshold, *format_figures(row)])
    columns = [label("option"), *Column.numbers("from", "auto", "wrong"), Column("answers")]
    return Table("By answer", columns, cells)


def tabulate_route_changes(records: EvaluationRecords, rows: Ints, acts: Flags) -> Table:
    cells = []
    for record, acted in zip(map(records.record, rows[:_MAX_CHANGES].tolist()), acts, strict=False):
        route, confidence = "act" if acted else "defer", fmt.format_confidence(record.confidence)
        state, answer = record.state or record.id, truncate_line(record.answer, 28)
        cells.append([route, format_correctness(record), confidence, state, answer])
    title = f"{len(rows):,} change route" if len(rows) else "No route changes"
    if 0 < acts.sum() < len(acts):
        title += f": {int((~acts).sum()):,} defer, {int(acts.sum()):,} act"
    columns = [*Column.texts("now", " "), Column("conf."), label("state")]
    return Table(title, [*columns, Column("answer", numeric=False)], cells)


def tabulate_heads(by_head: Mapping[str, tuple[Rules, OperatingPoint]]) -> Table:
    rows = []
    for name, (rules, point) in by_head.items():
        shares = map(fmt.format_percent, (point.coverage, point.risk, point.bound))
        cost = f"{1000 * point.cost:,.1f}"
        rows.append([name, fmt.format_confidence(rules.threshold), *shares, cost])
    columns = [label("head"), *Column.numbers("from", "auto", "wrong", "bound", "cost")]
    return Table("Marked heads: h moves to the next", columns, rows)


def format_proposal(
    entry: LeaderboardEntry, name: str, reason: str, rules: Rules, point: OperatingPoint
) -> str:
    rows = "logged outcomes"
    if entry.evaluation and not entry.is_estimate:
        rows = entry.evaluation.split
    draft = "" if entry.live else "\n\nThis head isn't live, so its policy can only be a draft."
    return (
        f"{name}, for {entry.name}: {summarise_rules(rules.as_table())}.\nReason: {reason}\n\n"
        f"On {rows} it automates {fmt.format_percent(point.coverage)}, with "
        f"{fmt.format_percent(point.risk)} of those wrong. A threshold that is set by hand has no "
        f"guarantee. `decisiontool policy fit` gives one.{draft}"
    )


def format_saved_policy(policy: PolicySummary, entry: LeaderboardEntry) -> str:
    if policy.live:
        return f"Policy {policy.policy} is live."
    command = "policy activate" if entry.live else f"select {entry.name} --promote --policy"
    return f"Policy {policy.policy} is a draft. To use it: decisiontool {command} {policy.policy}"
