"""Evaluates a head on labelled rows, or on its log's outcomes if there are no labels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from decisiontool import flip_spec, registry
from decisiontool.context import Context, find_log, find_optional_log
from decisiontool.data import files
from decisiontool.data.datasets import locations
from decisiontool.data.datasets.conversion import OUT_OF_SCOPE
from decisiontool.data.datasets.manifests import NOT_SAMPLED
from decisiontool.errors import InputError, format_count, join_names
from decisiontool.evaluation.labelled import breakdowns, results, robustness
from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.evaluation.off_policy import estimation, holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import HeadProvenance
from decisiontool.evaluation.prediction_records import format_question_name
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import NO_DATASET, DatasetSpec, LabelSource
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.learning.encoders.settings import RUNTIME_HEADS
from decisiontool.logs import filters, settling
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool_runtime.arrays import normalize_probabilities
from decisiontool_store import counts, gold, logs
from decisiontool_store.gold import GoldLabel
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run, RunKind

_INTENDED_EXCLUSIONS = (NOT_SAMPLED, OUT_OF_SCOPE)
_TRAINING_SPLITS = ("train", "logged")
# A study scores a published split whole, and a few copies in it can't sway a verdict.
_MAX_TRAINED_SHARE = 0.01


@dataclass(frozen=True)
class LabelledEvaluation(results.DetailedEvaluation):
    """The evaluation of one of the workspace's heads on labelled rows."""

    calibration_status: str
    filtered: dict[str, int]
    """The number of the split's records that no figure covers, by reason."""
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
    reference: bool = True
    """Whether to estimate the untrained head too."""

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


def reject_flip_rate(flip_rate: flip_spec.FlipSpec | None) -> None:
    """Raise `InputError` if a flip rate was given for an evaluation on labels."""
    if flip_rate is not None:
        raise InputError("--flip-rate describes logged outcomes, so it needs --off-policy.")


def evaluate(context: Context, config: EvaluateConfig) -> results.EvaluationResult:
    """Measure a head on labelled rows, or estimate its accuracy from logged outcomes."""
    config.check()
    with settling.begin_settled_read(context, partial(_uses_outcomes, config)) as (db, deferred):
        has_data = config.data.source is not None
        log = find_optional_log(db, context.log) if has_data else find_log(db, context)
        run = run_lookup.find_run_or_default(db, log, config.head, config.profile)
        head = heads.resolve_head(context, log, run, config.profile)
        if log is not None and _uses_outcomes(config, db, log):
            for key in config.by:
                filters.check_key(db, log, key)
            history = holdout.read_history(deferred, db, log, run, config.rows.scope)
            rates = label_noise.resolve_rates(db, run, flip_spec.parse_flip_flag(config.flip_rate))
            judged = label_noise.select_evidence(history.answered, rates)
            made = HeadProvenance.read(db, head, judged, history)
            name = run_lookup.qualify_run_name(db, log, run) if run else None
            priced = policy_lookup.find_priced_policy(db, log, run)
            compute = partial(
                _evaluate_off_policy, context, history, made, name, rates, config, priced
            )
        else:
            reject_flip_rate(config.flip_rate)
            step = heads.require_last_step(context, run) if config.last else None
            label_run = run if run or log is None else _find_label_run(db, log)
            split = labelled_splits.read_log_split(db, log, label_run, config.data)
            scorer = _Scorer.read(context, db, log, run, split)
            compute = partial(_evaluate_labelled, scorer, head, step, split, label_run, config)
    return compute()


def _uses_outcomes(config: EvaluateConfig, db: Db, log: logs.Log) -> bool:
    if config.off_policy or config.rows.scope is not None:
        return True
    if config.labelled_flags or gold.count_by_split(db, log.log_id):
        return False
    run = run_lookup.find_run_or_default(db, log, config.head, config.profile)
    return not LabelSource.from_run(run or _find_label_run(db, log))


def _evaluate_off_policy(
    context: Context,
    history: holdout.OutcomeHistory,
    made: HeadProvenance,
    name: str | None,
    rates: flip_spec.FlipSpec,
    config: EvaluateConfig,
    priced: Policy | None,
) -> results.EvaluationResult:
    # An estimate on part of the log must not replace the stored estimate on all of it.
    store = (scope := config.rows.scope) is None or not (scope.until or scope.where)
    estimate = partial(estimation.estimate_head, context, history, store=store)
    result = estimate(made, name, rates, config.by, priced=priced)
    if not config.reference or (start := _find_reference_head(made.head.run)) is None:
        return result
    rates = flip_spec.AUTO if config.flip_rate is None else rates
    return replace(result, reference=estimate(HeadProvenance(start), None, rates, config.by))


