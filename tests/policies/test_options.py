import numpy as np
import pytest
import torch

from decisiontool import InputError, Workspace
from decisiontool.learning.head import Answers
from decisiontool.learning.merged import Merges
from decisiontool.schema.records import Field, Option, Record


def test_a_rename_changes_names_and_nothing_else(live, answer, exported, routed, cli):
    live.set_policy(changes={"thresholds": {"billing": 1.0}}, activate=True)
    decider, before = live.decider(), live.decide("my invoice charge", id="old")
    size = live.log_stats().interactions
    cli("options", "rename", "billing", "Money matters")
    (after,) = (r["answers"]["answer"] for r in decider.decide([{"state": "my invoice charge"}]))
    was = before["answers"]["answer"]["probabilities"]
    assert after["probabilities"] == {"Money matters": was.pop("billing")} | was
    assert (after["choice"], after["rule"]) == ("Money matters", "threshold")
    assert answer("my invoice charge", options="billing,cards,fraud")["rule"] == "threshold"
    assert live.show_policy().rules["thresholds"] == {"Money matters": 1.0}
    assert live.show_decision("old").fields[0].answer == "Money matters"
    assert {row["correction"] for row in exported()} == {"Money matters", "cards", "fraud", None}
    live.log_outcome("old", correction="billing")
    live.set_policy(changes={"thresholds": {"Money matters": None}}, activate=True)
    assert answer("my invoice charge")["action"] == "Money matters"
    assert live.log_stats().interactions == size + 3 and live.verify_audit().passed


def test_rows_with_no_id_are_still_repeats_under_either_name(empty):
    rows = [{"state": f"t{i}", "action": "ab"[i % 2], "outcome": 1} for i in range(6)]
    empty.import_log(rows)
    empty.rename_option("a", "z")
    renamed = [row | {"action": row["action"].replace("a", "Z")} for row in rows]
    assert empty.import_log(rows).added == empty.import_log(renamed).added == 0
    assert [(o.name, o.confirmed) for o in empty.list_options()] == [("b", 3), ("z", 3)]


def test_labels_under_the_new_name_meet_the_learned_weights(live, ticket):
    cases = [ticket() for _ in range(60)]
    for file, name in (("old.csv", "billing"), ("new.csv", "zebra")):
        lines = (f"{text},{topic.replace('billing', name)}\n" for text, topic in cases)
        (live.path.parent / file).write_text("text,label\n" + "".join(lines))
    before = live.evaluate(data="old.csv").metrics["nll"].value
    live.rename_option("billing", "zebra")
    assert live.evaluate(data="new.csv").metrics["nll"].value == pytest.approx(before)


def test_a_merge_adds_probabilities_and_joins_history(live, answer, exported):
    before = answer("stolen wallet", logged=False)["probabilities"]
    taken = {o.option: o.taken for o in live.log_stats().options}
    live.merge_option("fraud", "cards")
    after = answer("stolen wallet", logged=False)["probabilities"]
    assert after == pytest.approx(
        {"billing": before["billing"], "cards": 1 - before["billing"]}, abs=1e-6
    )
    joined = {"billing": taken["billing"], "cards": taken["cards"] + taken["fraud"]}
    assert {o.option: o.taken for o in live.log_stats().options} == joined
    assert all(r["outcome"] == (r["action"] == r["correction"]) for r in exported())
    assert answer("thief scam", options="fraud,cards")["rule"] == "retired"
    live.train()
    assert answer("thief scam", head="latest", policy=1)["choice"] == "cards"
    assert live.replay_policy().changed == 0 and not live.merge_option("fraud", "cards").changed


def test_after_a_merge_either_name_is_right_everywhere(live, routed, cli):
    live.merge_option("fraud", "cards")
    live.decider().decide({"id": f"m{i}", "state": "thief scam"} for i in range(60))
    live.log_outcomes({"id": f"m{i}", "correction": "fraud"} for i in range(60))
    live.log_outcome("m0", True, correction="fraud")
    assert live.check_policy().parts[0].risk.count == live.replay_policy().after.risk.count == 0
    live.export_log("all.jsonl")
    again = live.import_log("all.jsonl")
    assert (again.added, again.right) == (0, live.log_stats().right)


def test_a_request_cant_list_an_option_under_two_names(live, answer):
    live.rename_option("billing", "payments")
    with pytest.raises(InputError, match="listed twice"):
        answer("my invoice", options="billing,payments,cards")
    assert len(live.list_options()) == 3


def test_merged_logits_by_hand():
    a = Option("a", "a", absorbed=(Option("x", "x"), Option("y", "y")))
    fields = Field("q", "choice", (Option("b", "b"), a)), Field("r", "choice", (Option("c", "c"),))
    merges = Merges([Record("1", "", fields)])
    assert merges.records[0].fields[0].keys == ("b", "a", "x", "y")
    logits = torch.tensor([[1.0, 2, 3, 4], [5, 1, 1, 1]]).log()
    found = merges.summed(Answers(logits, logits >= 0), np.arange(2))
    assert found.logits.exp()[found.mask].tolist() == pytest.approx([1, 9, 5])


