"""The rates at which a log's outcomes are flipped: as given, or as its own rows suggest."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read
from decisiontool.evaluation.off_policy import holdout
from decisiontool.evaluation.off_policy.holdout import HoldoutPredictions, OutcomeHistory, RowsUsed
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
    """The estimate, where the rates weren't given."""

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


def resolve_noise_model(
    context: Context,
    given: flip_spec.FlipSpec,
    history: OutcomeHistory,
    head: HeadRef,
    own: HoldoutPredictions | None = None,
) -> NoiseModel:
    """`own` is the head's answers to rows that it didn't train on, if they are at hand."""
    if given != flip_spec.AUTO:
        return NoiseModel.from_rates(given)
    rows = [row for row in history.rows if (row.propensity or 1) < 1][
        -flip_estimation.MAX_ESTIMATION_ROWS :
    ]
    found = estimate_noise_model(predict_out_of_sample(context, history, rows, head, own))
    if found.channel.is_clean and head.run:
        return _found_in_training(context, head.run, rows) or found
    return found


def _found_in_training(
    context: Context, run: Run, rows: Sequence[Interaction]
) -> NoiseModel | None:
    """The flips that a stack's training detected, if these are mostly the rows that showed them.

    A second estimate can miss them, and would then treat a denoised head as overconfident.
    """
    with begin_read(context) as db:
        stored = run_lookup.get_uncorrected_run(db, run).info.noise
        if not stored or not stored["detected"]:
            return None
        folds = RowsUsed.read(db, run).folds
    if 2 * sum(row.seq in folds for row in rows) <= len(rows):
        return None
    found = TypeAdapter(FlipRateEstimate).validate_python(stored)
    return NoiseModel(found.flip_rates, found)


def estimate_noise_model(heard: Sequence[HoldoutPredictions]) -> NoiseModel:
    if any(each.separate is not None for each in heard):
        return NoiseModel(
            NO_FLIPS
        )  # Where any option may fail by luck, a flip can't be told from that.
    found = flip_estimation.estimate_flip_rates([each.noise_input for each in heard if len(each)])
    return NoiseModel(found.flip_rates if found else NO_FLIPS, found)


def predict_out_of_sample(
    context: Context,
    history: OutcomeHistory,
    rows: Sequence[Interaction],
    head: HeadRef,
    own: HoldoutPredictions | None = None,
) -> list[HoldoutPredictions]:
    """The head answers the rows that it didn't train on, and its forebear the rest."""
    run, heard = head.run, []
    with begin_read(context) as db:
        exposure = RowsUsed.read(db, run)
    if new := exposure.drop_trained(rows):
        seqs = {row.seq for row in new}
        if own is None or not seqs <= {row.seq for row in own.rows}:
            model = heads.load_predictor(context, head, history.log)
            own = holdout.predict_holdout(model, history.catalogue, new, exposure)
        heard.append(own.select_seqs(seqs))
    if run is not None and (rest := [row for row in rows if row.seq in exposure.trained]):
        heard += predict_out_of_sample(context, history, rest, _forebear(context, run, rest))
    return heard


def _forebear(context: Context, run: Run, rows: Sequence[Interaction]) -> HeadRef:
    """The nearest head in the run's line that trained on none of the rows."""
    with begin_read(context) as db:
        lineage = run_lookup.get_lineage(db, run)
        for ancestor in lineage[1:]:
            if len(RowsUsed.read(db, ancestor).drop_trained(rows)) == len(rows):
                return HeadRef(ancestor)
    return HeadRef(run_lookup.build_run_profile(lineage[-1]))
