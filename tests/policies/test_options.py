import numpy as np
import pytest
import torch

from decisiontool import InputError, Workspace
from decisiontool.learning.head import Answers
from decisiontool.learning.merged_options import OptionMerger
from decisiontool_runtime.schema.records import Field, Option, Record


def test_a_rename_changes_names_and_nothing_else(deployed_workspace, decide_answer, exported, cli):
    deployed_workspace.set_policy(changes={"thresholds": {"billing": 1.0}}, activate=True)
    decider = deployed_workspace.decider()
    before = deployed_workspace.decide("my invoice charge", id="old")
    size = deployed_workspace.log_stats().interactions
    cli("options", "rename", "billing", "Money matters")
    (after,) = (r["answers"]["answer"] for r in decider.decide([{"state": "my invoice charge"}]))
    was = before["answers"]["answer"]["probabilities"]
    assert after["probabilities"] == {"Money matters": was.pop("billing")} | was
    assert (after["choice"], after["rule"]) == ("Money matters", "threshold")
    assert decide_answer("my invoice charge", options="billing,cards,fraud")["rule"] == "threshold"
    assert deployed_workspace.show_policy().rules["thresholds"] == {"Money matters": 1.0}
    assert deployed_workspace.show_decision("old").fields[0].answer == "Money matters"
    assert {row["correction"] for row in exported()} == {"Money matters", "cards", "fraud", None}
    deployed_workspace.log_outcome("old", correction="billing")
    deployed_workspace.set_policy(changes={"thresholds": {"Money matters": None}}, activate=True)
    assert decide_answer("my invoice charge")["action"] == "Money matters"
    assert deployed_workspace.log_stats().interactions == size + 3
    assert deployed_workspace.verify_audit().passed


def test_rows_with_no_id_are_still_repeats_under_either_name(workspace):
    rows = [{"state": f"t{i}", "action": "ab"[i % 2], "outcome": 1} for i in range(6)]
    workspace.import_log(rows)
    workspace.rename_option("a", "z")
    renamed = [row | {"action": row["action"].replace("a", "Z")} for row in rows]
    assert workspace.import_log(rows).added == workspace.import_log(renamed).added == 0
    assert [(o.name, o.confirmed) for o in workspace.list_options()] == [("b", 3), ("z", 3)]


def test_labels_under_the_new_name_score_as_under_the_old(deployed_workspace, draw_ticket):
    cases = [draw_ticket() for _ in range(60)]
    for file, name in (("old.csv", "billing"), ("new.csv", "zebra")):
        lines = (f"{text},{topic.replace('billing', name)}\n" for text, topic in cases)
        (deployed_workspace.path.parent / file).write_text("text,label\n" + "".join(lines))
    before = deployed_workspace.evaluate(data="old.csv").metrics["nll"].value
    deployed_workspace.rename_option("billing", "zebra")
    assert deployed_workspace.evaluate(data="new.csv").metrics["nll"].value == pytest.approx(before)


def test_a_merge_adds_probabilities_and_joins_history(deployed_workspace, decide_answer, exported):
    before = decide_answer("stolen wallet", logged=False)["probabilities"]
    taken = {o.option: o.taken for o in deployed_workspace.log_stats().options}
    deployed_workspace.merge_option("fraud", "cards")
    after = decide_answer("stolen wallet", logged=False)["probabilities"]
    assert after == pytest.approx(
        {"billing": before["billing"], "cards": 1 - before["billing"]}, abs=1e-6
    )
    joined = {"billing": taken["billing"], "cards": taken["cards"] + taken["fraud"]}
    assert {o.option: o.taken for o in deployed_workspace.log_stats().options} == joined
    assert all(r["outcome"] == (r["action"] == r["correction"]) for r in exported())
    assert decide_answer("thief scam", options="fraud,cards")["rule"] == "retired"
    deployed_workspace.train()
    assert decide_answer("thief scam", head="latest", policy=1)["choice"] == "cards"
    assert deployed_workspace.replay_policy().changed == 0
    assert not deployed_workspace.merge_option("fraud", "cards").changed


def test_after_a_merge_either_name_is_right_everywhere(deployed_workspace):
    deployed_workspace.merge_option("fraud", "cards")
    deployed_workspace.decider().decide({"id": f"m{i}", "state": "thief scam"} for i in range(60))
    deployed_workspace.log_outcomes({"id": f"m{i}", "correction": "fraud"} for i in range(60))
    deployed_workspace.log_outcome("m0", True, correction="fraud")
    assert deployed_workspace.check_policy().parts[0].risk.count == 0
    assert deployed_workspace.replay_policy().after.risk.count == 0
    deployed_workspace.export_log("all.jsonl")
    again = deployed_workspace.import_log("all.jsonl")
    assert (again.added, again.right) == (0, deployed_workspace.log_stats().right)


def test_a_request_cant_list_an_option_under_two_names(deployed_workspace, decide_answer):
    deployed_workspace.rename_option("billing", "payments")
    with pytest.raises(InputError, match="listed twice"):
        decide_answer("my invoice", options="billing,payments,cards")
    assert len(deployed_workspace.list_options()) == 3


def test_merged_logits_by_hand():
    a = Option("a", "a", absorbed=(Option("x", "x"), Option("y", "y")))
    fields = Field("q", "choice", (Option("b", "b"), a)), Field("r", "choice", (Option("c", "c"),))
    merges = OptionMerger([Record("1", "", fields)])
    assert merges.records[0].fields[0].keys == ("b", "a", "x", "y")
    logits = torch.tensor([[1.0, 2, 3, 4], [5, 1, 1, 1]]).log()
    merged = merges.merge_logits(Answers(logits, logits >= 0), np.arange(2))
    assert merged.logits.exp()[merged.mask].tolist() == pytest.approx([1, 9, 5])


