"""`eval`: a head on labelled rows, or on the log's outcomes where there are none."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from decisiontool import flips, profiles, registry
from decisiontool.data import files
from decisiontool.data.converting import OUT_OF_SCOPE
from decisiontool.data.manifest import NOT_SAMPLED
from decisiontool.errors import InputError, listed
from decisiontool.profiles import Profile
from decisiontool.stats.scores import chances, shares
from decisiontool.workflows import (
    breakdowns,
    heads,
    naming,
    results,
    scoping,
    splits,
    trials,
    unseen,
)
from decisiontool.workflows import off_policy as estimating
from decisiontool.workflows.answered import Answered
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, find_log, note, optional_log, reading
from decisiontool.workflows.labels import Labels
from decisiontool.workflows.results import Detailed, Evaluated
from decisiontool.workflows.scoping import When, Where
from decisiontool.workflows.scored import question_name
from decisiontool.workflows.splits import Labelled
from decisiontool_store import counts, evaluations, gold, logs, runs
from decisiontool_store.evaluations import Evaluation
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db

_BY_DESIGN = (NOT_SAMPLED, OUT_OF_SCOPE)


@dataclass(frozen=True)
class Measured(Detailed):
    """One of our own heads, on labels."""

    calibration_status: str
    filtered: dict[str, int]
    """By reason, the split's records that no figure covers."""
    filtered_share: float
    notes: list[str]
    media: trials.MediaCheck | None = None
    order_sensitivity: trials.OrderSensitivity | None = None
    speed: trials.Speed | None = None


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
    full: bool = False,
    off_policy: bool = False,
    flip_rate: flips.Given | None = None,
    since: When = None,
    until: When = None,
    where: Where = None,
    by: str | Sequence[str] = (),
) -> Evaluated:
    """Measure `head` (default: the newest run) on the log's test split, or on other `data`.

    `profile` says which untrained head `start` is. `output` gets each record's probabilities.
    `sample` keeps that many records, always the same ones. With `last`, the run's last checkpoint
    answers in place of the selected one. With `full`, it is also timed, and asked again with its
    options shuffled.

    With `off_policy`, or where there are no labels, the result is an `Estimated`, from the logged
    outcomes that the head wasn't trained on. `flip_rate` is theirs, and `since`, `until` and
    `where` choose among them. `by` breaks the result down by fields of `meta`.
    """
    given, asked = flips.from_flag(flip_rate), scoping.parse(since, until, where)
    by = [by] if isinstance(by, str) else by
    for_labels = {"--data": data, "--split": split, "--output": output, "--sample": sample}
    used = [flag for flag, value in for_labels.items() if value is not None]
    used += ["--last"] * last + ["--full"] * full
    if used:
        scoping.refuse(asked, listed(used))
    if used and (off_policy or given is not None):
        flag = "--off-policy" if off_policy else "--flip-rate"
        raise InputError(
            f"{flag} is for logged outcomes, and can't be combined with {listed(used)}."
        )
    if data is None and (options is not None or columns or encoding):
        raise InputError("--options, --map and --encoding describe --data, which is missing.")
    writer = None if output is None else files.writer_for(output, None)
    with reading(context) as db:
        log = find_log(db, context) if data is None else optional_log(db, context.log)
        run = naming.find(db, log, head or (naming.START if profile else naming.default(db, log)))
        taught = run if run or log is None else _taught_by_labels(db, log)
        unlabelled = log is not None and not gold.splits(db, log.log_id) and not Labels.of(taught)
    untrained = heads.start_profile(context, log, run, profile)
    if log is not None and (off_policy or asked or (unlabelled and not used)):
        judged = run or untrained
        assert judged is not None
        with reading(context) as db:
            for key in by:
                scoping.check_key(db, log, key)
        history = unseen.history(context, log, run, asked)
        whole = asked is None or not (asked.until or asked.where)
        found = estimating.of_head(context, history, judged, given, by, keep=whole)
        if (start := _reference(run)) is None:
            return found
        theirs = estimating.of_head(context, history, start, given, by, keep=whole)
        return replace(found, reference=theirs)
    if given is not None:
        raise InputError("--flip-rate describes logged outcomes, so it needs --off-policy.")
    step = heads.last_step(context, run) if last else None
    rows = splits.named(context, log, taught, data, split, options, columns, encoding)
    rows = rows.sample(sample)
    for key in (key for key in by if key not in ("source", "language", "type", "options")):
        if set(breakdowns.values_of(rows.rows, key)) == {breakdowns.UNKNOWN}:
            raise InputError(
                f"No row of {rows.name} has {key!r}. Name its column: --map meta={key}."
            )
    answered, evaluated = measure(context, log, run or untrained, rows, step, full=full, by=by)
    if (start := _reference(run)) is not None:
        evaluated = replace(evaluated, reference=measure(context, log, start, rows, by=by)[1])
    if writer is not None and output is not None:
        header = ("id", "question", "probabilities", "label")
        files.write_rows(output, writer, header, _as_predictions(answered))
    return evaluated


