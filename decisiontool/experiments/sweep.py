"""`sweep`: run a study's grid, doing only what the workspace lacks."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from decisiontool import extras, profiles
from decisiontool.context import Context, begin_write, caution, check_name, make_unique_name, note
from decisiontool.errors import InputError, format_count
from decisiontool.events import Caution, Event, Forecast, Note, OnEvent
from decisiontool.experiments import study_spec
from decisiontool.experiments.cell_runner import CellOutputs, CellRunner, describe_error
from decisiontool.experiments.study_data import StudyData
from decisiontool.experiments.study_spec import SweepCell
from decisiontool.experiments.table_plan import TablePlan
from decisiontool.experiments.thread_scheduler import ThreadScheduler
from decisiontool.labels.leakage_checks import DataCheckResult
from decisiontool.runs.run_lookup import ALL_STUDIES
from decisiontool_store.tracking import studies


@dataclass(frozen=True)
class StudySummary:
    name: str
    description: str
    cells: int
    path: str


@dataclass(frozen=True)
class SweepCellState:
    profile: str
    draw: int
    flip: float
    n: int | None
    learner: str
    variant: str
    seed: int | None
    status: Literal["done", "skipped", "pending", "failed"]
    """`skipped` was finished already. `pending` was left by a dry run or a failed gate."""
    log: str | None
    run: str | None
    run_id: str | None
    error: str | None


@dataclass(frozen=True)
class SweepResult:
    study: str
    dry_run: bool
    passed: bool
    """Whether the data passed its gates. If not, nothing was trained."""
    gates: list[DataCheckResult]
    done: int
    skipped: int
    pending: int
    failed: int
    cells: list[SweepCellState]
    seconds: float


def list_studies(context: Context, /) -> list[StudySummary]:
    """List the bundled studies."""
    found = {
        path: study_spec.load_study(path, {}, {})
        for path in study_spec.list_bundled_studies().values()
    }
    return [StudySummary(p.stem, s.description, len(s.cells()), str(p)) for p, s in found.items()]


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The arguments of `Workspace.sweep`, which describes each of them."""

    profiles: Sequence[str]
    seeds: Sequence[int]
    settings: Mapping[str, Any]
    name: str | None
    dry_run: bool
    ray: str | None
    cpus_per_cell: int | None


def sweep(context: Context, study: str | Path, config: SweepConfig) -> SweepResult:
    """Run the cells of a study that the workspace doesn't have yet."""
    _check_cluster(config.ray, config.cpus_per_cell)
    began, path = time.monotonic(), study_spec.locate_study(str(study))
    axes: dict[str, list[Any]] = {
        "profile": [profiles.make_reference(each, context.path) for each in config.profiles],
        "seed": list(config.seeds),
    }
    plan = study_spec.load_study(path, {k: v for k, v in axes.items() if v}, dict(config.settings))
    titles = [profiles.locate(each, context.path).stem for each in config.profiles]
    name = config.name or make_unique_name("-".join([path.stem, *titles]), [ALL_STUDIES])
    check_name("study", name)
    if name == ALL_STUDIES:
        raise InputError(f"{ALL_STUDIES!r} names every study at once. Choose another --name.")

    inner = context.make_child(None, _quietly(context.on_event))
    data = StudyData(inner, plan)
    changes = plan.cells()
    needs = TablePlan(plan).required_evaluations()
    work, splits = CellRunner(inner, plan, data, turns := ThreadScheduler()), data.hash_splits()
    _check_profiles(work, changes)
    checked = data.check()
    passed = all(each.passed for each in checked)
    states = {}
    for cell in changes:
        place = work.run(cell, changes[cell], needs[cell.arm], make=False)
        states[cell] = _state(cell, place, "skipped" if place.finished else "pending")
    waiting = [cell for cell, state in states.items() if state.status == "pending"]

    def remember() -> None:
        cells = list(map(asdict, states.values()))
        with begin_write(context) as db:
            studies.save(db, studies.StoredStudy(name, plan.model_dump(), cells, splits))

    def run(number: int) -> None:
        cell = waiting[number]
        note(context, f"[{number + 1}/{len(waiting)}] {cell}")
        try:
            place = work.run(cell, changes[cell], needs[cell.arm], make=True)
            states[cell] = _state(cell, place, "done")
        except Exception as error:  # Such as a GPU out of memory, which the next may not be.
            why = describe_error(error)
            caution(
                context,
                f"{'That cell' if config.ray is None else cell} failed: {why}",
                "sweep_cell_failed",
            )
            place = work.run(cell, changes[cell], needs[cell.arm], make=False)
            states[cell] = _state(cell, place, "failed", why)
        remember()

    if not passed:
        caution(
            context,
            f"The data of {name} failed a gate, so nothing is trained.",
            "data_check_failed",
        )
    elif not config.dry_run:
        note(context, f"{name}: {len(waiting):,} of {format_count(len(states), 'cell')} to run.")
        remember()
        if config.ray is None or not waiting:
            for number in range(len(waiting)):
                run(number)
        else:
            from decisiontool.experiments import ray_cluster

            with ray_cluster.open_executor(
                context, config.ray, config.cpus_per_cell or 1, turns
            ) as joined:
                inner.executor = joined
                turns.run_all(run, range(len(waiting)), joined.max_concurrent_cells)
    tally = [state.status for state in states.values()]
    return SweepResult(
        name,
        config.dry_run,
        passed,
        checked,
        **{status: tally.count(status) for status in ("done", "skipped", "pending", "failed")},
        cells=list(states.values()),
        seconds=time.monotonic() - began,
    )


def _check_cluster(address: str | None, cpus_per_cell: int | None) -> None:
    if address is not None:
        extras.require_extra("ray", "sweep --ray", "ray")
    if cpus_per_cell is not None and (address is None or cpus_per_cell < 1):
        raise InputError("--cpus-per-cell goes with --ray, and must be at least 1.")


def _check_profiles(
    work: CellRunner, changes: Mapping[SweepCell, study_spec.StudyOverrides]
) -> None:
    """A misspelt key should stop a study at once, and not its last cell."""
    recipes = [work.load_profile(cell, each) for cell, each in changes.items()]

    from decisiontool.learning.trainer import loop
    from decisiontool.learning.wrappers import storage

    for cell, profile in zip(changes, recipes, strict=True):
        storage.validate_head_settings(profile.head_type, profile.head_settings, profile.origin)
        if cell.arm.learner != study_spec.START:
            loop.make_learner(profile)


def _state(
    cell: SweepCell, place: CellOutputs, status: Any, error: str | None = None
) -> SweepCellState:
    return SweepCellState(
        **vars(cell.arm),
        seed=cell.seed,
        status=status,
        log=place.log.name if place.log else None,
        run=place.run.name if place.run else None,
        run_id=place.run.run_id if place.run else None,
        error=error,
    )


def _quietly(on_event: OnEvent) -> OnEvent:
    """Without each cell's running commentary, and with each warning once."""
    given: set[Caution] = set()

    def listener(event: Event) -> None:
        if isinstance(event, Caution):
            if event in given:
                return
            given.add(event)
        if isinstance(event, Forecast) or not isinstance(event, Note):
            on_event(event)

    return listener
