"""Pages about logs.

Tables of what a log recorded.

Pages about settling, shadowing and erasing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from decisiontool.data import datetimes
from decisiontool.errors import format_count, join_names
from decisiontool.escaping import truncate_line
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.pages.policies import format_confidence, format_percent

if TYPE_CHECKING:
    from decisiontool.evaluation.off_policy.shadow import DisagreementCounts, ShadowReport
    from decisiontool.experiments.simulation import SimulateResult
    from decisiontool.logs.activity import ActivityTotals
    from decisiontool.logs.erasure import EraseResult
    from decisiontool.logs.interaction_import import LogImportResult
    from decisiontool.logs.outcome_import import OutcomeImportResult
    from decisiontool.logs.overview import LogStats, LogSummary, OptionStats
    from decisiontool.logs.settling import SettlingResult
    from decisiontool_store.serving.decisions import DecisionListRow


_MOST_OPTIONS = 12


def _share(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def describe_simulation(result: SimulateResult) -> Iterator[PageBlock]:
    opening = "Made the log" if result.created else "That simulation is already in the log"
    splits = ", ".join(f"{name} ({size:,})" for name, size in result.splits.items()) or "none"
    yield (
        f"{opening} {result.log}: {format_count(result.interactions, 'interaction')} with "
        f"{result.settings['options']} options, {result.right:,} right and {result.wrong:,} wrong. "
        f"Labelled splits: {splits}."
    )
    if result.rounds:
        yield Table(
            f"Rounds, with {format_count(sum(each.errors for each in result.rounds), 'error')} in all",
            [
                *(Column(t, essential=True) for t in ("round", "interactions", "errors")),
                label("then trained"),
            ],
            [[str(r.round), f"{r.interactions:,}", f"{r.errors:,}", r.run] for r in result.rounds],
        )


def describe_logs(summaries: Sequence[LogSummary]) -> Iterator[PageBlock]:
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
    if "labels" in given:
        return f"a study's heads, trained on {given['labels']}"
    usual = {"rule": "epsilon", "rounds": 1}
    keys = ["options", "epsilon", "flip", "seed", *(k for k in usual if given[k] != usual[k])]
    details = ", ".join(f"{key} {given[key]}" for key in keys)
    return f"simulated {given['dataset']}: {details}"


def describe_import(result: LogImportResult) -> Iterator[PageBlock]:
    yield Table(
        "",
        [label("field"), label("from column")],
        [[field, " + ".join(columns)] for field, columns in result.mapping.items()]
        + [["(ignored)", join_names(result.ignored_columns)]] * bool(result.ignored_columns),
    )
    found = {name: f"{getattr(result, name):,}" for name in ("rows", "options", "right", "wrong")}
    found |= {"success": _share(result.success_rate)}
    found |= {name: f"{getattr(result, name):,}" for name in ("pending", "duplicates", "invalid")}
    yield _figures("", found)
    if result.erased:
        yield f"{format_count(result.erased, 'row')} had been erased, and their text stayed out."
    added = f"{format_count(result.added, 'interaction')} to the log {result.log}"
    if result.dry_run:
        yield f"This was a dry run. It would add {added}."
    else:
        yield f"Added {added}, and {format_count(result.outcomes_added or 0, 'new outcome')}."


def describe_new_outcomes(result: OutcomeImportResult) -> Iterator[PageBlock]:
    others = {"already there": result.repeats, "still pending": result.pending}
    rest = "".join(f"; {count:,} {what}" for what, count in others.items() if count)
    yield f"Recorded {format_count(result.added, 'outcome')} in the log {result.log}{rest}."


def _figures(title: str, figures: dict[str, str]) -> Table:
    return Table(
        title,
        [Column(name, essential=True) for name in figures],
        [list(figures.values())],
        foldable=len(figures) > 7,
    )


def describe_stats(result: LogStats, every_option: bool) -> Iterator[PageBlock]:
    rare = {
        "corrections": result.corrections,
        "deferred": result.deferred,
        "shadowed": result.shadowed,
        "inferred": result.inferred,
        "unsettled": result.unsettled,
        "erased": result.erased,
        "orphans": result.orphan_outcomes,
    }
    size = format_count(result.interactions, "interaction")
    yield _figures(
        f"The log {result.log}: {size} {result.scope}".strip(),
        {
            "right": f"{result.right:,}",
            "wrong": f"{result.wrong:,}",
            "success": _share(result.success_rate),
            "pending": f"{result.pending:,} ({_share(result.pending_share)})",
            **{name: f"{count:,}" for name, count in rare.items() if count},
        },
    )
    if result.options:
        yield _by_option(result.options, every_option)
    if len(result.over_time) > 1:
        yield Table(
            f"By {result.period}",
            [label("from"), *map(Column, ("interactions", "right", "wrong", "pending", "success"))],
            [
                [
                    str(p.start),
                    *(f"{count:,}" for count in (p.interactions, p.right, p.wrong, p.pending)),
                    _share(p.success_rate),
                ]
                for p in result.over_time
            ],
        )
    verdict = [
        "This log can teach a head." if result.teachable else "This log can't teach a head yet."
    ]
    if result.with_propensity:
        verdict.append(
            f"Propensities run from {result.min_propensity:.3g} to {result.max_propensity:.3g}, "
            f"and are known for {result.with_propensity:,}."
        )
    yield " ".join([verdict[0], *result.advice, *verdict[1:]])


def _by_option(options: Sequence[OptionStats], every_option: bool) -> Table:
    title = "By option"
    if not every_option and len(options) > _MOST_OPTIONS:
        title = f"The {_MOST_OPTIONS} most taken of {len(options):,} options (--all lists them all)"
        options = sorted(options, key=lambda option: -option.taken)[:_MOST_OPTIONS]
    return Table(
        title,
        [label("option"), *map(Column, ("success", "right", "wrong", "taken", "offered"))],
        [
            [
                o.title,
                _share(o.success_rate),
                *(f"{count:,}" for count in (o.right, o.wrong, o.taken, o.offered)),
            ]
            for o in options
        ],
    )


_MOST_ROWS = 500


def format_totals(total: ActivityTotals) -> str:
    return (
        f"{format_count(total.interactions, 'interaction')}: {total.right:,} right, {total.wrong:,} "
        f"wrong, {total.pending:,} pending ({format_percent(total.pending_share)}), "
        f"{total.deferred:,} deferred"
    )


def tabulate_outcome_counts(title: str, by: str, rows: Sequence[ActivityTotals]) -> Table:
    columns = [label(by), *(Column(x, essential=True) for x in ("rows", "right", "pending"))]
    cells = [
        [
            r.name,
            f"{r.interactions:,}",
            format_percent(r.success_rate),
            format_percent(r.pending_share),
            f"{r.wrong:,}",
        ]
        for r in rows[:_MOST_ROWS]
    ]
    return Table(title, [*columns, Column("errors")], cells)


def tabulate_decisions(listed: Sequence[DecisionListRow], marked: bool) -> Table:
    rows = [
        [
            *(
                d.id,
                d.route,
                format_confidence(d.confidence),
                truncate_line(d.action or f"by {d.rule}", 28),
            ),
            *(f"{d.decided_at:%m-%d %H:%M}", str(d.policy_version)),
        ]
        for d in listed
    ]
    columns = [label("id"), label("route"), Column("confidence", essential=True), label("action")]
    title = "Newest decisions" + " of the marked heads" * marked
    return Table(title, [*columns, Column("UTC"), Column("policy")], rows)


_MOST_PAIRS, _MOST_HEADS = 10, 12


def describe_settling(result: SettlingResult) -> Iterator[PageBlock]:
    if result.settling_hours is None:
        said = [f"The log {result.log} has no settling time, so every outcome counts at once."]
    else:
        time = datetimes.format_duration(timedelta(hours=result.settling_hours))
        said = [
            f"Rows of the log {result.log} settle after {time}; {result.unsettled:,} haven't yet."
        ]
    if result.infer_right:
        said.append(f"A settled row with no complaint counts as right: {result.inferred:,} so far.")
    elif result.settling_hours is not None:
        said.append("Without --infer-right, a row with no outcome stays pending.")
    if result.withdrawn:
        said.append(f"Took back {format_count(result.withdrawn, 'inferred outcome')}.")
    yield " ".join(said)


def describe_shadow(result: ShadowReport) -> Iterator[PageBlock]:
    same, differ = result.agreed, result.disagreed
    rows = [
        ("agreed, and right", same.both_right),
        ("agreed, and wrong", same.both_wrong),
        ("disagreed: the head was right", differ.head_right),
        ("disagreed: the other was right", differ.other_right),
        ("disagreed: neither was right", differ.neither_right),
        ("disagreed: the other was wrong, with no correction", differ.other_wrong),
        ("no outcome yet", same.pending + differ.pending),
        ("no action reported yet", result.awaiting_action),
    ]
    yield Table(
        f"{join_names(result.heads, 3) or 'A head'} in shadow: {format_count(result.n, 'recommendation')}",
        [label(""), Column("cases", essential=True), Column("share", essential=True)],
        [[name, f"{count:,}", format_percent(count / result.n)] for name, count in rows if count],
    )
    if result.pairs:
        counts = [Column(title, essential=True) for title in ("cases", "head right", "other right")]
        counts += map(Column, ("neither", "unknown"))
        yield Table(
            "The commonest disagreements",
            [*map(label, ("recommended", "taken")), *counts],
            [
                [f"{p.label}: " * bool(p.label) + p.recommendation, p.action, *_counts(p)]
                for p in result.pairs[:_MOST_PAIRS]
            ],
        )
    if not (other := result.other_accuracy).of:
        yield "No outcome names an action yet. Send them: log outcome ID right --action OPTION."
        return
    low, high = result.head_accuracy_low.value, result.head_accuracy_high.value
    ours = (
        format_percent(low)
        if low == high
        else f"between {format_percent(low)} and {format_percent(high)}"
    )
    said = (
        f"Of {format_count(other.of, 'case')} with an outcome, the other system got "
        f"{format_percent(other.value)} right, and the head {ours}."
    )
    if result.risk.of:
        said += (
            f" Its policy would have acted on {format_percent(result.would_act.value)} of all cases, with "
            f"{format_percent(result.risk.value)} errors ({format_percent(result.risk.low)} to "
            f"{format_percent(result.risk.high)}) where that is known."
        )
    yield said
    if result.inferred:
        yield (
            f"In {result.inferred:,} disagreements the other system counts as right only because "
            "nobody complained. That leans against the head, so read some: --output FILE."
        )


def _counts(each: DisagreementCounts) -> list[str]:
    counts = (each.n, each.head_right, each.other_right, each.neither_right)
    return [f"{count:,}" for count in (*counts, each.other_wrong + each.pending)]


def format_erasure_target(result: EraseResult) -> str:
    others = f", and of {result.sharing:,} more with the very same text," * bool(result.sharing)
    return f"the text of {format_count(result.interactions, 'interaction')}{others}"


def describe_erasure(result: EraseResult) -> Iterator[PageBlock]:
    before = f" {result.already_erased:,} had been erased before." * bool(result.already_erased)
    if result.dry_run:
        yield f"This was a dry run. It would erase {format_erasure_target(result).rstrip(',')}.{before}"
    else:
        yield (
            f"Erased {format_erasure_target(result)} from the store, with "
            f"{format_count(result.results, 'evaluated row')}, "
            f"{format_count(result.cached_features, 'cached feature')} and "
            f"{format_count(result.media_files, 'media file')}.{before}"
        )
    if result.heads:
        live_first = sorted(result.heads, key=lambda each: not each.live)
        names = [
            f"{each.log}/" * (each.log != result.log) + each.head + " (live)" * each.live
            for each in live_first
        ]
        yield (
            f"These heads hold no text, but were made with it: {join_names(names, _MOST_HEADS)}. To be "
            "rid of that, train and promote a new one, and then use `runs remove`."
        )
    kinds = {"backup, with the text": result.backups, "exported head": result.exported_heads}
    if rows := [
        [
            kind,
            f"{each.made_at:%Y-%m-%d}",
            each.path + ("" if each.exists else " (no longer there)"),
        ]
        for kind, own in kinds.items()
        for each in own
    ]:
        yield Table("Copies to erase from or delete", list(map(label, ("", "made", "path"))), rows)
