import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import softmax
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from decisiontool import (
    Choice,
    Independent,
    InputError,
    ModelError,
    Noul,
    Score,
    Workspace,
    profiles,
)
from decisiontool.data.datasets import auxiliary_labels, loader
from decisiontool.events import ignore_event
from decisiontool.learning import inference
from decisiontool.learning.head import Answers
from decisiontool.learning.learner import Batch, log_probabilities_of
from decisiontool.learning.rows import Feedback
from decisiontool.learning.trainer import schedule
from decisiontool.learning.trainer.auxiliary import AuxiliaryTask
from decisiontool.learning.wrappers import storage
from decisiontool.runs import heads
from decisiontool.schema.channels import ChannelRows
from decisiontool_plugins.learners.supervised import FullSft
from decisiontool_runtime.heads.claim_pairs import ClaimPair, rewrite_as_statement
from decisiontool_runtime.schema.questions import build_choice

FILLERS = ["my", "the", "please", "help", "today", "again", "why", "now", "about", "need"]
CUES = {"entailment": "yes", "contradiction": "no", "neutral": "other"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    """A random four-layer inference model, with its classes in another order than ours."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("pair") / "model")
    config = AutoConfig.from_pretrained(folder, num_hidden_layers=4, initializer_range=0.1)
    config.id2label = {0: "contradiction", 1: "neutral", 2: "entailment"}
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def profile(model):
    path = model.with_name("pair.toml")
    path.write_text(
        f'extends = "deferral"\n[head]\nbackbone = {json.dumps(str(model))}\nauxiliary_rate = 10\n'
        "[train]\nlearning_rate = 0.002\nsteps = 80\n"
    )
    return str(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pairs whose claim holds a cue to its verdict, and texts that are angry when urgent."""
    folder, draw = tmp_path_factory.mktemp("data"), random.Random(0)

    def text(*words):
        return " ".join(draw.sample([*words, *draw.sample(FILLERS, 4)], len(words) + 4))

    def write(name, rows):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    for split, n in (("train", 400), ("test", 90)):
        labels = draw.choices(list(CUES), k=n)
        write(
            f"pairs/{split}.jsonl",
            ({"premise": text(), "hypothesis": CUES[x], "label": x} for x in labels),
        )
    angry = [draw.random() < 0.4 for _ in range(600)]
    tone = [{"text": text("urgent" if x else "visa"), "labels": {"anger": x}} for x in angry]
    for row in tone[::2]:
        row["labels"]["luck"] = draw.random() < 0.5
    write("tone.jsonl", tone)
    write("noise.jsonl", ({"text": text("chip"), "labels": {"anger": x}} for x in angry[:200]))
    return folder


@pytest.fixture(scope="module")
def taught_template(tmp_path_factory, profile, data):
    workspace = Workspace(tmp_path_factory.mktemp("taught") / "workspace")
    tone = f"emotion={data / 'tone.jsonl'}"
    workspace.train(labels=data / "pairs", profile=profile, auxiliary=[tone], name="taught")
    return workspace.path


@pytest.fixture
def pair_workspace(workspace, taught_template):
    shutil.copytree(taught_template, workspace.path)
    return workspace


@pytest.fixture
def make_head(workspace, profile):
    return lambda **changes: heads.create_untrained_head(
        workspace,
        profiles.load(profile, workspace.path, {f"head.{k}": v for k, v in changes.items()}),
    )


def test_an_untrained_head_equals_its_backbone_for_every_form_of_question(
    make_head, model, make_record
):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(model)("my pin", "stolen wallet", return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(model)(**inputs).logits
    no, tbd, yes = logits.softmax(1)[0].tolist()
    three = build_choice(["tbd", "yes", "no"])
    records = [
        make_record({"evidence": "my pin", "claim": "stolen wallet"}, q=three),
        make_record({"premise": "my pin", "hypothesis": "stolen wallet"}, q=three),
        make_record(
            "my pin\n\nstolen wallet", q=build_choice(["neutral", "entailment", "contradiction"])
        ),
        make_record("my pin", q=Noul(instructions="stolen wallet")),
        make_record("my pin", q=Noul(criteria={"false": "stolen wallet"})),
        make_record("please help " * 9, q=three),
    ]
    result = inference.run_inference(make_head(), records)
    half = [no + tbd / 2, yes + tbd / 2]
    expected = [[tbd, yes, no]] * 3 + [[*half, 0], [*half[::-1], 0]]
    assert softmax(result.logits[:5], 1) == pytest.approx(np.array(expected), abs=1e-5)
    assert result.defer[:4] == pytest.approx([-np.inf] * 3 + [np.log(tbd / max(yes, no))], abs=1e-4)


def test_other_questions_get_a_pair_for_each_option_in_any_order(make_head, make_record):
    names = ["billing", "cards", "fraud", "travel"]
    questions = {"a": build_choice(names), "b": build_choice(names[::-1])}
    questions |= {"c": Score(criteria=["no", "urgent"]), "d": Independent(criteria={"fraud": None})}
    logits = inference.predict_logits(make_head(), [make_record("stolen pin", **questions)])
    assert logits[0] == pytest.approx(logits[1, ::-1])
    assert len(set(logits[0])) == 4
    assert np.isfinite(logits).sum(axis=1).tolist() == [4, 4, 2, 2]


@pytest.mark.parametrize(
    ("setting", "overlong_status"), [("truncate", "truncated"), ("defer", "deferred")]
)
def test_a_long_pair_is_reported(make_head, make_record, setting, overlong_status):
    records = [make_record("pin " * n, q=Noul(instructions="urgent")) for n in (28, 29)]
    fits = make_head(overlong=setting).fits(records)
    assert [(fit.tokens, fit.overlong) for fit in fits] == [(32, None), (32, overlong_status)]


def test_a_long_text_is_cut_as_the_tokenizer_itself_would_cut_it(make_head):
    encoder, long = make_head().encoder, "my stolen wallet, unknownword! " * 200
    pairs = [ClaimPair(long, "is urgent"), ClaimPair("pin", long), ClaimPair("x" * 5000, "pin")]
    for pair, ours in zip(pairs, encoder.tokenize(pairs), strict=True):
        assert ours == dict(encoder.tokenizer(*pair, truncation=True, max_length=encoder.window))


def test_a_plain_encoder_gets_a_classifier_that_is_saved_with_it(
    make_head, tiny_model, make_record, tmp_path
):
    head = make_head(backbone=str(tiny_model))
    records = [
        make_record("pin", q=Choice(instructions="urgent", criteria={"yes": None, "no": None}))
    ]
    storage.save_head(head, tmp_path / "head")
    shutil.rmtree(head.resources.cache, ignore_errors=True)
    before = inference.predict_logits(head, records)
    shutil.rmtree(head.resources.cache)
    torch.manual_seed(5)
    assert inference.predict_logits(
        storage.load_head(tmp_path / "head", head.resources), records
    ) == pytest.approx(before)


def test_a_classifier_of_something_else_is_refused(make_head, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "config.json").write_text(
        (model / "config.json").read_text().replace("entailment", "happy")
    )
    with pytest.raises(ModelError, match="something other than entailment"):
        make_head(backbone=str(other))


@pytest.mark.parametrize(
    ("question", "statement"),
    [
        ("Does the customer want a refund?", "The customer wants a refund."),
        ("Does it apply here?", "It applies here."),
        ("Does this message match?", "This message matches."),
        ("Do they agree?", "They agree."),
        ("Is this urgent?", "This is urgent."),
        ("Can I claim it back?", "I can claim it back."),
        ("Why is it late?", "Why is it late?"),
        ("Do the dishes", "Do the dishes"),
    ],
)
def test_a_plain_question_becomes_a_statement(question, statement):
    assert rewrite_as_statement(question) == statement


def test_a_head_trained_on_labels_defers_on_tbd(pair_workspace, data):
    assert pair_workspace.evaluate().metrics["macro_f1"].value > 0.95
    questions = {cue: {"type": "noul", "instructions": cue} for cue in CUES.values()}
    answers = pair_workspace.decide("please help my today", head="taught", questions=questions)[
        "answers"
    ]
    assert [answers[cue]["action"] for cue in ("yes", "no", "other")] == [True, False, None]
    assert answers["other"]["rule"] == "tbd"
    assert answers["other"]["tbd"] > 0.9
    assert answers["other"]["noul"] == pytest.approx(0.5, abs=0.05)
    state = {"evidence": "please help my today", "claim": "other"}
    answer = pair_workspace.decide(state, head="taught", options="yes,no,tbd")["answers"]["answer"]
    assert (answer["choice"], answer["route"]) == ("tbd", "defer")
    assert pair_workspace.replay_policy().after.rules == {"tbd": 2}


def test_training_on_outcomes_learns_and_changes_only_the_top_layers(workspace, data, profile):
    workspace.simulate(data / "pairs", profile=profile, epsilon=1)
    before = workspace.evaluate("start").metrics["accuracy"].value
    run = workspace.train()
    assert before < 0.6 < 0.95 < workspace.evaluate().metrics["accuracy"].value
    (path,) = (workspace.path / "runs" / run.run_id).glob(
        f"step-*{run.selected_step}/weights.safetensors"
    )
    assert {name.split(".")[3] for name in load_file(path) if ".layer." in name} == {"1", "2", "3"}


def test_a_policy_may_use_only_what_was_validated_for_its_head(
    pair_workspace, data, cli, warnings_text, events
):
    rule = ("policy", "set", "--head", "taught", "--defer-if")
    assert "isn't validated for taught" in cli(*rule, "emotion.anger>0.5", code=2).stderr
    (result,) = pair_workspace.validate_channels(f"emotion={data / 'noise.jsonl'}")
    assert not result.validated
    assert "It failed on noise" in cli(*rule, "emotion.anger>0.5", code=2).stderr

    (result,) = pair_workspace.validate_channels(f"emotion={data / 'tone.jsonl'}")
    anger, luck = result.labels
    assert result.data == "tone"
    assert not luck.validated
    assert anger.auroc.value == pytest.approx(1, abs=0.01)
    assert luck.n < anger.n == result.n < 160  # Only the fifth that was kept back.
    rows = map(json.loads, (data / "tone.jsonl").read_text().splitlines())
    Path("anger.jsonl").write_text(
        "\n".join(json.dumps(r | {"labels": {"anger": r["labels"]["anger"]}}) for r in rows)
    )
    assert pair_workspace.validate_channels("emotion=anger.jsonl")[0].validated
    assert "label 'luck' isn't validated" in cli(*rule, "emotion.luck>0.5", code=2).stderr
    assert "too few states" in cli(*rule, "emotion.anger>0.5").stderr
    pair_workspace.select("taught", promote=True, policy=2)

    ask = {"questions": {"q": {"type": "noul", "instructions": "yes"}}}
    texts = [
        json.loads(line)["text"] for line in Path("anger.jsonl").read_text().splitlines()[:100]
    ]
    replies = pair_workspace.decider().decide(ask | {"state": text} for text in texts)
    deferred = [r["answers"]["q"].get("rule") == "auxiliary" for r in replies]
    assert deferred == [r["auxiliary"]["emotion"]["anger"] > 0.5 for r in replies]
    assert np.mean([a == ("urgent" in t) for a, t in zip(deferred, texts, strict=True)]) > 0.9
    assert pair_workspace.replay_policy().changed == 0
    assert "emotion.anger is" in cli("audit", "show", replies[deferred.index(True)]["id"]).stdout
    assert "Warning" not in cli(*rule, "emotion.anger>0.6").stderr
    pair_workspace.decider().decide(ask | {"state": f"hotel flight {i}"} for i in range(300))
    assert "another domain" in cli(*rule, "emotion.anger>0.7").stderr

    pair_workspace.train(
        labels=data / "pairs", from_head="taught", name="child", settings={"train.steps": 1}
    )
    assert (
        "isn't validated for child"
        in cli("policy", "fit", "child", "--max-risk", 0.2, code=2).stderr
    )


def test_refinement_moves_each_top_layer_at_its_own_rate(workspace, data, profile, model):
    workspace.train(
        labels=data / "pairs",
        profile=profile,
        name="parent",
        settings={"train.steps": 1, "train.learning_rate": 1e-12},
    )
    refined = workspace.refine(
        errors=20, settings={"train.learning_rate": 1e-3, "train.warmup_share": 0.0}
    )
    assert refined.steps == 1
    assert refined.split == "pairs:test"
    assert refined.mined_from == pytest.approx(330, abs=30)
    (path,) = (workspace.path / "runs" / refined.run_id).glob("step-*/weights.safetensors")
    after, before = load_file(path), load_file(model / "model.safetensors")
    names = [f"bert.encoder.layer.{n}.output.dense.weight" for n in (3, 2, 1)] + [
        "classifier.weight"
    ]
    # Adam's first step moves a weight by its rate.
    moved = [(after[name] - before[name]).abs().max().item() for name in names]
    assert moved == pytest.approx([2e-4, 1.5e-4, 1e-4, 1e-3], rel=0.01)
    assert workspace.write_evidence("proof").figures["parent"] == refined.comparison


def test_the_published_losses_agree_with_torch(make_head):
    logits, gold = torch.randn(5, 3, generator=torch.manual_seed(0)), torch.tensor([0, 1, 2, 0, 1])
    answers = Answers(torch.cat([logits, torch.zeros(5, 1)], 1), torch.arange(4).expand(5, 4) < 3)
    learner, ones = FullSft(None), torch.ones(5)
    learner.smoothing = 0.05
    loss = learner.loss(
        log_probabilities_of(answers), Batch(Feedback(gold, ones, gold, ones, gold), answers)
    )
    assert loss.value.item() == pytest.approx(
        cross_entropy(logits, gold, label_smoothing=0.05).item()
    )

    head, rows = (
        make_head(),
        ChannelRows("v", ("a", "b"), ["pin", "visa"], [{"a": True}, {"a": False, "b": True}]),
    )
    head.adopt_channel(rows)
    result = head.auxiliary(rows.texts)["v"]
    each = [
        binary_cross_entropy_with_logits(x, torch.tensor(y))
        for x, y in ((result[0, :1], [1.0]), (result[1], [0.0, 1.0]))
    ]
    side = AuxiliaryTask(head, rows, profiles.TrainSettings())
    assert side.loss(np.arange(2)).item() == pytest.approx(sum(each).item() / 2)


def test_the_cosine_schedule_agrees_with_transformers():
    from transformers import get_cosine_schedule_with_warmup

    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 5, 100).lr_lambdas[
        0
    ]
    ours = [schedule.learning_rate_factor(done, 100, 5, "cosine") for done in range(5, 100)]
    assert ours == pytest.approx([theirs(done) for done in range(5, 100)])


def test_another_head_refuses_auxiliary_rows(simulated_workspace, data):
    with pytest.raises(InputError, match="encoder head has no auxiliary heads"):
        simulated_workspace.train(
            learner="caps-brier", auxiliary=[f"emotion={data / 'tone.jsonl'}"]
        )
    with pytest.raises(InputError, match="needs gradient training"):
        simulated_workspace.train(auxiliary=[f"emotion={data / 'tone.jsonl'}"])


def test_a_blank_cell_is_unlabelled_and_an_empty_list_is_none_of_them():
    Path("t.csv").write_text("text,Emotions\na,Anger|joy\nb,\nc,[]\n")
    (rows,) = auxiliary_labels.load("emotion=t.csv", ignore_event).splits.values()
    assert (rows.texts, rows.targets(rows.labels).tolist()) == (["a", "c"], [[1, 1], [0, 0]])


def test_a_claim_column_counts_only_beside_verdicts():
    Path("a.csv").write_text("premise,hypothesis,label\na,b,Neutral\nc,d,-\ne,f,entailment\n")
    Path("b.csv").write_text("text,claim,label\na,C-17,motor\nb,C-18,home\n")
    pairs, claims = (loader.load(name, ignore_event).splits["all"] for name in ("a.csv", "b.csv"))
    assert [(e.state["claim"], e.label) for e in pairs] == [("b", "tbd"), ("f", "yes")]
    assert [e.state for e in claims] == ["a", "b"]


def test_the_public_channel_data_has_the_published_labels(public_data):
    emotions, partly, values = (
        auxiliary_labels.load(x, ignore_event).splits["train"]
        for x in ("go_emotions", "valuenet", "value_eval")
    )
    assert (len(emotions.labels), len(values.labels)) == (28, 10)
    assert emotions.targets(emotions.labels).sum(axis=1).min() == 1
    assert set((~np.isnan(partly.targets(partly.labels))).sum(axis=1)) == {1}
    assert [name for name, applies in values.known[0].items() if applies] == ["security"]
