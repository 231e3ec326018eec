"""Trains one question's model by cross-fitting the experts and weighting them out of fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from decisiontool.stacking import arrays, experts
from decisiontool.stacking.baseline import estimate_lead
from decisiontool.stacking.cross_fit import CrossFitPlan, FoldModels
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.soft_labels import suggestion_prior
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stats.verdicts import judge_gain
from decisiontool_runtime.arrays import NO_OPTION, Ints, Matrix
from decisiontool_runtime.stack.features import log_odds
from decisiontool_runtime.stack.linear_model import LinearModel
from decisiontool_runtime.stack.model import QuestionModel, SharedWeights

# A dozen weights gain nothing from more rows than this.
_MAX_HOLDOUT_ROWS = 20_000
# All pending picks together count as this many outcomes, so they matter only if outcomes are few.
_PENDING_WEIGHT = 10.0
_HIDDEN_SHARE = 0.15
# With this many rows per option, the priors trust the experts and the starting head equally.
_ROWS_PER_OPTION = 5

_BASELINE = "baseline"

_DRIFT_PRIOR = WeightPrior(1.0, 0.15, 0.2)
_UNSEEN_PRIORS = (WeightPrior(1.0, 0.3, 0.3), WeightPrior(0.0, 3.0, None))


@dataclass(frozen=True)
class Stack:
    """A question's trained models, and their out-of-fold answers to the held-out `rows`."""

    model: QuestionModel
    fold_models: list[QuestionModel]
    """For each fold, the model that was trained without it."""
    weights: dict[str, float]
    rows: Ints
    logits: Matrix
    """[rows, K]: the out-of-fold logits."""
    baseline_logits: Matrix
    encoder_suffices: bool
    """Whether embeddings explain most of the outcomes, and explain them better than words do."""

    @property
    def kept_baseline(self) -> bool:
        """Whether the outcomes showed the stack to be worse, so the models are the baseline's."""
        return _BASELINE in self.weights


@dataclass(frozen=True)
class _WeightFitter:
    """Fits weights to the outcomes of rows that have out-of-fold scores."""

    feedback: FeedbackArrays
    likelihood: Matrix
    weight: Matrix

    @classmethod
    def from_feedback(cls, feedback: FeedbackArrays, likelihood: Matrix) -> "_WeightFitter":
        pending = ~feedback.answered
        picks = arrays.one_hot(feedback.suggestion, likelihood.shape[1])
        weight = feedback.weight / np.bincount(feedback.unit)[feedback.unit] ** 0.5
        if feedback.answered.any():
            weight[pending] *= min(1, _PENDING_WEIGHT / max(pending.sum(), 1))
        likelihood = np.where(pending[:, None], picks, likelihood)
        return cls(feedback, likelihood, weight.astype(np.float32))

    def fit(
        self, scores: Sequence[Matrix], priors: Sequence[WeightPrior], offset: Matrix | None = None
    ) -> list[float]:
        mask = arrays.mask_logits(self.feedback.offered)
        offset = mask if offset is None else offset + mask
        weights = fit_weights(np.stack(scores), priors, offset, self.likelihood, self.weight)
        return list(map(float, weights))

    def log_likelihood(self, logits: Matrix) -> float:
        """Return the mean log-likelihood of the outcomes, with the logits at their best scale."""
        (scale,) = self.fit([logits], [WeightPrior(1.0, 3.0)])
        chances = arrays.softmax(scale * logits + arrays.mask_logits(self.feedback.offered))
        logs = np.log((chances * self.likelihood).sum(axis=1) + 1e-5)
        return float(self.weight @ logs / max(self.weight.sum(), 1e-9))


def fit_stack(plan: CrossFitPlan, on_member: Callable[[], None]) -> Stack:
    """Train a question's stack. `on_member` is called after each fold's experts are fitted."""
    members = []
    for member in plan.fit_folds():
        members.append(member)
        on_member()
    feedback = plan.examples.feedback
    usable = (feedback.fold >= 0) & (feedback.answered | (feedback.suggestion != NO_OPTION))
    groups = (np.flatnonzero(usable & x) for x in (feedback.answered, ~feedback.answered))
    rows = np.union1d(*(arrays.subsample_rows(group, _MAX_HOLDOUT_ROWS) for group in groups))
    holdout = plan.examples.take(rows)
    fitter = _WeightFitter.from_feedback(holdout.feedback, plan.likelihood[rows])

    priors = _build_priors(feedback, members[-1].experts.trees is not None)
    *learned, baseline = _score_out_of_fold(holdout, members)
    scores = dict(zip(priors, [holdout.base, *learned], strict=True))
    fitted = fitter.fit(list(scores.values()), list(priors.values()))
    weights = dict(zip(priors, fitted, strict=True))
    logits = sum((weights[name] * scores[name] for name in priors), np.zeros_like(baseline))

    mask = arrays.mask_logits(holdout.feedback.offered)
    if _is_worse(logits + mask, baseline + mask, holdout.feedback):
        (scale,) = fitter.fit([baseline], [WeightPrior(1.0, 1.0, 0.05)])
        weights, logits = {_BASELINE: scale}, scale * baseline
    if plan.timed:
        scale = _fit_drift_scale(fitter, logits, plan.folds - 1)
        weights = {name: scale * weight for name, weight in weights.items()}
        logits = scale * logits
    unseen = _fit_unseen(fitter, holdout.base, logits)
    scalars = SharedWeights(weights.get("starting_head", 0.0), *unseen)
    scalars, confusion_weight = _fit_suggestions(fitter, scalars, logits, members)
    *fold_models, model = (_combine(x, weights, scalars, confusion_weight) for x in members)
    by_words, by_embeddings, by_share = (
        fitter.log_likelihood(scores[name]) for name in ("words", "embeddings", "option_share")
    )
    return Stack(
        model=model,
        fold_models=fold_models,
        weights=weights,
        rows=rows,
        logits=logits + mask,
        baseline_logits=baseline + mask,
        encoder_suffices=by_embeddings > max(by_words, by_share / 2),
    )


