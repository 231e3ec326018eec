"""Gives each option a text for a model to read, and an identity to learn an offset under."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from decisiontool_runtime.schema.records import Field, Option, as_text


def format_option_text(field: Field, option: Option) -> str:
    """Return the text whose embedding stands for the option."""
    if field.kind == "choice":
        return format_named_option(option)
    if option.description is not None:
        return as_text(option.description)
    claim = as_text(field.instructions) if field.label is None else format_named_option(field.label)
    return claim if option.key == "true" else f"not: {claim}"


def format_named_option(option: Option) -> str:
    name = option.key.replace("_", " ")
    return f"{name}: {as_text(option.description)}" if option.description else name


def format_choice_or_level(field: Field, option: Option) -> str:
    """Return the option's name and description, or only the description for a score's level."""
    return as_text(option.description) if field.kind == "score" else format_named_option(option)


def is_negated_label(field: Field, option: Option) -> bool:
    """Return whether the option is the "no" of an independent label."""
    return field.label is not None and option.key == "false"


class OptionIdentity(NamedTuple):
    """Identifies an option. The question's name is left out, since callers choose it freely."""

    kind: str
    instructions: str
    label: str
    key: str


def identify_option(field: Field, option: Option) -> OptionIdentity:
    if field.label is not None:
        label = field.label.key
    elif field.kind == "choice":
        label = ""
    else:
        # Every score has a level 0 and every noul has a yes, so only the wording tells them apart.
        label = " | ".join(as_text(level.description) for level in field.options)
    return OptionIdentity(field.kind, as_text(field.instructions), label, option.key)


class OffsetIndex:
    """Maps each option that has a learned offset to its slot, which is its row of the offsets."""

    def __init__(self, identities: Sequence[OptionIdentity]) -> None:
        self.index = {identity: slot for slot, identity in enumerate(identities)}
        self._by_name: defaultdict[OptionIdentity, list[int]] = defaultdict(list)
        for identity, slot in self.index.items():
            if identity.kind in ("choice", "independent"):
                self._by_name[identity._replace(instructions="")].append(slot)

    def find(self, identity: OptionIdentity) -> int:
        """Return the option's slot, or -1 if it has none.

        If a question is reworded, a named option keeps its slot, provided that only one slot has
        that name.
        """
        if identity in self.index:
            return self.index[identity]
        slots = self._by_name.get(identity._replace(instructions=""), [])
        return slots[0] if len(slots) == 1 else -1
