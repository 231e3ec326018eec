"""Training one question's model: cross-fit the experts, then weigh them by out-of-fold outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stacking import baseline, experts
from decisiontool.stacking.arrays import (
    NO_OPTION,
    Matrix,
    log_odds,
    mask_logits,
    one_hot,
    softmax,
    subsample_rows,
)
from decisiontool.stacking.cross_fit import CrossFitPlan, FoldModels
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.linear import LinearModel
from decisiontool.stacking.model import QuestionModel, SharedWeights
from decisiontool.stacking.soft_labels import suggestion_prior
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stats.scores import Ints
from decisiontool.stats.verdicts import judge_gain

# A dozen weights gain nothing from more rows than this.
_MAX_JUDGING_ROWS = 20_000
# All pending picks together count as this many outcomes, so they decide only where outcomes lack.
_PENDING_WEIGHT = 10.0
_HIDDEN_SHARE = 0.15
# With this many rows for each option, the experts and the starting head start out level.
_ROWS_PER_OPTION = 5

_DRIFT_PRIOR = WeightPrior(1.0, 0.15, 0.2)
_UNSEEN_PRIORS = (WeightPrior(1.0, 0.3, 0.3), WeightPrior(0.0, 3.0, None))


@dataclass(frozen=True)
class Stack:
    """A question's trained models, and their out-of-fold answers to the rows that judged them."""

    model: QuestionModel
    fold_models: list[QuestionModel]
    """Each was trained without its fold."""
    weights: dict[str, float]
    kept_baseline: bool
    """Whether the outcomes showed the stack to be worse, so that the models are the baseline's."""
    rows: Ints
    logits: Matrix
    """[rows, K]"""
    baseline_logits: Matrix
    encoder_suffices: bool
    """Whether embeddings explain most of the outcomes, and explain them better than words do."""


@dataclass(frozen=True)
class _WeightFitter:
    """Fits weights to the outcomes of rows that have out-of-fold scores."""

    feedback: FeedbackArrays
    likelihood: Matrix
    weight: Matrix

    @classmethod
    def of(cls, feedback: FeedbackArrays, likelihood: Matrix) -> "_WeightFitter":
        pending = ~feedback.answered
        picks = one_hot(feedback.suggestion, likelihood.shape[1])
        weight = feedback.weight / np.bincount(feedback.unit)[feedback.unit] ** 0.5
        if feedback.answered.any():
            weight[pending] *= min(1, _PENDING_WEIGHT / max(pending.sum(), 1))
        return cls(
            feedback, np.where(pending[:, None], picks, likelihood), weight.astype(np.float32)
        )

    def fit(
        self, scores: Sequence[Matrix], priors: Sequence[WeightPrior], offset: Matrix | None = None
    ) -> list[float]:
        mask = mask_logits(self.feedback.offered)
        offset = mask if offset is None else offset + mask
        weights = fit_weights(np.stack(scores), priors, offset, self.likelihood, self.weight)
        return list(map(float, weights))

    def log_likelihood(self, logits: Matrix) -> float:
        """The mean over the rows, at the scale that suits these logits best."""
        (scale,) = self.fit([logits], [WeightPrior(1.0, 3.0)])
        chances = softmax(scale * logits + mask_logits(self.feedback.offered))
        logs = np.log((chances * self.likelihood).sum(axis=1) + 1e-5)
        return float(self.weight @ logs / max(self.weight.sum(), 1e-9))


def fit_stack(plan: CrossFitPlan, on_member: Callable[[], None]) -> Stack:
    members = []
    for member in plan.fit_folds():
        members.append(member)
        on_member()
    feedback = plan.examples.feedback
    usable = (feedback.fold >= 0) & (feedback.answered | (feedback.suggestion != NO_OPTION))
    answered, pending = (
        np.flatnonzero(usable & own) for own in (feedback.answered, ~feedback.answered)
    )
    rows = np.union1d(*(subsample_rows(own, _MAX_JUDGING_ROWS) for own in (answered, pending)))
    held = plan.examples.take(rows)
    judge = _WeightFitter.of(held.feedback, plan.likelihood[rows])

    priors = _priors(feedback, members[-1].experts.trees is not None)
    *learned, plain = _out_of_fold(held, members)
    scores = dict(zip(priors, [held.base, *learned], strict=True))
    weights = dict(
        zip(priors, judge.fit(list(scores.values()), list(priors.values())), strict=True)
    )
    logits = sum((weights[name] * scores[name] for name in priors), np.zeros_like(plain))

    if kept_baseline := _is_worse(logits, plain, held.feedback):
        (scale,) = judge.fit([plain], [WeightPrior(1.0, 1.0, 0.05)])
        weights, logits = {"baseline": scale}, scale * plain
    if plan.timed:
        scale = _scale_for_newest(judge, logits, plan.folds - 1)
        weights, logits = {name: scale * each for name, each in weights.items()}, scale * logits
    scalars = SharedWeights(
        weights.get("starting_head", 0.0), *_fit_unseen(judge, held.base, logits)
    )
    scalars, confusion_weight = _fit_suggestions(judge, scalars, logits, members)
    *fold_models, model = (_combine(each, weights, scalars, confusion_weight) for each in members)
    mask = mask_logits(held.feedback.offered)
    by_words, by_embeddings, by_share = (
        judge.log_likelihood(scores[name]) for name in ("words", "embeddings", "option_share")
    )
    return Stack(
        model=model,
        fold_models=fold_models,
        weights=weights,
        kept_baseline=kept_baseline,
        rows=rows,
        logits=logits + mask,
        baseline_logits=plain + mask,
        encoder_suffices=by_embeddings > max(by_words, by_share / 2),
    )


