"""Compares heads on logged outcomes that none of them was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.evaluation.off_policy import holdout, judged_rows, label_noise
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
)
from decisiontool.evaluation.off_policy.judged_rows import JudgedRows
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs.units import number_copies
from decisiontool.runs import heads
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.inference import review_design
from decisiontool.stats.inference.partial_labels import PartialValues
from decisiontool.stats.outcome_likelihood import log_likelihoods
from decisiontool.stats.verdicts import Verdict, judge_gain
from decisiontool_runtime.arrays import NO_OPTION, Flags, Floats
from decisiontool_store.interactions import Interaction
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run, RunKind


@dataclass(frozen=True)
class HeadScores:
    """One head's scores on the rows that all the compared heads share."""

    judged: JudgedRows
    also_tuned: int

    @cached_property
    def reported(self) -> Flags:
        """Whether each row has an outcome or a correction, and so a likelihood."""
        return ~np.isnan(self.judged.logged.feedback.outcome)

    @cached_property
    def likelihoods(self) -> Floats:
        rows = self.judged.take(self.reported)
        flips = rows.noise_model.channel
        return log_likelihoods(rows.predictions.logits, rows.logged.feedback, flips)

    @property
    def criterion(self) -> float | None:
        if not self.reported.any():
            return None
        return float(np.average(self.likelihoods, weights=self.judged.replay.weight[self.reported]))


@dataclass(frozen=True)
class PairedDifference:
    accuracy_gain: Estimate
    verdict: Verdict
    decided_by: Literal["accuracy"] | None
    n: int
    gain: Estimate | None = None
    """The gain in the mean log-likelihood of an outcome. It has no say in the verdict."""
    labels_wanted: int | None = None
    """If the verdict is `unresolved`, about how many labels would resolve it, if any would."""

    @classmethod
    def judge(cls, accuracy: Estimate, n: int, gain: Estimate | None = None) -> "PairedDifference":
        verdict = judge_gain(accuracy)
        return cls(accuracy, verdict, None if verdict == "unresolved" else "accuracy", n, gain)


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
        self._noted: set[str] = set()
        self.noise_model: NoiseModel | None = None

    def get_predictions(self, run: Run) -> HoldoutPredictions | None:
        """Return the run's latest predictions, or None if it hasn't been scored."""
        return self._predictions.get(run.run_id)

    def score_heads(self, head_refs: Sequence[HeadRef]) -> list[HeadScores]:
        """Score the heads on the rows that none was trained on. Empty if there is no such row.

        If the first head's error rate drifts, only the rows since the change count.
        """
        context, history = self._context, self.history
        made = [self.provenance[h.run.run_id] if h.run else HeadProvenance(h) for h in head_refs]
        rows = history.judgeable
        for text in (text for each in made for text in each.exclusions):
            if text not in self._noted:
                self._noted.add(text)
                context.note(text)
        for each in made:
            rows = _keep_shared(rows, judged_rows.select_rows(history, each.used))
        predictions = [self._predict(each, rows) for each in made] if rows else []
        for each_head in predictions:  # One head may defer as too long what another can read.
            rows = _keep_shared(rows, each_head.rows)
        if not rows:
            return []
        if self.noise_model is None:
            several_right = any(p.separate is not None for p in predictions)
            rate = 0.0 if several_right and self._flip_rate == flip_spec.AUTO else self._flip_rate
            self.noise_model = label_noise.resolve_noise_model(
                context, rate, history, made[0], predictions[0]
            )
        judged = [
            judged_rows.judge_predictions(history, p.select_rows(rows), self.noise_model)
            for p in predictions
        ]
        recent = np.arange(len(rows))[-len(judged[0].keep_recent()) :]
        return [
            HeadScores(each.take(recent), sum(rows[i].seq in source.used.tuned for i in recent))
            for each, source in zip(judged, made, strict=True)
        ]

    def _predict(self, made: HeadProvenance, rows: Sequence[Interaction]) -> HoldoutPredictions:
        key = made.head.run.run_id if made.head.run else ""
        cached = self._predictions.get(key)
        if cached is None or len(_keep_shared(rows, cached.rows)) < len(rows):
            model = heads.load_predictor(self._context, made.head, self.history.starts)
            cached = holdout.predict_holdout(
                model, self.history.catalog, rows, made.used, self._context.on_event
            )
        self._predictions[key] = cached
        return cached

    def compare_on_labels(
        self, pair: Sequence[HeadRef], split: LabelledSplit
    ) -> PairedDifference | None:
        """Compare two heads on the labelled rows that trained neither, if there are any."""
        rows = split.rows
        with self._context.begin_read() as db:
            for run in filter(None, (head.run for head in pair)):
                seen = heads.find_seen_states(db, run, [row.state for row in rows])
                rows = heads.drop_trained_labels(rows, seen)
        if not rows:
            return None
        models = [heads.load_predictor(self._context, head, self.history.starts) for head in pair]
        grouped = self.history.catalog.group_rows(rows)
        for model in models:
            grouped = heads.drop_overlong_records(model, grouped, self._context.on_event)
        pairs = zip(grouped.fields, grouped.rows, strict=True)
        gold = np.array([field.keys.index(row.answer) for field, row in pairs])
        tops = [model.predict(grouped.records).logits.argmax(axis=1) for model in models]
        weight = np.ones(len(gold))
        unit = number_copies([r.id for r in grouped.rows], [r.state for r in grouped.rows])
        ours, theirs = (PartialValues.from_known(1.0 * (x == gold), weight, unit) for x in tops)
        limits = off_policy.bound_gap(ours.minus(theirs, tops[0] == tops[1]))
        return PairedDifference.judge(
            Estimate(float((ours.low - theirs.low).mean()), *limits), len(gold)
        )


