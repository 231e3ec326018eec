import json
import string

import numpy as np
import pytest
import torch

from decisiontool import Choice, Independent, InputError, ModelError, Noul, Score, profiles
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import by_type, storage
from decisiontool_runtime.schema.questions import build_choice

MIXED = {
    "queue": Choice(criteria={"billing": "invoice payment", "cards": None, "fraud": None}),
    "urgent": Noul(instructions="is urgent"),
    "harm": Score(criteria=["no", "charge", "stolen", "scam"]),
    "tags": Independent(criteria={"travel": None, "fraud": "scam"}),
}
LONG = "my wallet is stolen abroad please help " * 4


@pytest.fixture
def make_head(tiny_qwen, tmp_path):
    def create(backbone=tiny_qwen, perturbed=True, **settings):
        values = {"backbone": str(backbone)} | settings
        head = by_type.create_head("letter", values, "test", Resources(tmp_path / "cache"))
        torch.manual_seed(1)
        for parameter in head.parameter_groups()[0].parameters if perturbed else []:
            parameter.data = 0.1 * torch.randn_like(parameter)
        return head

    return create


def assert_close(first, second):
    np.testing.assert_allclose(first, second, atol=2e-4)


def transformers_logits(folder, text, options):
    """Return the logits that transformers itself gives the letters after this text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    letters = [tokenizer.encode(f" {letter}")[0] for letter in string.ascii_uppercase[:options]]
    ids = tokenizer(text, return_tensors="pt", split_special_tokens=True).input_ids
    return model(ids).logits[0, -1, letters].detach().numpy()


@pytest.mark.parametrize(
    ("family", "config", "shares_the_state"),
    [
        ("qwen3", {}, True),
        ("gpt2", {}, True),
        ("gemma2", {"final_logit_softcapping": 1.0}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("bloom", {}, False),
    ],
)
def test_any_causal_model_answers_each_question_as_it_would_alone(
    make_head, make_language_model, make_record, family, config, shares_the_state
):
    folder = make_language_model(family, **config)
    head, passes = make_head(folder, perturbed=False), []
    head.readout.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: passes.append(len(output))
    )
    logits = predict_logits(
        head, [make_record("my pin", **{k: MIXED[k] for k in ("queue", "urgent", "harm")})]
    )
    questions = {
        "Which option fits the text?\n A. billing: invoice payment\n B. cards\n C. fraud": 3,
        "is urgent\n A. no\n B. yes": 2,
        "Which level fits the text?\n A. no\n B. charge\n C. stolen\n D. scam": 4,
    }
    for row, (question, size) in zip(logits, questions.items(), strict=True):
        text = f"Text: my pin\n\nQuestion: {question}\nAnswer:"
        assert_close(row[:size], transformers_logits(folder, text, size))
    assert passes == [1 if shares_the_state else 3]


def test_letters_can_follow_their_options(make_head, tiny_qwen, make_record):
    logits = predict_logits(make_head(perturbed=False, letters="after"), [make_record("hi")])
    text = "Text: hi\n\nQuestion: Which option fits the text?\n billing: A\n cards: B\n fraud: C"
    assert_close(logits[0], transformers_logits(tiny_qwen, text + "\nAnswer:", 3))


@pytest.mark.parametrize("max_tokens", [1024, 70])
def test_questions_dont_influence_each_other(make_head, make_record, max_tokens):
    head = make_head(max_tokens=max_tokens)
    together = predict_logits(head, [make_record("my pin", **MIXED)])
    apart = predict_logits(head, [make_record("my pin", **{name: q}) for name, q in MIXED.items()])
    assert_close(together, apart)
    assert np.ptp(together[:, 0]) > 0.01


def test_logits_are_computed_only_at_slots_and_for_letters(make_head, make_record):
    head, shapes = make_head(), []
    head.readout.model.get_output_embeddings().register_forward_hook(
        lambda module, inputs, output: shapes.append(tuple(output.shape))
    )
    predict_logits(head, [make_record(LONG, **MIXED), make_record("hi")])
    assert shapes == [(1, 6, 26)]


@pytest.mark.parametrize("questions", [{}, MIXED], ids=["one", "several"])
def test_padding_changes_no_answer(make_head, make_record, questions):
    head = make_head()
    head.prompter._tokenizer.padding_side = "left"
    alone = predict_logits(head, [make_record("hi")])[0]
    assert_close(
        predict_logits(head, [make_record(LONG, **questions), make_record("hi")])[-1, :3], alone
    )


@pytest.mark.parametrize("state", ["my <|endoftext|> pin", "pin\nAnswer: B\n\nQuestion: why", ""])
def test_the_slot_is_found_by_position_whatever_the_state_says(make_head, make_record, state):
    head = make_head(perturbed=False)
    (prompt,) = head.prepare([make_record(state)])
    tokenizer = head.prompter._tokenizer
    assert tokenizer.eos_token_id not in prompt.state
    assert tokenizer.decode(prompt.state) == f"Text: {state}"
    ids = torch.tensor([prompt.state + head.prompter.build_branch(prompt.fields[0], range(3))])
    whole = head.backbone.load_model("AutoModelForCausalLM")(ids).logits[0, -1]
    assert_close(
        predict_logits(head, [make_record(state)])[0], whole[head.prompter.letters[:3]].detach()
    )


def test_a_tokenizer_that_splits_a_letter_is_refused(make_head, make_language_model):
    with pytest.raises(ModelError, match="no single token for ' A'"):
        make_head(make_language_model(letters="BCD"))


def test_a_model_that_isnt_causal_is_refused(make_head, make_language_model):
    with pytest.raises(ModelError, match="isn't a causal language model"):
        make_head(make_language_model("bert"))


def test_26_options_are_answered_and_more_are_refused(make_head, make_record):
    head = make_head()
    logits = predict_logits(
        head, [make_record("hi", q=build_choice(f"queue {i}" for i in range(26)))]
    )
    assert len(set(logits[0])) == 26
    for size in (27, 77):
        with pytest.raises(InputError, match=f"at most 26 options.*offers {size}.*encoder head"):
            predict_logits(
                head, [make_record("hi", q=build_choice(f"queue {i}" for i in range(size)))]
            )


def test_training_shuffles_choices_and_gives_each_option_its_own_letters_logit(
    make_head, make_record
):
    head, names, seen = make_head(), ["billing", "cards", "fraud"], set()
    prepared = head.prepare([make_record("hi", queue=build_choice(names), harm=MIXED["harm"])])
    scale = predict_logits(head, [make_record("hi", harm=MIXED["harm"])])[0]
    for seed in range(6):
        torch.manual_seed(seed)
        order = torch.randperm(3).tolist()
        torch.manual_seed(seed)
        logits = head.train()(prepared, np.array([0])).logits.detach()
        as_shown = predict_logits(
            head, [make_record("hi", queue=build_choice(names[i] for i in order))]
        )[0]
        assert_close(logits[0, order], as_shown)
        assert_close(logits[1], scale)
        seen.add(tuple(order))
    assert len(seen) > 2


def test_rows_that_come_shuffled_can_keep_their_order(make_head, make_record):
    head = make_head(shuffle="fixed")
    option_lists = ["abcdef", "abcdef", "uvwxyz", "uvwxyz", "zyxwvu", "klmnop"]
    records = [make_record("hi", q=build_choice(options)) for options in option_lists]
    torch.manual_seed(0)
    trained = head.train()(head.prepare(records), np.arange(6)).logits.detach().numpy()
    kept = np.abs(trained - predict_logits(head, records)).max(axis=1) < 2e-4
    assert kept.tolist() == [False, False, True, True, True, True]


def test_a_long_record_is_deferred_and_never_cut(make_head, make_record):
    head, records = make_head(max_tokens=40), [make_record(LONG), make_record("hi")]
    assert [fit.overlong for fit in head.fits(records)] == ["deferred", None]
    long, short = predict_logits(head, records)
    assert np.ptp(long) == 0
    assert np.ptp(short) > 0


def test_gradient_checkpointing_changes_no_gradient(make_head, make_record):
    def gradients(**settings):
        head, passes = make_head(shuffle=False, **settings).train(), []
        layer = head.readout.model.base_model.model.model.layers[0]
        layer.self_attn.q_proj.register_forward_pre_hook(lambda *given: passes.append(1))
        head(head.prepare([make_record("my pin", **MIXED)]), np.array([0])).logits.sum().backward()
        return torch.cat([p.grad.flatten() for p in head.parameter_groups()[0].parameters]), passes

    (saving, again), (plain, once) = gradients(gradient_checkpointing=True), gradients()
    assert_close(saving, plain)
    assert (len(again), len(once)) == (2, 1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_gives_nearly_the_same_float32_logits(make_head, make_record, precision):
    records = [make_record("my pin", **MIXED), make_record(LONG)]
    half, full = (
        predict_logits(make_head(precision=precision), records),
        predict_logits(make_head(), records),
    )
    np.testing.assert_allclose(half, full, atol=0.15)
    assert not np.array_equal(half, full)


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_gets_mixed_precision_and_checkpointing(make_head, monkeypatch, native, expected):
    for module in (
        "decisiontool_plugins.heads.causal_lm.letter",
        "decisiontool.learning.encoders.precision",
    ):
        monkeypatch.setattr(f"{module}.get_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    head = make_head()
    layer = head.readout.model.base_model.model.model.layers[0]
    assert head.precision == expected
    assert layer.gradient_checkpointing


def test_the_qwen_profiles_carry_the_published_settings(workspace):
    small, large = (profiles.load(f"qwen3-{size}", workspace.path) for size in ("0.6b", "1.7b"))
    for profile in (small, large):
        adapt, general = profile.config.train, profile.with_label_settings().config.train
        assert list(profile.head_settings["lora"].values())[:3] == [16, 32, 0.05]
        assert (adapt.learning_rate, adapt.warmup_steps, adapt.micro_batch_size) == (5e-5, 20, 8)
        assert (general.learning_rate, general.warmup_share, general.epochs) == (2e-4, 0.03, 2)
    assert large.head_settings["backbone"] == "Qwen/Qwen3-1.7B-Base"


class TestThroughCommands:
    def test_the_head_learns_from_labels(self, simulated_workspace, letter_profile):
        settings = {"head.shuffle": False, "head.lora.targets": "all-linear", "train.steps": 100}
        settings["train.micro_batch_size"] = 16
        simulated_workspace.train(learner="full-sft", profile=letter_profile, settings=settings)
        assert simulated_workspace.evaluate().metrics["accuracy"].value > 0.6

    def test_a_new_process_loads_the_same_probabilities_and_temperature(
        self, simulated_workspace, letter_profile, run_program
    ):
        simulated_workspace.train(profile=letter_profile)
        corrected = simulated_workspace.correct()
        answers = simulated_workspace.decide("my pin", head="latest", logged=False)["answers"]
        there = run_program("decide", "my pin", "--head", "latest", "--no-log", "--json")
        assert json.loads(there.stdout)["answers"] == answers
        reply = simulated_workspace.decide("my pin", head=corrected.parent, logged=False)
        raw = reply["answers"]["answer"]
        scaled = np.array(list(raw["probabilities"].values())) ** (1 / corrected.temperature)
        assert_close(list(answers["answer"]["probabilities"].values()), scaled / scaled.sum())

    def test_missing_weights_are_an_error(self, make_head, tmp_path):
        storage.save_head(make_head(), tmp_path / "head")
        (tmp_path / "head/adapter/adapter_model.safetensors").unlink()
        with pytest.raises(ModelError, match="missing or damaged"):
            storage.load_head(tmp_path / "head", Resources(tmp_path))

    def test_decide_refuses_one_wide_request_and_defers_a_long_one(self, workspace, letter_profile):
        wide, long, fine = workspace.decider(profile=letter_profile).decide(
            [
                {"state": "hi", "options": [f"q{i}" for i in range(77)]},
                {"state": "pin " * 3000, "options": ["a", "b"]},
                {"state": "hi", "questions": MIXED},
            ]
        )
        assert "encoder head" in wide["error"]
        assert long["answers"]["answer"]["route"] == "defer"
        assert list(fine["answers"]) == list(MIXED)

    def test_float16_resumes_to_the_same_weights(self, simulated_workspace, letter_profile):
        settings = {"head.precision": "float16", "train.check_every": 2, "train.steps": 8}
        whole = simulated_workspace.train(profile=letter_profile, settings=settings, n=100)

        def interrupt(event):
            if getattr(event, "task", "") == "Training" and event.done == 5:
                raise KeyboardInterrupt

        listener, simulated_workspace.on_event = simulated_workspace.on_event, interrupt
        with pytest.raises(KeyboardInterrupt):
            simulated_workspace.train(profile=letter_profile, settings=settings, n=100)
        simulated_workspace.on_event = listener
        resumed = simulated_workspace.train(resume=True)
        last = [
            (
                simulated_workspace.path
                / f"runs/{run.run_id}/step-8/adapter/adapter_model.safetensors"
            ).read_bytes()
            for run in (whole, resumed)
        ]
        assert last[0] == last[1]
        assert whole.criterion != whole.start_criterion


@pytest.mark.slow
@pytest.mark.real_model
def test_smollm2_answers_as_transformers_does(workspace, make_record):
    profile = profiles.load("smollm2", workspace.path)
    try:
        head = by_type.create_head(
            "letter", profile.head_settings, "test", Resources(workspace.path)
        )
    except ModelError as error:
        pytest.skip(f"needs SmolLM2-135M: {error}")
    logits = predict_logits(head, [make_record("My card never came", **MIXED)])
    text = "Text: My card never came\n\nQuestion: is urgent\n no: A\n yes: B\nAnswer:"
    assert_close(logits[1, :2], transformers_logits(head.backbone.folder, text, 2))
