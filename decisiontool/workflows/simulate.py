"""`log simulate`: deploy a head on a labelled data set, and log only what production would see."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool import profiles, provenance
from decisiontool.data import posing, sources
from decisiontool.errors import InputError
from decisiontool.stats import simulation
from decisiontool.stats.scores import log_softmax
from decisiontool.workflows import heads, naming
from decisiontool.workflows.catalogue import Catalogue, gold_rows
from decisiontool.workflows.context import (
    Context,
    check_name,
    free_name,
    note,
    reading,
    writing,
)
from decisiontool.workflows.labels import dataset as labelled_dataset
from decisiontool_store import counts, gold, interactions, logs, outcomes
from decisiontool_store.gold import Gold
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db

UNLOGGED = "unlogged"
"""Training rows that the log left over: the place to choose settings without the test split."""

_MOST_UNLOGGED = 5000

# Each kind of draw has its own stream, so that changing n or the flip rate changes no other draw.
_SHUFFLE, _OPTIONS, _ACTIONS, _FLIPS = range(4)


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


def simulate(
    context: Context,
    /,
    dataset: str | Path,
    *,
    n: int | None = None,
    options: int | str | None = None,
    epsilon: float = 0.1,
    flip: float = 0.0,
    seed: int = 0,
    head: str | None = None,
    profile: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    settings: Mapping[str, Any] | None = None,
    switch: bool = True,
) -> Simulated:
    """Make a log of `n` interactions (default: every training row) from a labelled data set.

    The logger takes an action from (1 - epsilon) p + epsilon / K, where p comes from `head`, or
    from the untrained head of the profile with `settings`. A share `flip` of the outcomes is then
    reversed. With `switch`, the log becomes the current one, unless that has real interactions.
    """
    _check(n, epsilon, flip, seed)
    if context.log is not None:
        check_name("log", context.log)
    with reading(context) as db:
        logger = naming.find(db, logs.current(db), head or naming.START)
    chosen = profiles.load(profile or profiles.DEFAULT, context.path, settings)
    data = labelled_dataset(context, dataset, columns, encoding)
    count = posing.option_count(options, data)
    splits = pose(context, data, count, n, seed)
    logged = splits[gold.LOGGED]
    settings = {
        "dataset": data.name,
        "n": len(logged),
        "options": count or "all",
        "epsilon": float(epsilon),
        "flip": float(flip),
        "seed": seed,
        "logger": logger.run_id if logger else chosen.recipe.head,
        "profile": profiles.reference(profile or profiles.DEFAULT, context.path),
        "data_sha256": provenance.sha256_of_rows(
            (split, row.id, row.state, row.asked.question_id, row.answer)
            for split, rows in splits.items()
            for row in rows
        ),
    }
    with reading(context) as db:
        known = _same_log(db, context.log, settings) is not None
    drawn = ([], []) if known else _deploy(context, logged, logger, chosen, settings)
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
        current = before == log or (switch and replaceable)
        if current:
            logs.make_current(db, log)
        totals = counts.totals(db, log.log_id)
    sizes = {split: len(rows) for split, rows in splits.items() if rows and split != gold.LOGGED}
    return Simulated(
        log.name, created, current, totals.interactions, totals.right, totals.wrong, sizes, settings
    )


def _check(n: int | None, epsilon: float, flip: float, seed: int) -> None:
    if n is not None and n < 1:
        raise InputError(f"--n is {n}, but must be at least 1.")
    if not 0 <= epsilon <= 1:
        raise InputError(f"--epsilon is {epsilon}, but must be from 0 to 1.")
    if not 0 <= flip <= 1:
        raise InputError(f"--flip is {flip}, but must be from 0 to 1.")
    if seed < 0:
        raise InputError(f"--seed is {seed}, but can't be negative.")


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
    n = n or len(parts.train)
    shuffled = posing.shuffled(parts.train, np.random.default_rng([seed, _SHUFFLE]))
    posed = posing.offer(shuffled[: n + _MOST_UNLOGGED], labels, count, [seed, _OPTIONS])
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


def _deploy(
    context: Context,
    rows: list[Gold],
    logger: Run | None,
    profile: profiles.Profile,
    settings: Mapping[str, Any],
) -> tuple[list[interactions.NewInteraction], list[outcomes.Outcome]]:
    from decisiontool.learning.inference import predict, within_window

    head = heads.untrained(context, profile) if logger is None else heads.load(context, logger)
    records = Catalogue().group(rows).records
    within_window(head, records)
    probabilities = np.exp(log_softmax(predict(head, records)))
    for_actions, for_flips = (
        np.random.default_rng([settings["seed"], stream]).random(len(rows))
        for stream in (_ACTIONS, _FLIPS)
    )
    sizes = np.array([len(row.asked.option_ids) for row in rows])
    actions, propensities = simulation.explore(
        probabilities, sizes, settings["epsilon"], for_actions
    )
    taken = [
        interactions.NewInteraction(
            *(row.id, row.question, row.label, row.asked, row.state),
            action=row.asked.option_ids[action],
            propensity=float(propensity),
            recommendation=row.asked.option_ids[top],
            run_id=logger.run_id if logger else None,
        )
        for row, action, propensity, top in zip(
            rows, actions, propensities, probabilities.argmax(axis=1), strict=True
        )
    ]
    right = np.array([done.action == row.answer for done, row in zip(taken, rows, strict=True)])
    seen = simulation.flip(right, settings["flip"], for_flips).tolist()
    return taken, [
        outcomes.Outcome(
            done.id, done.question, done.label, outcome, judged=done.action, status=outcomes.MATCHED
        )
        for done, outcome in zip(taken, seen, strict=True)
    ]
