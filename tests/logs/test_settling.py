import random

import pytest

from decisiontool import InputError
from decisiontool.stats.outcome_delays import AgeGroupCounts, detect_skew

TOPICS = ("billing", "cards", "fraud")


def test_estimates_are_unbiased_with_the_settling_time_and_warned_of_without(
    workspace, tiny_default_profile, draw_ticket, clock, warnings_text, warning_codes, events
):
    """Failures arrive within hours, and successes within four days. The logger picks at random."""
    draw, rows, cases = random.Random(0), [], [draw_ticket() for _ in range(6000)]
    for i, (text, topic) in enumerate(cases):
        action, age = draw.choice(TOPICS), 7 * (1 - i / len(cases))
        delay = draw.uniform(2, 4) if action == topic else draw.uniform(0, 0.2)
        rows.append({"state": text, "action": action, "propensity": 1 / 3})
        rows[-1] |= {
            "time": clock.ago(days=age),
            "outcome": action == topic if delay < age else None,
        }
    workspace.import_log(rows)
    replies = workspace.decider(logged=False).decide({"state": text} for text, _ in cases)
    choices = (reply["answers"]["answer"]["choice"] for reply in replies)
    truth = sum(choice == topic for choice, (_, topic) in zip(choices, cases, strict=True)) / len(
        cases
    )

    unsettled = workspace.evaluate(flip_rate=0).metrics["snips"]
    assert unsettled.value < truth - 0.05
    assert unsettled.low < truth < unsettled.high
    assert "delay_bias" in warning_codes()
    assert "Successes seem to arrive later" in warnings_text()
    assert any("log settle" in advice for advice in workspace.log_stats().advice)

    workspace.settle("4d")
    events.clear()
    settled = workspace.evaluate(flip_rate=0)
    assert settled.n == pytest.approx(6000 * 3 / 7, abs=1)
    assert warning_codes() == []
    for name in ("accuracy", "dr", "snips"):
        assert settled.metrics[name].low < truth < settled.metrics[name].high
    assert settled.metrics["accuracy"].value == pytest.approx(truth, abs=0.03)
    assert workspace.train().n == settled.n


@pytest.mark.parametrize(
    ("young", "is_skewed"),
    [
        (AgeGroupCounts(100, 200, 700), True),
        (AgeGroupCounts(240, 60, 700), False),
        (AgeGroupCounts(400, 600, 0), False),
    ],
    ids=["slow successes", "both as slow", "a worse router"],
)
def test_only_lateness_that_skews_is_reported(young, is_skewed):
    assert (detect_skew([young, AgeGroupCounts(8000, 2000, 0)]) is not None) == is_skewed


def test_unsettled_rows_affect_no_policy_selection_or_correction(deployed_workspace, router_rows):
    deployed_workspace.settle("5d")
    before = (
        deployed_workspace.fit_policy(max_risk=0.1),
        deployed_workspace.select(["first", "start"]),
        deployed_workspace.correct("first"),
    )
    deployed_workspace.import_log(router_rows(200, days=(4, 0), prefix="young"))
    assert deployed_workspace.fit_policy("first", max_risk=0.1).data_sha256 == before[0].data_sha256
    assert deployed_workspace.select(["first", "start"]).ranked_on == before[1].ranked_on == 600
    assert deployed_workspace.correct("first").temperature == before[2].temperature
    assert deployed_workspace.log_stats().unsettled == 200
    with pytest.raises(InputError, match="younger than the log's settling time, 5d"):
        deployed_workspace.train(since="3d")


def test_silence_counts_as_right_only_when_asked_and_a_late_complaint_wins(
    workspace, clock, exported, cli_json, tmp_path
):
    def outcomes():
        return {row["id"]: (row["outcome"], row.get("inferred")) for row in exported()}

    row = {"state": "t", "options": ["a", "b"], "action": "a", "time": clock.ago(days=4)}
    workspace.import_log(
        [
            *(row | {"id": "quiet"}, row | {"id": "moved", "correction": "b"}),
            row | {"id": "young", "time": clock.ago(days=1)},
            row | {"id": "deferred", "action": None, "route": "defer"},
        ]
    )
    assert workspace.settle("3d").inferred == 0
    assert cli_json("log", "settle", "3d", "--infer-right")["inferred"] == 1
    pending = dict.fromkeys(("young", "deferred"), (None, None))
    assert outcomes() == {"quiet": (True, True), "moved": (False, None)} | pending
    clock.advance(days=3)
    workspace.log_outcome("quiet", correction="b", time=clock.ago(days=6))
    assert (outcomes()["quiet"], outcomes()["young"]) == ((False, None), (True, True))
    workspace.export_log("all.csv")
    assert type(workspace)(tmp_path / "copy").import_log("all.csv").right == 1
    assert type(workspace)(tmp_path / "copy").log_stats().inferred == 1
    assert workspace.settle("off").withdrawn == 2 and outcomes()["young"] == (None, None)


def test_a_log_of_only_complaints_is_advised_to_infer_right(workspace, router_rows):
    rows = router_rows(300)
    workspace.import_log(
        r | {"correction": None} if r["action"] == r["correction"] else r for r in rows
    )
    assert any("--infer-right" in advice for advice in workspace.log_stats().advice)


def test_a_guarantee_on_inferred_outcomes_is_an_estimate(deployed_workspace, draw_ticket, clock):
    deployed_workspace.settle("1d", infer_right=True)
    deployed_workspace.decider(policy=1).decide({"state": draw_ticket()[0]} for _ in range(300))
    clock.advance(days=2)
    fitted = deployed_workspace.fit_policy(max_risk=0.1, since="3d")
    assert fitted.guarantee == "estimated" and "inferred" in " ".join(fitted.reasons)


def test_a_bad_settling_time_is_refused(workspace, cli):
    for argument in ("3", "3m", "0d", "--infer-right", "999y"):
        cli("log", "settle", argument, code=2)
    assert workspace.list_logs() == []
