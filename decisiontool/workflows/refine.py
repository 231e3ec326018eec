"""`refine`: one more epoch on a head's hardest errors, with only its top layers unfrozen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from decisiontool import profiles
from decisiontool.data import posing, traits
from decisiontool.errors import InputError
from decisiontool.profiles import Profile
from decisiontool.schema.records import Field
from decisiontool.workflows import (
    dossier,
    dossier_tables,
    feedback,
    heads,
    naming,
    policy_cases,
    splits,
    train,
    unseen,
)
from decisiontool.workflows.catalogue import Catalogue, R, gold_rows
from decisiontool.workflows.context import Context, find_log, free_name, note, reading
from decisiontool.workflows.evidence import Court, Duel, duel
from decisiontool.workflows.labels import NO_DATASET, DatasetSpec, Labels, again, reference
from decisiontool.workflows.scored import Scored
from decisiontool.workflows.splits import Labelled
from decisiontool.workflows.training_facts import is_stack
from decisiontool_store import gold, logs, runs
from decisiontool_store.gold import Gold
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run

# As published. A profile's `[refine]` table is laid over these.
PUBLISHED = {
    **{"epochs": 1.0, "min_steps": 1, "steps": None, "decay": "cosine", "warmup_share": 0.05},
    **{"layer_rates": [0.2, 0.15, 0.1], "label_smoothing": 0.05},
}


@dataclass(frozen=True)
class Category:
    trait: str
    errors: int
    used: int
    confidence: float
    """The mean, like `margin`."""
    margin: float


@dataclass(frozen=True)
class Refined:
    run: str
    run_id: str
    parent: str
    mined_from: int
    """The fields that the parent answered."""
    categories: list[Category]
    steps: int
    split: str | None
    """The labelled rows behind `comparison`."""
    comparison: dossier_tables.Table
    on_outcomes: Duel | None
    """In its place, where there are no labels."""


class _Error(NamedTuple):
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


def refine(context: Context, config: RefineConfig) -> Refined:
    """Train a head a little more on its most confident errors, and compare the two heads."""
    for flag, value in (
        ("--errors", config.errors),
        ("--mine", config.mine),
        ("--sample", config.sample),
    ):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}, but must be at least 1.")
    with reading(context) as db:
        log = find_log(db, context)
        naming.check_free(db, log, config.name)
        named = naming.find(
            db, log, config.head or (naming.START if config.profile else naming.default(db, log))
        )
        parent = named and naming.uncorrected(db, named)
        catalogue, taken = (
            Catalogue.of(db, log.log_id),
            [r.name for r in runs.every(db, log.log_id)],
        )
    start = heads.start_profile(context, log, parent, config.profile)
    parent = heads.start_run(context, log, start) if start else parent
    assert parent is not None
    base, changes = _plan(parent, config.settings)
    source = Labels.of(parent)
    if config.labels is not None and (source is None or source.data != reference(config.labels)):
        source = Labels(reference(config.labels))
    with reading(context) as db:
        tested = {row.state for row in gold.read(db, log.log_id, splits.TEST)}
    if source is None:
        history, share = unseen.history(context, log, parent), base.recipe.train.held_out
        exposure = unseen.Exposure.of(context, parent)
        logged = feedback.hold_out(history.rows, share, exposure.trained)[0]
        found, size = _mined(context, parent, catalogue, posing.sample(logged, config.mine), tested)
    else:
        examples = catalogue.respelled(
            posing.sample(again(context, source).splits["train"], config.mine)
        )
        found, size = _mined(context, parent, catalogue, gold_rows(examples), tested)
    if not found:
        raise InputError(f"{parent.name} makes no known error on these {size:,} rows. Mine more.")
    by_trait: defaultdict[str, list[_Error]] = defaultdict(list)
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
        name=config.name or free_name(f"{parent.name}+refined", taken),
        labels=data,
        only={error.id for error in used},
        settings=changes,
    )
    made = train.train(context, training)
    categories = [
        Category(
            *(trait, len(own), len(used.intersection(own))),
            *(fmean(e.confidence for e in own), fmean(e.margin for e in own)),
        )
        for trait, own in sorted(by_trait.items(), key=lambda pair: -len(pair[1]))
    ]
    result = Refined(
        made.run, made.run_id, parent.name, size, categories, made.steps, None, [], None
    )
    return _compared(context, log, parent, result, config.sample)


def _plan(parent: Run, settings: Mapping[str, Any]) -> tuple[Profile, dict[str, Any]]:
    own = PUBLISHED | parent.settings.get("refine", {})
    changes = {f"train.{key}": value for key, value in own.items()} | dict(settings)
    base = profiles.build(parent.profile, f"run {parent.name}", parent.settings, changes)
    if base.recipe.train.folds > 1 and parent.kind == "train" and not is_stack(parent):
        raise InputError(f"{parent.name} is an ensemble, and only a single head can be refined.")
    return base, changes | {"train.folds": 1}


def _mined(
    context: Context, parent: Run, catalogue: Catalogue, rows: Sequence[R], tested: set[str]
) -> tuple[list[_Error], int]:
    from decisiontool.learning.inference import answer

    if not (rows := [row for row in rows if row.state not in tested]):
        return [], 0
    model = heads.load(context, parent)
    grouped = heads.readable(model, catalogue.group(rows))
    note(context, f"Mining {parent.name}'s errors on {len(grouped.rows):,} training rows.")
    cases = policy_cases.of_answers(model, grouped.fields, answer(model, grouped.records))
    states, margin = [r.state for r in grouped.records for _ in r.fields], cases.margin
    found = []
    for i, (row, field) in enumerate(zip(grouped.rows, grouped.fields, strict=True)):
        wrong, right_one = _verdict(row, field, field.keys[cases.top[i]])
        if wrong:
            trait = traits.trait_of(states[i], field.instructions, right_one)
            found.append(_Error(row.id, trait, float(cases.confidence[i]), float(margin[i])))
    return found, len(cases)


def _verdict(row: object, field: Field, top: str) -> tuple[bool, str | None]:
    """Whether the top option is known to be wrong, and the right one if that is known too."""
    if isinstance(row, Gold):
        return row.answer != top, row.answer
    assert isinstance(row, Interaction)
    left = [key for key in field.keys if (key == row.action) == bool(row.outcome)]
    left = [row.correction] if row.correction else left
    return top not in left, left[0] if len(left) == 1 else None


def _compared(
    context: Context, log: logs.Log, parent: Run, result: Refined, sample: int | None
) -> Refined:
    with reading(context) as db:
        run, has_test = naming.by_id(db, result.run_id), splits.TEST in gold.splits(db, log.log_id)
    rows: Labelled
    if source := Labels.of(run):
        rows = splits.of_labels(context, log, source, None)
    elif has_test:
        rows = splits.own(context, log, run, None)
    else:
        heard = Court(context, unseen.history(context, log, run), None, [run, parent]).hear(
            [run, parent]
        )
        return replace(result, on_outcomes=duel(*heard) if heard else None)
    rows = rows.sample(sample)
    before, after = (Scored(dossier.records_of(context, log, each, rows)) for each in (parent, run))
    return replace(result, split=rows.name, comparison=dossier_tables.against_parent(before, after))
