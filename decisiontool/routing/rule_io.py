"""Reads and writes a policy's rules, and matches their option names to the names in a log.

Rules come from a TOML table, or from the flags of `policy set`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from decisiontool.errors import InputError, build_unknown_error
from decisiontool.escaping import escape_controls
from decisiontool.profiles import validate
from decisiontool_runtime.names import YES_NO, OptionMismatchError, match_name, normalise_name
from decisiontool_runtime.routing.rules import DEFER, Costs, QuestionRules, Rules

_Rules = TypeVar("_Rules", bound=QuestionRules)


def format_toml(about: Mapping[str, str | None], rules: Rules, remarks: Collection[str]) -> str:
    """Return the policy as TOML, with `remarks` as comments and `about` as its first keys."""
    import tomli_w

    comments = "".join(f"# {escape_controls(' '.join(line.split()))}\n" for line in remarks)
    return comments + tomli_w.dumps({k: v for k, v in about.items() if v} | rules.as_table())


def parse_rules(table: Mapping[str, Any], origin: str) -> Rules:
    return validate(Rules, table, origin)


def collect_option_names(rules: Rules) -> set[str]:
    names = set(rules.prices)
    for table in (rules, *rules.questions.values()):
        names.update(
            table.thresholds, table.always_defer, table.known_options or (), table.min_recall
        )
    return names


def resolve_option_names(rules: Rules, known: Mapping[str, Collection[str]], origin: str) -> Rules:
    """Return the rules with each option spelled as in `known`, the log's options by question.

    An unknown name raises InputError, since a rule for it would never fire.
    """
    every = list(dict.fromkeys(name for names in known.values() for name in names))
    for question in rules.questions:
        if question not in known:
            raise InputError(f"{origin}: {build_unknown_error('question', question, known)}")
    return _map_names(rules, lambda q, name: _resolve(name, known[q] if q else every, origin))


def rename_options(rules: Rules, names: Mapping[tuple[str, str], str]) -> Rules:
    """Rename the options in `names`, which is keyed by question and normalised option name."""
    anywhere = {name: new for (_, name), new in names.items()}

    def change(question: str, name: str) -> str:
        label, _, side = name.rpartition("/")
        if label and side in YES_NO:
            return f"{change(question, label)}/{side}"
        folded = normalise_name(name)
        return names.get((question, folded), name) if question else anywhere.get(folded, name)

    return _map_names(rules, change) if names else rules


def _map_names(rules: Rules, change: Callable[[str, str], str]) -> Rules:
    """Replace each option name with `change(question, name)`. A top-level rule's question is ''."""
    tables = {name: _map_rules(x, partial(change, name)) for name, x in rules.questions.items()}
    costs = rules.costs and _map_costs(rules.costs, partial(change, ""))
    prices = {change("", name): price for name, price in rules.prices.items()}
    changed = _map_rules(rules, partial(change, ""))
    return changed.model_copy(update={"questions": tables, "costs": costs, "prices": prices})


def resolve_cost_names(costs: Costs, known: Collection[str], origin: str) -> Costs:
    return _map_costs(costs, lambda name: _resolve(name, known, origin))


def _map_costs(costs: Costs, change: Callable[[str], str]) -> Costs:
    matrix = {
        change(true): {name if name == DEFER else change(name): cost for name, cost in row.items()}
        for true, row in costs.matrix.items()
    }
    return costs.model_copy(update={"matrix": matrix})


def _map_rules(limits: _Rules, change: Callable[[str], str]) -> _Rules:
    changes = {
        "thresholds": {change(name): value for name, value in limits.thresholds.items()},
        "min_recall": {change(name): rule for name, rule in limits.min_recall.items()},
        "always_defer": list(dict.fromkeys(map(change, limits.always_defer))),
        "known_options": limits.known_options and sorted(set(map(change, limits.known_options))),
    }
    changes = {key: value for key, value in changes.items() if key in limits.model_fields_set}
    return limits.model_copy(update=changes)


def _resolve(name: str, known: Collection[str], origin: str) -> str:
    """Return the log's spelling of an option, or of a label followed by a yes-or-no side."""
    label, _, side = name.rpartition("/")
    for names in (known, YES_NO if set(YES_NO) <= set(known) else ()):
        try:
            return match_name(name, names, "option")
        except OptionMismatchError:
            continue
    if label and side in YES_NO:
        return f"{_resolve(label, known, origin)}/{side}"
    advice = "" if known else "The log has no options yet: import or decide something first."
    raise InputError(f"{origin}: {build_unknown_error('option', name, known, advice)}")


def parse_rule_flags(
    values: Mapping[str, Any],
    thresholds: Iterable[str],
    conditions: Iterable[str],
    unset: Iterable[str],
) -> dict[str, Any]:
    """Convert the flags of `policy set` to changes to a policy's table.

    A None in `values` is a flag that wasn't given. A None in the result removes that key.
    """
    changes: dict[str, Any] = {}
    for key in (name.replace("-", "_") for name in unset):
        if key not in Rules.model_fields:
            raise build_unknown_error("key", key, Rules.model_fields)
        changes[key] = None
    changes |= {key: value for key, value in values.items() if value is not None}
    for text in thresholds:
        option, _, number = text.rpartition("=")
        if option:
            earlier = changes.get("thresholds") or {}
            changes["thresholds"] = earlier | {option.strip(): _parse_number(number)}
        else:
            changes["threshold"] = _parse_number(number)
    if auxiliary := list(map(_parse_condition, conditions)):
        changes["auxiliary"] = auxiliary
    return changes


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{text!r} isn't a number from 0 to 1, such as 0.9.") from None


def _parse_condition(text: str) -> dict[str, Any]:
    if (match := re.fullmatch(r"\s*([\w-]+)\.(.+?)\s*([<>])(.+)", text)) is None:
        raise InputError(f"--defer-if needs CHANNEL.LABEL>P or <P, in quotes, but got {text!r}.")
    side = "above" if match[3] == ">" else "below"
    return {"channel": match[1], "label": match[2], side: _parse_number(match[4])}
