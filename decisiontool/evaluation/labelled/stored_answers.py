"""Diagnostics that need each field's stored logits and options, and not only its scores."""

from collections.abc import Sequence

import numpy as np

from decisiontool.context import Context, begin_read
from decisiontool.learning.predictions import pad_rows
from decisiontool.profiles import ArmSettings
from decisiontool.stats import diagnostics, reward_gradients
from decisiontool.stats.scores import Ints, log_softmax
from decisiontool_store.names import YES_NO
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import Evaluation, StoredAnswer
from decisiontool_store.tracking.runs import Run


def read_answers(context: Context, chosen: Sequence[Evaluation]) -> list[StoredAnswer]:
    with begin_read(context) as db:
        return [row for each in chosen for row in evaluations.read_answers(db, each.evaluation_id)]


def _places(answers: Sequence[StoredAnswer], column: str) -> Ints:
    offered = (YES_NO if row.label else row.asked.option_ids for row in answers)
    places = [keys.index(getattr(row, column)) for row, keys in zip(answers, offered, strict=True)]
    return np.array(places, dtype=np.int64)


def measure_position_bias(answers: Sequence[StoredAnswer]) -> list[diagnostics.PositionAccuracy]:
    """Of choice questions. Empty if their order never varies: a position is then just a label."""
    choices = [row for row in answers if row.asked.kind == "choice"]
    menus = {row.asked.option_ids for row in choices}
    if len(menus) == len({row.question for row in choices}):
        return []
    return diagnostics.accuracy_by_position(_places(choices, "gold"), _places(choices, "predicted"))


def simulate_reward_movements(
    context: Context, chosen: Sequence[Evaluation], run: Run | None
) -> list[reward_gradients.GoldLogitShift]:
    """With the group size and the exploration of the run's own `[arm]` table."""
    answers = read_answers(context, chosen)
    arm = ArmSettings(**(run.settings.get("arm", {}) if run else {}))
    sizes = np.array([len(row.logits) for row in answers])
    logits = pad_rows([row.logits for row in answers], -np.inf)
    p, kinds = np.exp(log_softmax(logits)), [row.asked.kind for row in answers]
    return reward_gradients.simulate_logit_shifts(
        p, sizes, _places(answers, "gold"), kinds, arm.group_size, arm.epsilon
    )
