import pytest

from decisiontool.logs.training_rows import get_external_pick
from tests.fixtures.interactions import make_interaction


@pytest.mark.parametrize(
    ("values", "pick"),
    [
        ({}, "a"),
        ({"propensity": 0.9}, "a"),
        ({"propensity": 0.05}, None),
        ({"recommendation": "a", "propensity": 0.9}, None),
        ({"route": "act", "recommendation": "a", "propensity": 1.0}, None),
        ({"route": "act", "recommendation": "b", "propensity": 0.6}, None),
        ({"route": "act", "recommendation": "b"}, "a"),
        ({"route": "act", "recommendation": "a", "suggestion": "b"}, "b"),
        ({"route": "shadow", "recommendation": "a"}, "a"),
        ({"route": "defer", "recommendation": "b"}, "a"),
    ],
)
def test_only_a_pick_made_by_someone_else_is_external(values, pick):
    assert get_external_pick(make_interaction(**values)) == pick
