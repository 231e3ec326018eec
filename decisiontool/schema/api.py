"""A request to decide: a System One request with an optional id, or the short form.

Answers as the System One API spells them, with our route, action and propensity.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from decisiontool.schema.questions import Independent, Noul, Question, Score
from decisiontool.schema.records import Content, Structured


@dataclass(frozen=True)
class DecisionRequest:
    state: Content
    questions: Mapping[str, Question]
    id: str | None = None
    group: str | None = None
    subject: str | None = None
    meta: Any = None
    structured: Structured = field(default_factory=dict)
    suggestion: Any = None
    """As it was sent. Only the log knows every name that its options have had."""


SHADOW = "shadow"


@dataclass(frozen=True)
class FieldDecision:
    """One field's answer. Options are given by their place in the question."""

    probabilities: list[float]
    top: int
    confidence: float
    """The chance that the top option is right."""
    action: int | None
    """None when the case is deferred."""
    propensity: float | None
    rule: str
    threshold: float | None
    tbd: float | None
    fallback: str
    conformal: float | None
    """The probability that puts an option in the prediction set."""
    separate: bool = False
    """Whether each probability is an option's own chance of success."""
    shadow: bool = False
    """Whether another system acts. `action` is then only what would have been done."""

    @property
    def route(self) -> str:
        return "defer" if self.action is None else "act"


def build_answer(question: Question, fields: Sequence[FieldDecision]) -> dict[str, Any]:
    said = _as_routed(question, fields)
    if not fields[0].shadow:
        return said
    nothing = dict.fromkeys(said["action"]) if isinstance(question, Independent) else None
    return said | {
        "route": SHADOW,
        "would": said["route"],
        "action": nothing,
        "propensity": nothing,
    }


def _as_routed(question: Question, fields: Sequence[FieldDecision]) -> dict[str, Any]:
    names = question.names()
    first = fields[0]
    done = {"route": first.route, "action": first.action, "propensity": first.propensity}
    if isinstance(question, Independent):
        by_label = dict(zip(names, fields, strict=True))
        deferred = {name: f.rule for name, f in by_label.items() if f.action is None}
        return {
            "type": question.type,
            "probabilities": {name: f.probabilities[1] for name, f in by_label.items()},
            "route": "defer" if deferred else "act",
            "action": {name: _yes(f.action) for name, f in by_label.items()},
            "propensity": {name: f.propensity for name, f in by_label.items()},
            **({"rule": deferred, "fallback": first.fallback} if deferred else {}),
        }
    done |= _reasons(first, names)
    if isinstance(question, Noul):
        said = {"type": question.type, "noul": first.probabilities[1]}
        return said | done | {"action": _yes(first.action)}
    probabilities = dict(zip(names, first.probabilities, strict=True))
    if isinstance(question, Score):
        return {
            "type": question.type,
            "score": sum(level * p for level, p in enumerate(first.probabilities)),
            "confidence": _score_confidence(first),
            "legend": dict(zip(names, question.criteria, strict=True)),
            "probabilities": probabilities,
            **done,
        }
    # The API's clients expect probabilities that sum to 1.
    total = max(sum(first.probabilities), 1e-300) if first.separate else 1.0
    return {
        "type": question.type,
        "choice": names[first.top],
        "confidence": _choice_confidence(first.confidence / total, len(names)),
        "probabilities": {name: p / total for name, p in probabilities.items()},
        **({"success": probabilities} if first.separate else {}),
        **done,
        "action": None if first.action is None else names[first.action],
    }


def _reasons(taken: FieldDecision, names: Sequence[str]) -> dict[str, Any]:
    said: dict[str, Any] = {} if taken.tbd is None else {"tbd": taken.tbd}
    if taken.conformal is not None:
        pairs = zip(names, taken.probabilities, strict=True)
        said["set"] = [name for name, p in pairs if p >= taken.conformal]
    return said | ({"rule": taken.rule, "fallback": taken.fallback} if taken.action is None else {})


def _yes(action: int | None) -> bool | None:
    return None if action is None else bool(action)


def _choice_confidence(top: float, options: int) -> float:
    """The API's scale, from 0 at chance to 1. It is no probability of being right."""
    chance = 1 / options
    return 1.0 if chance == 1 else max(0.0, (top - chance) / (1 - chance))


def _score_confidence(taken: FieldDecision) -> float:
    """1 less the mean distance from the top level, over a uniform answer's from the middle."""
    levels = len(taken.probabilities)
    spread = sum(p * abs(level - taken.top) for level, p in enumerate(taken.probabilities))
    uniform = sum(abs(level - (levels - 1) / 2) for level in range(levels)) / levels
    return 1.0 if levels == 1 else max(0.0, 1 - spread / uniform)
