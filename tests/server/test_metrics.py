import math

import pytest

from tests.server.conftest import KEY, read_metrics

REQUESTS = "decisiontool_requests_total"


@pytest.mark.parametrize("shadow", [False, True])
def test_the_metrics_count_requests_answers_and_outcomes(serve, fake_predictor, shadow):
    server = serve(key=KEY, shadow=shadow)
    assert math.isnan(read_metrics(server)("decisiontool_deferral_share"))
    server.workspace.set_policy(changes={"threshold": 0.8}, reason="An audit", activate=True)
    ids = [server.ask(state).body["id"] for state in ("cards", "fraud", "unclear")]
    assert ["repeated" in server.ask("travel", id="twice").body for _ in "12"] == [False, True]
    outcomes = [{"outcome": True, "action": "cards"}, {"outcome": "wrong", "action": "fraud"}]
    outcomes += [{"correction": "billing"}]
    assert server.report([{"id": i} | x for i, x in zip(ids, outcomes, strict=True)]).status == 200
    assert server.report({"id": ids[0], "correction": "no such option"}).status == 422
    assert server.ask(model="private-model").status == 400
    assert server.send("/private-path").status == 404
    assert server.send("/metrics", authorization="").status == 403

    get = read_metrics(server)
    assert [get(REQUESTS, path="/v1/systemone", status=x) for x in ("200", "400")] == [5, 1]
    assert get(REQUESTS, path="other", status="404") == 1
    assert get(REQUESTS, path="/metrics", status="403") == 1
    assert get("decisiontool_request_duration_seconds_count", path="/v1/systemone") == 6
    assert get("decisiontool_request_duration_seconds_sum", path="/v1/systemone") > 0
    assert [get("decisiontool_answers_total", route=x) for x in ("act", "defer")] == [3, 1]
    assert get("decisiontool_deferral_share") == 0.25
    for outcome in ("right", "wrong", "unstated"):
        assert get("decisiontool_outcomes_total", outcome=outcome) == 1
    assert "private" not in server.send("/metrics").body