def _evaluate_labelled(
    scorer: "_Scorer",
    head: HeadRef,
    step: int | None,
    split: LabelledSplit | None,
    label_run: Run | None,
    config: EvaluateConfig,
) -> results.EvaluationResult:
    """Evaluate on the log's `split`, or else on the labels of `config` or of `label_run`."""
    if split is None:
        context = scorer.context
        split = labelled_splits.load_file_split(context, scorer.catalog, label_run, config.data)
        if head.run:
            with context.begin_read() as db:
                scorer = replace(scorer, seen=_find_seen_states(db, head.run, split))
    if config.data.split and locations.normalise_split(config.data.split) in _TRAINING_SPLITS:
        split = replace(split, whole=True)
    for key in (key for key in config.by if key not in ("source", "language", "type", "options")):
        if set(breakdowns.get_group_values(split.rows, key)) == {breakdowns.UNKNOWN}:
            raise InputError(
                f"No row of {split.name} has {key!r}. Name its column: --map meta={key}."
            )
    predictions, result = scorer.score(head, split, step, config.by, full=config.full)
    if (start := _find_reference_head(head.run)) is not None:
        result = replace(result, reference=scorer.score(start, split, by=config.by)[1])
    if config.output is not None:
        writer = files.find_writer(config.output, None)
        header = ("id", "question", "probabilities", "label")
        files.write_rows(config.output, writer, header, _build_prediction_rows(predictions))
    return result


def _find_label_run(db: Db, log: logs.Log) -> Run | None:
    """Find the run whose labels measure the untrained head: the newest, if there is no outcome."""
    totals = counts.count_totals(db, log.log_id)
    if totals.right or totals.wrong:
        return None
    return run_lookup.find_latest_run(runs.list_all(db, log.log_id))


def _find_reference_head(run: Run | None) -> HeadRef | None:
    """Return the untrained head, if this type of head starts from its backbone's own answers."""
    if run is None or run.kind == RunKind.START:
        return None
    profile = run_lookup.build_run_profile(run)
    if profile.head_type in RUNTIME_HEADS:  # These have no reference, and their classes need torch.
        return None
    return HeadRef(profile) if registry.load("head", profile.head_type).has_reference else None


@dataclass(frozen=True)
class _Scorer:
    """Scores a run or an untrained head on labelled rows, and stores the results."""

    context: Context
    log: logs.Log | None
    catalog: OptionCatalog
    run_name: str | None
    """What the log calls the run under evaluation, which may belong to another log."""
    starts: Sequence[Run]
    seen: Mapping[str, bool]
    """For each of the split's states that was used to make the run, whether it was trained on."""

    @classmethod
    def read(
        cls,
        context: Context,
        db: Db,
        log: logs.Log | None,
        run: Run | None,
        split: LabelledSplit | None,
    ) -> "_Scorer":
        catalog = OptionCatalog.load(db, log.log_id if log else None)
        name = run_lookup.qualify_run_name(db, log, run) if run else None
        seen = _find_seen_states(db, run, split) if run and split else {}
        return cls(context, log, catalog, name, run_lookup.list_start_runs(db, log), seen)

    def select_rows(self, split: LabelledSplit) -> list[GoldLabel]:
        """Return the rows that didn't train the run.

        Naming a training split, or only training rows, asks for the fit to those rows.
        """
        unseen = heads.drop_trained_labels(split.rows, self.seen)
        return unseen if unseen and not split.whole else split.rows

    def _describe_used_rows(self, name: str, rows: Sequence[GoldLabel]) -> list[str]:
        """Warn of scored rows that trained the run, and return a note on those that tuned it."""
        uses = Counter(self.seen.get(row.state) for row in rows)
        if uses[True]:
            text = f"{uses[True]:,} of these rows trained {name}, so its figures overstate"
            self.context.caution(f"{text} how it does on new cases.", "leaked_rows")
        if not uses[False]:
            return []
        tuned = format_count(uses[False], "row")
        return [
            f"{tuned} also served to tune or calibrate {name}, so its figures are a little high."
        ]

    def score(
        self,
        head: HeadRef,
        split: LabelledSplit,
        step: int | None = None,
        by: Sequence[str] = (),
        *,
        full: bool = False,
    ) -> tuple[LabelledPredictions, LabelledEvaluation]:
        context, log, run = self.context, self.log, head.run
        model = heads.load_predictor(context, head, self.starts, step)
        unseen = self.catalog.group_rows(self.select_rows(split))
        grouped = heads.drop_overlong_records(model, unseen, context.on_event)
        name = run.name if run else run_lookup.START
        context.note(f"Evaluating {name} on {split.name}: {len(grouped.rows):,} rows.")
        notes = self._describe_used_rows(name, grouped.rows) if run else []
        trained = sum(self.seen.get(row.state, False) for row in grouped.rows) if run else 0
        leaked = trained > _MAX_TRAINED_SHARE * len(grouped.rows)
        if run is not None:
            suffix = "" if step in (None, run.selected_step) else run_lookup.LAST_SUFFIX
            name = f"{self.run_name}{suffix}"
        predictions = LabelledPredictions.attach(grouped.rows, model.predict(grouped.records))
        if run is None and log is not None:
            run = head.find_run(self.starts) or heads.ensure_run(context, log, head)
            name = run.name
        subject = results.EvaluationSubject(name, log, run, step)
        base = results.score_and_store(
            context, predictions, subject, split.name, split.rows, by, includes_training_rows=leaked
        )
        filtered, share = _count_filtered(split, unseen.rows, grouped.rows)
        result = LabelledEvaluation(
            head=base.head,
            run_id=base.run_id,
            log=base.log,
            split=base.split,
            n=base.n,
            metrics=base.metrics,
            evaluation_id=base.evaluation_id,
            breakdowns=base.breakdowns,
            classes=base.classes,
            reliability=base.reliability,
            calibration_status=model.calibration_status,
            filtered=filtered,
            filtered_share=share,
            notes=[*split.notes, *notes],
            media=robustness.check_media(model, grouped, predictions),
        )
        if not full:
            return predictions, result
        context.note(f"Asking {name} again with shuffled options, and timing it with no cache.")
        load = partial(heads.load_predictor, context, head, [run] if run else [], step)
        order = robustness.measure_order_sensitivity(model, grouped, predictions)
        speed = robustness.measure_speed(load, heads.make_resources(context), grouped.records)
        return predictions, replace(result, order_sensitivity=order, speed=speed)


