from datetime import datetime, timedelta

import pytest

from decisiontool.evaluation import inspection
from decisiontool.evaluation.comparison import leaderboard
from decisiontool.logs import activity


def test_curves_and_bins_give_back_the_stored_metrics_across_pages(demo_workspace, monkeypatch):
    monkeypatch.setattr(inspection, "_SCORES_PER_PAGE", 50)
    monkeypatch.setattr(inspection, "_ROWS_PER_PAGE", 50)
    entry = leaderboard.load_leaderboard(demo_workspace).entries["start"]
    shape, rows = (
        each(demo_workspace, entry.evaluation)
        for each in (inspection.load_curves, inspection.load_records)
    )
    gaps = sum(each.n * abs(each.accuracy.value - each.confidence) for each in shape.bins) / 120
    assert gaps == pytest.approx(entry.metrics["ece"].value)
    assert shape.risk.mean() == pytest.approx(entry.metrics["aurc"].value)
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
    found, stats = (
        activity.read_activity(workspace, leaderboard.load_leaderboard(workspace).log),
        workspace.log_stats(),
    )
    assert found.unit == stats.period == "week"
    assert [(t.name, t.right, t.wrong, t.pending) for t in found.over_time] == [
        (str(p.start), p.right, p.wrong, p.pending) for p in stats.over_time
    ]
