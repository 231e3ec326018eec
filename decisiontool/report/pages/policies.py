"""Pages about making and listing policies.

Pages about what policies do to logged decisions: `policy replay`, `diff` and `check`.

Pages about a log's options.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from decisiontool.errors import format_count, join_names
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.policies.fitting import PolicyFitResult
    from decisiontool.policies.option_edits import OptionChange, OptionSummary
    from decisiontool.policies.policy_replay import PolicyEffect, PolicyReplayResult
    from decisiontool.policies.policy_versions import PolicyHistory, PolicySummary
    from decisiontool.policies.risk_monitor import PolicyCheckResult


def format_confidence(value: float | None) -> str:
    """Thresholds crowd towards 1, so it keeps two digits of the gap."""
    if value is None:
        return "none"
    places = next((n for n in range(3, 12) if 1 - value >= 10 ** (1 - n) or value == 1), 12)
    return f"{value:.{places}f}"


def format_percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def describe_policy_fit(result: PolicyFitResult) -> Iterator[PageBlock]:
    rows = f"{format_count(result.n, 'answer')} from {result.data}"
    if len(result.parts) > 1:
        yield Table(
            "",
            [
                label("question"),
                label("option"),
                Column("answers"),
                label("threshold"),
                Column("more needed"),
            ],
            [
                [
                    *(part.question, part.option or "all", f"{part.n:,}"),
                    "defers" if part.threshold is None else format_confidence(part.threshold),
                    f"{part.rows_needed:,}" if part.rows_needed else "",
                ]
                for part in result.parts
            ],
        )
    if result.policy is None:
        yield f"No threshold qualifies for {result.head}, on {rows}. {_remedy(result)}"
        return
    rule = (
        "at those thresholds"
        if len(result.parts) > 1
        else f"from a probability of {format_confidence(result.threshold)}"
    )
    if result.method == "conformal":
        rule = f"when exactly one option reaches a probability of {format_confidence(result.threshold)}"
    cost = "" if result.cost is None else f", at a cost of {result.cost:.3g} a case"
    yield (
        f"Policy {result.policy} ({result.name}, {'live' if result.live else 'a draft'}) lets "
        f"{result.head} act {rule}. On {rows}, it takes {format_percent(result.coverage)}, with "
        f"{format_percent(result.risk)} of those wrong{cost}."
    )
    promise = ""
    if result.max_risk is not None and result.confidence is not None:
        sure = f"with {100 * result.confidence:g}% confidence"
        promise = (
            f": {'roughly ' * bool(result.reasons)}{sure}, at most {100 * result.max_risk:g}% of "
            "the answers taken are wrong, while traffic stays like these rows"
        )
    yield f"The guarantee is {result.guarantee}{promise}."
    if result.reasons:
        yield Table("", [label("why it is only estimated")], [[why] for why in result.reasons])


def _remedy(result: PolicyFitResult) -> str:
    if result.rows_needed is not None:
        return (
            f"It needs about {format_count(result.rows_needed, 'more row')} like these, which the head "
            "didn't train on, or a looser limit. The live policy stays as it is."
        )
    if not result.parts:
        return "The policy's other rules defer every one of them."
    return {
        "risk": "Even its most confident answers are wrong too often, so more rows like these "
        "wouldn't help. Raise --max-risk, or train a better head.",
        "cost": "Deferring every case is cheapest.",
        "conformal": "No set would have exactly one option.",
    }[result.method]


def summarise_rules(rules: Mapping[str, Any]) -> str:
    parts = []
    for key, value in rules.items():
        name = key.replace("_", " ")
        if key in ("thresholds", "questions", "auxiliary"):
            noun = {"thresholds": "option threshold", "questions": "question table"}
            parts.append(format_count(len(value), noun.get(key, "auxiliary condition")))
        elif key in ("threshold", "conformal"):
            parts.append(f"{name} {format_confidence(value)}")
        elif key != "costs" and value is not True:
            parts.append(f"{name} {join_names(value, 3) if isinstance(value, list) else value}")
        elif key == "require_threshold":
            parts.append("the rest deferred")
    return ", ".join(parts) or "no rules"


def describe_policy(result: PolicySummary) -> Iterator[PageBlock]:
    owner = f", for {result.head}" if result.head else ""
    state = "is live" if result.live else "is a draft"
    yield f"Policy {result.policy} ({result.name}{owner}) {state}: {summarise_rules(result.rules)}."


def _time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M}" if time else ""


def describe_policies(result: PolicyHistory) -> Iterator[PageBlock]:
    yield tabulate_versions(result)
    if result.switches:
        yield tabulate_switches(result)


def _texts(*titles: str) -> list[Column]:
    return [Column(title, numeric=False) for title in titles]


def tabulate_versions(result: PolicyHistory) -> Table:
    return Table(
        f"Policies of the log {result.log}",
        [
            *map(label, ("policy", "name", "rules")),
            *_texts("guarantee", "reason", "head", "by", "UTC"),
        ],
        [
            [
                f"{p.policy}{' (live)' * p.live}",
                *(p.name, summarise_rules(p.rules), p.guarantee or "", p.reason, p.head or "any"),
                *(p.author, _time(p.created_at)),
            ]
            for p in result.policies
        ],
    )


def tabulate_switches(result: PolicyHistory) -> Table:
    return Table(
        "What was live",
        [*map(label, ("from UTC", "head", "policy")), *_texts("reason", "by")],
        [
            [
                _time(s.created_at),
                s.head,
                str(s.policy),
                "(rollback) " * s.rollback + s.reason,
                s.author,
            ]
            for s in result.switches
        ],
    )


_SHOWN = 10


def describe_replay(result: PolicyReplayResult) -> Iterator[PageBlock]:
    sides = (result.before, result.after)
    titles = [
        f"policy {side.policy}" if side.policy else usual
        for side, usual in zip(sides, ("as decided", "replayed"), strict=True)
    ]
    if result.differences:
        rows = [[key, *map(_value, pair)] for key, pair in result.differences.items()]
        yield Table("", list(map(label, ("rule", *titles))), rows)
    if result.other_heads:
        yield (
            f"Left out: {format_count(result.other_heads, 'decision')} by another head than the policy "
            "belongs to. Only that head's probabilities could be routed by it."
        )
    if not result.n:
        yield "There is no decision to replay. `decisiontool decide` makes them."
        return
    cells = [_effect(side, [*result.before.rules, *result.after.rules]) for side in sides]
    yield Table(
        format_count(result.n, "decision"),
        [label(""), *(Column(title, essential=True) for title in titles)],
        [[name, cells[0][name], cells[1][name]] for name in cells[0]],
    )
    costs = result.costs
    yield (
        f"An error costs {costs['wrong']:g} and a deferral {costs['defer']:g}"
        f"{', but for the matrix' * bool(costs['matrix'])}. Where nobody has said whether an "
        "answer is right, the cost takes the head's own word."
    )
    if not result.changed:
        yield "No route changes."
        return
    yield Table(
        f"{result.changed:,} change route: {result.newly_deferred:,} to defer, and "
        f"{result.newly_acted:,} to act" + f". The first {_SHOWN}" * (result.changed > _SHOWN),
        [
            label("id"),
            label("answer"),
            Column("confidence"),
            label("now"),
            label("rule"),
            label("it was"),
        ],
        [
            [
                *(
                    c.id,
                    f"{c.label}: {c.answer}" if c.label else c.answer,
                    format_confidence(c.confidence),
                ),
                *(c.after, c.rule, {True: "right", False: "wrong", None: "unknown"}[c.right]),
            ]
            for c in result.changes[:_SHOWN]
        ],
    )


def _value(value: Any) -> str:
    return (
        ""
        if value is None
        else ", ".join(map(str, value))
        if isinstance(value, list)
        else str(value)
    )


def _effect(effect: PolicyEffect, rules: list[str]) -> dict[str, Cell | str]:
    return {
        "coverage": format_percent(effect.coverage),
        "error rate, where known": formatting.format_share(effect.risk),
        "taken, known wrong": f"{effect.risk.count:,}",
        "taken, outcome unknown": f"{effect.unjudged:,}",
        "cost a case": f"{effect.cost:.4g}",
        **{f"deferred by {rule}": f"{effect.rules.get(rule, 0):,}" for rule in rules},
    }


def describe_policy_check(result: PolicyCheckResult) -> Iterator[PageBlock]:
    if result.parts:
        yield Table(
            "Recent answers taken",
            [
                *map(label, ("question", "option")),
                *map(Column, ("outcomes", "pending")),
                *(Column(title, essential=True) for title in ("error rate", "evidence")),
                label(""),
            ],
            [
                [
                    *(p.question, p.option or "all", f"{p.risk.of:,}", f"{p.pending:,}"),
                    *(formatting.format_share(p.risk), f"{p.evidence:z.1f}", "broken" * p.broken),
                ]
                for p in result.parts[:_SHOWN]
            ],
        )
    promise = f"policy {result.policy}'s promise of at most {100 * result.max_risk:g}% errors"
    if result.passed:
        needed = f"That would take evidence of {result.evidence_needed:.1f}."
        yield f"Nothing shows {promise} to be broken. {needed}"
    else:
        worst = result.parts[0].stretch
        yield (
            f"Recent outcomes break {promise}: in one run of {format_count(worst.of, 'answer')}, "
            f"{worst.count:,} were wrong ({format_percent(worst.value)}). Fit it again, or activate a "
            "stricter policy."
        )


_MOST_CHARACTERS = 60


def describe_options(options: Sequence[OptionSummary]) -> Iterator[PageBlock]:
    if not options:
        yield "The log has no options yet. `log import` and `options add` bring them."
        return
    several = len({each.question for each in options}) > 1
    rows = [
        [
            *(f"{each.question}: " * several + each.name, _status(each), f"{each.confirmed:,}"),
            *(", ".join(each.former_names), as_text(each.description)[:_MOST_CHARACTERS]),
        ]
        for each in options
    ]
    columns = [label("option"), label("status"), Column("confirmed", essential=True)]
    columns += [Column(title, numeric=False) for title in ("formerly", "description")]
    used = [place for place in range(len(columns)) if any(row[place] for row in rows)]
    yield Table("", [columns[k] for k in used], [[row[k] for k in used] for row in rows])


def _status(option: OptionSummary) -> str:
    if option.status == "merged":
        return f"merged into {option.merged_into}"
    if option.retired_at is not None:
        return f"retired {option.retired_at:%Y-%m-%d}"
    since = f"since {option.available_from:%Y-%m-%d}" if option.available_from else "active"
    return since + ", defers as new" * option.defers


def describe_option_add(result: OptionChange) -> Iterator[PageBlock]:
    option = result.option
    said = [f"{option.name} is offered{'' if result.changed else ' already'}."]
    if option.defers:
        said.append("The live policy defers it, until one is fitted with evidence for it.")
    if option.description is None and not option.confirmed:
        said.append("Heads know only its name, so a --description would help.")
    yield " ".join(said)


def describe_option_rename(result: OptionChange) -> Iterator[PageBlock]:
    option = result.option
    former = f" Requests and files may still say {join_names(option.former_names)}." * bool(
        option.former_names
    )
    yield f"It is called {option.name}{' now' if result.changed else ' already'}.{former}"


def describe_option_merge(result: OptionChange) -> Iterator[PageBlock]:
    when = "now" if result.changed else "already"
    yield f"{result.option.name} is {when} part of {result.option.merged_into}."


def describe_option_retire(result: OptionChange) -> Iterator[PageBlock]:
    yield f"{result.option.name} is {'now' if result.changed else 'already'} retired."
