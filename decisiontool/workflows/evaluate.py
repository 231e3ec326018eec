"""`eval`: a head on labelled rows, or any model's predictions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.data import files, option_lists, posing, predictions, sources
from decisiontool.data.columns import spellings
from decisiontool.data.labelled import Example
from decisiontool.errors import InputError, listed, unknown
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.stats.scores import log_softmax
from decisiontool.workflows import heads, naming, results
from decisiontool.workflows.catalogue import Catalogue, Grouped, gold_rows, stored_choice
from decisiontool.workflows.context import Context, caution, find_log, note, optional_log, reading
from decisiontool.workflows.results import Answered, Evaluated
from decisiontool_store import gold, logs, runs
from decisiontool_store.gold import Gold
from decisiontool_store.names import fold
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db

TEST = "test"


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
) -> Evaluated:
    """Measure `head` (default: the newest run) on the log's test split, or on other `data`.

    `profile` says which untrained head `start` is. `output` gets each record's probabilities.
    """
    if data is None and (options is not None or columns or encoding):
        raise InputError("--options, --map and --encoding describe --data, which is missing.")
    writer = None if output is None else files.writer_for(output, None)
    with reading(context) as db:
        log = find_log(db, context) if data is None else optional_log(db, context.log)
        if head is None and (profile or not log or not naming.latest(runs.every(db, log.log_id))):
            head = naming.START
        run = naming.find(db, log, head or naming.LATEST)
        catalogue = Catalogue.of(db, log.log_id if log else None)
        owners = {each.log_id: each.name for each in logs.every(db)}
        rows = _own_split(db, log, split or TEST) if log and data is None else []
    untrained = heads.start_profile(context, log, run, profile)
    if data is not None:
        dataset = sources.load(str(data), context.on_event, columns, encoding)
        split, examples = _posed(context, dataset, split, options, catalogue)
        rows = gold_rows(examples)
    split = split or TEST

    from decisiontool.learning.inference import predict

    model = heads.load_or_start(context, run, untrained)
    grouped = heads.readable(model, catalogue.group(rows))
    rows = grouped.rows
    note(context, f"Evaluating {run.name if run else naming.START} on {split}: {len(rows):,} rows.")
    if run is not None:
        _warn_if_seen(context, run, rows)
    logits = predict(model, grouped.records)
    if untrained is not None and log is not None:
        run = heads.start_run(context, log, untrained)
    name = naming.START if run is None else run.name
    if run is not None and log is not None and run.log_id != log.log_id:
        name = f"{owners[run.log_id]}/{name}"
    probabilities = np.exp(log_softmax(logits))
    confidence = model.confidence(probabilities.max(axis=1))
    answered = Answered(grouped.rows, grouped.fields, logits, probabilities, confidence)
    if writer is not None and output is not None:
        header = ("id", "question", "probabilities", "label")
        files.write_rows(output, writer, header, _as_predictions(grouped, answered))
    return results.record(context, answered, log, run, name, split)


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


def _own_split(db: Db, log: logs.Log, split: str) -> list[Gold]:
    known = gold.splits(db, log.log_id)
    if not known:
        raise InputError(f"The log {log.name} has no labelled split. Name labels with --data FILE.")
    if split not in known:
        raise unknown("split", split, known, "Name one with --split.")
    return gold.read(db, log.log_id, split)


def _posed(
    context: Context,
    dataset: sources.Dataset,
    split: str | None,
    options: int | str | None,
    catalogue: Catalogue,
) -> tuple[str, list[Example]]:
    """A name for the rows, and the rows with their options."""
    if split is None:
        split = TEST if len(dataset.splits) > 1 else next(iter(dataset.splits))
    if split not in dataset.splits:
        raise unknown("split", split, dataset.splits, "Name one with --split.")
    if isinstance(options, str) and "," in options:
        offered, count = _listed_options(options, dataset), None
    else:
        count = posing.option_count(options, dataset)
        offered = _with_log_options(context, dataset, split, catalogue.names(DEFAULT_QUESTION))
    chosen = spellings([*offered, *dataset.labels], catalogue.names(DEFAULT_QUESTION))
    labels = sorted({chosen[fold(name)] for name in offered})
    examples = sources.respelled(dataset.splits[split], chosen)
    if len(labels) < 2 and not all(example.options for example in examples):
        raise InputError(f"{dataset.name} has only one label. List the options: --options a,b,c.")
    name = dataset.name if split == sources.WHOLE_FILE else f"{dataset.name}:{split}"
    return name, posing.offer(examples, labels, count, posing.split_seed(split))


def _listed_options(options: str, dataset: sources.Dataset) -> Sequence[str]:
    names = list(option_lists.read(options))
    if missing := [label for label in dataset.labels if fold(label) not in map(fold, names)]:
        raise InputError(f"--options lacks labels that {dataset.name} has: {listed(missing, 10)}.")
    return names


def _with_log_options(
    context: Context, dataset: sources.Dataset, split: str, of_log: Sequence[str]
) -> Sequence[str]:
    """A file that happens to hold three of forty queues must still be asked about all forty."""
    own, known = {fold(label) for label in dataset.labels}, set(map(fold, of_log))
    posed = all(example.options for example in dataset.splits[split])
    if posed or split != sources.WHOLE_FILE or 2 * len(own & known) < len(own):
        return dataset.labels
    if known - own:
        note(context, f"Offering the log's {len(known):,} options, not only the file's labels.")
    return [*dataset.labels, *of_log]


def _warn_if_seen(context: Context, run: Run, rows: Sequence[Gold]) -> None:
    with reading(context) as db:
        seen = runs.states_seen(db, run.run_id, [row.state for row in rows])
    if seen:
        caution(
            context,
            f"{run.name} was made with {seen:,} of these states, so the figures will flatter it.",
        )


def _as_predictions(grouped: Grouped[Gold], answered: Answered) -> Iterator[dict[str, Any]]:
    for row, field, each in zip(grouped.rows, answered.fields, answered.probabilities, strict=True):
        names = [option.name for option in field.options]
        yield {
            "id": row.id,
            "question": f"{row.question}/{row.label}" if row.label else row.question,
            "probabilities": dict(zip(names, each.tolist(), strict=False)),
            "label": names[field.keys.index(row.answer)],
        }
