from datetime import datetime, timedelta

import pytest

from decisiontool.evaluation import inspection
from decisiontool.evaluation.comparison import leaderboard
from decisiontool.logs import activity


def test_curves_and_bins_give_back_the_stored_metrics_across_pages(demo_workspace, monkeypatch):
    monkeypatch.setattr(inspection, "_SCORES_PER_PAGE", 50)
    monkeypatch.setattr(inspection, "_ROWS_PER_PAGE", 50)
    entry = leaderboard.load_leaderboard(demo_workspace).entries["start"]
    curves = inspection.load_curves(demo_workspace, entry.evaluation)
    rows = inspection.load_records(demo_workspace, entry.evaluation)
    gaps = sum(b.n * abs(b.accuracy.value - b.confidence) for b in curves.bins) / 120
    assert gaps == pytest.approx(entry.metrics["ece"].value)
    assert curves.risk.mean() == pytest.approx(entry.metrics["aurc"].value)
    assert rows.known.mean() == pytest.approx(entry.metrics["accuracy"].value)


def test_activity_read_in_pages_equals_log_stats(workspace, add_log, monkeypatch):
    monkeypatch.setattr(activity, "_ROWS_PER_PAGE", 7)
    start = datetime(2026, 3, 1)
    rows = [
        (
            f"s{i}",
            ["cards", "fraud"][i % 2],
            [True, False, None][i % 3],
            {"time": start + timedelta(i)},
        )
        for i in range(40)
    ]
    add_log("desk", rows)
    timeline = activity.read_activity(workspace, leaderboard.load_leaderboard(workspace).log)
    stats = workspace.log_stats()
    assert timeline.unit == stats.period == "week"
    assert [(t.name, t.right, t.wrong, t.pending) for t in timeline.over_time] == [
        (str(p.start), p.right, p.wrong, p.pending) for p in stats.over_time
    ]
