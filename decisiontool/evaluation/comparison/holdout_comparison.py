"""Compares heads on logged outcomes that none of them was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
)
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.runs import heads
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.off_policy_rows import OffPolicyRows
from decisiontool.stats.outcome_likelihood import log_likelihoods
from decisiontool.stats.scores import Floats
from decisiontool.stats.verdicts import Verdict, judge_gain
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run, RunKind

# With fewer records, bootstrap intervals are too narrow to support a verdict.
_MIN_RECORDS = 20


@dataclass(frozen=True)
class HeadScores:
    """One head's scores on the rows that all the compared heads share."""

    likelihoods: Floats
    replay: OffPolicyRows
    also_tuned: int

    @property
    def criterion(self) -> float:
        return self.replay.mean(self.likelihoods)


@dataclass(frozen=True)
class PairedDifference:
    gain: Estimate
    """The gain in the mean log-likelihood of an outcome."""
    accuracy_gain: Estimate
    verdict: Verdict
    decided_by: Literal["accuracy", "likelihood"] | None


class HeadComparer:
    """Scores several heads on shared rows, and caches their predictions.

    All heads use the same flip rates, so that their log-likelihoods are comparable.
    """

    def __init__(
        self,
        context: Context,
        db: Db,
        history: OutcomeHistory,
        flip_rate: flip_spec.FlipSpec | None,
        runs: Sequence[Run | None],
        baseline: Run | None,
    ) -> None:
        """Use `flip_rate`, or else the rates that all the heads were made with, or else estimate.

        If the runs disagree, using one run's rates would favour that run. Only `runs` and
        `baseline` can be scored, and never `baseline` first. `db` is used only here.
        """
        trained = [run for run in (*runs, baseline) if run and run.kind != RunKind.START]
        stated = [label_noise.resolve_rates(db, run) for run in trained]
        agreed = stated[0] if stated and stated.count(stated[0]) == len(stated) else flip_spec.AUTO
        self._context, self.history = context, history
        self._flip_rate = agreed if flip_rate is None else flip_rate
        judged = label_noise.select_evidence(history.answered, self._flip_rate)
        self.provenance: dict[str, HeadProvenance] = {}
        for run in filter(None, (*runs, baseline)):
            if run.run_id not in self.provenance:
                rows = judged if run in runs else []
                self.provenance[run.run_id] = HeadProvenance.read(db, HeadRef(run), rows, history)
        self._predictions: dict[str, HoldoutPredictions] = {}
        self.noise_model: NoiseModel | None = None

    def get_predictions(self, run: Run) -> HoldoutPredictions | None:
        """Return the run's latest predictions, or None if it hasn't been scored."""
        return self._predictions.get(run.run_id)

    def score_heads(self, head_refs: Sequence[HeadRef]) -> list[HeadScores]:
        """Score the heads on the rows that none was trained on. Empty if there is no such row."""
        context, cache = self._context, self._predictions
        made = [self.provenance[h.run.run_id] if h.run else HeadProvenance(h) for h in head_refs]
        usage = [each.used for each in made]
        rows = self.history.rows
        for used in usage:
            rows = used.drop_trained(rows)
        if not rows:
            return []
        shared, predictions = {row.seq for row in rows}, []
        for head, each in zip(head_refs, made, strict=True):
            key = head.run.run_id if head.run else ""
            if key not in cache or not shared <= {row.seq for row in cache[key].rows}:
                if key not in cache:
                    holdout.warn_if_leaked(context, each, rows, "this comparison")
                model = heads.load_predictor(context, head, self.history.starts)
                cache[key] = holdout.predict_holdout(model, self.history.catalog, rows, each.used)
            predictions.append(cache[key])
        for p in predictions:  # One head may defer a record as too long that another can read.
            shared &= {row.seq for row in p.rows}
        if not shared:
            return []
        several_right = any(p.separate is not None for p in predictions)
        if self.noise_model is None:
            rate = 0.0 if several_right and self._flip_rate == flip_spec.AUTO else self._flip_rate
            self.noise_model = label_noise.resolve_noise_model(
                context, rate, self.history, made[0], predictions[0]
            )
        rates, scores = self.noise_model.channel, []
        for p, used in zip(predictions, usage, strict=True):
            aligned = p.select_seqs(shared)
            one_right = not several_right and aligned.one_right_violation is None
            logits, logged = aligned.logits, aligned.logged
            replay = OffPolicyRows.from_logits(logits, logged, rates, one_right=one_right)
            likelihoods = log_likelihoods(logits, logged.observed, rates)
            scores.append(HeadScores(likelihoods, replay, len(shared & used.tuned)))
        return scores


def compare_scores(first: HeadScores, second: HeadScores) -> PairedDifference:
    """Judge `first` against `second` by accuracy, or by likelihood if accuracy is unresolved.

    Accuracy seldom separates close heads, since only the rows on which they differ count. The
    likelihood uses every row and needs no propensity, but it also rewards calibration alone.
    """
    rows = first.replay
    record = np.unique(rows.record, return_inverse=True)[1]
    gain = bootstrap.estimate_mean(first.likelihoods - second.likelihoods, rows.weight, record)
    accuracy = off_policy.estimate_difference(first.replay, second.replay)
    if record.max() + 1 < _MIN_RECORDS:
        return PairedDifference(gain, accuracy, "unresolved", None)
    if (verdict := judge_gain(accuracy)) != "unresolved":
        return PairedDifference(gain, accuracy, verdict, "accuracy")
    if (verdict := judge_gain(gain)) != "unresolved":
        return PairedDifference(gain, accuracy, verdict, "likelihood")
    return PairedDifference(gain, accuracy, "unresolved", None)
