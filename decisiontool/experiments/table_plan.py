"""Which evaluations each figure of a study's tables is made from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
    """An arm's head, counted for or against."""

    arm: StudyArm
    head: HeadVariant
    sign: int = 1


class TablePlan:
    def __init__(self, study: StudySpec) -> None:
        self.study = study
        self.arms = list(dict.fromkeys(cell.arm for cell in study.cells()))

    def rows(self, table: StudyTableSpec) -> list[StudyArm]:
        return [arm for arm in self.arms if arm.matches(table.where)]

    def splits(self, column: StudyColumnSpec) -> Sequence[str]:
        if column.metric in TRAINING_STAT_NAMES:
            return []
        if diagnostics.find_metric(column.metric) is None:
            raise build_unknown_error(
                "metric", column.metric, [*diagnostics.METRIC_NAMES, *TRAINING_STAT_NAMES]
            )
        return column.on or [self.study.default_split]

    def terms(self, arm: StudyArm, column: StudyColumnSpec) -> list[ContrastTerm]:
        """Each `against` subtracts all that came before, changed. Empty if there is no figure."""
        terms = [self._changed(ContrastTerm(arm, column.head), column.of)]
        for change in column.against or ():
            others = [
                term and self._changed(replace(term, sign=-term.sign), change) for term in terms
            ]
            terms += others
        found = [term for term in terms if term is not None]
        distinct = len({(term.arm, term.head) for term in found}) == len(terms)
        return found if distinct else []

    def _changed(self, term: ContrastTerm, change: StudyOverrides) -> ContrastTerm | None:
        wanted = vars(term.arm) | {
            axis: self.first_value(axis) if value == FIRST else value
            for axis, value in change.items()
            if axis != "head"
        }
        head = change.get("head", term.head)

        def matching(*ignored: str) -> list[StudyArm]:
            axes = wanted.keys() - ignored
            return [
                arm for arm in self.arms if all(arm.has_value(axis, wanted[axis]) for axis in axes)
            ]

        candidates = matching()
        if wanted["learner"] == START:
            if head == "last":
                return None
            # Neither n nor the log changes how a start answers, though a log sets its temperature.
            candidates = matching("n") + matching("n", "variant")
            candidates += [] if head == "temperature" else matching("n", "variant", "flip", "draw")
        return ContrastTerm(candidates[0], head, term.sign) if candidates else None

    def first_value(self, axis: str) -> object:
        values = (getattr(arm, axis) for arm in self.arms)
        return next((value for value in values if value is not None), None)

    def required_evaluations(self) -> dict[StudyArm, list[tuple[HeadVariant, str]]]:
        """For each arm, the heads to evaluate and on which splits."""
        found: dict[StudyArm, dict[tuple[HeadVariant, str], None]] = {arm: {} for arm in self.arms}
        for term, split in self._uses():
            found[term.arm][term.head, split] = None
        return {arm: list(uses) for arm, uses in found.items()}

    def _uses(self) -> Iterator[tuple[ContrastTerm, str]]:
        for table in self.study.tables:
            for arm in self.rows(table):
                if table.rewards_on:
                    yield ContrastTerm(arm, "selected"), table.rewards_on
                for column in table.columns:
                    for split in self.splits(column):
                        yield from ((term, split) for term in self.terms(arm, column))
