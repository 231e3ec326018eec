"""Works out which evaluations each figure in a study's tables is computed from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product

from decisiontool.errors import build_unknown_error
from decisiontool.experiments.study_spec import (
    FIRST,
    START,
    HeadVariant,
    StudyArm,
    StudyColumnSpec,
    StudyOverrides,
    StudySpec,
    StudyTableSpec,
)
from decisiontool.runs.training_stats import TRAINING_STAT_NAMES
from decisiontool.stats import diagnostics


@dataclass(frozen=True)
class ContrastTerm:
    """One arm's head, whose metric is added to a figure or subtracted from it."""

    arm: StudyArm
    head: HeadVariant
    sign: int = 1


class TablePlan:
    def __init__(self, study: StudySpec) -> None:
        self.study = study
        self.arms = list(dict.fromkeys(cell.arm for cell in study.cells()))

    def list_rows(self, table: StudyTableSpec) -> list[StudyArm]:
        return [arm for arm in self.arms if arm.matches(table.where)]

    def list_splits(self, column: StudyColumnSpec) -> Sequence[str]:
        """Return the splits that a column averages over. A training statistic needs none."""
        if column.metric in TRAINING_STAT_NAMES:
            return []
        if diagnostics.find_metric(column.metric) is None:
            known = [*diagnostics.METRIC_NAMES, *TRAINING_STAT_NAMES]
            raise build_unknown_error("metric", column.metric, known)
        return column.on or [self.study.default_split]

    def list_terms(self, arm: StudyArm, column: StudyColumnSpec) -> list[ContrastTerm]:
        """Return the terms whose signed sum is the arm's figure, or [] if it has no figure.

        Each entry of `against` subtracts a copy of all earlier terms with that change applied, so
        two entries give a difference of differences. There is no figure if a term has no arm, or
        if a head would be compared with itself.
        """
        terms = [self._apply_change(ContrastTerm(arm, column.head), column.of)]
        for change in column.against or ():
            terms += [t and self._apply_change(replace(t, sign=-t.sign), change) for t in terms]
        present = [term for term in terms if term is not None]
        return present if len({(term.arm, term.head) for term in present}) == len(terms) else []

    def _apply_change(self, term: ContrastTerm, change: StudyOverrides) -> ContrastTerm | None:
        """Return the term with the axes in `change` replaced, or None if no arm has them."""
        target = asdict(term.arm) | {
            axis: self.resolve_value(axis, value)
            for axis, value in change.items()
            if axis != "head"
        }
        head = change.get("head", term.head)

        def find_arms(*ignored: str) -> list[StudyArm]:
            axes = target.keys() - ignored
            return [a for a in self.arms if all(a.has_value(axis, target[axis]) for axis in axes)]

        candidates = find_arms()
        if target["learner"] == START:
            if head == "last":
                return None
            # A starting head's answers don't depend on n or on the log, so a looser match will do.
            # Its temperature is fitted on one log, however.
            candidates = find_arms("n") + find_arms("n", "variant")
            candidates += [] if head == "temperature" else find_arms("n", "variant", "flip", "draw")
        return ContrastTerm(candidates[0], head, term.sign) if candidates else None

    def resolve_value(self, axis: str, value: object) -> object:
        """Return `value`, or the axis's first value if `value` is "first"."""
        if value != FIRST:
            return value
        return next((v for arm in self.arms if (v := getattr(arm, axis)) is not None), None)

    def list_required_evaluations(self) -> dict[StudyArm, list[tuple[HeadVariant, str]]]:
        """Return, for each arm, the (head, split) pairs that the tables need."""
        pairs: dict[StudyArm, list[tuple[HeadVariant, str]]] = {arm: [] for arm in self.arms}
        for table in self.study.tables:
            for arm in self.list_rows(table):
                if table.rewards_on:
                    pairs[arm].append(("selected", table.rewards_on))
                for column in table.columns:
                    for split, term in product(
                        self.list_splits(column), self.list_terms(arm, column)
                    ):
                        pairs[term.arm].append((term.head, split))
        return {arm: list(dict.fromkeys(pairs[arm])) for arm in self.arms}
