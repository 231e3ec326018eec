"""`eval --predictions`: any model's probabilities, against labels or logged outcomes."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from decisiontool import flips
from decisiontool.data import files, predictions
from decisiontool.data.predictions import Prediction
from decisiontool.errors import InputError
from decisiontool.stats.noise import ENOUGH_ROWS
from decisiontool.stats.outcomes import CLEAN
from decisiontool.stats.scores import SMALLEST_PROBABILITY, Floats, Ints, Logits
from decisiontool.workflows import flipped, naming, results
from decisiontool.workflows import off_policy as estimating
from decisiontool.workflows.answered import Answered
from decisiontool.workflows.catalogue import Catalogue, stored_choice
from decisiontool.workflows.context import Context, caution, optional_log, reading
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.results import Evaluated, EvaluationSubject
from decisiontool.workflows.unseen import Exposure, Replayed
from decisiontool_store.gold import Gold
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
    flip_rate: flips.Given | None = None,
) -> Evaluated:
    """Measure any model from a file of its predictions."""
    given = flips.from_flag(flip_rate)
    if given is not None and not off_policy:
        raise InputError("--flip-rate describes logged outcomes, so it needs --off-policy.")
    with reading(context) as db:
        log = optional_log(db, context.log)
        naming.check_free(db, log, name)
    every = predictions.read(path, context.on_event, columns, encoding, logged=off_policy)
    name = name or ("stdin" if str(path) == files.STREAM else Path(path).name)
    read = {
        number: each
        for number, each in enumerate(every, 1)
        if each.label is not None or (each.outcome is not None and len(each.probabilities) > 1)
    }
    if not read:
        raise InputError(
            f"No row of {files.origin_of(path)} has an outcome and two or more options."
        )
    asked = cache(stored_choice)
    rows = [
        Gold(
            *(each.id or f"{results.ROW_NUMBER}{number}", each.question, ""),
            *(asked(tuple(each.probabilities)), results.NO_STATE, each.label or ""),
        )
        for number, each in read.items()
    ]
    fields = list(map(Catalogue().field, rows))
    probabilities = _probabilities(list(read.values()))
    confidence = probabilities.max(axis=1)
    subject = EvaluationSubject(name, log)
    if not off_policy:
        answered = Answered(rows, fields, _logits(probabilities), probabilities, confidence)
        return results.record(context, answered, subject, "predictions")
    sizes = np.array([len(field.keys) for field in fields])
    logged = list(map(_interaction, read, rows, read.values()))
    replayed = Replayed(logged, fields, _logits(probabilities, sizes), confidence)
    found, pending = (
        _flips(context, replayed, given),
        sum(e.outcome is None for e in every) / len(every),
    )
    return estimating.record(context, replayed, found, subject, Exposure(), pending)


def _probabilities(read: Sequence[Prediction]) -> Floats:
    probabilities = np.zeros((len(read), max(len(each.probabilities) for each in read)))
    for row, each in zip(probabilities, read, strict=True):
        row[: len(each.probabilities)] = list(each.probabilities.values())
    return probabilities


def _logits(probabilities: Floats, sizes: Ints | None = None) -> Logits:
    """Given `sizes`, an offered option's logit stays finite, so that a temperature can lift it."""
    if sizes is not None:
        offered = np.arange(probabilities.shape[1]) < sizes[:, None]
        probabilities = np.maximum(probabilities, SMALLEST_PROBABILITY * offered)
    with np.errstate(divide="ignore"):
        return np.log(probabilities).astype(np.float32)


def _interaction(number: int, row: Gold, each: Prediction) -> Interaction:
    known = {
        **{key: getattr(row, key) for key in ("id", "question", "label", "asked", "state")},
        **{
            k: getattr(each, k) for k in ("action", "propensity", "outcome", "correction", "weight")
        },
        "seq": number,
    }
    return Interaction._make(map(known.get, Interaction._fields))


def _flips(context: Context, replayed: Replayed, given: flips.Given | None) -> Flips:
    """Outcomes from elsewhere may be clicks, which only look flipped. So unasked, it only warns."""
    if given is not None and given != flips.AUTO:
        return Flips.at(given)
    newest = np.arange(len(replayed))[-ENOUGH_ROWS:]
    found = flipped.estimated([replayed.take(newest)])
    if given is None and not found.channel.is_clean:
        caution(
            context,
            "Some outcomes look flipped, or more than one option can succeed. These figures are "
            "of the outcomes as logged. To allow for flips, add --flip-rate auto.",
        )
        return Flips(CLEAN, found.noise)
    return found
