"""`refine`: one more epoch on a head's hardest errors, with only its top layers unfrozen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from decisiontool.artifacts import evidence_folder, evidence_tables
from decisiontool.context import Context, begin_read, find_log, make_unique_name, note
from decisiontool.data.datasets import error_tags, sampling
from decisiontool.errors import InputError
from decisiontool.evaluation import routing_cases
from decisiontool.evaluation.comparison.holdout_comparison import (
    HeadComparer,
    PairedDifference,
    compare_scores,
)
from decisiontool.evaluation.off_policy import holdout
from decisiontool.evaluation.prediction_records import PredictionTable
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import (
    NO_DATASET,
    DatasetSpec,
    LabelSource,
    reload_splits,
    resolve_dataset_name,
)
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs import training_rows
from decisiontool.logs.option_catalog import OptionCatalog, R, make_gold_labels
from decisiontool.profiles import Profile
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.records import Field
from decisiontool.training import train
from decisiontool_store import gold, logs
from decisiontool_store.gold import GoldLabel
from decisiontool_store.interactions import Interaction
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunKind

# As published. A profile's `[refine]` table is laid over these.
DEFAULT_REFINE_SETTINGS = {
    **{"epochs": 1.0, "min_steps": 1, "steps": None, "decay": "cosine", "warmup_share": 0.05},
    **{"layer_rates": [0.2, 0.15, 0.1], "label_smoothing": 0.05},
}


@dataclass(frozen=True)
class ErrorCategory:
    trait: str
    errors: int
    used: int
    confidence: float
    """The mean, like `margin`."""
    margin: float


@dataclass(frozen=True)
class RefineResult:
    run: str
    run_id: str
    parent: str
    mined_from: int
    """The fields that the parent answered."""
    categories: list[ErrorCategory]
    steps: int
    split: str | None
    """The labelled rows behind `comparison`."""
    comparison: evidence_tables.EvidenceTable
    on_outcomes: PairedDifference | None
    """In its place, where there are no labels."""


class _MinedError(NamedTuple):
    id: str
    trait: str
    confidence: float
    margin: float


@dataclass(frozen=True, kw_only=True)
class RefineConfig:
    """The arguments of `Workspace.refine`, which describes each of them."""

    head: str | None
    profile: str | None
    name: str | None
    labels: str | Path | None
    errors: int
    mine: int
    sample: int | None
    settings: Mapping[str, Any]


def refine(context: Context, config: RefineConfig) -> RefineResult:
    """Train a head a little more on its most confident errors, and compare the two heads."""
    for flag, value in (
        ("--errors", config.errors),
        ("--mine", config.mine),
        ("--sample", config.sample),
    ):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}, but must be at least 1.")
    with begin_read(context) as db:
        log = find_log(db, context)
        run_lookup.check_name_available(db, log, config.name)
        named = run_lookup.find_run_or_default(db, log, config.head, config.profile)
        named = named and run_lookup.get_uncorrected_run(db, named)
        catalogue, exposure = OptionCatalog.load(db, log.log_id), holdout.RowsUsed.read(db, named)
        taken = [run.name for run in runs.list_all(db, log.log_id)]
        tested = {row.state for row in gold.read(db, log.log_id, labelled_splits.TEST)}
    parent = heads.resolve_run(context, log, named, config.profile)
    base, changes = _plan(parent, config.settings)
    source = LabelSource.from_run(parent)
    if config.labels is not None and (
        source is None or source.data != resolve_dataset_name(config.labels)
    ):
        source = LabelSource(resolve_dataset_name(config.labels))
    if source is None:
        history, share = holdout.load_history(context, log, parent), base.config.train.held_out
        logged = training_rows.split_holdout(history.rows, share, exposure.trained)[0]
        found, size = _mined(
            context, parent, catalogue, sampling.sample_records(logged, config.mine), tested
        )
    else:
        examples = catalogue.remap_examples(
            sampling.sample_records(reload_splits(context, source).splits["train"], config.mine)
        )
        found, size = _mined(context, parent, catalogue, make_gold_labels(examples), tested)
    if not found:
        raise InputError(f"{parent.name} makes no known error on these {size:,} rows. Mine more.")
    by_trait: defaultdict[str, list[_MinedError]] = defaultdict(list)
    for error in sorted(found, key=lambda each: -each.confidence):
        by_trait[error.trait].append(error)
    # The most confident of each kind in turn, so that a rare kind isn't crowded out.
    used = set(list(filter(None, chain(*zip_longest(*by_trait.values()))))[: config.errors])
    data = NO_DATASET
    if source is not None:
        data = DatasetSpec(
            source.data, options=source.options, columns=source.columns, encoding=source.encoding
        )
    training = train.TrainConfig(
        from_head=parent.run_id,
        name=config.name or make_unique_name(f"{parent.name}+refined", taken),
        labels=data,
        only={error.id for error in used},
        settings=changes,
    )
    made = train.train(context, training)
    categories = [
        ErrorCategory(
            *(trait, len(own), len(used.intersection(own))),
            *(fmean(e.confidence for e in own), fmean(e.margin for e in own)),
        )
        for trait, own in sorted(by_trait.items(), key=lambda pair: -len(pair[1]))
    ]
    result = RefineResult(
        made.run, made.run_id, parent.name, size, categories, made.steps, None, [], None
    )
    return _compared(context, log, parent, result, config.sample)


def _plan(parent: Run, settings: Mapping[str, Any]) -> tuple[Profile, dict[str, Any]]:
    own = DEFAULT_REFINE_SETTINGS | parent.settings.get("refine", {})
    changes = {f"train.{key}": value for key, value in own.items()} | dict(settings)
    base = run_lookup.build_run_profile(parent, changes)
    if base.config.train.folds > 1 and parent.kind == RunKind.TRAIN and not is_stack(parent):
        raise InputError(f"{parent.name} is an ensemble, and only a single head can be refined.")
    return base, changes | {"train.folds": 1}


def _mined(
    context: Context, parent: Run, catalogue: OptionCatalog, rows: Sequence[R], tested: set[str]
) -> tuple[list[_MinedError], int]:
    if not (rows := [row for row in rows if row.state not in tested]):
        return [], 0
    model = heads.load_predictor(context, HeadRef(parent))
    grouped = heads.drop_overlong_records(model, catalogue.group_rows(rows))
    note(context, f"Mining {parent.name}'s errors on {len(grouped.rows):,} training rows.")
    cases = routing_cases.build_cases(model.predict(grouped.records))
    states, margin = [r.state for r in grouped.records for _ in r.fields], cases.margin
    found = []
    for i, (row, field) in enumerate(zip(grouped.rows, grouped.fields, strict=True)):
        wrong, right_one = _verdict(row, field, field.keys[cases.top[i]])
        if wrong:
            trait = error_tags.tag_difficulty(states[i], field.instructions, right_one)
            found.append(_MinedError(row.id, trait, float(cases.confidence[i]), float(margin[i])))
    return found, len(cases)


def _verdict(row: object, field: Field, top: str) -> tuple[bool, str | None]:
    """Whether the top option is known to be wrong, and the right one if that is known too."""
    if isinstance(row, GoldLabel):
        return row.answer != top, row.answer
    assert isinstance(row, Interaction)
    left = [key for key in field.keys if (key == row.action) == bool(row.outcome)]
    left = [row.correction] if row.correction else left
    return top not in left, left[0] if len(left) == 1 else None


def _compared(
    context: Context, log: logs.Log, parent: Run, result: RefineResult, sample: int | None
) -> RefineResult:
    with begin_read(context) as db:
        run = run_lookup.get_run(db, result.run_id)
        has_test = labelled_splits.TEST in gold.count_by_split(db, log.log_id)
    rows: LabelledSplit
    if source := LabelSource.from_run(run):
        rows = labelled_splits.load_source_split(context, log, source, None)
    elif has_test:
        rows = labelled_splits.load_default_split(context, log, run, None)
    else:
        heard = HeadComparer(
            context, holdout.load_history(context, log, run), None, [run, parent]
        ).score_heads([HeadRef(run), HeadRef(parent)])
        return replace(result, on_outcomes=compare_scores(*heard) if heard else None)
    rows = rows.sample(sample)
    before, after = (
        PredictionTable(evidence_folder.load_prediction_records(context, log, each, rows))
        for each in (parent, run)
    )
    return replace(
        result, split=rows.name, comparison=evidence_tables.compare_with_parent(before, after)
    )
