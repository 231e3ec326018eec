"""An option as the `encoder` head sees it: a text to embed, and an identity to learn under."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from decisiontool.schema.records import Field, Option, as_text


def option_text(field: Field, option: Option) -> str:
    if field.kind == "choice":
        return named(option)
    if option.description is not None:
        return as_text(option.description)
    claim = as_text(field.instructions) if field.label is None else named(field.label)
    return claim if option.key == "true" else f"not: {claim}"


def named(option: Option) -> str:
    name = option.key.replace("_", " ")
    return f"{name}: {as_text(option.description)}" if option.description else name


class Identity(NamedTuple):
    """A question's name is no part of it: the name is only the caller's handle."""

    kind: str
    instructions: str
    label: str
    key: str


def identity(field: Field, option: Option) -> Identity:
    if field.label is not None:
        label = field.label.key
    elif field.kind == "choice":
        label = ""
    else:
        # Every scale has a level 0 and every noul a yes; only their wording tells them apart.
        label = " | ".join(as_text(each.description) for each in field.options)
    return Identity(field.kind, as_text(field.instructions), label, option.key)


class Slots:
    """The options that have learned offsets, in the order of those offsets."""

    def __init__(self, identities: Sequence[Identity]) -> None:
        self.index = {each: slot for slot, each in enumerate(identities)}
        self._by_name: defaultdict[Identity, list[int]] = defaultdict(list)
        for each, slot in self.index.items():
            if each.kind in ("choice", "independent"):
                self._by_name[each._replace(instructions="")].append(slot)

    def find(self, wanted: Identity) -> int:
        """Its slot, or -1. A reworded question keeps a named option's slot if there is only one."""
        if wanted in self.index:
            return self.index[wanted]
        namesakes = self._by_name.get(wanted._replace(instructions=""), [])
        return namesakes[0] if len(namesakes) == 1 else -1
