"""Decides which options a fit protects with `min_recall`, and writes their cutoffs into rules."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from decisiontool.errors import InputError, build_unknown_error
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool_runtime.names import YES_NO, normalise_name
from decisiontool_runtime.routing.cases import Cases
from decisiontool_runtime.routing.rules import QuestionRules, RecallRule, Rules


class RecallGoal(NamedTuple):
    question: str
    option: str
    """An option's id, a label's id for its side `true`, or `LABEL/false`."""
    recall: float
    inherited: bool
    """Whether the goal comes from the earlier policy, and not from the fit's own arguments."""


def list_goals(
    base: Rules, requested: Mapping[str, float], catalog: OptionCatalog, cases: Cases
) -> list[RecallGoal]:
    """Return a goal for each question of `cases` that offers a requested or protected option."""
    offered: dict[str, dict[str, None]] = {}
    for option_set in cases.option_sets:
        keys = (option_set.label,) if option_set.label else option_set.options
        offered.setdefault(option_set.question, {}).update(dict.fromkeys(keys))
    goals: dict[tuple[str, str], RecallGoal] = {}

    def add(question: str, name: str, recall: float, inherited: bool) -> bool:
        if (option := _find_option(catalog, cases, question, name)) is None:
            return False
        # Two names can mean one option after a merge, and the stricter goal then holds.
        if (other := goals.get((question, option))) and other.inherited == inherited:
            recall = max(recall, other.recall)
        goals[question, option] = RecallGoal(question, option, recall, inherited)
        return True

    for question in offered:
        for name, rule in base.for_question(question).min_recall.items():
            add(question, name, rule.recall, inherited=True)
    for name, recall in requested.items():
        found = [add(question, name, recall, inherited=False) for question in offered]
        is_noul = set(offered.get(name, ())) == set(YES_NO)
        if not any(found) and not (is_noul and add(name, "true", recall, inherited=False)):
            names = [catalog.get_name(q, key) for q, keys in offered.items() for key in keys]
            error = build_unknown_error("option", name, list(dict.fromkeys(names)))
            raise InputError(f"--min-recall: {error}")
    return list(goals.values())


def _find_option(catalog: OptionCatalog, cases: Cases, question: str, name: str) -> str | None:
    """Return the name for `RecallGoal.option`, following renames and merges."""
    sets = [x for x in cases.option_sets if x.question == question]
    suffix, keys = "", {key for x in sets for key in ((x.label,) if x.label else x.options)}
    label, _, side = name.rpartition("/")
    if label and side in YES_NO and any(x.label for x in sets):
        name, suffix = label, "" if side == "true" else "/false"
    if stored := catalog.find_option(question, name):
        name = stored.merged_into or stored.option_id
    matches = sorted(key for key in keys if normalise_name(key) == normalise_name(name))
    return (name if name in keys else matches[0]) + suffix if matches else None


def get_display_name(catalog: OptionCatalog, goal: RecallGoal) -> str:
    key = goal.option.removesuffix("/false")
    return catalog.get_name(goal.question, key) + goal.option.removeprefix(key)


def with_cutoffs(
    rules: Rules, cutoffs: Iterable[tuple[RecallGoal, float]], catalog: OptionCatalog, flat: bool
) -> Rules:
    """Return the rules with these cutoffs. With `flat`, the log has only one question."""
    for goal, cutoff in cutoffs:
        table = {
            name: rule
            for name, rule in rules.for_question(goal.question).min_recall.items()
            if not _is_replaced(catalog, goal, name)
        }
        rule = RecallRule(recall=goal.recall, cutoff=cutoff)
        update = {"min_recall": table | {goal.option: rule}}
        own = rules.questions.get(goal.question, QuestionRules())
        if flat and "min_recall" not in own.model_fields_set:
            rules = rules.model_copy(update=update)
        else:
            questions = rules.questions | {goal.question: own.model_copy(update=update)}
            rules = rules.model_copy(update={"questions": questions})
    return rules


def _is_replaced(catalog: OptionCatalog, goal: RecallGoal, name: str) -> bool:
    stored = catalog.find_option(goal.question, name)
    return name == f"{goal.option}/true" or bool(stored and stored.merged_into == goal.option)
