"""`select`: the choice among checkpoints, and among runs, from held-out outcomes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.errors import InputError
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import Verdict, verdict_of
from decisiontool.workflows import naming
from decisiontool.workflows.context import Context, find_log, reading
from decisiontool_store import logs, runs
from decisiontool_store.connection import Db
from decisiontool_store.runs import Run


@dataclass(frozen=True)
class CheckpointRow:
    step: int
    criterion: float
    loss: float
    selected: bool
    diagnostics: dict[str, float]


@dataclass(frozen=True)
class Candidate:
    head: str
    selected_step: int
    criterion: float


@dataclass(frozen=True)
class Selection:
    head: str
    run_id: str
    selected_step: int
    criterion: float
    held_out: int
    against: str
    """The head that `gain` and `verdict` compare it with."""
    gain: Estimate
    verdict: Verdict
    promoted: bool
    """Whether it is the log's live head."""
    checkpoints: list[CheckpointRow]
    candidates: list[Candidate]
    """Best first."""


def select(context: Context, /, names: Sequence[str] = ()) -> Selection:
    """The best checkpoint of the named runs (default: the newest), by held-out likelihood."""
    with reading(context) as db:
        log = find_log(db, context)
        named = [_trained(db, log, name) for name in names or [naming.LATEST]]
        found = {run.run_id: run for run in named}
        points = {run_id: runs.checkpoints(db, run_id) for run_id in found}
        names_by_id = {run.run_id: run.name for run in runs.every(db)}
        live = runs.live_id(db, log.log_id)
    if len({run.diagnostics["held_out_sha256"] for run in named}) > 1:
        raise InputError(
            "These runs held out different interactions, so their scores can't be compared. "
            "Name runs that were trained on the same rows, or one at a time."
        )
    scores = {run_id: max(p.criterion for p in each) for run_id, each in points.items()}
    ranked = sorted(found.values(), key=lambda run: -scores[run.run_id])
    best = ranked[0]
    gain = Estimate(**best.diagnostics["gain"])
    return Selection(
        head=best.name,
        run_id=best.run_id,
        selected_step=best.selected_step,
        criterion=scores[best.run_id],
        held_out=best.diagnostics["held_out"],
        against=names_by_id[best.parent_id] if best.parent_id else naming.START,
        gain=gain,
        verdict=verdict_of(gain),
        promoted=best.run_id == live,
        checkpoints=[
            CheckpointRow(**vars(point), selected=point.step == best.selected_step)
            for point in points[best.run_id]
        ],
        candidates=[Candidate(r.name, r.selected_step, scores[r.run_id]) for r in ranked],
    )


def _trained(db: Db, log: logs.Log, name: str) -> Run:
    """A correction has no checkpoints of its own, so it stands for the run that it corrects."""
    run = naming.find(db, log, name)
    run = run and naming.uncorrected(db, run)
    if run is None or run.kind == naming.START:
        raise InputError(f"{name} was never trained, so it has no checkpoints. Name a run.")
    return run