def test_a_new_option_answers_at_once_and_defers_until_it_has_evidence(live, answer, routed):
    running = live.decider()
    assert live.add_option("trips", "travel flight abroad hotel visa").option.defers
    said = running.decide([{"state": "flight hotel visa abroad travel"}])[0]["answers"]["answer"]
    assert (said["choice"], said["route"], said["rule"]) == ("trips", "defer", "new_option")
    assert answer("my invoice charge")["route"] == "act"
    rows = routed(100, ("travel", "cards"), (0.001, 0), "n")
    rows = [{key: value.replace("travel", "trips") for key, value in r.items()} for r in rows]
    for some, rule in ((rows[:16], "new_option"), (rows, None)):
        live.import_log(some)
        live.fit_policy(max_risk=0.3, activate=True)
        assert answer("flight hotel visa abroad travel").get("rule") == rule


def test_a_retired_option_is_never_offered_or_taken_and_can_return(live, answer):
    live.retire_option("fraud")
    assert list(answer("thief scam")["probabilities"]) == ["billing", "cards"]
    assert answer("thief scam", options="fraud,cards")["rule"] == "retired"
    decider = live.decider(explore=1.0, options="fraud,cards", policy=1)
    replies = decider.decide([{"state": "my pin chip"}] * 30)
    assert {reply["answers"]["answer"]["action"] for reply in replies} == {"cards"}
    live.add_option("fraud")
    assert answer("thief scam")["action"] == "fraud"


def test_old_rows_are_offered_the_options_of_their_day(empty, routed, exported, clock):
    four = ("billing", "cards", "fraud", "travel")
    empty.import_log(routed(300, days=(90, 60), prefix="a") + routed(300, four, (60, 30), "b"))
    empty.add_option("legal", since="20d")
    empty.retire_option("fraud", since="10d")
    ages = {"w": 70, "x": 25, "y": 15, "z": 5}
    rows = [
        {"id": i, "state": i, "action": "cards", "time": clock.ago(days=d)} for i, d in ages.items()
    ]
    empty.import_log([*rows, rows[0] | {"id": "v", "correction": "legal"}])
    menus = {row["id"]: " ".join(row["options"]) for row in exported()}
    assert menus["a299"] == menus["w"] == "billing cards fraud"
    assert menus["b299"] == menus["x"] == "billing cards fraud travel"
    assert menus["y"] == "billing cards fraud legal travel"
    assert menus["z"] == "billing cards legal travel"
    assert menus["v"] == "billing cards fraud legal"


def test_a_trial_import_doesnt_make_the_real_ones_options_new(empty, routed, exported):
    empty.import_log([{"state": "trial", "action": "cards"}])
    empty.import_log(routed(50))
    assert [each.available_from for each in empty.list_options()] == [None] * 3
    assert {len(row["options"]) for row in exported() if row["state"] != "trial"} == {3}


def test_an_older_ticket_can_be_rerouted_to_a_new_option(live, exported):
    live.add_option("legal")
    live.log_outcome("t0", correction="legal")
    row = exported()[0]
    assert row["correction"] == row["options"][-1] == "legal" and row["outcome"] is False


def test_an_exported_head_keeps_its_renames_and_merges(live, answer, tmp_path):
    live.rename_option("billing", "zebra")
    live.merge_option("fraud", "cards")
    live.export_head("live", "head")
    (other := Workspace(tmp_path / "other")).import_head("head")
    theirs = other.decide("stolen invoice", head="latest")["answers"]["answer"]["probabilities"]
    assert theirs == pytest.approx(answer("stolen invoice")["probabilities"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("rename", "nope", "x"), "Unknown option"),
        (("rename", "b", "A"), "options merge"),
        (("rename", "b", " "), "can't name"),
        (("merge", "a", "z"), "nothing to merge"),
        (("merge", "b", "z"), "always defers"),
        (("add", "c", "--since", "2999-01-01"), "future"),
        (("add", "a"), "former name"),
        (("add", "c", "--question", "answr"), "Unknown question"),
        (("add", "c", "--since", "30"), "takes a date"),
    ],
)
def test_a_mistake_changes_nothing(empty, cli, words, message):
    empty.import_log([{"state": "t", "action": name} for name in "ab"])
    empty.rename_option("a", "z")
    empty.set_policy(changes={"always_defer": ["b"]}, activate=True)
    before = empty.list_options()
    assert message in " ".join(cli("options", *words, code=2).stderr.split())
    assert empty.list_options() == before


def test_the_last_option_stays(empty, cli):
    empty.add_option("[red]only")
    with pytest.raises(InputError, match="last option"):
        empty.retire_option("[red]only")
    assert "[red]only" in cli("options", "list").stdout
