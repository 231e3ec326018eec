"""Defines the four question types. Three follow the System One API, and `independent` is ours."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from decisiontool_runtime import limits
from decisiontool_runtime.names import YES_NO
from decisiontool_runtime.schema.records import Content, Kind, Option

_Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]


class _BaseQuestion(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    instructions: Content | None = None

    @abstractmethod
    def options(self) -> list[Option]: ...

    def names(self) -> list[str]:
        return [option.name for option in self.options()]


class _NamedOptionsQuestion(_BaseQuestion):
    criteria: dict[_Name, Content | None] = Field(
        min_length=1, max_length=limits.OPTIONS_PER_QUESTION
    )
    """Each option's description by name, or None where the name needs no description."""

    def options(self) -> list[Option]:
        return [Option(name, name, text) for name, text in self.criteria.items()]

    def names(self) -> list[str]:
        return list(self.criteria)


class Choice(_NamedOptionsQuestion):
    """Asks for one of several named options."""

    type: Literal["choice"] = "choice"


class Independent(_NamedOptionsQuestion):
    """Asks yes or no for each of several labels."""

    type: Literal["independent"] = "independent"


class Noul(_BaseQuestion):
    """Asks yes or no."""

    type: Literal["noul"] = "noul"
    criteria: dict[Literal["true", "false"], Content | None] | None = None

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.instructions and not any((self.criteria or {}).values()):
            raise ValueError("a noul needs instructions, or a description of true or false")
        return self

    def options(self) -> list[Option]:
        descriptions = {str(side): text for side, text in (self.criteria or {}).items()}
        return [Option(side, side, descriptions.get(side)) for side in YES_NO]


class Score(_BaseQuestion):
    """Asks for one of several ordered levels, lowest first. A level's name is its index from 0."""

    type: Literal["score"] = "score"
    criteria: list[Content] = Field(min_length=1, max_length=limits.OPTIONS_PER_QUESTION)

    def options(self) -> list[Option]:
        return [Option(str(i), str(i), text) for i, text in enumerate(self.criteria)]


Question: TypeAlias = Annotated[Choice | Noul | Score | Independent, Field(discriminator="type")]

QUESTION_ADAPTER: TypeAdapter[Question] = TypeAdapter(Question)


def parse_question(value: object) -> Question:
    """Validate a question. Raise ValueError with a short description of its first fault."""
    try:
        return QUESTION_ADAPTER.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(str(part) for part in first["loc"][1:3])
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"].startswith("union_tag"):
            reason = "its type must be choice, noul, score or independent"
        raise ValueError(f"{location}: {reason}" if location else reason) from None


def build_choice(names: Iterable[str]) -> Choice:
    return Choice(criteria=dict.fromkeys(names))


def build_question(kind: Kind, instructions: Content | None, options: Iterable[Option]) -> Question:
    """Return the question that has these options. This is the inverse of `options()`."""
    descriptions = {option.name: option.description for option in options}
    criteria: object = descriptions
    if kind == "score":
        criteria = list(descriptions.values())
    elif kind == "noul":
        criteria = {side: text for side, text in descriptions.items() if text is not None} or None
    return QUESTION_ADAPTER.validate_python(
        {"type": kind, "instructions": instructions, "criteria": criteria}
    )