def _priors(feedback: FeedbackArrays, has_trees: bool) -> dict[str, WeightPrior]:
    """The fewer rows each option has, the more the starting head is trusted over the experts."""
    rows = np.count_nonzero(feedback.answered | (feedback.suggestion != NO_OPTION))
    trust = rows / (rows + _ROWS_PER_OPTION * feedback.offered.shape[1])
    learned = experts.PRIORS | ({"trees": experts.TREES_PRIOR} if has_trees else {})
    return {"starting_head": WeightPrior(0.8 - 0.6 * trust, 0.3)} | {
        name: prior._replace(mean=prior.mean * trust, sd=prior.sd * trust**0.5)
        for name, prior in learned.items()
    }


def _out_of_fold(held: QuestionExamples, members: Sequence[FoldModels]) -> list[Matrix]:
    """Every expert's logits and then the baseline's, each from the member that left the row out."""
    count = len(members[-1].experts.linear) + (members[-1].experts.trees is not None) + 1
    scores = np.zeros((count, *held.base.shape), dtype=np.float32)
    for fold, member in enumerate(members[:-1]):
        features = held.features.take(rows := held.feedback.fold == fold)
        scores[:, rows] = [*member.experts.scores(features), member.baseline.logits(features)]
    return list(scores)


def _is_worse(logits: Matrix, plain: Matrix, feedback: FeedbackArrays) -> bool:
    if not (feedback.confirmed != NO_OPTION).any():
        return False
    own, mask = feedback.take(feedback.answered), mask_logits(feedback.offered)
    picks = ((each + mask).argmax(axis=1)[feedback.answered] for each in (logits, plain))
    first, second = (baseline.grade_picks(each, own) for each in picks)
    return judge_gain(baseline.estimate_lead(first, second, own.weight, own.unit)) == "worse"


def _scale_for_newest(judge: _WeightFitter, logits: Matrix, fold: int) -> float:
    """How far to lower confidence, given the one fold that lies wholly in its model's future.

    Confidence is never raised here, since the newest failures are often still unreported.
    """
    newest = replace(judge, weight=judge.weight * (judge.feedback.fold == fold))
    return min(1.0, *newest.fit([logits], [_DRIFT_PRIOR]))


def _fit_unseen(judge: _WeightFitter, base: Matrix, logits: Matrix) -> list[float]:
    """How to score an option from its name alone, learned by hiding options that were trained."""
    hidden = np.random.default_rng(0).random(base.shape) < _HIDDEN_SHARE
    scores = [hidden * log_odds(base), hidden.astype(np.float32)]
    return judge.fit(scores, _UNSEEN_PRIORS, logits * ~hidden)


def _fit_suggestions(
    judge: _WeightFitter, scalars: SharedWeights, logits: Matrix, members: Sequence[FoldModels]
) -> tuple[SharedWeights, float | None]:
    """How far to trust a suggestion, from the outcomes of the picks that others made in the log."""
    feedback, width = judge.feedback, logits.shape[1]
    if not (rows := feedback.suggestion != NO_OPTION).any():
        return scalars, None
    confusion = np.zeros_like(logits)
    for fold, member in enumerate(members[:-1]):
        own = rows & (feedback.fold == fold)
        confusion[own] = member.experts.confusion[feedback.suggestion[own]]
    scores = [logits, one_hot(feedback.suggestion, width), confusion]
    priors = [WeightPrior(0.7, 0.3, 0.1), suggestion_prior(width), WeightPrior(0.3, 0.3)]
    scale, bonus, weight = replace(judge, weight=judge.weight * rows).fit(scores, priors)
    return replace(scalars, scale_with_suggestion=scale, suggestion_bonus=bonus), weight


def _combine(
    member: FoldModels,
    weights: dict[str, float],
    scalars: SharedWeights,
    confusion_weight: float | None,
) -> QuestionModel:
    """The linear experts add up to one linear model, which is all that a head has to keep."""
    own = member.experts
    confusion = None if confusion_weight is None else confusion_weight * own.confusion
    if "baseline" in weights:
        linear = LinearModel.weighted_sum([member.baseline], [weights["baseline"]])
        return QuestionModel(scalars, linear, None, confusion)
    linear = LinearModel.weighted_sum(own.linear, [weights[name] for name in experts.PRIORS])
    return QuestionModel(
        scalars, linear, own.trees and own.trees.scaled(weights["trees"]), confusion
    )
