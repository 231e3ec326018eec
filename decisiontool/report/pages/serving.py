"""Pages about the audit trail.

One decision, for a person.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from decisiontool.errors import format_count
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.pages.policies import format_confidence
from decisiontool.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.serving.audit import AuditVerifyResult, DecisionExplanation, FieldExplanation


_MOST_CHARACTERS = 200
_MAX_AUDIT_OPTIONS = 3


def describe_audit_record(result: DecisionExplanation) -> Iterator[PageBlock]:
    time = result.decided_at[:19].replace("T", " ")
    yield Table(
        "", [label("decision"), label(f"{result.id}, at {time} UTC")], list_decision_facts(result)
    )


def list_decision_facts(result: DecisionExplanation) -> list[list[str]]:
    state = "(erased)" if result.state is None else as_text(result.state)
    rows = [["state", state[:_MOST_CHARACTERS] + "..." * (len(state) > _MOST_CHARACTERS)]]
    if result.structured:
        rows.append(["fields", as_text(dict(result.structured))])
    for each in result.fields:
        name = f"{each.question}/{each.label}" if each.label else each.question
        rows += [
            [name, _likeliest(each.probabilities)],
            ["", explain_route(each, result.auxiliary)],
        ]
        if each.suggestion is not None:
            rows.append(["", f"The suggestion was {each.suggestion}."])
        if (each.outcome, each.correction, each.taken) != (None, None, each.action):
            said = {True: "Reported right.", False: "Reported wrong.", None: ""}[each.outcome]
            said = f"{each.taken} was taken. " * (each.taken != each.action) + said
            right = f" The right answer was {each.correction}." * (each.correction is not None)
            rows.append(["", (said + right).strip()])
    rows += [[name, _likeliest(values)] for name, values in result.auxiliary.items()]
    rows.append(["head", f"{result.head}, weights {result.weights_sha256[:12]}"])
    rows.append(["policy", f"{result.policy} ({result.policy_name})"])
    links = sorted({result.fields[0].link, result.fields[-1].link})
    intact = all(each.intact for each in result.fields)
    record = f"{' to '.join(map(str, links))}, hash {result.fields[-1].hash[:12]}"
    rows.append(["record", record + ("" if intact else ". ALTERED: run `audit verify`")])
    return rows


def _likeliest(probabilities: Mapping[str, float]) -> str:
    ranked = sorted(probabilities.items(), key=lambda pair: -pair[1])
    rest = f", and {len(ranked) - _MAX_AUDIT_OPTIONS:,} more" * (len(ranked) > _MAX_AUDIT_OPTIONS)
    return ", ".join(f"{name} {p:.1%}" for name, p in ranked[:_MAX_AUDIT_OPTIONS]) + rest


def explain_route(field: FieldExplanation, auxiliary: Mapping[str, Mapping[str, float]]) -> str:
    limits, confidence, threshold = (
        field.limits,
        format_confidence(field.confidence),
        format_confidence(field.threshold),
    )
    if field.route == "shadow" and field.rule == "passed":
        return f"In shadow, it recommended {field.answer}, and would have acted."
    if field.route == "act":
        met = f"its probability of {confidence} reached the threshold of {threshold}, and no other"
        reason = f"{met if field.threshold is not None else 'no'} rule deferred it"
        if field.action != field.answer:
            reason = f"it was exploring, with a chance of {field.propensity:.3g} for that option"
        return f"Acted on {field.action}: {reason}."
    reasons = {
        "overlong": "the text is longer than the head's window",
        "other_head": "the policy belongs to another head",
        "retired": f"{field.label or field.answer} was retired",
        "new_option": f"the policy has too little evidence on {field.label or field.answer}",
        "tbd": "the head's answer was TBD" + (f" ({field.tbd:.1%})" if field.tbd else ""),
        "always_defer": f"the policy always defers {field.label or field.answer}",
        "require_threshold": f"the policy has no threshold for {field.label or field.answer}",
        "auxiliary": " and ".join(_conditions(field, auxiliary)),
        "threshold": f"its probability of {confidence} is below the threshold of {threshold}",
        "min_margin": f"its margin of {field.margin:.3f} is below {limits.get('min_margin')}",
        "max_entropy": f"its entropy of {field.entropy:.3f} is above {limits.get('max_entropy')}",
        "conformal": f"not exactly one option reached {format_confidence(limits.get('conformal'))}",
    }
    reason = reasons.get(field.rule) or f"the rule {field.rule} fired"
    done = "In shadow, it would have deferred" if field.route == "shadow" else "Deferred"
    return f"{done} to {limits.get('fallback', 'a person')}: {reason}."


def _conditions(
    field: FieldExplanation, auxiliary: Mapping[str, Mapping[str, float]]
) -> Iterator[str]:
    for each in field.limits.get("auxiliary", ()):
        value = auxiliary.get(each["channel"], {}).get(each["label"])
        side = "below" if each["above"] is None else "above"
        if value is not None and (value < each[side] if side == "below" else value > each[side]):
            yield f"{each['channel']}.{each['label']} is {value:.3f}, {side} {each[side]:g}"


def describe_verification(result: AuditVerifyResult) -> Iterator[PageBlock]:
    if result.passed:
        yield f"The chain of {format_count(result.records, 'record')} in the log {result.log} is intact."
        yield f"Chain head: {result.chain_head}"
        return
    which = f" (decision {result.id})" if result.id else ""
    yield f"Record {result.link:,}{which} {result.problem}."


_MAX_REPLY_OPTIONS = 5
_BAR = 20


def describe_reply(reply: Mapping[str, Any]) -> Iterator[PageBlock]:
    (answer,) = reply["answers"].values()
    ranked = sorted(
        answer.get("success", answer["probabilities"]).items(), key=lambda pair: -pair[1]
    )
    title = answer["action"]
    if answer["route"] == "shadow":
        would = f"defer, by the rule {answer['rule']}" if "rule" in answer else "act"
        title = f"Recommends {answer['choice']}, and would {would}"
    title = title or f"Deferred to {answer['fallback']}, by the rule {answer['rule']}"
    if answer["action"] not in (None, answer["choice"]):
        title += f" (exploring; the top option is {answer['choice']})"
    rows = [
        [name, f"{p:.1%}", "\u2588" * round(p * _BAR)] for name, p in ranked[:_MAX_REPLY_OPTIONS]
    ]
    if rest := ranked[_MAX_REPLY_OPTIONS:]:
        left = (
            f"up to {rest[0][1]:.1%}" if "success" in answer else f"{sum(p for _, p in rest):.1%}"
        )
        rows.append([f"({len(rest):,} more)", left, ""])
    columns = [label("option"), Column("probability", essential=True), Column("", numeric=False)]
    yield Table(title, columns, rows)
    if "overlong" in reply:
        yield f"The text is longer than the head's window, so it was {reply['overlong']}."
