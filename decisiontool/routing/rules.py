"""What a policy says. docs/reference/policy-rules.md explains each key."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from decisiontool import limits
from decisiontool.profiles import Settings

Probability = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]
_Cost = Annotated[float, Field(ge=-1e12, le=1e12)]

DEFER = "defer"
ACT = "act"


class AuxiliaryCondition(Settings):
    """Defer when an auxiliary label's probability is beyond a limit."""

    channel: Name
    label: Name
    above: Probability | None = None
    below: Probability | None = None

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("a condition takes either `above` or `below`")
        return self


class Costs(Settings):
    wrong: _Cost = 1.0
    defer: _Cost = 0.25
    right: _Cost = 0.0
    matrix: dict[Name, dict[Name, _Cost]] = Field(default_factory=dict)
    """By the right option, and then by the option taken or `defer`. It beats the three above."""

    def lookup(self, true: str, routed: str | None) -> float:
        """`routed` is None for a deferral."""
        usual = self.defer if routed is None else self.right if routed == true else self.wrong
        return self.matrix.get(true, {}).get(routed or DEFER, usual)


class QuestionRules(Settings):
    """The rules for a question. Options are named by id."""

    threshold: Probability | None = None
    thresholds: dict[Name, Probability] = Field(default_factory=dict)
    require_threshold: bool = False
    min_margin: Probability | None = None
    max_entropy: Probability | None = None
    conformal: Probability | None = None
    always_defer: list[Name] = Field(default_factory=list)
    known_options: list[Name] | None = None
    """Any other is new, and is deferred."""
    defer_tbd: bool = True
    fallback: Name = "review"
    auxiliary: list[AuxiliaryCondition] = Field(default_factory=list)


class Rules(QuestionRules):
    max_risk: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The promise that `policy check` holds it to."""
    costs: Costs | None = None
    questions: dict[Name, QuestionRules] = Field(default_factory=dict)
    """A key that is given here replaces the one above, for that question."""

    def for_question(self, name: str) -> QuestionRules:
        if (own := self.questions.get(name)) is None:
            return self
        return self.model_copy(update={key: getattr(own, key) for key in own.model_fields_set})

    @property
    def conditions(self) -> list[AuxiliaryCondition]:
        return [each for limits in (self, *self.questions.values()) for each in limits.auxiliary]

    def as_table(self) -> dict[str, Any]:
        """Only what differs from a policy with no rules."""
        table = self.model_dump(exclude_defaults=True, exclude={"questions", "costs"})
        if self.costs is not None:
            table["costs"] = self.costs.model_dump(
                exclude=None if self.costs.matrix else {"matrix"}
            )
        given = {
            name: limits.model_dump(exclude_unset=True, exclude_none=True)
            for name, limits in self.questions.items()
        }
        return table | ({"questions": given} if given else {})
