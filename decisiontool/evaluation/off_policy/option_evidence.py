"""Works out what a log shows about options other than the head's top answer."""

from dataclasses import replace

import numpy as np

from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.routing.ground_truth import compute_posterior
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool.stats.off_policy_rows import PickJudge
from decisiontool_runtime.arrays import NO_OPTION, Ints
from decisiontool_runtime.deciding.prediction_cases import build_cases


def grade_option(judged: JudgedRows, option: Ints, reviewable: bool = False) -> PartialValues:
    """Return whether the option with this index is right on each row.

    With `reviewable`, the rows are read as in `JudgedRows.reviewable`.
    """
    replay, logged, cases = judged.replay, judged.logged, build_cases(judged.predictions)
    action = np.where(replay.pending, NO_OPTION, replay.action)
    chances = compute_posterior(cases, action, replay.outcome, logged.correction, replay.flip_rates)
    is_choice = np.array([field.kind == "choice" for field in judged.predictions.fields])
    consistent = judged.violation is None
    one_right = judged.one_right or (reviewable and consistent)
    judge = PickJudge(
        logged,
        replay.flip_rates,
        cases.sizes,
        one_right=one_right | (~is_choice & (consistent or judged.several_right)),
        several_right=is_choice & judged.several_right,
    )
    return judge.grade(option, chances[cases.starts + option])


def find_unknown_answers(judged: JudgedRows) -> PartialValues:
    """Return values that are open wherever the log doesn't show which option is right."""
    logged, action_right = judged.logged, judged.reviewable.action_right
    settles = (action_right.low == 1) | (judged.predictions.sizes == 2)
    shown = ~judged.replay.pending & ~action_right.open & settles & (judged.violation is None)
    is_open, zeros = ~shown & (logged.correction == NO_OPTION), np.zeros(len(judged))
    return replace(
        action_right,
        low=zeros,
        high=is_open.astype(np.float64),
        label_low=zeros,
        label_high=(is_open & (logged.right_option == NO_OPTION)).astype(np.float64),
    )
