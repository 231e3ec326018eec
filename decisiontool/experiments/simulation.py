"""The simulated world: a head acts on labelled rows, and may be retrained between rounds.

`log simulate`: deploy a head on a labelled data set, and log only what production would see.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from decisiontool import flip_spec, profiles, provenance, registry
from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    check_name,
    get_media_folder,
    make_unique_name,
    note,
)
from decisiontool.data import media_files, sources
from decisiontool.data.datasets import sampling
from decisiontool.errors import InputError
from decisiontool.labels.labelled_data import DatasetSpec, load_dataset
from decisiontool.learning.predictor import mask_within_window
from decisiontool.logs import log_fields
from decisiontool.logs.option_catalog import OptionCatalog, make_gold_labels
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema.stored_states import pack_state, unpack_state
from decisiontool.stats.exploration import EPSILON, ExplorationRule
from decisiontool.training import train
from decisiontool_store import counts, gold, interactions, logs, outcomes
from decisiontool_store.gold import GoldLabel
from decisiontool_store.sql import Db
from decisiontool_store.tracking.runs import Run

# Each kind of draw has its own stream, so that changing n or the flip rate changes no other draw.
_SHUFFLE_STREAM, _OPTIONS_STREAM, _ACTIONS_STREAM, _FLIPS_STREAM = range(4)


@dataclass(frozen=True)
class SimulationRound:
    round: int
    interactions: int
    errors: int
    """Wrong actions, whatever was logged."""
    run: str
    """The head that was trained after it."""


@dataclass(frozen=True)
class DeploymentSimulator:
    rows: Sequence[GoldLabel]
    rounds: int
    rule: ExplorationRule
    flip: tuple[float, float]
    """The rate for wrong actions, and that for right ones."""
    seed: int

    def _span(self, number: int) -> slice:
        return slice(*(len(self.rows) * k // self.rounds for k in (number, number + 1)))

    def simulate_round(
        self, context: Context, number: int, logger: HeadRef
    ) -> tuple[list[interactions.NewInteraction], list[outcomes.OutcomeEvent]]:
        """What the round of this number, from 0, adds to the log."""
        run = logger.run
        head, rows = heads.load_predictor(context, logger), self.rows[self._span(number)]
        grouped = OptionCatalog().group_rows(rows)
        mask_within_window(head, grouped.records)
        predicted = head.predict(grouped.records)
        fields, probabilities = predicted.fields, predicted.probabilities
        for_actions, for_flips = (
            np.random.default_rng([self.seed, stream]).random(len(self.rows))[self._span(number)]
            for stream in (_ACTIONS_STREAM, _FLIPS_STREAM)
        )
        actions, propensities = self.rule.draw(probabilities, predicted.sizes, for_actions)
        taken = [
            interactions.NewInteraction(
                *(row.id, row.question, row.label, row.asked, row.state),
                action=field.keys[action],
                propensity=float(propensity),
                recommendation=field.keys[top],
                run_id=run.run_id if run else None,
                suggestion=row.suggestion,
            )
            for row, field, action, propensity, top in zip(
                rows, fields, actions, propensities, probabilities.argmax(axis=1), strict=True
            )
        ]
        right = np.array([done.action == row.answer for done, row in zip(taken, rows, strict=True)])
        # With the same uniforms, a row that flips at one rate flips at every higher one.
        seen = right ^ (for_flips < np.where(right, self.flip[1], self.flip[0]))
        return taken, [
            outcomes.OutcomeEvent(
                *(done.id, done.question, done.label, outcome),
                judged=done.action,
                status=outcomes.MATCHED,
            )
            for done, outcome in zip(taken, seen.tolist(), strict=True)
        ]

    def run_rounds(
        self,
        context: Context,
        log: logs.Log,
        first: Run | None,
        profile: str | None,
        settings: Mapping[str, Any],
    ) -> list[SimulationRound]:
        """Go on from the first round, which is logged. What is there already isn't done again.

        Each head starts afresh from the `first` logger, so an early mistake isn't inherited.
        """
        config = train.TrainConfig(
            profile=profile,
            from_head=first.run_id if first else None,
            settings={"train.seed": self.seed, **settings},
        )
        for number in range(self.rounds):
            with begin_read(context) as db:
                done = counts.count_rows(db, log.log_id) > self._span(number).stop
                run = run_lookup.find_run_by_name(db, log, _name(number))
            if done:
                continue
            if run is None:
                note(context, f"Round {number + 1} of {self.rounds} is logged.")
                own = replace(config, name=_name(number), n=self._span(number).stop)
                run = train.ensure_trained(context, own)
            if number + 1 < self.rounds:
                taken, seen = self.simulate_round(context, number + 1, HeadRef(run))
                with begin_write(context) as db:
                    interactions.append(db, log.log_id, taken)
                    outcomes.append(db, log.log_id, seen, dated_on_receipt=False)
        with begin_read(context) as db:
            logged = interactions.read(db, log.log_id)
        wrong = [done.action != row.answer for done, row in zip(logged, self.rows, strict=False)]
        spans = [wrong[self._span(number)] for number in range(self.rounds)]
        return [
            SimulationRound(k + 1, len(span), sum(span), _name(k)) for k, span in enumerate(spans)
        ]


def _name(number: int) -> str:
    return f"round-{number + 1}"


UNLOGGED = "unlogged"
"""Training rows that the log left over: the place to choose settings without the test split."""

_MAX_UNLOGGED = 5000
_MIN_ROWS_PER_ROUND = 20


@dataclass(frozen=True)
class SimulateResult:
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
    rounds: list[SimulationRound]
    """Empty for a single round, which trains nothing."""


@dataclass(frozen=True, kw_only=True)
class SimulateConfig:
    """The arguments of `Workspace.simulate`, which describes each of them."""

    n: int | None = None
    epsilon: float = 0.1
    rule: str = EPSILON
    flip: flip_spec.FlipSpec = 0.0
    rounds: int = 1
    seed: int = 0
    head: str | None = None
    profile: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    switch: bool = True


def simulate(context: Context, spec: DatasetSpec, config: SimulateConfig) -> SimulateResult:
    """Make a log by running a head on a labelled data set."""
    rounds, seed, profile, changes = config.rounds, config.seed, config.profile, config.settings
    rates = _checked(config.n, config.flip, seed, rounds)
    exploring = ExplorationRule.from_flags(config.rule, config.epsilon, "--epsilon")
    if context.log is not None:
        check_name("log", context.log)
    with begin_read(context) as db:
        logger = run_lookup.find_run(db, logs.get_current(db), config.head or run_lookup.START)
        fields = log_fields.get_field_types(
            logs.find_by_name(db, context.log or "") or logs.get_current(db)
        )
    chosen = profiles.load(profile or profiles.DEFAULT, context.path, changes)
    registry.require("learner", chosen.config.train.learner)
    data = load_dataset(context, str(spec.source), spec.columns, spec.encoding, fields)
    fields = {name: kind for name, kind in fields.items() if name in data.field_names}
    count = sampling.resolve_option_count(spec.options, data)
    splits = build_simulation_splits(context, data, count, config.n, seed)
    splits = _with_own_media(context, splits)
    logged = splits[gold.LOGGED_SPLIT]
    if rounds > 1 and len(logged) < _MIN_ROWS_PER_ROUND * rounds:
        raise InputError(
            f"{len(logged):,} interactions are too few for {rounds:,} rounds, which need "
            f"{_MIN_ROWS_PER_ROUND} each to train on. Raise --n, or lower --rounds."
        )
    settings: dict[str, Any] = {
        "dataset": data.name,
        "n": len(logged),
        "options": count or "all",
        "epsilon": float(config.epsilon),
        "rule": config.rule,
        "flip": flip_spec.compact_flip_pair(rates),
        "rounds": rounds,
        **({"training": chosen.config.model_dump(mode="json")} if rounds > 1 else {}),
        "seed": seed,
        "logger": logger.run_id if logger else chosen.config.head,
        "profile": profiles.make_reference(profile or profiles.DEFAULT, context.path),
        **({log_fields.SETTINGS_KEY: fields} if fields else {}),
        **({"notes": data.notes} if data.notes else {}),
        **({"excluded": {s: dict(x) for s, x in data.excluded.items()}} if data.excluded else {}),
        "data_sha256": provenance.hash_rows(
            (split, row.id, row.state, row.asked.question_id, row.answer)
            + ((row.suggestion,) if row.suggestion else ())
            for split, rows in splits.items()
            for row in rows
        ),
    }
    with begin_read(context) as db:
        known = _same_log(db, context.log, settings) is not None
    world = DeploymentSimulator(logged, rounds, exploring, rates, seed)
    drawn = ([], []) if known else world.simulate_round(context, 0, HeadRef(logger or chosen))
    with begin_write(context) as db:
        log = _same_log(db, context.log, settings)
        created = log is None
        if log is None:
            name = context.log or make_unique_name(
                data.name, [each.name for each in logs.list_all(db)]
            )
            log = logs.create(db, name, simulated=True, settings=settings)
            interactions.append(db, log.log_id, drawn[0])
            outcomes.append(db, log.log_id, drawn[1], dated_on_receipt=False)
            for split, rows in splits.items():
                gold.add(db, log.log_id, split, rows)
        before = logs.get_current(db)
        replaceable = before is None or before.simulated or not counts.count_rows(db, before.log_id)
        current = before == log or (config.switch and replaceable)
        if current:
            logs.set_current(db, log)
    played = []
    if rounds > 1:
        # A head that the loop goes on from brings its own profile, unless another is named.
        named = settings["profile"] if profile or logger is None else None
        played = world.run_rounds(context.make_child(log.name), log, logger, named, changes)
    with begin_read(context) as db:
        totals = counts.count_totals(db, log.log_id)
    sizes = {
        split: len(rows) for split, rows in splits.items() if rows and split != gold.LOGGED_SPLIT
    }
    figures = (totals.interactions, totals.right, totals.wrong)
    return SimulateResult(log.name, created, current, *figures, sizes, dict(settings), played)


def _with_own_media(
    context: Context, splits: dict[str, list[GoldLabel]]
) -> dict[str, list[GoldLabel]]:
    """A log must outlive its data set's files."""
    copies = media_files.MediaCopier()
    objects = {row.state for rows in splits.values() for row in rows if row.state[0] != '"'}
    unpacked = zip(objects, map(unpack_state, objects), strict=True)
    kept = {
        stored: pack_state(copies.rename_files(state), fields)
        for stored, (state, fields) in unpacked
    }
    copies.write(get_media_folder(context))
    return {
        split: [row._replace(state=kept[row.state]) if row.state in kept else row for row in rows]
        for split, rows in splits.items()
    }


