"""Diagnostics that need each field's stored logits and options, and not only its scores."""

from collections.abc import Sequence

import numpy as np

from decisiontool.profiles import ArmSettings
from decisiontool.stats import diagnostics, rewards
from decisiontool.stats.scores import Ints, log_softmax
from decisiontool.workflows.context import Context, reading
from decisiontool_store import evaluations
from decisiontool_store.evaluations import Answer, Evaluation
from decisiontool_store.names import YES_NO
from decisiontool_store.runs import Run


def read(context: Context, chosen: Sequence[Evaluation]) -> list[Answer]:
    with reading(context) as db:
        return [row for each in chosen for row in evaluations.answers(db, each.evaluation_id)]


def _places(answers: Sequence[Answer], column: str) -> Ints:
    offered = (YES_NO if row.label else row.asked.option_ids for row in answers)
    places = [keys.index(getattr(row, column)) for row, keys in zip(answers, offered, strict=True)]
    return np.array(places, dtype=np.int64)


def positions(answers: Sequence[Answer]) -> list[diagnostics.Position]:
    """Of choice questions. Empty if their order never varies: a position is then just a label."""
    choices = [row for row in answers if row.asked.kind == "choice"]
    menus = {row.asked.option_ids for row in choices}
    if len(menus) == len({row.question for row in choices}):
        return []
    return diagnostics.by_position(_places(choices, "gold"), _places(choices, "predicted"))


def reward_movements(
    context: Context, chosen: Sequence[Evaluation], run: Run | None
) -> list[rewards.Movement]:
    """With the group size and the exploration of the run's own `[arm]` table."""
    answers = read(context, chosen)
    arm = ArmSettings(**(run.settings.get("arm", {}) if run else {}))
    sizes = np.array([len(row.logits) for row in answers])
    logits = np.full((len(answers), sizes.max()), -np.inf)
    for line, row in zip(logits, answers, strict=True):
        line[: len(row.logits)] = row.logits
    p, kinds = np.exp(log_softmax(logits)), [row.asked.kind for row in answers]
    return rewards.movements(p, sizes, _places(answers, "gold"), kinds, arm.group_size, arm.epsilon)
