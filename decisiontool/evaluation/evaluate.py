"""`eval`: a head on labelled rows, or on the log's outcomes where there are none."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from decisiontool import flip_spec, registry
from decisiontool.context import Context, begin_read, find_log, find_optional_log, note
from decisiontool.data import files
from decisiontool.data.datasets.conversion import OUT_OF_SCOPE
from decisiontool.data.datasets.manifests import NOT_SAMPLED
from decisiontool.errors import InputError, join_names
from decisiontool.evaluation.labelled import breakdowns, results, robustness
from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.evaluation.labelled.results import (
    DetailedEvaluation,
    EvaluationResult,
    EvaluationSubject,
)
from decisiontool.evaluation.off_policy import estimation, holdout
from decisiontool.evaluation.prediction_records import format_question_name
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import NO_DATASET, DatasetSpec, LabelSource
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs import filters
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.stats.scores import normalize_probabilities
from decisiontool_store import counts, gold, logs
from decisiontool_store.sql import Db
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run, RunKind

_BY_DESIGN = (NOT_SAMPLED, OUT_OF_SCOPE)


@dataclass(frozen=True)
class LabelledEvaluation(DetailedEvaluation):
    """One of our own heads, on labels."""

    calibration_status: str
    filtered: dict[str, int]
    """By reason, the split's records that no figure covers."""
    filtered_share: float
    notes: list[str]
    media: robustness.MediaCheck | None = None
    order_sensitivity: robustness.OrderSensitivity | None = None
    speed: robustness.SpeedResult | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig:
    """The arguments of `Workspace.evaluate`, which describes each of them."""

    head: str | None = None
    profile: str | None = None
    by: Sequence[str] = ()

    # For labelled rows.
    data: DatasetSpec = NO_DATASET
    output: str | Path | None = None
    last: bool = False
    full: bool = False

    # For logged outcomes.
    off_policy: bool = False
    flip_rate: flip_spec.FlipSpec | None = None
    rows: RowFilter = ALL_ROWS

    @property
    def labelled_flags(self) -> list[str]:
        """The flags in use that apply only to labelled rows."""
        in_use = {
            "--data": self.data.source is not None,
            "--split": self.data.split is not None,
            "--output": self.output is not None,
            "--sample": self.data.sample is not None,
            "--last": self.last,
            "--full": self.full,
        }
        return [flag for flag, used in in_use.items() if used]

    def check(self) -> None:
        """Refuse invalid values, and flags for labelled rows mixed with flags for outcomes."""
        flip_rate, scope = flip_spec.parse_flip_flag(self.flip_rate), self.rows.scope
        if used := self.labelled_flags:
            filters.reject_filter(scope, join_names(used))
        if used and (self.off_policy or flip_rate is not None):
            flag = "--off-policy" if self.off_policy else "--flip-rate"
            raise InputError(
                f"{flag} is for logged outcomes, and can't be combined with {join_names(used)}."
            )
        if self.data.lacks_source:
            raise InputError("--options, --map and --encoding describe --data, which is missing.")
        if self.output is not None:
            files.find_writer(self.output, None)


def evaluate(context: Context, config: EvaluateConfig) -> EvaluationResult:
    """Measure a head on labelled rows, or estimate its accuracy from logged outcomes."""
    config.check()
    with begin_read(context) as db:
        log = (
            find_log(db, context)
            if config.data.source is None
            else find_optional_log(db, context.log)
        )
        run = run_lookup.find_run_or_default(db, log, config.head, config.profile)
        taught = run if run or log is None else _taught_by_labels(db, log)
        unlabelled = (
            log is not None
            and not gold.count_by_split(db, log.log_id)
            and not LabelSource.from_run(taught)
        )
    head = heads.resolve_head(context, log, run, config.profile)
    wants_outcomes = config.off_policy or config.rows.scope is not None
    if log is not None and (wants_outcomes or (unlabelled and not config.labelled_flags)):
        return _evaluate_off_policy(context, log, head, config)
    return _evaluate_labelled(context, log, head, taught, config)


def _evaluate_off_policy(
    context: Context, log: logs.Log, head: HeadRef, config: EvaluateConfig
) -> estimation.OffPolicyEvaluation:
    run = head.run
    flip_rate, scope, by = flip_spec.parse_flip_flag(config.flip_rate), config.rows.scope, config.by
    with begin_read(context) as db:
        for key in by:
            filters.check_key(db, log, key)
    history = holdout.load_history(context, log, run, scope)
    whole = scope is None or not (scope.until or scope.where)
    found = estimation.estimate_head(context, history, head, flip_rate, by, keep=whole)
    if (start := _reference(run)) is None:
        return found
    reference = estimation.estimate_head(context, history, start, flip_rate, by, keep=whole)
    return replace(found, reference=reference)