def _keep_shared(rows: Sequence[Interaction], others: Sequence[Interaction]) -> list[Interaction]:
    seqs = {row.seq for row in others}
    return [row for row in rows if row.seq in seqs]


def compare_scores(first: HeadScores, second: HeadScores) -> PairedDifference:
    """Judge `first` against `second` by accuracy.

    The likelihood would separate them sooner, but it prefers a calibrated head to a more accurate
    one.
    """
    ours, theirs, gain = first.judged, second.judged, None
    if (reported := first.reported).any():
        record = np.unique(ours.replay.record[reported], return_inverse=True)[1]
        gaps = first.likelihoods - second.likelihoods
        gain = bootstrap.estimate_mean(gaps, ours.replay.weight[reported], record)
    accuracy = off_policy.estimate_difference(ours.replay, theirs.replay, ours.noise)
    same = ours.replay.top == theirs.replay.top
    gap = ours.reviewable.right.minus(theirs.reviewable.right, same)
    return _add_labels_wanted(PairedDifference.judge(accuracy, len(ours), gain), ours, gap)


def is_external(row: Interaction) -> bool:
    """Whether a person or another system took the row's action, in place of a head here."""
    return row.action is not None and row.route in (None, "shadow", "llm")


def compare_with_logger(scores: HeadScores) -> PairedDifference | None:
    """Judge a head against whatever took the log's outside actions. None if there are none."""
    external = np.array(list(map(is_external, scores.judged.rows)))
    judged = scores.judged.take(external & (scores.judged.replay.action != NO_OPTION))
    if not len(judged):
        return None
    accuracy, rows = off_policy.estimate_logger_gap(judged.replay, judged.noise), judged.reviewable
    gap = rows.right.minus(rows.action_right, rows.agrees)
    return _add_labels_wanted(PairedDifference.judge(accuracy, len(judged)), judged, gap)


def _add_labels_wanted(
    difference: PairedDifference, judged: JudgedRows, gap: PartialValues
) -> PairedDifference:
    if difference.verdict != "unresolved" or judged.several_right:
        return difference

    def is_resolved(planned: PartialValues) -> bool:
        low, high = off_policy.bound_gap(planned)
        return low > 0 or high < 0

    # A review draws from the rows that are open for the head, and not only from disagreements.
    right = judged.reviewable.right
    priority = review_design.prioritise_for_accuracy(right)
    wanted = review_design.count_labels_needed(
        right, lambda _: priority, lambda planned: is_resolved(gap.plan(planned.sample.chance))
    )
    return replace(difference, labels_wanted=wanted)
