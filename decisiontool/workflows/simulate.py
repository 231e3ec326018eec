"""`log simulate`: deploy a head on a labelled data set, and log only what production would see."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from decisiontool import flips, profiles, provenance, registry
from decisiontool.data import media, posing, sources
from decisiontool.errors import InputError
from decisiontool.schema.structured import pack, unpack
from decisiontool.stats.exploration import EPSILON, Rule
from decisiontool.workflows import log_fields, naming
from decisiontool.workflows.catalogue import gold_rows
from decisiontool.workflows.context import (
    Context,
    check_name,
    free_name,
    media_folder,
    note,
    reading,
    writing,
)
from decisiontool.workflows.deployment import OPTIONS, SHUFFLE, Deployment, Round
from decisiontool.workflows.labels import DatasetSpec
from decisiontool.workflows.labels import dataset as labelled_dataset
from decisiontool_store import counts, gold, interactions, logs, outcomes
from decisiontool_store.gold import Gold
from decisiontool_store.sql import Db

UNLOGGED = "unlogged"
"""Training rows that the log left over: the place to choose settings without the test split."""

_MOST_UNLOGGED = 5000
_FEWEST_A_ROUND = 20


@dataclass(frozen=True)
class Simulated:
    log: str
    created: bool
    """False when the same simulation was already there."""
    current: bool
    interactions: int
    right: int
    wrong: int
    splits: dict[str, int]
    """The labelled splits that `eval` can use."""
    settings: dict[str, Any]
    rounds: list[Round]
    """Empty for a single round, which trains nothing."""


@dataclass(frozen=True, kw_only=True)
class SimulateConfig:
    """The arguments of `Workspace.simulate`, which describes each of them."""

    n: int | None = None
    epsilon: float = 0.1
    rule: str = EPSILON
    flip: flips.Given = 0.0
    rounds: int = 1
    seed: int = 0
    head: str | None = None
    profile: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    switch: bool = True


def simulate(context: Context, spec: DatasetSpec, config: SimulateConfig) -> Simulated:
    """Make a log by running a head on a labelled data set."""
    rounds, seed, profile, changes = config.rounds, config.seed, config.profile, config.settings
    rates = _checked(config.n, config.flip, seed, rounds)
    exploring = Rule.checked(config.rule, config.epsilon, "--epsilon")
    if context.log is not None:
        check_name("log", context.log)
    with reading(context) as db:
        logger = naming.find(db, logs.current(db), config.head or naming.START)
        fields = log_fields.of(logs.named(db, context.log or "") or logs.current(db))
    chosen = profiles.load(profile or profiles.DEFAULT, context.path, changes)
    registry.require("learner", chosen.recipe.train.learner)
    data = labelled_dataset(context, str(spec.source), spec.columns, spec.encoding, fields)
    fields = {name: kind for name, kind in fields.items() if name in data.field_names}
    count = posing.option_count(spec.options, data)
    splits = pose(context, data, count, config.n, seed)
    splits = _with_own_media(context, splits)
    logged = splits[gold.LOGGED]
    if rounds > 1 and len(logged) < _FEWEST_A_ROUND * rounds:
        raise InputError(
            f"{len(logged):,} interactions are too few for {rounds:,} rounds, which need "
            f"{_FEWEST_A_ROUND} each to train on. Raise --n, or lower --rounds."
        )
    settings: dict[str, Any] = {
        "dataset": data.name,
        "n": len(logged),
        "options": count or "all",
        "epsilon": float(config.epsilon),
        "rule": config.rule,
        "flip": flips.shortest(rates),
        "rounds": rounds,
        **({"training": chosen.recipe.model_dump(mode="json")} if rounds > 1 else {}),
        "seed": seed,
        "logger": logger.run_id if logger else chosen.recipe.head,
        "profile": profiles.reference(profile or profiles.DEFAULT, context.path),
        **({log_fields.SETTING: fields} if fields else {}),
        **({"notes": data.notes} if data.notes else {}),
        **({"excluded": {s: dict(x) for s, x in data.excluded.items()}} if data.excluded else {}),
        "data_sha256": provenance.sha256_of_rows(
            (split, row.id, row.state, row.asked.question_id, row.answer)
            + ((row.suggestion,) if row.suggestion else ())
            for split, rows in splits.items()
            for row in rows
        ),
    }
    with reading(context) as db:
        known = _same_log(db, context.log, settings) is not None
    world = Deployment(logged, rounds, exploring, rates, seed)
    drawn = ([], []) if known else world.deploy(context, 0, logger or chosen)
    with writing(context) as db:
        log = _same_log(db, context.log, settings)
        created = log is None
        if log is None:
            name = context.log or free_name(data.name, [each.name for each in logs.every(db)])
            log = logs.create(db, name, simulated=True, settings=settings)
            interactions.append(db, log.log_id, drawn[0])
            outcomes.append(db, log.log_id, drawn[1], dated_on_receipt=False)
            for split, rows in splits.items():
                gold.add(db, log.log_id, split, rows)
        before = logs.current(db)
        replaceable = before is None or before.simulated or not counts.size(db, before.log_id)
        current = before == log or (config.switch and replaceable)
        if current:
            logs.make_current(db, log)
    played = []
    if rounds > 1:
        # A head that the loop goes on from brings its own profile, unless another is named.
        named = settings["profile"] if profile or logger is None else None
        played = world.play(context.derived(log.name), log, logger, named, changes)
    with reading(context) as db:
        totals = counts.totals(db, log.log_id)
    sizes = {split: len(rows) for split, rows in splits.items() if rows and split != gold.LOGGED}
    figures = (totals.interactions, totals.right, totals.wrong)
    return Simulated(log.name, created, current, *figures, sizes, dict(settings), played)


def _with_own_media(context: Context, splits: dict[str, list[Gold]]) -> dict[str, list[Gold]]:
    """A log must outlive its data set's files."""
    copies = media.Copies()
    objects = {row.state for rows in splits.values() for row in rows if row.state[0] != '"'}
    unpacked = zip(objects, map(unpack, objects), strict=True)
    kept = {stored: pack(copies.named(state), fields) for stored, (state, fields) in unpacked}
    copies.write(media_folder(context))
    return {
        split: [row._replace(state=kept[row.state]) if row.state in kept else row for row in rows]
        for split, rows in splits.items()
    }


