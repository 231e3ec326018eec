"""Takes one person through a review, row by row. It knows nothing about any screen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.context import Context
from decisiontool.evaluation.off_policy.estimation import estimate_recent_accuracy
from decisiontool.evaluation.prediction_records import expand_state
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies import option_edits
from decisiontool.review import drawing
from decisiontool.review.drawing import ReviewDraw
from decisiontool.schema.records import Content, Field, Option
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.scores import Floats
from decisiontool_store.tracking import reviews


@dataclass(frozen=True)
class ReviewCase:
    """What the reviewer sees. It holds neither the head's answer nor the logger's."""

    id: str
    state: Content
    field: Field
    options: Sequence[Option]
    """The options to choose among, in an order that doesn't depend on any model."""


@dataclass(frozen=True)
class ReviewResult:
    log: str
    review: int | None
    """The review's number, or None if nothing was answered."""
    labelled: int
    skipped: int
    waiting: int
    """The number of the review's rows that the reviewer didn't reach."""
    accuracy: Estimate | None = None
    """The head's accuracy with these labels. A sheet is imported without loading the head."""


class ReviewSession:
    """Each answer is saved at once. `finish` turns the answers into corrections."""

    def __init__(self, context: Context, draw: ReviewDraw) -> None:
        self._context, self._draw = context.make_child(draw.history.log.name), draw
        self._catalog, self._rows = draw.history.catalog, draw.rows
        self._number: int | None = None
        self._answers: list[str | None] = []
        self._recorded = 0
        self.head, self.purpose = draw.head_name, draw.purpose

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def position(self) -> int:
        """The number of rows that have been labelled or skipped."""
        return len(self._answers)

    @property
    def case(self) -> ReviewCase | None:
        """The row to label next, or None once every row has been shown."""
        if self.position == len(self):
            return None
        row = self._rows[self.position]
        field, catalog = self._catalog.build_field(row), self._catalog
        options = list(field.options)
        if field.kind == "choice":
            added = (o for o in catalog.stored_options if o.available_from and not o.is_gone)
            later = (
                o for o in added if o.question == row.question and o.option_id not in field.keys
            )
            options += [Option(option.option_id, option.name) for option in later]
            options.sort(key=lambda option: option.name.casefold())
        return ReviewCase(row.id, expand_state(self._context, row.state), field, options)

    def answer(self, key: str | None) -> None:
        """Label the current row with an option's key, or skip it with None."""
        case = self.case
        if case is None or key not in (None, *(option.key for option in case.options)):
            raise ValueError(f"{key!r} doesn't answer the review's current row.")
        self._number = self._number or drawing.save_review(self._context, self._draw)
        with self._context.begin_write() as db:
            reviews.save_answers(db, self._log_id, self._number, {self.position: key})
        self._answers.append(key)

    def answer_with_new_option(self, name: str) -> None:
        """Add an option to the log, for a choice that none fits, and label the row with it."""
        question = self._rows[self.position].question
        option_edits.add_option(self._context, name, None, None, question)
        with self._context.begin_read() as db:
            self._catalog = OptionCatalog.load(db, self._log_id)
        self.answer(self._catalog.resolve_id(question, name))

    def undo(self) -> bool:
        """Take back the last answer, and return whether there was one to take back."""
        if self._number is None or self.position == self._recorded:
            return False
        with self._context.begin_write() as db:
            reviews.withdraw_answer(db, self._log_id, self._number, self.position - 1)
        self._answers.pop()
        return True

    def estimate_accuracy(self) -> Estimate | None:
        """Return the head's accuracy so far, or None if the rows aren't a random sample."""
        draw = self._draw
        if draw.purpose == reviews.TRAINING:
            return None
        replay, older = draw.recent.reviewable, len(draw.judged) - len(draw.recent)
        right, listed = replay.right, draw.listed[: self.position]
        low, high, drawn = (
            right.label_low.copy(),
            right.label_high.copy(),
            right.sample.drawn.copy(),
        )
        for (index, _), key in zip(listed, self._answers, strict=True):
            if (i := index - older) >= 0:
                drawn[i] = True
                if key is not None:
                    low[i] = high[i] = key == draw.recent.predictions.fields[i].keys[replay.top[i]]
        cut = max((row.cut for row in listed), default=0.0)
        chance: Floats = np.maximum(right.sample.chance, np.minimum(cut * draw.priority[older:], 1))
        looks = right.sample.looks + self.position
        sample = replace(right.sample, chance=chance, drawn=drawn, looks=looks)
        right = replace(right, label_low=low, label_high=high, sample=sample)
        return estimate_recent_accuracy(
            draw.recent, replace(replay, right=right, top_posterior=right.fill())
        )

    def finish(self) -> ReviewResult:
        """Record the answers so far as corrections. The review may go on afterwards."""
        if self._number is not None and self.position > self._recorded:
            with self._context.begin_write() as db:
                reviews.record_answers(db, self._log_id, self._number, watched=True)
            self._recorded = self.position
        skipped = self._answers.count(None)
        return ReviewResult(
            self._draw.history.log.name,
            self._number,
            self.position - skipped,
            skipped,
            len(self) - self.position,
            self.estimate_accuracy(),
        )

    @property
    def _log_id(self) -> int:
        return self._draw.history.log.log_id
