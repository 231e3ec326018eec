"""Pages about fitting, listing and replaying policies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import format_count, join_names
from decisiontool.escaping import escape_controls
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, Verbose, label
from decisiontool.report.pages import cascades
from decisiontool.report.pages.off_policy import format_review_advice
from decisiontool.report.pages.recall import describe_recall

if TYPE_CHECKING:
    from decisiontool.policies.fitting import PolicyFitResult
    from decisiontool.policies.policy_replay import PolicyEffect, PolicyReplayResult
    from decisiontool.policies.policy_versions import PolicyHistory, PolicySummary

_MAX_ROWS = 10
_CORRECTNESS = {True: "right", False: "wrong", None: "unknown"}


def describe_policy_fit(result: PolicyFitResult) -> Iterator[PageBlock]:
    rows = f"{format_count(result.n, 'answer')} from {result.data}"
    if any(part.cutoff is None for part in result.recall):
        yield f"No policy qualifies for {result.head}, on {rows}."
        yield from describe_recall(result)
        return
    if len(result.parts) > 1 and result.method != "recall":
        yield _describe_thresholds(result)
    if result.policy is None:
        yield f"No threshold qualifies for {result.head}, on {rows}. {_suggest_remedy(result)}"
        yield from describe_recall(result)
        return
    if result.method == "spend" or result.cascade is not None:
        state = "live" if result.live else "a draft"
        yield f"Policy {result.policy} ({result.name}, {state}) is for {result.head}, from {rows}."
        yield from cascades.describe_fit(result)
        yield from describe_recall(result)
        if result.labels_wanted:
            yield format_review_advice(result.labels_wanted, "let it take more cases")
        return
    threshold = fmt.format_confidence(result.threshold)
    rule = f"when its confidence is at least {threshold}"
    if result.method == "conformal":
        rule = f"when exactly one option reaches a probability of {threshold}"
    elif result.method == "recall":
        rule = "at any confidence"
    elif len(result.parts) > 1:
        rule = "at the fitted thresholds"
    cost = "" if result.cost is None else f", at a cost of {result.cost:.3g} a case"
    yield (
        f"Policy {result.policy} ({result.name}, {'live' if result.live else 'a draft'}) lets "
        f"{result.head} act {rule}. On {rows}, it automates {fmt.format_percent(result.coverage)}, "
        f"and {fmt.format_percent(result.risk)} of the automated answers are wrong{cost}."
    )
    yield from describe_recall(result)
    guarantee = f"The guarantee is {result.guarantee}"
    if result.max_risk is not None and result.confidence is not None:
        guarantee += (
            f": with {'roughly ' if result.reasons else ''}{100 * result.confidence:g}% "
            f"confidence, at most {100 * result.max_risk:g}% of automated answers are wrong, as "
            "long as new cases are like these rows"
        )
    elif result.method in ("cost", "conformal", "recall"):
        guarantee = "This fit sets no limit on the error rate. Use --max-risk for that"
    yield f"{guarantee}."
    if result.reasons:
        yield Table("", [label("why it is only estimated")], [[why] for why in result.reasons])
    if result.refits:
        yield Verbose(
            f"That confidence is shared with {format_count(result.refits, 'earlier fit')} on other "
            "rows in the last 90 days."
        )
    if result.labels_wanted:
        yield format_review_advice(result.labels_wanted, "let it take more cases")


def _describe_thresholds(result: PolicyFitResult) -> Verbose:
    rows = []
    for part in result.parts:
        threshold = "defers" if part.threshold is None else fmt.format_confidence(part.threshold)
        needed = f"{part.rows_needed:,}" if part.rows_needed else ""
        rows.append([part.question, part.option or "all", f"{part.n:,}", threshold, needed])
    columns = [*Column.texts("question", "option"), Column("answers"), label("threshold")]
    fitted = sum(part.threshold is not None for part in result.parts)
    brief = f"Found a threshold for {fitted:,} of {len(rows):,} options or questions."
    if fitted < len(rows):
        brief += " The others are always deferred."
    return Verbose(Table("", [*columns, Column("more needed")], rows), brief)


def _suggest_remedy(result: PolicyFitResult) -> str:
    if result.curve:
        return cascades.suggest_remedy(result)
    if result.labels_wanted:
        advice = format_review_advice(result.labels_wanted, "give a threshold")
        fewer = "With `--for policy`, fewer may do."
        return f"The log leaves too many of its answers unknown. {advice} {fewer}"
    if any(part.labels_wanted for part in result.recall):
        return "Too few of these answers are left after the deferrals for --min-recall."
    if result.rows_needed is not None:
        return (
            f"The fit needs a looser limit, or about {format_count(result.rows_needed, 'more row')}"
            " like these that the head wasn't trained on. The live policy stays as it is."
        )
    if not result.parts:
        return "The policy's other rules defer every one of these answers."
    return {
        "risk": "Even the head's most confident answers are wrong too often, so more rows like "
        "these wouldn't help. Raise --max-risk, or train a better head.",
        "cost": "Deferring every case is cheapest.",
        "conformal": "No conformal set would have exactly one option.",
    }[result.method]


def summarise_rules(rules: Mapping[str, Any]) -> str:
    nouns = {"thresholds": "option threshold", "questions": "question table", "prices": "price"}
    parts = []
    for key, value in rules.items():
        name = key.replace("_", " ")
        if key in (*nouns, "auxiliary"):
            parts.append(format_count(len(value), nouns.get(key, "auxiliary condition")))
        elif key in ("threshold", "conformal", "llm_threshold"):
            parts.append(f"{name} {fmt.format_confidence(value)}")
        elif key == "price_weight":
            parts.append(f"{name} {value:.3g}")
        elif key == "min_recall":
            parts += [f"{100 * x['recall']:g}% recall of {option}" for option, x in value.items()]
        elif key != "costs" and value is not True:
            parts.append(f"{name} {join_names(value, 3) if isinstance(value, list) else value}")
        elif key == "require_threshold":
            parts.append("the rest deferred")
    return ", ".join(parts) or "no rules"


def describe_policy(result: PolicySummary) -> Iterator[PageBlock]:
    owner = f", for {result.head}" if result.head else ""
    state = "is live" if result.live else "is a draft"
    yield f"Policy {result.policy} ({result.name}{owner}) {state}: {summarise_rules(result.rules)}."


def format_policy_file(result: PolicySummary, verbose: bool) -> str:
    """Return a policy as TOML. With `verbose`, add its hash and what its fit found as comments."""
    if not verbose:
        return result.toml
    facts = flatten_keys({"live": result.live, "sha256": result.sha256, "fit": result.evidence})
    comments = (
        f"# {key}: {value}" for key, value in facts if value is not None and key != "fit.reasons"
    )
    return "\n".join([result.toml, *map(escape_controls, comments), ""])


def _format_time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M}" if time else ""


def describe_policies(result: PolicyHistory) -> Iterator[PageBlock]:
    yield tabulate_versions(result)
    if result.switches:
        yield tabulate_switches(result)


def tabulate_versions(result: PolicyHistory) -> Table:
    rows = []
    for policy in result.policies:
        row = [fmt.format_live(policy.policy, policy.live), policy.name]
        row += [summarise_rules(policy.rules), policy.guarantee or "", policy.reason]
        rows.append([*row, policy.head or "any", policy.author, _format_time(policy.created_at)])
    columns = Column.texts("policy", "name", "rules")
    columns += Column.texts("guarantee", "reason", "head", "by", "UTC", essential=False)
    return Table(f"Policies of the log '{result.log}'", columns, rows)


def tabulate_switches(result: PolicyHistory) -> Table:
    rows = []
    for switch in result.switches:
        time = _format_time(switch.created_at)
        reason = f"(rollback) {switch.reason}" if switch.rollback else switch.reason
        rows.append([time, switch.head, str(switch.policy), reason, switch.author])
    columns = Column.texts("from UTC", "head", "policy")
    return Table("What was live", columns + Column.texts("reason", "by", essential=False), rows)


def describe_replay(result: PolicyReplayResult) -> Iterator[PageBlock]:
    before, after = result.before, result.after
    titles = (
        f"policy {before.policy}" if before.policy else "as decided",
        f"policy {after.policy}" if after.policy else "replayed",
    )
    if result.differences:
        rules = [[key, *map(_format_rule, pair)] for key, pair in result.differences.items()]
        yield Table("", Column.texts("rule", *titles), rules)
    if result.other_heads:
        yield (
            f"Left out {format_count(result.other_heads, 'decision')} by other heads, because a "
            "policy can route only the probabilities of the head that it belongs to."
        )
    if not result.n:
        yield "There is no decision to replay. Make some with `decisiontool decide`."
        return
    old, new = (_format_effect(side, [*before.rules, *after.rules]) for side in (before, after))
    rows = [[name, old[name], new[name]] for name in old]
    yield Table(format_count(result.n, "decision"), [label(""), *Column.numbers(*titles)], rows)
    costs = result.costs
    matrix = ", except where the cost matrix differs" if costs["matrix"] else ""
    yield (
        f"An error costs {costs['wrong']:g} and a deferral {costs['defer']:g}{matrix}. Where an "
        "answer has no outcome, its cost is estimated from the head's own confidence."
    )
    yield _tabulate_route_changes(result) if result.changed else "No route changes."


def _tabulate_route_changes(result: PolicyReplayResult) -> Table:
    title = f"{result.changed:,} change route: {result.newly_deferred:,} to defer, and "
    title += f"{result.newly_acted:,} to act"
    if result.changed > _MAX_ROWS:
        title += f". The first {_MAX_ROWS}"
    rows = []
    for change in result.changes[:_MAX_ROWS]:
        row = [change.id, fmt.format_option(change.label, change.answer)]
        row += [fmt.format_confidence(change.confidence), change.after, change.rule]
        rows.append([*row, _CORRECTNESS[change.right]])
    columns = [*Column.texts("id", "answer"), Column("confidence")]
    return Table(
        title, columns + Column.texts("now", "deferring rule, old or new", "outcome"), rows
    )


def _format_rule(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def _format_effect(effect: PolicyEffect, rules: list[str]) -> dict[str, Cell | str]:
    return {
        "coverage": fmt.format_percent(effect.coverage),
        "error rate, where known": fmt.format_number(effect.risk.value),
        "error rate, all taken": fmt.format_interval(effect.risk) or "n/a",
        "taken, known wrong": f"{effect.risk.count:,}",
        "taken, outcome unknown": f"{effect.unjudged:,}",
        "estimated cost a case": f"{effect.cost:.4g}",
        **{f"deferred by {rule}": f"{effect.rules.get(rule, 0):,}" for rule in rules},
    }
