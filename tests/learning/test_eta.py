import pytest

from decisiontool import Forecast
from decisiontool.learning.trainer import eta


def test_a_long_run_gives_its_time_before_its_first_step_and_trains_the_same(
    simulated_workspace, events, monkeypatch
):
    options = {"learner": "caps-brier", "n": 60, "settings": {"train.steps": 5}}
    quick = simulated_workspace.train(**options)
    assert not any(isinstance(event, Forecast) for event in events)
    events.clear()
    monkeypatch.setattr(eta, "MIN_ETA_SECONDS", 0)
    assert simulated_workspace.train(**options).weights_sha256 == quick.weights_sha256
    first = next(
        e for e in events if isinstance(e, Forecast) or getattr(e, "task", "") == "Training"
    )
    assert "for 5 steps" in first.text


def test_the_forecast_counts_steps_left_and_checks():
    class TimedTrainer:
        records_per_step = 32

        def time_trial_batch(self):
            return 0.5

    forecasts = []
    eta.report_eta(TimedTrainer(), 100, {100, 200, 300}, 1000, forecasts.append)
    assert forecasts[0].seconds == pytest.approx(0.5 * (200 * 32 + 0.45 * 3 * 1000))
    assert "about 65 minutes for 200 steps" in forecasts[0].text
