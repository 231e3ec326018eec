"""Defines the targets of `policy fit`: an error rate, a cost, conformal sets or a recall."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

from decisiontool.errors import InputError

FitMethod: TypeAlias = Literal["risk", "cost", "conformal", "recall"]
CostsInput: TypeAlias = str | Path | Mapping[str, Any]
"""A TOML file, `wrong=10,defer=1`, or the table itself."""


@dataclass(frozen=True)
class RiskTarget:
    """Take as many answers as possible, with an error rate of at most `max_risk` among them."""

    method: ClassVar[FitMethod] = "risk"

    max_risk: float
    confidence: float = 0.9
    per_option: bool = False
    exact: bool = False
    """Whether to use only rows that allow an exact guarantee, however few."""
    costs: CostsInput | None = None
    """Stored with the policy, and used to report its cost."""


@dataclass(frozen=True)
class CostTarget:
    """Choose the thresholds with the lowest mean cost."""

    method: ClassVar[FitMethod] = "cost"

    costs: CostsInput
    per_option: bool = False
    confidence: float = 0.9
    """The confidence of any goal for recall."""


@dataclass(frozen=True)
class ConformalTarget:
    """Form sets of options that miss the right one in a share `miss_rate` of cases."""

    method: ClassVar[FitMethod] = "conformal"

    miss_rate: float
    costs: CostsInput | None = None
    """Stored with the policy, and used to report its cost."""
    confidence: float = 0.9
    """The confidence of any goal for recall."""


@dataclass(frozen=True)
class RecallTarget:
    """Take every answer that the goals for recall allow, with no limit on the error rate."""

    method: ClassVar[FitMethod] = "recall"
    costs: ClassVar[None] = None

    confidence: float = 0.9


FitTarget: TypeAlias = RiskTarget | CostTarget | ConformalTarget | RecallTarget


def parse_recall_flags(texts: Iterable[str]) -> dict[str, float]:
    """Parse each `OPTION=R` of `--min-recall`."""
    goals: dict[str, float] = {}
    for text in texts:
        option, _, number = (part.strip() for part in text.rpartition("="))
        if option in goals:
            raise InputError(f"--min-recall names {option!r} twice. Give each option once.")
        try:
            goals[option] = float(number)
        except ValueError:
            option = ""
        if not option:
            raise InputError(f"--min-recall takes OPTION=R, such as fraud=0.95, not {text!r}.")
    return goals


def check_recall_goals(goals: object) -> None:
    if not isinstance(goals, Mapping) or not all(
        isinstance(name, str) and isinstance(value, int | float) for name, value in goals.items()
    ):
        raise InputError(f"min_recall takes a table such as {{'fraud': 0.95}}, not {goals!r}.")
    check_shares({f"--min-recall for {name!r}": value for name, value in goals.items()})


def check_shares(values: Mapping[str, float | None], margin: float = 1e-9) -> None:
    """Raise `InputError` unless each flag's value is None, or `margin` inside 0 and 1."""
    for flag, value in values.items():
        if value is not None and not margin < value < 1 - margin:
            raise InputError(f"{flag} is {value:g}, but must lie between 0 and 1, as 0.05 does.")


def parse_target(
    max_risk: float | None,
    confidence: float,
    costs: CostsInput | None,
    conformal: float | None,
    per_option: bool,
    exact: bool,
    has_recall: bool = False,
) -> FitTarget:
    """Return the one target that the flags describe, or raise `InputError`."""
    check_shares({"--max-risk": max_risk, "--confidence": confidence, "--conformal": conformal})
    if conformal is not None and (max_risk is not None or per_option):
        raise InputError("--conformal can't be combined with --max-risk or --per-option.")
    if max_risk is not None:
        return RiskTarget(max_risk, confidence, per_option, exact, costs)
    target: FitTarget
    if conformal is not None:
        target = ConformalTarget(conformal, costs, confidence)
    elif costs is not None:
        target = CostTarget(costs, per_option, confidence)
    elif has_recall and per_option:
        raise InputError("--per-option fits thresholds, so it needs --max-risk or --costs.")
    elif has_recall:
        target = RecallTarget(confidence)
    else:
        raise InputError(
            "The fit needs a target. Give --max-risk 0.05, --costs, --conformal 0.05 or "
            "--min-recall OPTION=0.95."
        )
    if exact:
        raise InputError("Only --max-risk can have an exact guarantee.")
    return target