@pytest.mark.usefixtures("no_familiarity")
def test_a_new_option_answers_at_once_and_defers_until_it_has_evidence(
    deployed_workspace, decide_answer, router_rows
):
    running = deployed_workspace.decider()
    assert deployed_workspace.add_option("trips", "travel flight abroad hotel visa").option.defers
    answer = running.decide([{"state": "flight hotel visa abroad travel"}])[0]["answers"]["answer"]
    assert (answer["choice"], answer["route"], answer["rule"]) == ("trips", "defer", "new_option")
    assert decide_answer("my invoice charge")["route"] == "act"
    rows = router_rows(100, ("travel", "cards"), (0.001, 0), "n")
    rows = [{key: value.replace("travel", "trips") for key, value in r.items()} for r in rows]
    for some, rule in ((rows[:16], "new_option"), (rows, None)):
        deployed_workspace.import_log(some)
        deployed_workspace.fit_policy(max_risk=0.3, activate=True)
        assert decide_answer("flight hotel visa abroad travel").get("rule") == rule


def test_a_retired_option_is_never_offered_or_taken_and_can_return(
    deployed_workspace, decide_answer
):
    deployed_workspace.retire_option("fraud")
    assert list(decide_answer("thief scam")["probabilities"]) == ["billing", "cards"]
    assert decide_answer("thief scam", options="fraud,cards")["rule"] == "retired"
    decider = deployed_workspace.decider(explore=1.0, options="fraud,cards", policy=1)
    replies = decider.decide([{"state": "my pin chip"}] * 30)
    assert {reply["answers"]["answer"]["action"] for reply in replies} == {"cards"}
    deployed_workspace.add_option("fraud")
    assert decide_answer("thief scam")["action"] == "fraud"


def test_an_old_row_is_offered_the_options_available_at_its_time(
    workspace, router_rows, exported, clock
):
    four = ("billing", "cards", "fraud", "travel")
    workspace.import_log(
        router_rows(300, days=(90, 60), prefix="a") + router_rows(300, four, (60, 30), "b")
    )
    workspace.add_option("legal", since="20d")
    workspace.retire_option("fraud", since="10d")
    ages = {"w": 70, "x": 25, "y": 15, "z": 5}
    rows = [
        {"id": i, "state": i, "action": "cards", "time": clock.ago(days=d)} for i, d in ages.items()
    ]
    workspace.import_log([*rows, rows[0] | {"id": "v", "correction": "legal"}])
    offered = {row["id"]: " ".join(row["options"]) for row in exported()}
    assert offered["a299"] == offered["w"] == "billing cards fraud"
    assert offered["b299"] == offered["x"] == "billing cards fraud travel"
    assert offered["y"] == "billing cards fraud legal travel"
    assert offered["z"] == "billing cards legal travel"
    assert offered["v"] == "billing cards fraud legal"


def test_a_trial_import_doesnt_make_the_real_ones_options_new(workspace, router_rows, exported):
    workspace.import_log([{"state": "trial", "action": "cards"}])
    workspace.import_log(router_rows(50))
    assert [each.available_from for each in workspace.list_options()] == [None] * 3
    assert {len(row["options"]) for row in exported() if row["state"] != "trial"} == {3}


def test_an_older_ticket_can_be_rerouted_to_a_new_option(deployed_workspace, exported):
    deployed_workspace.add_option("legal")
    deployed_workspace.log_outcome("t0", correction="legal")
    row = exported()[0]
    assert row["correction"] == row["options"][-1] == "legal"
    assert row["outcome"] is False


def test_an_exported_head_keeps_its_renames_and_merges(deployed_workspace, decide_answer, tmp_path):
    deployed_workspace.rename_option("billing", "zebra")
    deployed_workspace.merge_option("fraud", "cards")
    deployed_workspace.export_head("live", "head")
    (other := Workspace(tmp_path / "other")).import_head("head")
    theirs = other.decide("stolen invoice", head="latest")["answers"]["answer"]["probabilities"]
    assert theirs == pytest.approx(decide_answer("stolen invoice")["probabilities"])


INVALID_EDITS = [
    (("rename", "nope", "x"), "Unknown option"),
    (("rename", "b", "A"), "options merge"),
    (("rename", "b", " "), "can't name"),
    (("merge", "a", "z"), "nothing to merge"),
    (("merge", "b", "z"), "always defers"),
    (("add", "c", "--since", "2999-01-01"), "future"),
    (("add", "a"), "former name"),
    (("add", "c", "--question", "answr"), "Unknown question"),
    (("add", "c", "--since", "30"), "takes a date"),
]


def test_an_invalid_edit_is_refused_and_changes_nothing(workspace, cli):
    workspace.import_log([{"state": "t", "action": name} for name in "ab"])
    workspace.rename_option("a", "z")
    workspace.set_policy(changes={"always_defer": ["b"]}, activate=True)
    before = workspace.list_options()
    for arguments, message in INVALID_EDITS:
        assert message in " ".join(cli("options", *arguments, code=2).stderr.split())
        assert workspace.list_options() == before, arguments


def test_the_last_option_cant_be_retired(workspace, cli):
    workspace.add_option("[red]only")
    with pytest.raises(InputError, match="last option"):
        workspace.retire_option("[red]only")
    assert "[red]only" in cli("options", "list").stdout
