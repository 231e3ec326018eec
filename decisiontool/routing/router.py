"""Act or defer. Deciding, fitting and replaying all come through here, so they can't disagree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decisiontool.routing.cases import Cases, OptionSet
from decisiontool.routing.rules import QuestionRules, Rules
from decisiontool.schema import claims
from decisiontool.stats.scores import Flags, Floats
from decisiontool_store.names import YES_NO

PASSED, EXPLORED = "passed", "explored"
OVERLONG, OTHER_HEAD, RETIRED = "overlong", "other_head", "retired"


@dataclass(frozen=True)
class RoutingResult:
    rule: NDArray[Any]
    """The first that deferred each case, or PASSED."""
    threshold: Floats
    """The one that applied, or NaN."""

    @property
    def acts(self) -> Flags:
        return np.asarray(self.rule == PASSED, dtype=np.bool_)


def route(rules: Rules, cases: Cases) -> RoutingResult:
    choices, choice_of = cases.top_answers
    by_question = {name: rules.for_question(name) for name in {each.question for each in choices}}
    limits = [by_question[each.question] for each in choices]
    threshold = _floats(
        [get_threshold(own, c.names) for own, c in zip(limits, choices, strict=True)]
    )[choice_of]
    rule = np.full(len(cases), PASSED, dtype=object)
    for name, fires in reversed(list(_tests(cases, limits, threshold))):
        rule[fires] = name
    for case, forced in enumerate(cases.forced):
        rule[case] = forced or rule[case]
    return RoutingResult(rule, threshold)


def _tests(
    cases: Cases, limits: list[QuestionRules], threshold: Floats
) -> Iterator[tuple[str, Flags]]:
    """In the order that they are asked. A comparison with NaN, for no limit, never fires."""
    choices, choice_of = cases.top_answers

    def flags(values: list[bool]) -> Flags:
        return np.array(values, dtype=np.bool_)[choice_of]

    def limit(key: str) -> Floats:
        return _floats([getattr(each, key) for each in limits])[choice_of]

    says_tbd = flags([each.is_tbd for each in choices]) | (cases.tbd > 0.5)
    yield "tbd", says_tbd & flags([each.defer_tbd for each in limits])
    pairs = list(zip(limits, choices, strict=True))
    yield "always_defer", flags([_is_listed(c.names, own.always_defer) for own, c in pairs])
    yield "new_option", flags([not is_known_option(own, c.names) for own, c in pairs])
    yield "require_threshold", np.isnan(threshold) & flags([x.require_threshold for x in limits])
    for condition in dict.fromkeys(each for own in limits for each in own.auxiliary):
        # A decision that lacks the value can't be shown to meet the condition.
        value = cases.auxiliary.get((condition.channel, condition.label), np.nan * threshold)
        low, high = condition.below or 0.0, 1.0 if condition.above is None else condition.above
        applies = flags([condition in own.auxiliary for own in limits])
        yield "auxiliary", applies & ~((low <= value) & (value <= high))
    yield "threshold", cases.confidence < threshold
    if any(each.min_margin is not None for each in limits):
        yield "min_margin", cases.margin < limit("min_margin")
    if any(each.max_entropy is not None for each in limits):
        yield "max_entropy", cases.entropy > limit("max_entropy")
    if any(each.conformal is not None for each in limits):
        yield (
            "conformal",
            (cases.top_probability < limit("conformal"))
            | (cases.second_probability >= limit("conformal")),
        )


def get_threshold(limits: QuestionRules, names: tuple[str, ...]) -> float | None:
    own = (limits.thresholds[name] for name in names if name in limits.thresholds)
    return next(own, limits.threshold)


def is_known_option(limits: QuestionRules, names: tuple[str, ...]) -> bool:
    known = limits.known_options
    return known is None or names[0] in YES_NO or _is_listed(names, known)


def list_explorable(rules: Rules, menu: OptionSet) -> list[bool]:
    """Exploring never takes an option that the policy would never act on."""
    limits = rules.for_question(menu.question)
    tbd = claims.find_tbd_index(menu.options) if limits.defer_tbd else None
    return [
        place != tbd
        and not (limits.require_threshold and get_threshold(limits, menu.rule_names(place)) is None)
        and not _is_listed(menu.rule_names(place), limits.always_defer)
        and is_known_option(limits, menu.rule_names(place))
        for place in range(len(menu.options))
    ]


def _is_listed(names: tuple[str, ...], among: list[str]) -> bool:
    return any(name in among for name in names)


def _floats(values: list[float | None]) -> Floats:
    return np.array(values, dtype=np.float64)