def _build_priors(feedback: FeedbackArrays, has_trees: bool) -> dict[str, WeightPrior]:
    """Return the weights' priors, which favour the starting head where options have few rows."""
    rows = np.count_nonzero(feedback.answered | (feedback.suggestion != NO_OPTION))
    trust = rows / (rows + _ROWS_PER_OPTION * feedback.offered.shape[1])
    learned = experts.PRIORS | ({"trees": experts.TREES_PRIOR} if has_trees else {})
    return {"starting_head": WeightPrior(0.8 - 0.6 * trust, 0.3)} | {
        name: prior._replace(mean=prior.mean * trust, sd=prior.sd * trust**0.5)
        for name, prior in learned.items()
    }


def _score_out_of_fold(holdout: QuestionExamples, members: Sequence[FoldModels]) -> list[Matrix]:
    """Return each expert's logits and then the baseline's, from the fold that left each row out."""
    count = len(members[-1].experts.linear) + (members[-1].experts.trees is not None) + 1
    scores = np.zeros((count, *holdout.base.shape), dtype=np.float32)
    for fold, member in enumerate(members[:-1]):
        features = holdout.features.take(rows := holdout.feedback.fold == fold)
        scores[:, rows] = [*member.experts.scores(features), member.baseline.logits(features)]
    return list(scores)


def _is_worse(logits: Matrix, baseline: Matrix, feedback: FeedbackArrays) -> bool:
    if (feedback.confirmed == NO_OPTION).all():
        return False
    rows = feedback.answered
    return judge_gain(estimate_lead(logits[rows], baseline[rows], feedback.take(rows))) == "worse"


def _fit_drift_scale(fitter: _WeightFitter, logits: Matrix, fold: int) -> float:
    """Fit a factor that lowers confidence, on the one fold that is wholly in its model's future.

    Confidence is never raised here, since the newest failures are often still unreported.
    """
    newest = replace(fitter, weight=fitter.weight * (fitter.feedback.fold == fold))
    return min(1.0, *newest.fit([logits], [_DRIFT_PRIOR]))


def _fit_unseen(fitter: _WeightFitter, base: Matrix, logits: Matrix) -> list[float]:
    """Fit how to score an option from its name alone, by hiding some of the trained options."""
    hidden = np.random.default_rng(0).random(base.shape) < _HIDDEN_SHARE
    scores = [hidden * log_odds(base), hidden.astype(np.float32)]
    return fitter.fit(scores, _UNSEEN_PRIORS, logits * ~hidden)


def _fit_suggestions(
    fitter: _WeightFitter, scalars: SharedWeights, logits: Matrix, members: Sequence[FoldModels]
) -> tuple[SharedWeights, float | None]:
    """Fit how far to trust a suggestion, from the outcomes of the picks that others made."""
    feedback, width = fitter.feedback, logits.shape[1]
    if not (rows := feedback.suggestion != NO_OPTION).any():
        return scalars, None
    confusion = np.zeros_like(logits)
    for fold, member in enumerate(members[:-1]):
        in_fold = rows & (feedback.fold == fold)
        confusion[in_fold] = member.experts.confusion[feedback.suggestion[in_fold]]
    scores = [logits, arrays.one_hot(feedback.suggestion, width), confusion]
    priors = [WeightPrior(0.7, 0.3, 0.1), suggestion_prior(width), WeightPrior(0.3, 0.3)]
    scale, bonus, weight = replace(fitter, weight=fitter.weight * rows).fit(scores, priors)
    return replace(scalars, scale_with_suggestion=scale, suggestion_bonus=bonus), weight


def _combine(
    member: FoldModels,
    weights: dict[str, float],
    scalars: SharedWeights,
    confusion_weight: float | None,
) -> QuestionModel:
    """Sum the weighted linear experts into one linear model, which is all that a head must keep."""
    fitted = member.experts
    confusion = None if confusion_weight is None else confusion_weight * fitted.confusion
    if _BASELINE in weights:
        linear = LinearModel.weighted_sum([member.baseline], [weights[_BASELINE]])
        return QuestionModel(scalars, linear, None, confusion)
    linear = LinearModel.weighted_sum(fitted.linear, [weights[name] for name in experts.PRIORS])
    trees = fitted.trees and fitted.trees.scaled(weights["trees"])
    return QuestionModel(scalars, linear, trees, confusion)
