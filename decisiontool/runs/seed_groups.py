"""Evaluations grouped by recipe: the runs that differ only in their seed."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from decisiontool import flip_spec
from decisiontool.context import make_unique_name
from decisiontool.dotted_keys import flatten_keys
from decisiontool.runs.run_lookup import LAST_SUFFIX
from decisiontool.stats.verdicts import MIN_SEEDS
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run, RunKind

T = TypeVar("T")


@dataclass(frozen=True)
class SeedGroup:
    name: str
    run: Run | None
    """One of its runs, or None for another model's predictions."""
    by_seed: dict[int | None, Evaluation]


def group_by_data_hash(evaluations: Sequence[Evaluation]) -> dict[str, list[Evaluation]]:
    """Evaluations by the hash of the rows that they judged. Only those of one hash compare."""
    sets: dict[str, list[Evaluation]] = {}
    for evaluation in evaluations:
        sets.setdefault(evaluation.data_sha256, []).append(evaluation)
    return sets


def name_evaluation_sets(sets: Mapping[str, Sequence[Evaluation]]) -> dict[str, str]:
    """Each set's split, with the start of its hash where another set has that name too."""
    names = [rows[0].split for rows in sets.values()]
    return {
        key: name if names.count(name) == 1 else f"{name} [{key[:6]}]"
        for key, name in zip(sets, names, strict=True)
    }


def group_seeds(evaluations: Sequence[Evaluation], runs: Mapping[str, Run]) -> list[SeedGroup]:
    """Group evaluations of the same rows. A repeated seed counts once, by its newest run."""
    order = {run_id: place for place, run_id in enumerate(runs)}
    members: dict[str, dict[int | None, Evaluation]] = {}
    firsts: dict[str, Run | None] = {}
    for evaluation in sorted(evaluations, key=lambda e: order.get(e.run_id or "", len(order))):
        run = runs.get(evaluation.run_id or "")
        key = evaluation.name if run is None else json.dumps(_recipe(run, runs), sort_keys=True)
        if run is not None and evaluation.step != run.selected_step:
            key += LAST_SUFFIX
        members.setdefault(key, {})[run.seed if run else None] = evaluation
        firsts.setdefault(key, run)
    groups: list[SeedGroup] = []
    for key, run in firsts.items():
        peers = [other for other in firsts.values() if other is not None]
        name = (
            key
            if run is None
            else _name(run, peers, runs) + LAST_SUFFIX * key.endswith(LAST_SUFFIX)
        )
        taken = [group.name for group in groups]
        groups.append(
            SeedGroup(make_unique_name(name, taken) if name in taken else name, run, members[key])
        )
    return groups


def choose_baseline(recipes: Sequence[T], count_seeds: Callable[[T], int]) -> T:
    """Return the first recipe that has enough seeds for a verdict, or else the first recipe."""
    return min(recipes, key=lambda recipe: count_seeds(recipe) < MIN_SEEDS)


def _correction(run: Run) -> str:
    """With a rate that was given. An estimated one differs from seed to seed."""
    given = run.info.flip_rate
    rates = (
        []
        if given in (None, 0, flip_spec.AUTO)
        else dict.fromkeys(flip_spec.parse_flip_pair(given))
    )
    return f"+{run.info.method}" + f"({','.join(f'{r:g}' for r in rates)})" * bool(rates)


def _recipe(run: Run, runs: Mapping[str, Run]) -> list[Any]:
    parent = _recipe(runs[run.parent_id], runs) if run.parent_id else None
    own = _correction(run) if run.kind == RunKind.CORRECT else _settings(run)
    return [run.kind, run.log_id, run.data_sha256, own, parent]


def _settings(run: Run) -> dict[str, Any]:
    """What shapes a run, other than its seed, by dotted key."""
    tables = {name: run.settings.get(name, {}) for name in ("head", "learner", "train")}
    if run.kind == RunKind.LABELS:
        tables["train"] = tables["train"] | run.settings["labels"] | {"learner": run.learner}
        tables["arm"] = run.settings["arm"]
    unused = {"train.seed"} | (
        set() if run.kind == RunKind.LABELS else {"train.validation_records", "train.source_cap"}
    )
    unused |= set() if tables["train"].get("several_right") else {"train.several_right"}
    return {k: value for k, value in flatten_keys(tables) if k not in unused and value is not None}


def _name(run: Run, peers: Sequence[Run], runs: Mapping[str, Run]) -> str:
    """The learner, with only as much more as tells this recipe from the others."""
    if run.kind == RunKind.CORRECT and run.parent_id:
        return _name(runs[run.parent_id], peers, runs) + _correction(run)
    if run.learner is None:
        return run.name
    trained = [peer for peer in peers if peer.learner is not None]
    parts = [run.learner]
    if any(peer.profile != run.profile for peer in trained):
        parts.append(f"profile={run.profile}")
    if any(peer.n != run.n for peer in trained):
        parts.append(f"n={run.n}")
    if run.parent_id:
        parts.append(f"from={runs[run.parent_id].name}")
    alike = [
        _settings(peer)
        for peer in trained
        if (peer.learner, peer.profile, peer.n) == (run.learner, run.profile, run.n)
    ]
    for key, value in _settings(run).items():
        if value is not None and any(other.get(key) != value for other in alike):
            parts.append(f"{key.rpartition('.')[2]}={value}")
    return ",".join(parts)
