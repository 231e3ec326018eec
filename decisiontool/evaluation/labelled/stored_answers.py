"""Computes the diagnostics that need each field's stored logits and options."""

from collections.abc import Sequence

import numpy as np

from decisiontool.context import Context
from decisiontool.profiles import ArmSettings
from decisiontool.stats import diagnostics, reward_gradients
from decisiontool_runtime.arrays import Ints, log_softmax
from decisiontool_runtime.heads.predictions import pad_rows
from decisiontool_runtime.names import YES_NO
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import Evaluation, StoredAnswer
from decisiontool_store.tracking.runs import Run


def read_answers(context: Context, chosen: Sequence[Evaluation]) -> list[StoredAnswer]:
    with context.begin_read() as db:
        return [row for e in chosen for row in evaluations.read_answers(db, e.evaluation_id)]


def _find_indices(answers: Sequence[StoredAnswer], column: str) -> Ints:
    offered = (YES_NO if row.label else row.asked.option_ids for row in answers)
    indices = [keys.index(getattr(row, column)) for row, keys in zip(answers, offered, strict=True)]
    return np.array(indices, dtype=np.int64)


def measure_position_bias(answers: Sequence[StoredAnswer]) -> list[diagnostics.PositionAccuracy]:
    """Measure accuracy by the position of the right option, on choice questions.

    The result is empty if the order of options never varies, since a position is then a label.
    """
    choices = [row for row in answers if row.asked.kind == "choice"]
    orders = {row.asked.option_ids for row in choices}
    if len(orders) == len({row.question for row in choices}):
        return []
    gold, predicted = (_find_indices(choices, column) for column in ("gold", "predicted"))
    return diagnostics.accuracy_by_position(gold, predicted)


def simulate_reward_shifts(
    context: Context, chosen: Sequence[Evaluation], run: Run | None
) -> list[reward_gradients.GoldLogitShift]:
    """Simulate how each reward moves the right option's logit, under the run's `[arm]` settings."""
    answers = read_answers(context, chosen)
    arm = ArmSettings(**(run.settings.get("arm", {}) if run else {}))
    sizes = np.array([len(row.logits) for row in answers])
    logits = pad_rows([row.logits for row in answers], -np.inf)
    p, kinds = np.exp(log_softmax(logits)), [row.asked.kind for row in answers]
    return reward_gradients.simulate_logit_shifts(
        p, sizes, _find_indices(answers, "gold"), kinds, arm.group_size, arm.epsilon
    )
