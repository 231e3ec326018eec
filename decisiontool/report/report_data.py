"""Collects the data for the HTML report and its figures, without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.context import Context
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation import inspection
from decisiontool.evaluation.cascade_bill import CascadeBill
from decisiontool.evaluation.comparison import leaderboard, seed_curves
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.comparison.seed_curves import SeedPoint
from decisiontool.evaluation.inspection import EvaluationCurves, EvaluationRecords
from decisiontool.logs import activity
from decisiontool.logs.activity import LogActivity
from decisiontool.policies import policy_versions
from decisiontool.policies.policy_versions import PolicyHistory
from decisiontool.runs import run_lookup
from decisiontool_store.tracking.runs import Run, StoredCheckpoint

_MAX_HEADS = 5


@dataclass(frozen=True)
class ReportData:
    board: Leaderboard
    head_curves: dict[str, EvaluationCurves]
    """Each head's curves, by its title. The report examines the first head in detail."""
    calibration_curves: dict[str, EvaluationCurves]
    """The first head's curves, before and after any correction."""
    first: LeaderboardEntry | None
    rows: EvaluationRecords | None
    selection: list[tuple[Run, list[StoredCheckpoint]]]
    points: list[SeedPoint]
    activity: LogActivity | None
    policies: PolicyHistory | None
    bill: CascadeBill | None


def _select_heads(board: Leaderboard, names: Sequence[str]) -> list[LeaderboardEntry]:
    """Return the named heads, or by default the live one and the most accurate of each learner."""
    names = [board.live if name == run_lookup.LIVE else name for name in names]
    for name in names:
        if name not in board.entries:
            raise build_unknown_error("head", name, board.entries)
        if board.entries[name].evaluation is None:
            raise InputError(f"{name} hasn't been evaluated. Run `decisiontool eval {name}`.")
    return [board.entries[name] for name in names] or board.best_entries(_MAX_HEADS)


def _load_curves(
    context: Context, entries: Sequence[LeaderboardEntry]
) -> dict[str, EvaluationCurves]:
    return {e.title: inspection.load_curves(context, e.evaluation) for e in entries if e.evaluation}


def load_risk_curves(
    context: Context, split: str | None, names: Sequence[str]
) -> dict[str, EvaluationCurves]:
    """Load only the curves that the chart of risk against coverage needs."""
    board = leaderboard.load_leaderboard(context, split)
    return _load_curves(context, _select_heads(board, names))


def collect_report_data(
    context: Context, split: str | None, names: Sequence[str], bill: CascadeBill | None
) -> ReportData:
    board = leaderboard.load_leaderboard(context, split, strict=True)
    entries = _select_heads(board, names)
    first = entries[0] if entries else None
    correction_pair = (
        [entry for entry in board.find_correction_pair(first) if entry] if first else []
    )
    evaluation = first.evaluation if first else None
    return ReportData(
        board=board,
        head_curves=_load_curves(context, entries),
        calibration_curves=_load_curves(context, correction_pair),
        first=first,
        rows=inspection.load_records(context, evaluation) if evaluation else None,
        selection=leaderboard.load_selection_curves(
            context, [entry.run for entry in entries if entry.run]
        ),
        points=seed_curves.load_points(context, board),
        activity=activity.read_activity(context, board.log) if board.log else None,
        policies=policy_versions.list_policies(context) if board.log else None,
        bill=bill,
    )
