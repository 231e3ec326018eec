"""`select`: the choice among checkpoints, and among runs, from held-out outcomes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.errors import InputError
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import Verdict, verdict_of
from decisiontool.workflows import naming
from decisiontool.workflows.context import Context, caution, find_log, reading
from decisiontool.workflows.promote import make_live
from decisiontool_store import logs, promotions, runs
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db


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
    criterion: float | None


@dataclass(frozen=True)
class Selection:
    head: str
    run_id: str
    selected_step: int
    criterion: float | None
    """None, like `gain`, for an imported head, which this log's outcomes never judged."""
    held_out: int
    on_labels: bool
    """Whether those were labels, as under `train --labels`, and not logged outcomes."""
    against: str
    """The head that `gain` and `verdict` compare it with."""
    gain: Estimate | None
    verdict: Verdict
    promoted: bool
    """Whether it is the log's live head."""
    checkpoints: list[CheckpointRow]
    candidates: list[Candidate]
    """Best first."""


def select(
    context: Context, /, names: str | Sequence[str] = (), *, promote: bool = False, reason: str = ""
) -> Selection:
    """The best checkpoint of the named runs (default: the newest), by held-out likelihood.

    With `promote`, it becomes the live head. A correction is scored as the run that it corrects.
    """
    names = [names] if isinstance(names, str) else names or [naming.LATEST]
    with reading(context) as db:
        log = find_log(db, context)
        named = {run.run_id: run for run in (_find(db, log, name) for name in names)}
        trained = {run_id: naming.uncorrected(db, run) for run_id, run in named.items()}
        points = {run_id: runs.checkpoints(db, run.run_id) for run_id, run in trained.items()}
        names_by_id = {run.run_id: run.name for run in runs.every(db)}
        live = promotions.live_id(db, log.log_id)
    if len({run.diagnostics.get("held_out_sha256", key) for key, run in trained.items()}) > 1:
        raise InputError(
            "These runs held out different interactions, so their scores can't be compared. "
            "Name runs that were trained on the same rows, or one at a time."
        )
    scores = {key: max((p.criterion for p in each), default=None) for key, each in points.items()}
    ranked = sorted(named, key=lambda run_id: -(scores[run_id] or 0))
    best, source = named[ranked[0]], trained[ranked[0]]
    gain = Estimate(**source.diagnostics["gain"]) if "gain" in source.diagnostics else None
    selection = Selection(
        head=best.name,
        run_id=best.run_id,
        selected_step=source.selected_step,
        criterion=scores[best.run_id],
        held_out=source.diagnostics.get("held_out", 0),
        on_labels=source.kind == "labels",
        against=names_by_id[source.parent_id] if source.parent_id else naming.START,
        gain=gain,
        verdict="unresolved" if gain is None else verdict_of(gain),
        promoted=promote or best.run_id == live,
        checkpoints=[
            CheckpointRow(**vars(point), selected=point.step == source.selected_step)
            for point in points[best.run_id]
        ],
        candidates=[Candidate(named[k].name, trained[k].selected_step, scores[k]) for k in ranked],
    )
    if promote:
        make_live(context, best, reason)
        if selection.verdict == "worse":
            caution(
                context,
                f"{best.name} explains held-out outcomes less well than {selection.against}. "
                "`decisiontool select --rollback` undoes this promotion.",
            )
    return selection


def _find(db: Db, log: logs.Log, name: str) -> Run:
    run = naming.find(db, log, name)
    if run is None or run.kind == naming.START:
        raise InputError(f"{name} was never trained, so it has no checkpoints. Name a run.")
    return run
