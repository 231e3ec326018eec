"""`eval`: a head on labelled rows, or any model's predictions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.data import files, predictions
from decisiontool.errors import InputError
from decisiontool.profiles import Profile
from decisiontool.stats.scores import log_softmax
from decisiontool.workflows import heads, labels, naming, results, splits
from decisiontool.workflows.catalogue import (
    Catalogue,
    stored_choice,
)
from decisiontool.workflows.context import Context, caution, find_log, note, optional_log, reading
from decisiontool.workflows.results import Answered, Evaluated
from decisiontool.workflows.splits import Labelled
from decisiontool_store import evaluations, logs, runs
from decisiontool_store.evaluations import Evaluation
from decisiontool_store.gold import Gold
from decisiontool_store.runs import Run


def evaluate(
    context: Context,
    /,
    head: str | None = None,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    options: int | str | None = None,
    profile: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    output: str | Path | None = None,
    sample: int | None = None,
    last: bool = False,
) -> Evaluated:
    """Measure `head` (default: the newest run) on the log's test split, or on other `data`.

    `profile` says which untrained head `start` is. `output` gets each record's probabilities.
    `sample` keeps that many records, always the same ones. With `last`, the run's last checkpoint
    answers in place of the selected one.
    """
    if data is None and (options is not None or columns or encoding):
        raise InputError("--options, --map and --encoding describe --data, which is missing.")
    writer = None if output is None else files.writer_for(output, None)
    with reading(context) as db:
        log = find_log(db, context) if data is None else optional_log(db, context.log)
        run = naming.find(db, log, head or (naming.START if profile else naming.default(db, log)))
        catalogue = Catalogue.of(db, log.log_id if log else None)
    untrained = heads.start_profile(context, log, run, profile)
    step = heads.last_step(context, run) if last else None
    if data is not None:
        dataset = labels.dataset(context, data, columns, encoding)
        rows = splits.of_dataset(context, dataset, split, options, catalogue)
    else:
        assert log is not None
        rows = splits.own(context, log, run, split)
    answered, evaluated = measure(context, log, run or untrained, rows.sample(sample), step)
    if writer is not None and output is not None:
        header = ("id", "question", "probabilities", "label")
        files.write_rows(output, writer, header, _as_predictions(answered))
    return evaluated


def measure(
    context: Context,
    log: logs.Log | None,
    head: Run | Profile | None,
    split: Labelled,
    step: int | None = None,
) -> tuple[Answered, Evaluated]:
    """Have a run, or a profile's untrained head, answer these rows, and store the results."""
    from decisiontool.learning.inference import predict

    run, untrained = (head, None) if isinstance(head, Run) else (None, head)
    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id if log else None)
        owners = {each.log_id: each.name for each in logs.every(db)}
    model = heads.load_or_start(context, run, untrained, step)
    grouped = heads.readable(model, catalogue.group(split.rows))
    name = run.name if run else naming.START
    note(context, f"Evaluating {name} on {split.name}: {len(grouped.rows):,} rows.")
    if run is not None:
        warn_if_seen(context, run, grouped.rows, split.name)
    logits = predict(model, grouped.records)
    if untrained is not None and log is not None:
        run = heads.start_run(context, log, untrained)
        name = run.name
    if run is not None and log is not None and run.log_id != log.log_id:
        name = f"{owners[run.log_id]}/{name}"
    if run is not None and step not in (None, run.selected_step):
        name += naming.LAST
    probabilities = np.exp(log_softmax(logits))
    confidence = model.confidence(probabilities.max(axis=1))
    answered = Answered(grouped.rows, grouped.fields, logits, probabilities, confidence)
    return answered, results.record(context, answered, log, run, name, split.name, step, split.rows)


def evaluation_for(
    context: Context, log: logs.Log, run: Run, split: Labelled, *, last: bool = False
) -> Evaluation:
    """The run's stored evaluation on these rows, made now if there is none."""

    def stored() -> Evaluation | None:
        with reading(context) as db:
            return results.newest(evaluations.every(db, log.log_id), run, split.sha256, last=last)

    if (found := stored()) is None:
        measure(context, log, run, split, heads.last_step(context, run) if last else None)
        found = stored()
    assert found is not None
    return found


def evaluate_all(context: Context, /, *, split: str | None = None) -> list[Evaluated]:
    """Measure the untrained head and every run of the log on one of its splits."""
    with reading(context) as db:
        every = runs.every(db, find_log(db, context).log_id)
    names = [naming.START, *(run.run_id for run in every if run.kind != naming.START)]
    return [evaluate(context, name, split=split) for name in names]


def evaluate_predictions(
    context: Context,
    /,
    path: str | Path,
    *,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Evaluated:
    """Measure any model from rows like `{"probabilities": {"a": 0.7, "b": 0.3}, "label": "a"}`."""
    with reading(context) as db:
        log = optional_log(db, context.log)
        naming.check_free(db, log, name)
    read = predictions.read(path, context.on_event, columns, encoding)
    asked = cache(stored_choice)
    rows = [
        Gold(
            *(each.id or f"{results.ROW_NUMBER}{number}", each.question, ""),
            *(asked(tuple(each.probabilities)), results.NO_STATE, each.label),
        )
        for number, each in enumerate(read, 1)
    ]
    probabilities = np.zeros((len(read), max(len(each.probabilities) for each in read)))
    for row, each in zip(probabilities, read, strict=True):
        row[: len(each.probabilities)] = list(each.probabilities.values())
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities).astype(np.float32)
    fields = list(map(Catalogue().field, rows))
    answered = Answered(rows, fields, logits, probabilities, probabilities.max(axis=1))
    name = name or ("stdin" if str(path) == files.STREAM else Path(path).name)
    return results.record(context, answered, log, None, name, "predictions")


def warn_if_seen(context: Context, run: Run, rows: Sequence[Gold], split: str) -> None:
    with reading(context) as db:
        seen = runs.states_seen(db, run.run_id, [row.state for row in rows])
    if seen:
        caution(
            context,
            f"The head was made with {seen:,} of these states, so {split} will flatter it.",
        )


def _as_predictions(answered: Answered) -> Iterator[dict[str, Any]]:
    for row, field, each in zip(
        answered.rows, answered.fields, answered.probabilities, strict=True
    ):
        names = [option.name for option in field.options]
        yield {
            "id": row.id,
            "question": f"{row.question}/{row.label}" if row.label else row.question,
            "probabilities": dict(zip(names, each.tolist(), strict=False)),
            "label": names[field.keys.index(row.answer)],
        }
