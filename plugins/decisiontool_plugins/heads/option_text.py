"""An option as the `encoder` head sees it: a text to embed, and an identity to learn under."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from decisiontool.schema.records import Field, Option, as_text


def format_option_text(field: Field, option: Option) -> str:
    if field.kind == "choice":
        return format_named_option(option)
    if option.description is not None:
        return as_text(option.description)
    claim = as_text(field.instructions) if field.label is None else format_named_option(field.label)
    return claim if option.key == "true" else f"not: {claim}"


def format_named_option(option: Option) -> str:
    name = option.key.replace("_", " ")
    return f"{name}: {as_text(option.description)}" if option.description else name


class OptionIdentity(NamedTuple):
    """A question's name is no part of it: the name is only the caller's handle."""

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
        # Every scale has a level 0 and every noul a yes; only their wording tells them apart.
        label = " | ".join(as_text(each.description) for each in field.options)
    return OptionIdentity(field.kind, as_text(field.instructions), label, option.key)


class OffsetIndex:
    """The options that have learned offsets, in the order of those offsets."""

    def __init__(self, identities: Sequence[OptionIdentity]) -> None:
        self.index = {each: slot for slot, each in enumerate(identities)}
        self._by_name: defaultdict[OptionIdentity, list[int]] = defaultdict(list)
        for each, slot in self.index.items():
            if each.kind in ("choice", "independent"):
                self._by_name[each._replace(instructions="")].append(slot)

    def find(self, wanted: OptionIdentity) -> int:
        """Its slot, or -1. A reworded question keeps a named option's slot if there is only one."""
        if wanted in self.index:
            return self.index[wanted]
        namesakes = self._by_name.get(wanted._replace(instructions=""), [])
        return namesakes[0] if len(namesakes) == 1 else -1
