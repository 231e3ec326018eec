"""Which evaluations each figure of a study's tables is made from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from decisiontool.errors import unknown
from decisiontool.stats import diagnostics
from decisiontool.studies import FIRST, START, Arm, Changes, Checkpoint, Column, Study, Table
from decisiontool.workflows.training_facts import FACTS


@dataclass(frozen=True)
class Term:
    """An arm's head, counted for or against."""

    arm: Arm
    head: Checkpoint
    sign: int = 1


class Layout:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.arms = list(dict.fromkeys(cell.arm for cell in study.cells()))

    def rows(self, table: Table) -> list[Arm]:
        return [arm for arm in self.arms if arm.within(table.where)]

    def splits(self, column: Column) -> Sequence[str]:
        if column.metric in FACTS:
            return []
        if diagnostics.metric_named(column.metric) is None:
            raise unknown("metric", column.metric, [*diagnostics.NAMES, *FACTS])
        return column.on or [self.study.usual_split]

    def terms(self, arm: Arm, column: Column) -> list[Term]:
        """Each `against` subtracts all that came before, changed. Empty if there is no figure."""
        terms = [self._changed(Term(arm, column.head), column.of)]
        for change in column.against or ():
            others = [
                term and self._changed(replace(term, sign=-term.sign), change) for term in terms
            ]
            terms += others
        found = [term for term in terms if term is not None]
        distinct = len({(term.arm, term.head) for term in found}) == len(terms)
        return found if distinct else []

    def _changed(self, term: Term, change: Changes) -> Term | None:
        wanted = vars(term.arm) | {
            axis: self.first(axis) if value == FIRST else value
            for axis, value in change.items()
            if axis != "head"
        }
        head = change.get("head", term.head)

        def matching(*ignored: str) -> list[Arm]:
            axes = wanted.keys() - ignored
            return [arm for arm in self.arms if all(arm.has(axis, wanted[axis]) for axis in axes)]

        candidates = matching()
        if wanted["learner"] == START:
            if head == "last":
                return None
            # Neither n nor the log changes how a start answers, though a log sets its temperature.
            candidates = matching("n") + matching("n", "variant")
            candidates += [] if head == "temperature" else matching("n", "variant", "flip", "draw")
        return Term(candidates[0], head, term.sign) if candidates else None

    def first(self, axis: str) -> object:
        values = (getattr(arm, axis) for arm in self.arms)
        return next((value for value in values if value is not None), None)

    def needs(self) -> dict[Arm, list[tuple[Checkpoint, str]]]:
        """For each arm, the heads to evaluate and on which splits."""
        found: dict[Arm, dict[tuple[Checkpoint, str], None]] = {arm: {} for arm in self.arms}
        for term, split in self._uses():
            found[term.arm][term.head, split] = None
        return {arm: list(uses) for arm, uses in found.items()}

    def _uses(self) -> Iterator[tuple[Term, str]]:
        for table in self.study.tables:
            for arm in self.rows(table):
                if table.rewards_on:
                    yield Term(arm, "selected"), table.rewards_on
                for column in table.columns:
                    for split in self.splits(column):
                        yield from ((term, split) for term in self.terms(arm, column))
