import json
import re

import numpy as np
import pytest
import torch

from decisiontool import Choice, Independent, InputError, ModelError, Noul, Score
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.wrappers import storage
from decisiontool.runs import heads
from decisiontool_plugins.heads.cross_attention import token_features

QUESTIONS = {
    "team": Choice(criteria={"billing": "invoice", "cards": None, "fraud": None}),
    "urgent": Noul(instructions="is urgent"),
    "when": Score(criteria=["today", "now"]),
    "tags": Independent(criteria=dict.fromkeys(["flight", "hotel"])),
}


def test_an_untrained_head_is_the_backbones_own_similarity(
    load_head, make_record, candidate_profile, tiny_profile
):
    records = [
        make_record(state, **QUESTIONS) for state in ("pin now", {"why": "scam"}, "my hotel " * 40)
    ]
    head = load_head(profile=candidate_profile)
    head.adopt(records)
    reference = predict_logits(load_head(profile=tiny_profile, precision="float32"), records)
    assert predict_logits(head, records) == pytest.approx(reference, abs=1e-4)


def test_the_head_learns_from_outcomes_and_is_shown_beside_its_reference(
    simulated_workspace, candidate_profile, cli
):
    simulated_workspace.train(profile=candidate_profile)
    result = simulated_workspace.evaluate()
    untrained = simulated_workspace.evaluate(profile=candidate_profile)
    assert result.reference.metrics == untrained.metrics
    assert result.metrics["brier"].value < 0.5 * result.reference.metrics["brier"].value
    assert "reference" in cli("eval").stdout
    assert simulated_workspace.evaluate(off_policy=True).reference.head == "start-queries"
    assert "start-queries" in [row.head for row in simulated_workspace.report().evaluations]


def test_a_state_is_read_once_whatever_is_asked(
    load_head, make_record, candidate_profile, monkeypatch
):
    head, read, encode_chunks = (
        load_head(profile=candidate_profile),
        [],
        token_features.encode_chunks,
    )
    many = {f"q{i}": Noul(instructions="why " * (i + 1)) for i in range(16)}
    predict_logits(head, [make_record("pin", **many)])

    def counting(embedder, model, chunks, **options):
        read.extend(chunks)
        return encode_chunks(embedder, model, chunks, **options)

    monkeypatch.setattr(token_features, "encode_chunks", counting)
    for _ in range(2):
        predict_logits(head, [make_record("stolen wallet", **many)])
    assert len(read) == 1


@pytest.mark.parametrize(
    ("question", "words"),
    [
        (Independent(criteria=dict.fromkeys(map(str, range(65)))), "asks 65 fields"),
        (Noul(instructions="why " * 512), "exceed 512 tokens"),
        (Choice(instructions="why " * 200, criteria=dict.fromkeys(map(str, range(81)))), "16,384"),
    ],
)
def test_a_request_past_a_limit_is_refused_alone(workspace, candidate_profile, question, words):
    largest = Independent(criteria=dict.fromkeys(map(str, range(64))))
    requests = [{"state": "pin", "questions": {"q": q}} for q in (question, largest)]
    bad, good = workspace.decider(profile=candidate_profile).decide(requests)
    assert words in bad["error"]
    assert len(good["answers"]["q"]["probabilities"]) == 64


def test_training_has_a_smaller_budget_than_serving(
    workspace, write_jsonl, labelled_texts, candidate_profile, warning_codes, warnings_text
):
    rows = [{"text": text, "label": label} for text, label in labelled_texts[:60]]
    write_jsonl("data/train.jsonl", [*rows[:40], {"text": "pin " * 2100, "label": "cards"}])
    write_jsonl("data/validation.jsonl", rows[40:])
    run = workspace.train(labels="data", profile=candidate_profile, settings={"train.steps": 1}).run
    assert "overlong_states" in warning_codes()
    assert re.search("1 of 41 .*2,048", warnings_text())
    long, longer = workspace.decider(run).decide({"state": "pin " * n} for n in (3000, 4100))
    assert (long["answers"]["answer"]["route"], long.get("overlong")) == ("act", None)
    assert (longer["answers"]["answer"]["route"], longer["overlong"]) == ("defer", "deferred")


@pytest.mark.parametrize("change", [{"depth": 0}, {"precision": "bfloat16"}, {"pooling": "cls"}])
def test_a_checkpoint_answers_only_with_its_own_features(
    workspace, load_head, make_record, candidate_profile, tmp_path, change
):
    head, folder = load_head(profile=candidate_profile), tmp_path / "head"
    torch.nn.init.normal_(head.scorer.out.weight)
    storage.save_head(head, folder)
    loaded = storage.load_head(folder, heads.make_resources(workspace))
    assert np.array_equal(
        predict_logits(loaded, [make_record("pin")]), predict_logits(head, [make_record("pin")])
    )
    manifest = json.loads((folder / "head.json").read_text())
    assert manifest["settings"]["depth"] == 1
    assert manifest["calibration_status"] == "uncalibrated"
    (folder / "head.json").write_text(
        json.dumps(manifest | {"settings": manifest["settings"] | change})
    )
    with pytest.raises(ModelError, match=f"trained with {next(iter(change))} ="):
        storage.load_head(folder, heads.make_resources(workspace))


def test_the_same_seed_gives_the_same_weights_with_a_cold_cache_or_a_warm_one(
    workspace, mixed_dataset, candidate_profile
):
    options = {"labels": mixed_dataset, "profile": candidate_profile}
    settings = {"train.steps": 4, "head.noise": 0.5, "head.dropout": 0.1}
    first, second = (workspace.train(**options, settings=settings) for _ in range(2))
    assert first.weights_sha256 == second.weights_sha256
    with pytest.raises(InputError, match="has 1 layers"):
        workspace.train(**options, settings={"head.depth": 2})
