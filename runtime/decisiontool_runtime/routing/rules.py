"""The rules that make up a policy. docs/reference/policy-rules.md explains each key."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from decisiontool_runtime import limits
from decisiontool_runtime.settings import Settings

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
    """Overriding costs, keyed by the right option and then by the option taken or `defer`."""

    def lookup(self, true: str, routed: str | None) -> float:
        """Return the cost of taking `routed`, or None to defer, when `true` is right."""
        default = self.defer if routed is None else self.right if routed == true else self.wrong
        return self.matrix.get(true, {}).get(routed or DEFER, default)


class RecallRule(Settings):
    """Defer another top answer when an option's probability is at least `cutoff`."""

    recall: Annotated[float, Field(gt=0, lt=1)]
    """The goal, for which every later fit sets a new cutoff."""
    cutoff: Probability = 0.0
    """Until a fit sets this, every other answer is deferred, which meets any goal."""


class QuestionRules(Settings):
    """The rules for a question. Options are named by id."""

    threshold: Probability | None = None
    thresholds: dict[Name, Probability] = Field(default_factory=dict)
    require_threshold: bool = False
    min_margin: Probability | None = None
    max_entropy: Probability | None = None
    min_familiarity: Probability | None = None
    conformal: Probability | None = None
    min_recall: dict[Name, RecallRule] = Field(default_factory=dict)
    always_defer: list[Name] = Field(default_factory=list)
    known_options: list[Name] | None = None
    """If this is set, any option that it doesn't list is deferred as new."""
    defer_tbd: bool = True
    fallback: Name = "review"
    auxiliary: list[AuxiliaryCondition] = Field(default_factory=list)


class Rules(QuestionRules):
    max_risk: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The limit on the error rate that `policy check` tests the policy against."""
    max_disagreement: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The limit on how often the head's answers differ from a language model's."""
    llm_margin: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The limit on the cascade's error rate, less that of its language model alone."""
    llm_threshold: Probability | None = None
    """The probability that the head must give a language model's pick. If this is set, `max_risk`
    covers the model's answers too."""
    prices: dict[Name, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)
    price_weight: Annotated[float, Field(ge=0)] = 0.0
    """The action is the option with the highest probability less `price_weight` times its price."""
    costs: Costs | None = None
    questions: dict[Name, QuestionRules] = Field(default_factory=dict)
    """Rules for single questions. A key that is set here overrides the top-level key."""

    def for_question(self, name: str) -> QuestionRules:
        if (overrides := self.questions.get(name)) is None:
            return self
        keys = overrides.model_fields_set
        return self.model_copy(update={key: getattr(overrides, key) for key in keys})

    @property
    def conditions(self) -> list[AuxiliaryCondition]:
        return [x for limits in (self, *self.questions.values()) for x in limits.auxiliary]

    @property
    def expects_llm(self) -> bool:
        return {self.max_disagreement, self.llm_margin, self.llm_threshold} != {None}

    @property
    def limits_confidence(self) -> bool:
        """Whether any rule makes an answer depend on how sure the head is."""
        return any(
            x.thresholds or {x.threshold, x.min_margin, x.max_entropy, x.conformal} != {None}
            for x in (self, *self.questions.values())
        )

    def as_table(self) -> dict[str, Any]:
        """Return the rules as a table, without top-level keys that have their default values."""
        table = self.model_dump(exclude_defaults=True, exclude={"questions", "costs"})
        if self.costs is not None:
            exclude = None if self.costs.matrix else {"matrix"}
            table["costs"] = self.costs.model_dump(exclude=exclude)
        questions = {
            name: limits.model_dump(exclude_unset=True, exclude_none=True)
            for name, limits in self.questions.items()
        }
        return table | ({"questions": questions} if questions else {})