def _checked(
    n: int | None, flip: flip_spec.FlipSpec, seed: int, rounds: int
) -> tuple[float, float]:
    for flag, value, least in (("--n", n, 1), ("--rounds", rounds, 1)):
        if value is not None and value < least:
            raise InputError(f"{flag} is {value}, but must be at least {least}.")
    if seed < 0:
        raise InputError(f"--seed is {seed}, but can't be negative.")
    with suppress(ValueError):
        if all(0 <= rate <= 1 for rate in flip_spec.parse_flip_pair(flip)):
            return flip_spec.parse_flip_pair(flip)
    raise InputError(f"--flip is {flip}, but must be from 0 to 1, or two such rates: 0.3,0.02.")


def build_simulation_splits(
    context: Context, data: sources.Dataset, count: int | None, n: int | None, seed: int
) -> dict[str, list[GoldLabel]]:
    """The rows to log, those left over, and the held-out splits, each with its options."""
    labels, parts = data.labels, sampling.check_and_split(data, context.on_event)
    note(
        context,
        f"{data.name}: {len(parts.train):,} rows to log, after dropping {parts.repeats:,} repeats "
        f"and {parts.overlaps:,} texts that a held-out split has.",
    )
    if n is not None and n > len(parts.train):
        note(context, f"That is fewer than --n {n:,}, so all of them are logged.")
    n = min(n or len(parts.train), len(parts.train))
    shuffled = sampling.shuffle_records(parts.train, np.random.default_rng([seed, _SHUFFLE_STREAM]))
    while n < len(shuffled) and shuffled[n].id == shuffled[n - 1].id:
        n += 1  # A record is logged whole.
    if (records := len(sampling.group_by_record(shuffled[:n]))) < n:
        note(context, f"Each field is one interaction, so these are {records:,} records.")
    spare = sampling.group_by_record(shuffled[n:])[:_MAX_UNLOGGED]
    posed = sampling.assign_options(
        shuffled[: n + sum(map(len, spare))], labels, count, [seed, _OPTIONS_STREAM]
    )
    splits = {gold.LOGGED_SPLIT: posed[:n], UNLOGGED: posed[n:]}
    for split, examples in parts.held_out.items():
        splits.setdefault(
            split,
            sampling.assign_options(examples, labels, count, sampling.derive_split_seed(split)),
        )
    return {split: make_gold_labels(examples) for split, examples in splits.items()}


def _same_log(db: Db, name: str | None, settings: Mapping[str, Any]) -> logs.Log | None:
    """The log that already holds this simulation. A name that holds anything else is refused."""
    for log in logs.list_all(db):
        if log.simulated and log.settings == settings and name in (None, log.name):
            return log
        if log.name == name:
            raise InputError(
                f"The log {name} already exists, with other interactions. Choose another --log."
            )
    return None