def _checked(n: int | None, flip: flips.Given, seed: int, rounds: int) -> tuple[float, float]:
    for flag, value, least in (("--n", n, 1), ("--rounds", rounds, 1)):
        if value is not None and value < least:
            raise InputError(f"{flag} is {value}, but must be at least {least}.")
    if seed < 0:
        raise InputError(f"--seed is {seed}, but can't be negative.")
    with suppress(ValueError):
        if all(0 <= rate <= 1 for rate in flips.rates(flip)):
            return flips.rates(flip)
    raise InputError(f"--flip is {flip}, but must be from 0 to 1, or two such rates: 0.3,0.02.")


def pose(
    context: Context, data: sources.Dataset, count: int | None, n: int | None, seed: int
) -> dict[str, list[Gold]]:
    """The rows to log, those left over, and the held-out splits, each with its options."""
    labels, parts = data.labels, posing.usable(data, context.on_event)
    note(
        context,
        f"{data.name}: {len(parts.train):,} rows to log, after dropping {parts.repeats:,} repeats "
        f"and {parts.overlaps:,} texts that a held-out split has.",
    )
    if n is not None and n > len(parts.train):
        note(context, f"That is fewer than --n {n:,}, so all of them are logged.")
    n = min(n or len(parts.train), len(parts.train))
    shuffled = posing.shuffled(parts.train, np.random.default_rng([seed, SHUFFLE]))
    while n < len(shuffled) and shuffled[n].id == shuffled[n - 1].id:
        n += 1  # A record is logged whole.
    if (records := len(posing.records_of(shuffled[:n]))) < n:
        note(context, f"Each field is one interaction, so these are {records:,} records.")
    spare = posing.records_of(shuffled[n:])[:_MOST_UNLOGGED]
    posed = posing.offer(shuffled[: n + sum(map(len, spare))], labels, count, [seed, OPTIONS])
    splits = {gold.LOGGED: posed[:n], UNLOGGED: posed[n:]}
    for split, examples in parts.held_out.items():
        splits.setdefault(split, posing.offer(examples, labels, count, posing.split_seed(split)))
    return {split: gold_rows(examples) for split, examples in splits.items()}


def _same_log(db: Db, name: str | None, settings: Mapping[str, Any]) -> logs.Log | None:
    """The log that already holds this simulation. A name that holds anything else is refused."""
    for log in logs.every(db):
        if log.simulated and log.settings == settings and name in (None, log.name):
            return log
        if log.name == name:
            raise InputError(
                f"The log {name} already exists, with other interactions. Choose another --log."
            )
    return None