def _find_seen_states(db: Db, run: Run, split: LabelledSplit) -> Mapping[str, bool]:
    return heads.find_seen_states(db, run, [row.state for row in split.rows])


def _count_filtered(
    split: LabelledSplit, unseen_rows: Sequence[GoldLabel], scored_rows: Sequence[GoldLabel]
) -> tuple[dict[str, int], float]:
    """Return the number of records that were left out for each reason, and their total share."""
    stages = (split.rows, unseen_rows, scored_rows)
    asked, unseen, scored = (len({row.id for row in rows}) for rows in stages)
    filtered = Counter({k: n for k, n in split.excluded.items() if k not in _INTENDED_EXCLUSIONS})
    # A source's filters apply before any sampling, and the head's length limit after it.
    unsampled = asked / split.share + split.excluded.get(NOT_SAMPLED, 0)
    covered = unsampled / (unsampled + filtered.total()) * scored / asked
    by_head = {"trained the head": asked - unseen, "too long for the head": unseen - scored}
    return dict(filtered + Counter(by_head)), 1 - covered


def get_or_evaluate(
    context: Context, log: logs.Log, run: Run, split: LabelledSplit, *, last: bool = False
) -> Evaluation:
    """Return the run's stored evaluation on these rows, evaluating it first if there is none."""
    with context.begin_read() as db:
        stored = evaluations.list_all(db, log.log_id)
        evaluation = results.find_newest(stored, run, split.sha256, last=last)
        if evaluation and split.whole:
            return evaluation
        scorer = _Scorer.read(context, db, log, run, split)
    # A stored evaluation with more rows than these scored some that trained the run.
    if evaluation and evaluation.n <= len(scorer.select_rows(split)):
        return evaluation
    scorer.score(HeadRef(run), split, heads.require_last_step(context, run) if last else None)
    with context.begin_read() as db:
        stored = evaluations.list_all(db, log.log_id)
    evaluation = results.find_newest(stored, run, split.sha256, last=last)
    assert evaluation is not None
    return evaluation


def evaluate_all(context: Context, config: EvaluateConfig) -> list[results.EvaluationResult]:
    """Measure the untrained head and every run of the log, as `evaluate` would."""
    with context.begin_read() as db:
        log_runs = runs.list_all(db, find_log(db, context).log_id)
    names = [run_lookup.START, *(run.run_id for run in log_runs if run.kind != RunKind.START)]
    return [evaluate(context, replace(config, head=name)) for name in names]


def _build_prediction_rows(predictions: LabelledPredictions) -> Iterator[dict[str, Any]]:
    probabilities = normalize_probabilities(predictions.probabilities)
    for row, field, p in zip(predictions.rows, predictions.fields, probabilities, strict=True):
        names = [option.name for option in field.options]
        yield {
            "id": row.id,
            "question": format_question_name(row.question, row.label),
            "probabilities": dict(zip(names, p.tolist(), strict=False)),
            "label": names[field.keys.index(row.answer)],
        }
