"""An exported folder must answer as `decide` does, with nothing but its own files."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import decisiontool_runtime
from decisiontool import InputError, ModelError, Workspace
from tests.fixtures.data import MIXED_QUESTIONS, TOPICS

ROOT = Path(__file__).parents[2]


def flatten(value, path=()):
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key, item in value.items() for k, v in flatten(item, (*path, key)).items()}


def assert_same_replies(workspace, requests, head="live", policy=None):
    """Exports the head, and returns the runtime's replies once they match the product's."""
    requests = [{"id": f"x{i}", **request} for i, request in enumerate(requests)]
    expected = workspace.decider(head, policy=policy, logged=False).decide(requests)
    shutil.rmtree("exported", ignore_errors=True)
    workspace.export_head(head, "exported", runtime=True, policy=policy)
    replies = decisiontool_runtime.load("exported").decide(requests)
    for ours, theirs in zip(replies, expected, strict=True):
        assert flatten(ours) == pytest.approx(flatten(theirs), abs=1e-5)
    return replies


@pytest.fixture
def requests(labelled_texts):
    texts = [text for text, _ in labelled_texts[:40]]
    return [{"state": text} for text in [*texts, "my", " ".join(texts), "pin invoice scam"]]


def test_the_runtime_routes_and_refuses_as_decide_does(trained_workspace, requests):
    trained_workspace.set_policy(changes={"threshold": 0.9}, activate=True)
    odd = [
        {"state": {"about": "pin"}, "options": ["Cards", "brand new"]},
        {"state": "scam", "suggestion": "FRAUD", "fields": {"tier": "gold"}},
        {"state": "hotel", "questions": MIXED_QUESTIONS},
        {"state": ""},
        {"state": "pin", "option": ["a"]},
        {"state": {"images": ["a.png"]}},
        {"state": "pin", "suggestion": "nobody"},
    ]
    replies = assert_same_replies(trained_workspace, requests + odd)
    routes = {reply["answers"]["answer"]["route"] for reply in replies[: len(requests)]}
    assert routes == {"act", "defer"}
    assert ["error" in reply for reply in replies[-7:]] == [False] * 3 + [True] * 4


def test_renames_merges_retirements_and_calibration_travel(trained_workspace, requests):
    trained_workspace.rename_option("cards", "Card desk")
    trained_workspace.merge_option("fraud", "billing")
    trained_workspace.retire_option("travel")
    head = trained_workspace.correct("first", method="backward", flip_rate=0.1).head
    named = [{"state": "flight visa", "options": ["cards", "billing", "travel"]}]
    replies = assert_same_replies(trained_workspace, requests + named, head)
    assert set(replies[0]["answers"]["answer"]["probabilities"]) == {"Card desk", "billing"}
    assert replies[-1]["answers"]["answer"]["rule"] == "retired"


def test_a_lora_encoder_is_exported_with_its_adapter_merged(simulated_workspace, requests):
    settings = {"head.lora": {"rank": 2}, "train.steps": 10}
    run = simulated_workspace.train(learner="caps-log", settings=settings).run
    assert_same_replies(simulated_workspace, requests, run)
    (entry,) = json.loads(Path("exported/runtime.json").read_text())["models"].values()
    assert entry["tuned"]["graph"] != entry["encoders"][0]["graph"]


@pytest.mark.parametrize("trained", [False, True])
def test_the_pair_head_is_exported_whether_or_not_it_was_trained(
    workspace, by_type_profile, tickets, mixed_dataset, trained
):
    workspace.simulate(mixed_dataset if trained else tickets, n=60, profile=by_type_profile)
    run = workspace.train(folds=2, settings={"train.steps": 5}).run
    texts = ["urgent pin today", "invoice again " * 40, {"about": "hotel"}]
    replies = assert_same_replies(
        workspace, [{"state": text, "questions": MIXED_QUESTIONS} for text in texts], run
    )
    assert replies[1]["overlong"] == "truncated"


def test_a_fine_tuned_pair_head_is_exported(
    workspace, write_profile, tiny_nli_model, mixed_dataset
):
    text = (
        'extends = "deferral"\n[head]\nbackbone = {model}\n[train]\nlearning_rate = 0.01\nsteps = 4'
    )
    workspace.simulate(
        mixed_dataset, n=30, profile=write_profile("nli", text, model=tiny_nli_model)
    )
    requests = [{"state": text, "questions": MIXED_QUESTIONS} for text in TOPICS.values()]
    assert_same_replies(workspace, requests, workspace.train().run)


def test_a_head_that_the_runtime_cant_run_is_refused_and_leaves_no_folder(
    simulated_workspace, candidate_profile
):
    settings = {"train.steps": 1}
    run = simulated_workspace.train(
        profile=candidate_profile, learner="caps-log", settings=settings
    )
    with pytest.raises(InputError, match="can't run the candidate head"):
        simulated_workspace.export_head(run.run, "exported", runtime=True)
    assert not list(Path().glob("*exported*"))


def test_a_head_is_exported_with_its_own_policy(trained_workspace, cli, cli_json):
    def export(head, *flags):
        shutil.rmtree("exported", ignore_errors=True)
        result = cli_json("runs", "export", head, "exported", "--runtime", *flags)
        assert decisiontool_runtime.load("exported").policy == result["policy"]
        return result["policy"]

    first, second = (
        trained_workspace.fit_policy(x, max_risk=0.3).policy for x in ("first", "second")
    )
    assert export("live") == 1  # A draft doesn't decide for the live head.
    assert export("second") == second
    assert export("first", "--policy", first) == first
    with pytest.raises(InputError, match="belongs to first"):
        trained_workspace.export_head("second", "other", runtime=True, policy=first)
    with pytest.raises(InputError, match="goes with --runtime"):
        trained_workspace.export_head("first", "other", policy=first)


def test_logged_decisions_import_as_the_ones_that_decide_logs(
    trained_workspace, requests, tmp_path
):
    trained_workspace.set_policy(changes={"threshold": 0.9}, activate=True)
    trained_workspace.rename_option("cards", "Card desk")
    trained_workspace.export_head("live", "exported", runtime=True)
    twin = Workspace(shutil.copytree(trained_workspace.path, tmp_path / "twin"))
    extra = [
        {"state": "hotel \u2028 =1+1", "questions": MIXED_QUESTIONS, "subject": "s", "group": "g"},
        {"fields": {"amount": 3}, "suggestion": "Card desk", "meta": {"via": "mail"}},
    ]
    requests = [{"id": f"x{i}", **request} for i, request in enumerate(requests + extra)]
    runtime = decisiontool_runtime.load("exported", log="decisions.jsonl")
    runtime.decide([*requests[:5], {"state": ""}])
    runtime.decide(requests[5:])
    Workspace(trained_workspace.path, log="tickets").import_log("decisions.jsonl")
    twin.decider().decide(requests)

    def read(workspace, name):
        workspace.export_log(name)
        rows = map(json.loads, Path(name).read_bytes().splitlines())
        return [row | {"time": None} for row in rows if row["id"].startswith("x")]

    imported = read(trained_workspace, "a.jsonl")
    assert imported == read(twin, "b.jsonl")
    assert {row["route"] for row in imported} == {"act", "defer"}


def test_half_a_line_from_a_crash_spoils_no_later_decision(trained_workspace):
    trained_workspace.export_head("live", "exported", runtime=True)
    Path("decisions.jsonl").write_text('{"id": "torn", "sta')
    decisiontool_runtime.load("exported", log="decisions.jsonl").decide(
        [{"state": "pin", "id": "a"}]
    )
    assert json.loads(Path("decisions.jsonl").read_text().splitlines()[1])["id"] == "a"
    with pytest.raises(InputError, match="Can't write the log"):
        decisiontool_runtime.load("exported", log="missing/decisions.jsonl")


def test_a_damaged_folder_is_refused_when_it_is_loaded(trained_workspace):
    trained_workspace.export_head("live", "plain")
    with pytest.raises(ModelError, match="--runtime"):
        decisiontool_runtime.load("plain")
    trained_workspace.export_head("live", "exported", runtime=True)
    weights = next(Path("exported/models").glob("*/*.data"))
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="has changed since the export"):
        decisiontool_runtime.load("exported")
    Path("exported/runtime.json").write_text('{"format": 2}')
    with pytest.raises(ModelError, match="Upgrade"):
        decisiontool_runtime.load("exported")


def test_a_moved_folder_answers_without_the_product_or_its_caches(trained_workspace):
    expected = trained_workspace.decide("stolen pin", logged=False)["answers"]["answer"]["choice"]
    trained_workspace.export_head("live", "exported", runtime=True)
    shutil.rmtree(trained_workspace.path)
    Path("exported").rename("moved")
    script = (
        "import sys, decisiontool_runtime\n"
        "(reply,) = decisiontool_runtime.load('moved').decide([{'state': 'stolen pin'}])\n"
        "heavy = {'decisiontool', 'decisiontool_store', 'torch', 'scipy', 'huggingface_hub'}\n"
        "print(reply['answers']['answer']['choice'], *heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [expected]


def test_the_main_wheel_needs_whatever_the_runtime_does():
    main, runtime = (
        tomllib.loads((ROOT / name).read_text())["project"]
        for name in ("pyproject.toml", "runtime/pyproject.toml")
    )
    assert set(runtime["dependencies"]) <= set(main["dependencies"])
    assert runtime["version"] == main["version"]
