"""A policy as TOML, and checking its names against those that a log knows.

The short spellings that `policy set` takes, as changes to a policy's table.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from decisiontool.errors import InputError, build_unknown_error
from decisiontool.escaping import escape_controls
from decisiontool.profiles import validate
from decisiontool.routing.rules import DEFER, Costs, QuestionRules, Rules
from decisiontool_store.names import YES_NO, OptionMismatchError, match_name, normalise_name


def format_toml(about: Mapping[str, str | None], rules: Rules, remarks: Collection[str]) -> str:
    import tomli_w

    comments = "".join(f"# {escape_controls(' '.join(line.split()))}\n" for line in remarks)
    return comments + tomli_w.dumps({k: v for k, v in about.items() if v} | rules.as_table())


def parse_rules(table: Mapping[str, Any], origin: str) -> Rules:
    return validate(Rules, table, origin)


def collect_option_names(rules: Rules) -> set[str]:
    tables = (rules, *rules.questions.values())
    return {
        name
        for own in tables
        for name in (*own.thresholds, *own.always_defer, *(own.known_options or ()))
    }


def resolve_option_names(rules: Rules, known: Mapping[str, Collection[str]], origin: str) -> Rules:
    """With each option as the log spells it. `known` lists them by question.

    An unknown name is refused, since a rule for it would never fire.
    """
    every = list(dict.fromkeys(name for names in known.values() for name in names))
    for question in rules.questions:
        if question not in known:
            raise InputError(f"{origin}: {build_unknown_error('question', question, known)}")
    return _mapped(rules, lambda q, name: _option(name, known[q] if q else every, origin))


def rename_options(rules: Rules, names: Mapping[tuple[str, str], str]) -> Rules:
    """`names` has what to write for each question and folded name. Others stay as they are."""
    anywhere = {name: new for (_, name), new in names.items()}

    def change(question: str, name: str) -> str:
        label, _, side = name.rpartition("/")
        if label and side in YES_NO:
            return f"{change(question, label)}/{side}"
        return (
            names.get((question, normalise_name(name)), name)
            if question
            else anywhere.get(normalise_name(name), name)
        )

    return _mapped(rules, change) if names else rules


def _mapped(rules: Rules, change: Callable[[str, str], str]) -> Rules:
    """`change` gets the question, or '' for a rule that is for all of them, and an option."""
    own = {name: _mapped_limits(x, partial(change, name)) for name, x in rules.questions.items()}
    costs = rules.costs and _mapped_costs(rules.costs, partial(change, ""))
    changed: Rules = _mapped_limits(rules, partial(change, ""))
    return changed.model_copy(update={"questions": own, "costs": costs})


def resolve_cost_names(costs: Costs, known: Collection[str], origin: str) -> Costs:
    return _mapped_costs(costs, lambda name: _option(name, known, origin))


def _mapped_costs(costs: Costs, change: Callable[[str], str]) -> Costs:
    matrix = {
        change(true): {name if name == DEFER else change(name): cost for name, cost in row.items()}
        for true, row in costs.matrix.items()
    }
    return costs.model_copy(update={"matrix": matrix})


def _mapped_limits(limits: QuestionRules, change: Callable[[str], str]) -> Any:
    changes = {
        "thresholds": {change(name): value for name, value in limits.thresholds.items()},
        "always_defer": list(dict.fromkeys(map(change, limits.always_defer))),
        "known_options": limits.known_options and sorted(set(map(change, limits.known_options))),
    }
    return limits.model_copy(
        update={k: v for k, v in changes.items() if k in limits.model_fields_set}
    )


def _option(name: str, known: Collection[str], origin: str) -> str:
    label, _, side = name.rpartition("/")
    for names in (known, YES_NO if set(YES_NO) <= set(known) else ()):
        try:
            return match_name(name, names, "option")
        except OptionMismatchError:
            continue
    if label and side in YES_NO:
        return f"{_option(label, known, origin)}/{side}"
    advice = "" if known else "The log has no options yet: import or decide something first."
    raise InputError(f"{origin}: {build_unknown_error('option', name, known, advice)}")


def parse_rule_flags(
    plain: Mapping[str, Any],
    thresholds: Iterable[str],
    conditions: Iterable[str],
    unset: Iterable[str],
) -> dict[str, Any]:
    """A key of `plain` that is None wasn't given."""
    found: dict[str, Any] = {}
    for key in (each.replace("-", "_") for each in unset):
        if key not in Rules.model_fields:
            raise build_unknown_error("key", key, Rules.model_fields)
        found[key] = None
    found |= {key: value for key, value in plain.items() if value is not None}
    for given in thresholds:
        option, _, number = given.rpartition("=")
        if option:
            found["thresholds"] = (found.get("thresholds") or {}) | {
                option.strip(): _number(number)
            }
        else:
            found["threshold"] = _number(number)
    return found | ({"auxiliary": own} if (own := list(map(_condition, conditions))) else {})


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{text!r} isn't a number from 0 to 1, such as 0.9.") from None


def _condition(text: str) -> dict[str, Any]:
    if (found := re.fullmatch(r"\s*([\w-]+)\.(.+?)\s*([<>])(.+)", text)) is None:
        raise InputError(f"--defer-if takes CHANNEL.LABEL>P or <P, in quotes, and not {text!r}.")
    side = "above" if found[3] == ">" else "below"
    return {"channel": found[1], "label": found[2], side: _number(found[4])}
