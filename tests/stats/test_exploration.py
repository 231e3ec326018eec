import numpy as np
import pytest

from decisiontool_runtime.routing.exploration import RULES, ExplorationRule

P = [0.6, 0.4, 0.0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("none", [1, 0, 0]),
        ("epsilon", [0.52, 0.38, 0.1]),
        ("sharpened", [0.7 * 36 / 52 + 0.1, 0.7 * 16 / 52 + 0.1, 0.1]),
        # gamma = 3 * 0.7 / 0.3 = 7
        ("inverse-gap", [1 - 1 / 4.4 - 1 / 7.2, 1 / (3 + 7 * 0.2), 1 / (3 + 7 * 0.6)]),
    ],
)
def test_actions_are_taken_as_often_as_their_propensities_say(rule, expected):
    p = np.tile([*P, 0.0], (100_000, 1))
    uniforms = np.random.default_rng(0).random(len(p))
    actions, propensities = ExplorationRule(rule, 0.3).draw(p, np.full(len(p), 3), uniforms)
    assert np.bincount(actions, minlength=3) / len(p) == pytest.approx(expected, abs=0.004)
    np.testing.assert_allclose(propensities, np.array(expected)[actions])


@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"none"}))
def test_every_option_keeps_its_floor(rule):
    p = np.random.default_rng(0).dirichlet([0.05] * 7, 500)
    chances = ExplorationRule(rule, 0.14).action_probabilities(p, np.full(len(p), 7))
    assert chances.min() >= 0.02 - 1e-12
    np.testing.assert_allclose(chances.sum(axis=1), 1)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0)])
def test_an_extreme_draw_takes_an_offered_option(rule, uniform):
    p = np.array([[0.05, 0.15] + [0.1] * 8 + [0.0]])
    actions, propensities = ExplorationRule(rule, 0.1).draw(p, np.array([10]), np.array([uniform]))
    assert actions[0] < 10
    assert propensities[0] > 0
