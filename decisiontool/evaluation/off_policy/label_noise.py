"""Determines the rates at which a log's outcomes are flipped, from a flag or from its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.evaluation.off_policy import holdout
from decisiontool.evaluation.off_policy.holdout import (
    HeadProvenance,
    HoldoutPredictions,
    OutcomeHistory,
)
from decisiontool.logs.assumptions import has_several_right
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats import flip_estimation
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool_store.interactions import Interaction
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run, RunKind


@dataclass(frozen=True)
class NoiseModel:
    channel: FlipRates
    noise: FlipRateEstimate | None = None
    """The estimate of the rates, or None if they were given or couldn't be estimated."""

    @classmethod
    def from_rates(cls, rates: flip_spec.FlipSpec) -> "NoiseModel":
        return cls(FlipRates(*flip_spec.parse_flip_pair(rates)))


def resolve_rates(
    db: Db, run: Run | None, given: flip_spec.FlipSpec | None = None
) -> flip_spec.FlipSpec:
    """Return the `given` rates, or else the rates that the head was made with, or else `auto`."""
    if given is None and run is not None and run.kind == RunKind.CORRECT:
        given, run = run.info.flip_rate, run_lookup.get_uncorrected_run(db, run)
    if given is None and run is not None and run.kind == RunKind.TRAIN:
        given = run.info.train.get("flip_rate") or None
    return flip_spec.AUTO if given is None else given


def select_evidence(rows: Sequence[Interaction], rates: flip_spec.FlipSpec) -> list[Interaction]:
    """Select the explored rows that `auto` rates are estimated from. Given rates need none."""
    return [row for row in rows if (row.propensity or 1) < 1] if rates == flip_spec.AUTO else []


def resolve_noise_model(
    context: Context,
    given: flip_spec.FlipSpec,
    history: OutcomeHistory,
    made: HeadProvenance,
    cached: HoldoutPredictions | None = None,
) -> NoiseModel:
    """Use the `given` rates, or for `auto` estimate them from the newest explored rows.

    `cached` holds the head's predictions on rows that it wasn't trained on, if the caller has them.
    """
    if given != flip_spec.AUTO:
        return NoiseModel.from_rates(given)
    if has_several_right(history.log):
        return NoiseModel(NO_FLIPS)  # `estimate_noise_model` gives the reason.
    rows = select_evidence(history.rows, given)[-flip_estimation.MAX_ESTIMATION_ROWS :]
    estimate = estimate_noise_model(predict_out_of_sample(context, history, rows, made, cached))
    return (_get_training_noise(made, rows) or estimate) if estimate.channel.is_clean else estimate


def _get_training_noise(made: HeadProvenance, rows: Sequence[Interaction]) -> NoiseModel | None:
    """Return the flips that a stack's training detected, if it saw most of these rows.

    A second estimate can miss those flips, and would then treat a denoised head as overconfident.
    """
    stored = made.original.info.noise if made.original else None
    if not stored or not stored["detected"]:
        return None
    if 2 * sum(row.seq in made.used.folds for row in rows) <= len(rows):
        return None
    estimate = TypeAdapter(FlipRateEstimate).validate_python(stored)
    return NoiseModel(estimate.flip_rates, estimate)


def estimate_noise_model(parts: Sequence[HoldoutPredictions]) -> NoiseModel:
    if any(part.separate is not None for part in parts):
        # If any option can fail by chance, a flip is indistinguishable from such a failure.
        return NoiseModel(NO_FLIPS)
    estimate = flip_estimation.estimate_flip_rates([p.noise_input for p in parts if len(p)])
    return NoiseModel(estimate.flip_rates if estimate else NO_FLIPS, estimate)


def predict_out_of_sample(
    context: Context,
    history: OutcomeHistory,
    rows: Sequence[Interaction],
    made: HeadProvenance,
    cached: HoldoutPredictions | None = None,
) -> list[HoldoutPredictions]:
    """Have the head answer the rows that it wasn't trained on, and an ancestor answer the rest."""
    used, parts = made.used, []
    # Having met a text elsewhere doesn't tell a head which of this log's outcomes were flipped.
    if new := [row for row in rows if row.seq not in used.trained]:
        answers = None if cached is None else cached.select_rows(new)
        # A correction can add an option to its row, which the cached answer may lack.
        asked = {row.seq: row.asked for row in cached.rows} if cached else {}
        if answers is None or any(asked.get(row.seq) != row.asked for row in new):
            model = heads.load_predictor(context, made.head, history.starts)
            answers = holdout.predict_holdout(model, history.catalog, new, used, context.on_event)
        parts.append(answers)
    if rest := [row for row in rows if row.seq in used.trained]:
        parts += predict_out_of_sample(context, history, rest, _find_ancestor(made, rest))
    return parts


def _find_ancestor(made: HeadProvenance, rows: Sequence[Interaction]) -> HeadProvenance:
    """Find the head's nearest ancestor that was trained on none of the rows."""
    for ancestor in made.ancestors:
        if len(ancestor.used.drop_trained(rows)) == len(rows):
            return ancestor
    return HeadProvenance(HeadRef(run_lookup.build_run_profile(made.lineage[-1])))
