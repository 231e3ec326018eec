"""Groups evaluations by recipe. Runs share a recipe if they differ only in their seed."""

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
    """One of the group's runs, or None for another model's predictions."""
    by_seed: dict[int | None, Evaluation]


def group_by_data_hash(evaluations: Sequence[Evaluation]) -> dict[str, list[Evaluation]]:
    """Group evaluations by the hash of their rows. Only those in one group can be compared."""
    sets: dict[str, list[Evaluation]] = {}
    for evaluation in evaluations:
        sets.setdefault(evaluation.asked_sha256, []).append(evaluation)
    return sets


def name_evaluation_sets(sets: Mapping[str, Sequence[Evaluation]]) -> dict[str, str]:
    """Name each set after its split, adding the start of its hash if the name is ambiguous."""
    names = [rows[0].split for rows in sets.values()]
    return {
        key: name if names.count(name) == 1 else f"{name} [{key[:6]}]"
        for key, name in zip(sets, names, strict=True)
    }


def group_seeds(evaluations: Sequence[Evaluation], runs: Mapping[str, Run]) -> list[SeedGroup]:
    """Group evaluations of the same rows. A repeated seed counts once, by its newest run."""
    order = {run_id: index for index, run_id in enumerate(runs)}
    members: dict[str, dict[int | None, Evaluation]] = {}
    firsts: dict[str, Run | None] = {}
    for evaluation in sorted(evaluations, key=lambda e: order.get(e.run_id or "", len(order))):
        run = runs.get(evaluation.run_id or "")
        key = (
            evaluation.name
            if run is None
            else json.dumps(_build_recipe_key(run, runs), sort_keys=True)
        )
        if run is not None and evaluation.step != run.selected_step:
            key += LAST_SUFFIX
        members.setdefault(key, {})[run.seed if run else None] = evaluation
        firsts.setdefault(key, run)
    peers = [run for run in firsts.values() if run is not None]
    groups: list[SeedGroup] = []
    for key, run in firsts.items():
        suffix = LAST_SUFFIX if key.endswith(LAST_SUFFIX) else ""
        name = key if run is None else _name_recipe(run, peers, runs) + suffix
        if name in (taken := [group.name for group in groups]):
            name = make_unique_name(name, taken)
        groups.append(SeedGroup(name, run, members[key]))
    return groups


def choose_baseline(recipes: Sequence[T], count_seeds: Callable[[T], int]) -> T:
    """Return the first recipe that has enough seeds for a verdict, or else the first recipe."""
    return min(recipes, key=lambda recipe: count_seeds(recipe) < MIN_SEEDS)


def _name_correction(run: Run) -> str:
    """Name a correction, with its flip rates if they were given. Estimated rates vary by seed."""
    info = run.info
    if info.flip_rate in (None, 0, flip_spec.AUTO):
        return f"+{info.method}"
    rates = dict.fromkeys(flip_spec.parse_flip_pair(info.flip_rate))
    return f"+{info.method}({','.join(f'{rate:g}' for rate in rates)})"


def _build_recipe_key(run: Run, runs: Mapping[str, Run]) -> list[Any]:
    parent = _build_recipe_key(runs[run.parent_id], runs) if run.parent_id else None
    settings = _name_correction(run) if run.kind == RunKind.CORRECT else _flatten_settings(run)
    return [run.kind, run.log_id, run.data_sha256, settings, parent]


def _flatten_settings(run: Run) -> dict[str, Any]:
    """Return the settings that affect a run, other than its seed, by dotted key."""
    tables = {name: run.settings.get(name, {}) for name in ("head", "learner", "train")}
    unused = {"train.seed"}
    if run.kind == RunKind.LABELS:
        tables["train"] = tables["train"] | run.settings["labels"] | {"learner": run.learner}
        tables["arm"] = run.settings["arm"]
    else:
        unused |= {"train.validation_records", "train.source_cap"}
    if not tables["train"].get("several_right"):
        unused.add("train.several_right")
    return {k: value for k, value in flatten_keys(tables) if k not in unused and value is not None}


def _name_recipe(run: Run, peers: Sequence[Run], runs: Mapping[str, Run]) -> str:
    """Name a recipe after its learner, adding only what distinguishes it from its peers."""
    if run.kind == RunKind.CORRECT and run.parent_id:
        return _name_recipe(runs[run.parent_id], peers, runs) + _name_correction(run)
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
        _flatten_settings(peer)
        for peer in trained
        if (peer.learner, peer.profile, peer.n) == (run.learner, run.profile, run.n)
    ]
    for key, value in _flatten_settings(run).items():
        if any(other.get(key) != value for other in alike):
            parts.append(f"{key.rpartition('.')[2]}={value}")
    return ",".join(parts)
