"""Decides whether to act on each case or defer it.

Serving, fitting and replaying all route through this module, so they can't disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.names import YES_NO
from decisiontool_runtime.routing.cases import Cases, OptionSet
from decisiontool_runtime.routing.rules import QuestionRules, Rules
from decisiontool_runtime.schema import claims

PASSED, EXPLORED, PRICED = "passed", "explored", "priced"
OVERLONG, OTHER_HEAD, RETIRED, UNTRAINED = "overlong", "other_head", "retired", "untrained"

# These rules say that a person must see the case, so a language model can't answer it either.
_PERSON_RULES = ("always_defer", "auxiliary", "min_recall")


@dataclass(frozen=True)
class RoutingResult:
    rule: NDArray[Any]
    """The name of the first rule that deferred each case, or PASSED."""
    threshold: Floats
    """The threshold that applied to each case, or NaN if none did."""
    needs_person: Flags

    @property
    def acts(self) -> Flags:
        return np.asarray(self.rule == PASSED, dtype=np.bool_)


def route(rules: Rules, cases: Cases) -> RoutingResult:
    answers, index = cases.top_answers
    by_question = {name: rules.for_question(name) for name in {x.question for x in answers}}
    limits = [by_question[x.question] for x in answers]
    pairs = zip(limits, answers, strict=True)
    threshold = _to_floats([get_threshold(rule_set, x.names) for rule_set, x in pairs])[index]
    rule = np.full(len(cases), PASSED, dtype=object)
    needs_person = np.zeros(len(cases), dtype=np.bool_)
    for name, fires in reversed(list(_apply_rules(rules, cases, limits, threshold))):
        rule[fires] = name
        if name in _PERSON_RULES:
            needs_person |= fires
    for case, forced in enumerate(cases.forced):
        rule[case] = forced or rule[case]
    return RoutingResult(rule, threshold, needs_person)


def _apply_rules(
    policy: Rules, cases: Cases, limits: list[QuestionRules], threshold: Floats
) -> Iterator[tuple[str, Flags]]:
    """Yield each rule's name and the cases that it defers, in order of precedence.

    `limits` has the rules for each distinct top answer. An unset limit is NaN, so it never fires.
    """
    answers, index = cases.top_answers

    def flags(values: list[bool]) -> Flags:
        return np.array(values, dtype=np.bool_)[index]

    def limit(key: str) -> Floats:
        return _to_floats([getattr(x, key) for x in limits])[index]

    says_tbd = flags([x.is_tbd for x in answers]) | (cases.tbd > 0.5)
    yield "tbd", says_tbd & flags([x.defer_tbd for x in limits])
    pairs = [(rules, answer.names) for rules, answer in zip(limits, answers, strict=True)]
    yield "always_defer", flags([_is_listed(names, rules.always_defer) for rules, names in pairs])
    yield "new_option", flags([not is_known_option(rules, names) for rules, names in pairs])
    yield "unfamiliar", cases.familiarity < limit("min_familiarity")
    yield "require_threshold", np.isnan(threshold) & flags([x.require_threshold for x in limits])
    for condition in dict.fromkeys(x for rule_set in limits for x in rule_set.auxiliary):
        # A decision that lacks the value can't be shown to meet the condition.
        value = cases.auxiliary.get((condition.channel, condition.label), np.nan * threshold)
        low, high = condition.below or 0.0, 1.0 if condition.above is None else condition.above
        applies = flags([condition in rule_set.auxiliary for rule_set in limits])
        yield "auxiliary", applies & ~((low <= value) & (value <= high))
    for option, cutoff in _find_protected_options(policy, cases):
        probability = cases.probabilities[cases.starts + option.clip(0)]
        yield "min_recall", (option >= 0) & (cases.top != option) & (probability >= cutoff)
    yield "threshold", cases.confidence < threshold
    if any(x.min_margin is not None for x in limits):
        yield "min_margin", cases.margin < limit("min_margin")
    if any(x.max_entropy is not None for x in limits):
        yield "max_entropy", cases.entropy > limit("max_entropy")
    if any(x.conformal is not None for x in limits):
        entry = limit("conformal")
        yield "conformal", (cases.top_probability < entry) | (cases.second_probability >= entry)


def _find_protected_options(rules: Rules, cases: Cases) -> Iterator[tuple[Ints, float]]:
    """Yield, for each option under `min_recall`, its index in each case and its cutoff."""
    for question in {option_set.question for option_set in cases.option_sets}:
        for name, rule in rules.for_question(question).min_recall.items():
            yield cases.find_option(name, question), rule.cutoff


def has_protected_answer(rules: Rules, cases: Cases) -> Flags:
    """Return whether each case's top option is under `min_recall`, so that it can't be explored."""
    protected = np.zeros(len(cases), dtype=np.bool_)
    for option, _ in _find_protected_options(rules, cases):
        protected |= cases.top == option
    return protected


def get_threshold(limits: QuestionRules, names: tuple[str, ...]) -> float | None:
    """Return the threshold for the most specific of an option's names, or else the question's."""
    specific = (limits.thresholds[name] for name in names if name in limits.thresholds)
    return next(specific, limits.threshold)


def is_known_option(limits: QuestionRules, names: tuple[str, ...]) -> bool:
    known = limits.known_options
    return known is None or names[0] in YES_NO or _is_listed(names, known)


def list_explorable(rules: Rules, option_set: OptionSet) -> list[bool]:
    """Return whether exploring may take each option. It may not if the policy never would."""
    limits = rules.for_question(option_set.question)
    tbd = claims.find_tbd_index(option_set.options) if limits.defer_tbd else None
    return [
        index != tbd
        and not (limits.require_threshold and get_threshold(limits, names) is None)
        and not _is_listed(names, limits.always_defer)
        and is_known_option(limits, names)
        for index, names in enumerate(map(option_set.rule_names, range(len(option_set.options))))
    ]


def flag_allowed_picks(rules: Rules, cases: Cases) -> Flags:
    """Return whether a language model's pick may be taken, laid out like `cases.probabilities`."""
    by_set = []
    for option_set in cases.option_sets:
        limits, options = rules.for_question(option_set.question), option_set.options
        tbd = claims.find_tbd_index(options) if limits.defer_tbd else None
        names = enumerate(map(option_set.rule_names, range(len(options))))
        by_set.append([i != tbd and not _is_listed(x, limits.always_defer) for i, x in names])
    allowed = np.concatenate([by_set[index] for index in cases.option_set_index])
    allowed &= cases.probabilities >= (rules.llm_threshold or 0)
    # Another pick in place of an answer under `min_recall` could break that goal.
    overrules = np.repeat(has_protected_answer(rules, cases), cases.sizes)
    overrules[cases.starts + cases.top] = False
    return np.asarray(allowed & ~overrules)


def _is_listed(names: tuple[str, ...], among: list[str]) -> bool:
    return any(name in among for name in names)


def _to_floats(values: list[float | None]) -> Floats:
    return np.array(values, dtype=np.float64)
