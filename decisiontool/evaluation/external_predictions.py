"""`eval --predictions`: any model's probabilities, against labels or logged outcomes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, caution, find_optional_log
from decisiontool.data import files
from decisiontool.data.logfiles import prediction_files
from decisiontool.data.logfiles.prediction_files import ExternalPrediction
from decisiontool.errors import InputError
from decisiontool.evaluation.labelled import results
from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.evaluation.labelled.results import EvaluationResult, EvaluationSubject
from decisiontool.evaluation.off_policy import estimation, label_noise
from decisiontool.evaluation.off_policy.holdout import HoldoutPredictions, RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.learning.predictions import Predictions, pad_rows
from decisiontool.logs.option_catalog import OptionCatalog, make_stored_choice
from decisiontool.runs import run_lookup
from decisiontool.stats.flip_estimation import MAX_ESTIMATION_ROWS
from decisiontool.stats.outcome_likelihood import NO_FLIPS
from decisiontool.stats.scores import MIN_PROBABILITY, Floats, Ints, Logits
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction


def evaluate_predictions(
    context: Context,
    /,
    path: str | Path,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    off_policy: bool = False,
    flip_rate: flip_spec.FlipSpec | None = None,
) -> EvaluationResult:
    """Measure any model from a file of its predictions."""
    given = flip_spec.parse_flip_flag(flip_rate)
    if given is not None and not off_policy:
        raise InputError("--flip-rate describes logged outcomes, so it needs --off-policy.")
    with begin_read(context) as db:
        log = find_optional_log(db, context.log)
        run_lookup.check_name_available(db, log, name)
    every = prediction_files.read_predictions(
        path, context.on_event, columns, encoding, logged=off_policy
    )
    name = name or ("stdin" if str(path) == files.STDIO_PATH else Path(path).name)
    read = {
        number: each
        for number, each in enumerate(every, 1)
        if each.label is not None or (each.outcome is not None and len(each.probabilities) > 1)
    }
    if not read:
        raise InputError(
            f"No row of {files.describe_path(path)} has an outcome and two or more options."
        )
    asked = cache(make_stored_choice)
    rows = [
        GoldLabel(
            *(each.id or f"{results.ROW_ID_PREFIX}{number}", each.question, ""),
            *(asked(tuple(each.probabilities)), results.NO_STATE, each.label or ""),
        )
        for number, each in read.items()
    ]
    fields = list(map(OptionCatalog().build_field, rows))
    probabilities = pad_rows([list(each.probabilities.values()) for each in read.values()])
    confidence = probabilities.max(axis=1)
    subject = EvaluationSubject(name, log)
    if not off_policy:
        derived = Predictions.from_logits(fields, _logits(probabilities))
        # The file's own numbers are scored, since float32 logits would round them.
        exact = replace(derived, probabilities=probabilities, confidence=confidence)
        answered = LabelledPredictions.attach(rows, exact)
        return results.score_and_store(context, answered, subject, "predictions")
    sizes = np.array([len(field.keys) for field in fields])
    logged = list(map(_interaction, read, rows, read.values()))
    derived = Predictions.from_logits(fields, _logits(probabilities, sizes))
    replayed = HoldoutPredictions.attach(logged, replace(derived, confidence=confidence))
    found = _flips(context, replayed, given)
    pending = sum(e.outcome is None for e in every) / len(every)
    return estimation.estimate_and_store(context, replayed, found, subject, RowsUsed(), pending)


def _logits(probabilities: Floats, sizes: Ints | None = None) -> Logits:
    """Given `sizes`, an offered option's logit stays finite, so that a temperature can lift it."""
    if sizes is not None:
        offered = np.arange(probabilities.shape[1]) < sizes[:, None]
        probabilities = np.maximum(probabilities, MIN_PROBABILITY * offered)
    with np.errstate(divide="ignore"):
        return np.log(probabilities).astype(np.float32)


def _interaction(number: int, row: GoldLabel, each: ExternalPrediction) -> Interaction:
    known = {
        **{key: getattr(row, key) for key in ("id", "question", "label", "asked", "state")},
        **{
            k: getattr(each, k) for k in ("action", "propensity", "outcome", "correction", "weight")
        },
        "seq": number,
    }
    return Interaction._make(map(known.get, Interaction._fields))


def _flips(
    context: Context, replayed: HoldoutPredictions, given: flip_spec.FlipSpec | None
) -> NoiseModel:
    """Outcomes from elsewhere may be clicks, which only look flipped. So unasked, it only warns."""
    if given is not None and given != flip_spec.AUTO:
        return NoiseModel.from_rates(given)
    newest = np.arange(len(replayed))[-MAX_ESTIMATION_ROWS:]
    found = label_noise.estimate_noise_model([replayed.take(newest)])
    if given is None and not found.channel.is_clean:
        caution(
            context,
            "Some outcomes look flipped, or more than one option can succeed. These figures are "
            "of the outcomes as logged. To allow for flips, add --flip-rate auto.",
            "possible_label_noise",
        )
        return NoiseModel(NO_FLIPS, found.noise)
    return found