def _taught_by_labels(db: Db, log: logs.Log) -> Run | None:
    """Where a log has no outcomes, the untrained head is judged on what its runs are."""
    totals = counts.totals(db, log.log_id)
    return None if totals.right or totals.wrong else naming.latest(runs.every(db, log.log_id))


def _reference(run: Run | None) -> Profile | None:
    if run is None or run.kind == naming.START:
        return None
    profile = profiles.build(run.profile, f"run {run.name}", run.settings, {})
    return profile if registry.load("head", profile.head_type).has_reference else None


def measure(
    context: Context,
    log: logs.Log | None,
    head: Run | Profile | None,
    split: Labelled,
    step: int | None = None,
    *,
    full: bool = False,
    by: Sequence[str] = (),
) -> tuple[Answered, Measured]:
    """Have a run, or a profile's untrained head, answer these rows, and store the results."""
    from decisiontool.learning.inference import answer, separate_fields

    run, untrained = (head, None) if isinstance(head, Run) else (None, head)
    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id if log else None)
    model = heads.load_or_start(context, head, step, log=log)
    grouped = heads.readable(model, every := catalogue.group(split.rows))
    name = run.name if run else naming.START
    note(context, f"Evaluating {name} on {split.name}: {len(grouped.rows):,} rows.")
    if run is not None:
        heads.warn_if_seen(context, run, [row.state for row in grouped.rows], split.name)
    logits, defer = answer(model, grouped.records)
    if untrained is not None and log is not None:
        run = heads.start_run(context, log, untrained)
    if run is not None:
        name = heads.name_in(context, log, run)
    if run is not None and step not in (None, run.selected_step):
        name += naming.LAST
    separate = separate_fields(model, fields := grouped.fields)
    probabilities = chances(logits, separate)
    confidence = model.confidence(probabilities.max(axis=1))
    answered = Answered(grouped.rows, fields, logits, probabilities, confidence, defer, separate)
    stored = results.record(context, answered, log, run, name, split.name, step, split.rows, by)
    filtered = Counter({k: count for k, count in split.excluded.items() if k not in _BY_DESIGN})
    # A source's filters came before any sampling, and the head's own after it.
    offered = len(every.records) / split.share + split.excluded.get(NOT_SAMPLED, 0)
    kept = offered / (offered + filtered.total()) * len(grouped.records) / len(every.records)
    filtered += Counter({"too long for the head": len(every.records) - len(grouped.records)})
    measured = Measured(
        **vars(stored),
        calibration_status=model.calibration_status,
        filtered=dict(filtered),
        filtered_share=1 - kept,
        notes=list(split.notes),
        media=trials.media_check(model, grouped, answered),
    )
    if not full:
        return answered, measured
    note(context, "Shuffling its options, and timing it with an empty cache.")
    load = partial(heads.load_or_start, context, head, step, log=log)
    return answered, replace(
        measured,
        order_sensitivity=trials.order_sensitivity(model, grouped, answered),
        speed=trials.speed(load, heads.resources(context), grouped.records),
    )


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


def evaluate_all(
    context: Context,
    /,
    *,
    split: str | None = None,
    off_policy: bool = False,
    flip_rate: flips.Given | None = None,
    since: When = None,
    until: When = None,
    where: Where = None,
) -> list[Evaluated]:
    """Measure the untrained head and every run of the log, as `evaluate` would."""
    with reading(context) as db:
        every = runs.every(db, find_log(db, context).log_id)
    names = [naming.START, *(run.run_id for run in every if run.kind != naming.START)]
    rows: dict[str, Any] = {"since": since, "until": until, "where": where, "split": split}
    return [
        evaluate(context, name, off_policy=off_policy, flip_rate=flip_rate, **rows)
        for name in names
    ]


def _as_predictions(answered: Answered) -> Iterator[dict[str, Any]]:
    for row, field, each in zip(
        answered.rows, answered.fields, shares(answered.probabilities), strict=True
    ):
        names = [option.name for option in field.options]
        yield {
            "id": row.id,
            "question": question_name(row.question, row.label),
            "probabilities": dict(zip(names, each.tolist(), strict=False)),
            "label": names[field.keys.index(row.answer)],
        }
