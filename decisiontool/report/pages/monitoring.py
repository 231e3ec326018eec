"""The page of `policy check`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.policies.cascade.monitor import CascadeCheckResult
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.report.pages import cascades

if TYPE_CHECKING:
    from decisiontool.policies.alarms import Alarm
    from decisiontool.policies.risk_monitor import PolicyCheckResult

_MAX_ROWS = 10
_MAX_ALARMS = 3


def describe_policy_check(result: PolicyCheckResult | CascadeCheckResult) -> Iterator[PageBlock]:
    if isinstance(result, CascadeCheckResult):
        yield from cascades.describe_check(result)
        return
    if result.parts:
        yield _tabulate_parts(result)
    if result.unfamiliar is not None and result.unfamiliar.expected.of:
        recent, expected = result.unfamiliar.recent, result.unfamiliar.expected
        yield (
            f"Unfamiliar inputs: {fmt.format_percent(recent.value)} of the last "
            f"{format_count(recent.of, 'decision')}, against {fmt.format_percent(expected.value)} "
            "expected."
        )
    limit = f"the limit of {100 * result.max_risk:g}% errors"
    if result.passed is False:
        standing = [alarm for alarm in result.alarms if alarm.cleared_by is None]
        for alarm in standing[:_MAX_ALARMS]:
            yield f"Alarm: {_describe_alarm(alarm)}"
        yield (
            "An alarm stands until a policy that was fitted on later rows, or on new labelled "
            "data, goes live. If no threshold qualifies, wait for more outcomes, and run "
            f"`decisiontool learn --max-risk {result.max_risk:g} --activate` on the next export."
        )
        yield "An alarm doesn't stop the head, which still acts under the live policy."
        # The flag wouldn't override the thresholds of single questions or options.
        if len(result.parts) == 1 and result.parts[0].option is None:
            yield (
                "To defer all but certain answers until then, run "
                "`decisiontool policy set --threshold 1 --activate`."
            )
        return
    if result.passed:
        yield (
            f"Passed: recent outcomes are within {limit}. The check fails when the evidence "
            f"reaches {result.evidence_needed:.1f}."
        )
    else:
        yield f"Untested: the outcomes don't yet show whether {limit} holds."
        yield from result.untested[:_MAX_ROWS]
    if result.alarms:
        last = result.alarms[-1]
        yield (
            f"Policy {last.cleared_by} cleared an alarm about the answers since "
            f"{last.since:%Y-%m-%d}. The log has had {format_count(len(result.alarms), 'alarm')}."
        )


def _tabulate_parts(result: PolicyCheckResult) -> Table:
    rows: list[list[Cell | str]] = []
    for part in result.parts[:_MAX_ROWS]:
        row = [part.question, part.option or "all", *fmt.format_counts(part.risk.of, part.pending)]
        status = "broken" if part.broken else ""
        rows.append([*row, fmt.format_estimate(part.risk), f"{part.evidence:z.1f}", status])
    columns = [*Column.texts("question", "option"), Column("outcomes"), Column("pending")]
    columns += [*Column.numbers("error rate", "evidence"), label("")]
    return Table("Recent automated answers", columns, rows)


def _describe_alarm(alarm: Alarm) -> str:
    stretch, option = alarm.stretch, f" ({alarm.option})" if alarm.option else ""
    which = "that a review drew" if alarm.source == "review" else "in a row"
    return (
        f"{alarm.question}{option} broke its limit of {100 * alarm.max_risk:g}% errors, starting "
        f"at {alarm.since:%Y-%m-%d %H:%M} UTC. Of {format_count(stretch.of, 'answer')} {which}, "
        f"{stretch.count:,} were wrong ({fmt.format_percent(stretch.value)})."
    )
