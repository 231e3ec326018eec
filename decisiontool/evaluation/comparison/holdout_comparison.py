"""Heads side by side, on logged outcomes that none of them trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import HoldoutPredictions, OutcomeHistory, RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.runs import heads
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.outcome_likelihood import log_likelihoods
from decisiontool.stats.scores import Floats
from decisiontool.stats.verdicts import Verdict, judge_gain
from decisiontool_store.tracking.runs import Run, RunKind

# With fewer, intervals are too narrow to give a verdict.
_MIN_RECORDS = 20


@dataclass(frozen=True)
class HeadScores:
    """One head on the shared rows."""

    likelihoods: Floats
    replay: OffPolicyRows
    also_tuned: int

    @property
    def criterion(self) -> float:
        return self.replay.mean(self.likelihoods)


@dataclass(frozen=True)
class PairedDifference:
    gain: Estimate
    """In the log-likelihood of an outcome."""
    accuracy_gain: Estimate
    verdict: Verdict
    decided_by: Literal["accuracy", "likelihood"] | None


class HeadComparer:
    """Has each head answer once. All are heard through one channel, or scores wouldn't compare."""

    def __init__(
        self,
        context: Context,
        history: OutcomeHistory,
        flip_rate: flip_spec.FlipSpec | None,
        parties: Sequence[Run | None],
    ) -> None:
        """Rates that heads were made with count only if all agree: none may set its own terms."""
        made = [run for run in parties if run and run.kind != RunKind.START]
        with begin_read(context) as db:
            stated = [label_noise.resolve_rates(db, run) for run in made]
        agreed = stated[0] if stated and stated.count(stated[0]) == len(stated) else flip_spec.AUTO
        self._context, self.history = context, history
        self._given = agreed if flip_rate is None else flip_rate
        self._answers: dict[str, HoldoutPredictions] = {}
        self.noise_model: NoiseModel | None = None

    def get_predictions(self, run: Run) -> HoldoutPredictions | None:
        """On the rows that it was last heard on."""
        return self._answers.get(run.run_id)

    def score_heads(self, entrants: Sequence[HeadRef]) -> list[HeadScores]:
        """Empty if they have no unseen row in common."""
        with begin_read(self._context) as db:
            exposures = [RowsUsed.read(db, head.run) for head in entrants]
        rows = self.history.rows
        for exposure in exposures:
            rows = exposure.drop_trained(rows)
        if not rows:
            return []
        shared, answers = {row.seq for row in rows}, []
        for head, exposure in zip(entrants, exposures, strict=True):
            run = head.run
            key = run.run_id if run else ""
            if key not in self._answers or not shared <= {r.seq for r in self._answers[key].rows}:
                if run is not None and key not in self._answers:
                    log = self.history.log
                    holdout.warn_if_leaked(
                        self._context, log, run, rows, exposure, "this comparison"
                    )
                model = heads.load_predictor(self._context, head, self.history.log)
                self._answers[key] = holdout.predict_holdout(
                    model, self.history.catalogue, rows, exposure
                )
            answers.append(self._answers[key])
        for each in answers:  # A head may defer what another reads.
            shared &= {row.seq for row in each.rows}
        if not shared:
            return []
        if self.noise_model is None:
            by_luck = any(each.separate is not None for each in answers)
            given = 0.0 if by_luck and self._given == flip_spec.AUTO else self._given
            self.noise_model = label_noise.resolve_noise_model(
                self._context, given, self.history, entrants[0], answers[0]
            )
        channel, heard = self.noise_model.channel, []
        only_one = all(each.separate is None for each in answers)
        for each, exposure in zip(answers, exposures, strict=True):
            own = each.select_seqs(shared)
            one_right = only_one and own.one_right_violation is None
            heard.append(
                HeadScores(
                    log_likelihoods(own.logits, own.logged.observed, channel),
                    OffPolicyRows.from_logits(own.logits, own.logged, channel, one_right=one_right),
                    len(shared & exposure.tuned),
                )
            )
        return heard


def compare_scores(first: HeadScores, second: HeadScores) -> PairedDifference:
    """The verdict on `first`. Accuracy decides where it can.

    It seldom can between close heads, since only rows on which they differ count. The likelihood
    uses every row and needs no propensity, but it also rewards mere calibration.
    """
    rows = first.replay
    record = np.unique(rows.record, return_inverse=True)[1]
    gain = bootstrap.estimate_mean(first.likelihoods - second.likelihoods, rows.weight, record)
    accuracy = off_policy.estimate_difference(first.replay, second.replay)
    if record.max() + 1 < _MIN_RECORDS:
        return PairedDifference(gain, accuracy, "unresolved", None)
    if (verdict := judge_gain(accuracy)) != "unresolved":
        return PairedDifference(gain, accuracy, verdict, "accuracy")
    verdict = judge_gain(gain)
    return PairedDifference(
        gain, accuracy, verdict, None if verdict == "unresolved" else "likelihood"
    )