def _evaluate_labelled(
    context: Context,
    log: logs.Log | None,
    head: HeadRef,
    taught: Run | None,
    config: EvaluateConfig,
) -> LabelledEvaluation:
    """`taught` is the run whose labels are used if neither `config` nor the log has any."""
    if config.flip_rate is not None:
        raise InputError("--flip-rate describes logged outcomes, so it needs --off-policy.")
    run, by = head.run, config.by
    step = heads.require_last_step(context, run) if config.last else None
    rows = labelled_splits.resolve_split(context, log, taught, config.data)
    for key in (key for key in by if key not in ("source", "language", "type", "options")):
        if set(breakdowns.get_group_values(rows.rows, key)) == {breakdowns.UNKNOWN}:
            raise InputError(
                f"No row of {rows.name} has {key!r}. Name its column: --map meta={key}."
            )
    answered, evaluated = evaluate_labelled(context, log, head, rows, step, full=config.full, by=by)
    if (start := _reference(run)) is not None:
        evaluated = replace(
            evaluated, reference=evaluate_labelled(context, log, start, rows, by=by)[1]
        )
    if config.output is not None:
        writer = files.find_writer(config.output, None)
        header = ("id", "question", "probabilities", "label")
        files.write_rows(config.output, writer, header, _as_predictions(answered))
    return evaluated


def _taught_by_labels(db: Db, log: logs.Log) -> Run | None:
    """Where a log has no outcomes, the untrained head is judged on what its runs are."""
    totals = counts.count_totals(db, log.log_id)
    return (
        None
        if totals.right or totals.wrong
        else run_lookup.latest_run(runs.list_all(db, log.log_id))
    )


def _reference(run: Run | None) -> HeadRef | None:
    if run is None or run.kind == RunKind.START:
        return None
    profile = run_lookup.build_run_profile(run)
    return HeadRef(profile) if registry.load("head", profile.head_type).has_reference else None


def evaluate_labelled(
    context: Context,
    log: logs.Log | None,
    head: HeadRef,
    split: LabelledSplit,
    step: int | None = None,
    *,
    full: bool = False,
    by: Sequence[str] = (),
) -> tuple[LabelledPredictions, LabelledEvaluation]:
    """Have a run, or a profile's untrained head, answer these rows, and store the results."""
    run = head.run
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id if log else None)
        qualified = run and run_lookup.qualify_run_name(db, log, run)
    model = heads.load_predictor(context, head, log, step)
    grouped = heads.drop_overlong_records(model, every := catalogue.group_rows(split.rows))
    name = run.name if run else run_lookup.START
    note(context, f"Evaluating {name} on {split.name}: {len(grouped.rows):,} rows.")
    if run is not None:
        heads.warn_if_seen(context, run, [row.state for row in grouped.rows], split.name)
    answered = LabelledPredictions.attach(grouped.rows, model.predict(grouped.records))
    if log is not None:
        run = heads.ensure_run(context, log, head)
    name = qualified or (run.name if run else name)
    if run is not None and step not in (None, run.selected_step):
        name += run_lookup.LAST_SUFFIX
    subject = EvaluationSubject(name, log, run, step)
    stored = results.score_and_store(context, answered, subject, split.name, split.rows, by)
    filtered = Counter({k: count for k, count in split.excluded.items() if k not in _BY_DESIGN})
    # A source's filters came before any sampling, and the head's own after it.
    offered = len(every.records) / split.share + split.excluded.get(NOT_SAMPLED, 0)
    kept = offered / (offered + filtered.total()) * len(grouped.records) / len(every.records)
    filtered += Counter({"too long for the head": len(every.records) - len(grouped.records)})
    measured = LabelledEvaluation(
        **vars(stored),
        calibration_status=model.calibration_status,
        filtered=dict(filtered),
        filtered_share=1 - kept,
        notes=list(split.notes),
        media=robustness.check_media(model, grouped, answered),
    )
    if not full:
        return answered, measured
    note(context, "Shuffling its options, and timing it with an empty cache.")
    load = partial(heads.load_predictor, context, head, log, step)
    return answered, replace(
        measured,
        order_sensitivity=robustness.measure_order_sensitivity(model, grouped, answered),
        speed=robustness.measure_speed(load, heads.make_resources(context), grouped.records),
    )


def get_or_evaluate(
    context: Context, log: logs.Log, run: Run, split: LabelledSplit, *, last: bool = False
) -> Evaluation:
    """The run's stored evaluation on these rows, made now if there is none."""

    def stored() -> Evaluation | None:
        with begin_read(context) as db:
            return results.find_newest(
                evaluations.list_all(db, log.log_id), run, split.sha256, last=last
            )

    if (found := stored()) is None:
        step = heads.require_last_step(context, run) if last else None
        evaluate_labelled(context, log, HeadRef(run), split, step)
        found = stored()
    assert found is not None
    return found


def evaluate_all(context: Context, config: EvaluateConfig) -> list[EvaluationResult]:
    """Measure the untrained head and every run of the log, as `evaluate` would."""
    with begin_read(context) as db:
        every = runs.list_all(db, find_log(db, context).log_id)
    names = [run_lookup.START, *(run.run_id for run in every if run.kind != RunKind.START)]
    return [evaluate(context, replace(config, head=name)) for name in names]


def _as_predictions(answered: LabelledPredictions) -> Iterator[dict[str, Any]]:
    for row, field, each in zip(
        answered.rows, answered.fields, normalize_probabilities(answered.probabilities), strict=True
    ):
        names = [option.name for option in field.options]
        yield {
            "id": row.id,
            "question": format_question_name(row.question, row.label),
            "probabilities": dict(zip(names, each.tolist(), strict=False)),
            "label": names[field.keys.index(row.answer)],
        }
