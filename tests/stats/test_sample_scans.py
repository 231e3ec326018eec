"""A threshold from a review's sample keeps its chance of failure."""

import numpy as np

from decisiontool.stats import risk_control
from decisiontool.stats.inference.partial_labels import PartialValues, ReviewSample


def test_the_settled_errors_do_not_choose_where_a_scan_starts():
    n, random, passed = 1000, np.random.default_rng(0), []
    confidence, is_open = np.linspace(1, 0.5, n), np.arange(n) % 50 == 25
    for _ in range(300):
        wrong, drawn = 1.0 * (random.random(n) < 0.051), is_open & (random.random(n) < 0.8)
        low, high = (np.where(is_open, end, wrong) for end in (0, 1))
        errors = PartialValues(
            low,
            high,
            np.where(drawn, wrong, low),
            np.where(drawn, wrong, high),
            np.where(is_open, 0.05, wrong),
            np.ones(n),
            np.arange(n),
            ReviewSample(0.8 * is_open, drawn, 1),
        )
        curve = errors.build_sampled_curve(confidence)
        forecast = errors.build_forecast_curve(confidence)
        passed.append(risk_control.find_threshold(curve, 0.05, 0.1, forecast) is not None)
    assert 0 < np.mean(passed) <= 0.1
