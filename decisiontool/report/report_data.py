"""Everything that the HTML report and its figures show, gathered with no model."""

from collections.abc import Sequence
from dataclasses import dataclass

from decisiontool.context import Context
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation import inspection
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

_MOST_HEADS = 5


@dataclass(frozen=True)
class ReportData:
    board: Leaderboard
    head_curves: dict[str, EvaluationCurves]
    """By title. The first is the head that the report looks into."""
    calibration_curves: dict[str, EvaluationCurves]
    """That head's, before and after any correction."""
    first: LeaderboardEntry | None
    rows: EvaluationRecords | None
    selection: list[tuple[Run, list[StoredCheckpoint]]]
    points: list[SeedPoint]
    activity: LogActivity | None
    policies: PolicyHistory | None


def select_heads(
    found: Leaderboard, names: Sequence[str] = (), most: int = _MOST_HEADS
) -> list[LeaderboardEntry]:
    """Those named. Or else the live head, and then the most accurate of each learner."""
    for name in (found.live if each == run_lookup.LIVE else each for each in names):
        if name not in found.entries:
            raise build_unknown_error("head", name, found.entries)
        if found.entries[name].evaluation is None:
            raise InputError(f"{name} hasn't been evaluated. Run `decisiontool eval {name}`.")
    named = [found.entries[found.live if each == run_lookup.LIVE else each] for each in names]
    return named or found.best_entries(most)


def load_curves(
    context: Context, entries: Sequence[LeaderboardEntry]
) -> dict[str, EvaluationCurves]:
    return {e.title: inspection.load_curves(context, e.evaluation) for e in entries if e.evaluation}


def load_risk_curves(
    context: Context, split: str | None, names: Sequence[str]
) -> dict[str, EvaluationCurves]:
    """Only the risk against coverage."""
    found = leaderboard.load_leaderboard(context, split)
    return load_curves(context, select_heads(found, names))


def collect_report_data(context: Context, split: str | None, names: Sequence[str]) -> ReportData:
    found = leaderboard.load_leaderboard(context, split, strict=True)
    entries = select_heads(found, names)
    first = entries[0] if entries else None
    others = [each for each in found.find_correction_pair(first) if each] if first else []
    return ReportData(
        board=found,
        head_curves=load_curves(context, entries),
        calibration_curves=load_curves(context, others),
        first=first,
        rows=inspection.load_records(context, first.evaluation)
        if first and first.evaluation
        else None,
        selection=leaderboard.load_selection_curves(
            context, [entry.run for entry in entries if entry.run]
        ),
        points=seed_curves.load_points(context, found),
        activity=activity.read_activity(context, found.log) if found.log else None,
        policies=policy_versions.list_policies(context) if found.log else None,
    )
