import hashlib
import json
import math
import os
import subprocess
import sys
from functools import partial
from itertools import cycle
from typing import ClassVar

import numpy as np
import pytest

from decisiontool import Independent, InputError, Noul, Score, Workspace, registry
from decisiontool.learning.learner import Need
from decisiontool.logs.option_catalog import make_stored_choice
from decisiontool_plugins.learners.caps import CapsLog
from decisiontool_runtime.deciding.option_resolver import make_stored_question

BANDIT = ["caps-brier", "auto", "caps-log", "positive-sft", "temperature"]
LORA = {"head.lora.rank": 2, "head.lora.dropout": 0.1, "train.steps": 4}
ONE_STEP = {"train.steps": 1}


def accuracy(workspace, head=None, **where):
    return workspace.evaluate(head, **where).metrics["accuracy"].value


def test_learning_beats_the_starting_head(simulated_workspace):
    assert accuracy(simulated_workspace, "start") < 0.75
    for learner in ("auto", "caps-brier", "caps-log", "full-sft"):
        simulated_workspace.train(learner=learner)
        assert accuracy(simulated_workspace) > 0.9, learner


def test_lora_alone_can_learn(simulated_workspace):
    frozen = {f"head.{part}_rate": 0.0 for part in ("offset", "projection", "scale")}
    simulated_workspace.train(learner="caps-log", settings={"head.lora.rank": 4} | frozen)
    assert accuracy(simulated_workspace) > accuracy(simulated_workspace, "start") + 0.15


def test_the_temperature_learner_changes_confidence_but_no_answer(simulated_workspace, sql):
    result = simulated_workspace.train(learner="temperature")
    simulated_workspace.evaluate_all()
    query = "SELECT logits FROM results NATURAL JOIN evaluations ORDER BY number, position"
    before, after = np.reshape(sql(query), (2, 120, 4))
    assert (result.steps, result.selected_step) == (1, 1)
    assert abs(result.temperature - 1) > 0.02
    np.testing.assert_allclose(after, before / result.temperature, rtol=1e-5)


def test_scrambling_gold_changes_no_bandit_run(simulated_workspace, sql):
    def train_all():
        settings = {"train.steps": 10}
        trained = [
            simulated_workspace.train(learner=learner, n=100, settings=settings)
            for learner in [*BANDIT, "full-sft"]
        ]
        corrected = simulated_workspace.correct(trained[0].run).temperature
        return [(t.weights_sha256, t.selected_step, t.criterion) for t in trained], corrected

    (*bandit, supervised), temperature = train_all()
    sql("UPDATE gold SET answer = ['billing', 'cards', 'fraud', 'travel'][position % 4 + 1]")
    (*bandit_after, supervised_after), temperature_after = train_all()
    assert bandit == bandit_after
    assert temperature == temperature_after
    assert supervised != supervised_after


def test_propensities_change_no_caps_run(simulated_workspace, sql):
    first = simulated_workspace.train(learner="caps-brier")
    sql("UPDATE interactions SET propensity = CASE WHEN seq % 2 = 0 THEN 0.01 END")
    assert simulated_workspace.train(learner="caps-brier").weights_sha256 == first.weights_sha256


def test_positive_sft_ignores_failures_but_takes_as_many_steps(simulated_workspace, sql):
    first = simulated_workspace.train(learner="positive-sft")
    caps = simulated_workspace.train(learner="caps-brier")
    failures = "SELECT id FROM outcomes WHERE NOT outcome"
    sql(f"UPDATE interactions SET action = 'travel' WHERE seq <= 360 AND id IN ({failures})")
    assert simulated_workspace.train(learner="positive-sft").weights_sha256 == first.weights_sha256
    assert simulated_workspace.train(learner="caps-brier").weights_sha256 != caps.weights_sha256
    assert first.steps == caps.steps == math.ceil(4 * 360 / 32)


@pytest.mark.parametrize(
    ("learner", "settings"),
    [("auto", {"train.folds": 2}), ("caps-brier", {"train.steps": 4}), ("caps-brier", LORA)],
    ids=["stack", "frozen", "lora"],
)
def test_the_same_seed_gives_the_same_run(simulated_workspace, learner, settings):
    hashes = [
        simulated_workspace.train(
            learner=learner, n=100, seed=seed, settings=settings
        ).weights_sha256
        for seed in (1, 2, 1)
    ]
    assert hashes[0] == hashes[2] != hashes[1]


TRAIN_TWICE = """
import sys
from decisiontool.cli.main import app

app(["train", "--name", "stack"], standalone_mode=False)
assert "torch" not in sys.modules, "A stack needs no gradients."
assert "transformers" not in sys.modules, "Cached features need no backbone."
app(["train", "--name", "lora", "--learner", "caps-brier", *sys.argv[1:]], standalone_mode=False)
"""


def test_a_new_process_repeats_runs_and_loads_no_backbone_for_cached_features(simulated_workspace):
    flags = [f"--set={key}={value}" for key, value in LORA.items()]
    command, env = [sys.executable, "-c", TRAIN_TWICE, *flags], os.environ | {"PYTHONHASHSEED": "7"}
    process = subprocess.run(command, capture_output=True, text=True, env=env, timeout=280)
    assert process.returncode == 0, process.stderr
    there = {run.name: run.weights_sha256 for run in simulated_workspace.list_runs()}
    assert simulated_workspace.train().weights_sha256 == there["stack"]
    lora = simulated_workspace.train(learner="caps-brier", settings=LORA)
    assert lora.weights_sha256 == there["lora"]


def test_micro_batches_add_up_to_the_batch(simulated_workspace):
    curves = []
    for extra in ({}, {"train.micro_batch_size": 5}):
        simulated_workspace.train(learner="caps-brier", settings={"head.noise": 0.0} | extra)
        curves.append(
            [(point.loss, point.criterion) for point in simulated_workspace.select().checkpoints]
        )
    np.testing.assert_allclose(*curves, rtol=1e-3)


def test_the_kept_weights_are_those_that_best_explain_the_last_tenth(
    simulated_workspace, tickets, tiny_profile, tmp_path
):
    # Noisy outcomes and a long run make the head overfit, so that the best step isn't the last.
    simulated_workspace.simulate(tickets, n=300, flip=0.25, profile=tiny_profile)
    result = simulated_workspace.train(learner="caps-brier", settings={"train.steps": 205})
    points = simulated_workspace.select().checkpoints
    assert [point.step for point in points] == [*range(10, 201, 10), 205]
    assert result.selected_step == max(points, key=lambda point: point.criterion).step < 205

    simulated_workspace.export_log(tmp_path / "log.jsonl")
    simulated_workspace.evaluate(split="logged", output=tmp_path / "answers.jsonl")
    rows, answers = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()][270:]
        for name in ("log.jsonl", "answers.jsonl")
    )
    q = [answer["probabilities"][row["action"]] for row, answer in zip(rows, answers, strict=True)]
    logs = [math.log(p if row["outcome"] else 1 - p) for p, row in zip(q, rows, strict=True)]
    assert result.criterion == pytest.approx(np.mean(logs), abs=1e-5)
    kept = {path.name for path in (simulated_workspace.path / "runs" / result.run_id).iterdir()}
    assert kept == {f"step-{result.selected_step}", "step-205"}


def roles(sql, run):
    query = "SELECT role, min(seq), max(seq), count(*) FROM run_rows WHERE run_id = ? GROUP BY 1"
    return {role: tuple(rest) for role, *rest in sql(query, run.run_id)}


def test_n_takes_the_first_rows_of_a_simulated_log(simulated_workspace, sql):
    assert roles(
        sql, simulated_workspace.train(learner="caps-brier", n=200, settings=ONE_STEP)
    ) == {
        "train": (1, 180, 180),
        "select": (181, 200, 20),
    }


def test_n_above_the_logs_size_uses_everything_and_says_so(simulated_workspace, cli):
    result = cli("train", "--n", 5000, "--folds", 2, "--json")
    assert json.loads(result.stdout)["n"] == 400
    assert "only 400 interactions to learn from" in result.stderr


def test_a_run_inherits_the_rows_of_the_head_that_it_starts_from(simulated_workspace, sql):
    parent = simulated_workspace.train(learner="caps-brier", n=200)
    child = simulated_workspace.train(
        from_head=parent.run, settings={"train.steps": 1, "train.learning_rate": 1e-9}
    )
    assert roles(sql, child) == {"train": (1, 360, 360), "select": (181, 400, 60)}
    assert accuracy(simulated_workspace, child.run) == accuracy(simulated_workspace, parent.run)
    with pytest.raises(InputError, match="was trained on them"):
        simulated_workspace.train(from_head=parent.run, n=100)
    with pytest.raises(InputError, match=r"keeps its \[head\] settings"):
        simulated_workspace.train(from_head=parent.run, settings={"head.scale": 3.0})


def test_a_stacks_folds_pass_only_to_another_stack(simulated_workspace, tickets):
    stack = simulated_workspace.train(folds=2).run
    single = simulated_workspace.train(from_head=stack, learner="caps-brier", settings=ONE_STEP)
    assert (single.folds, single.held_out) == (1, 40)
    assert simulated_workspace.train(from_head=stack, labels=tickets, settings=ONE_STEP).folds == 1
    assert simulated_workspace.train(from_head=stack).folds == 2


def test_labels_inherit_neither_folds_nor_a_flip_rate(simulated_workspace, tickets):
    parent = simulated_workspace.train(
        learner="caps-log", folds=2, flip_rate=0.1, settings=ONE_STEP
    ).run
    child = simulated_workspace.train(from_head=parent, labels=tickets, settings=ONE_STEP)
    assert child.labelled
    assert child.folds == 1


def test_a_run_records_how_it_was_made(simulated_workspace, cli_json, sql):
    result = cli_json("train", "--seed", 3, "--epochs", 2, "--name", "mine")
    ((settings, made, cutoff, data),) = sql(
        "SELECT settings, provenance, outcome_cutoff, data_sha256 FROM runs"
    )
    settings, made = json.loads(settings), json.loads(made)
    assert (settings["train"]["seed"], settings["train"]["epochs"]) == (3, 2)
    assert cutoff == 400
    assert made["command"] == "decisiontool train --seed 3 --epochs 2 --name mine --json"
    assert made["packages"]["numpy"] == np.__version__
    assert made["commit"] is None or len(made["commit"]) == 40
    folder = (
        simulated_workspace.path / "runs" / result["run_id"] / f"step-{result['selected_step']}"
    )
    listing = "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder).as_posix()}\n"
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    )
    assert result["weights_sha256"] == hashlib.sha256(listing.encode()).hexdigest()
    assert simulated_workspace.train(folds=2).data_sha256 == data
    sql("UPDATE outcomes SET outcome = NOT outcome WHERE arrival = 7")
    assert simulated_workspace.train(folds=2).data_sha256 != data


@pytest.fixture
def spy(monkeypatch):
    """Stands in for caps-log, and keeps the feedback that it is given."""

    class Spy(CapsLog):
        seen: ClassVar[list] = []

        def loss(self, log_probabilities, batch):
            self.seen.append((log_probabilities.detach(), batch.feedback))
            return super().loss(log_probabilities, batch)

    real = registry.load
    monkeypatch.setattr(registry, "load", lambda k, n: Spy if n == "caps-log" else real(k, n))
    return Spy


COLUMNS = [need for need in Need if need is not Need.FEATURES]


@pytest.mark.parametrize("need", [None, *COLUMNS])
def test_a_learner_gets_what_it_needs_and_nothing_else(simulated_workspace, spy, need):
    spy.needs = frozenset([need] if need else [])
    simulated_workspace.train(learner="caps-log", settings={"train.steps": 1, "head.noise": 0.0})
    ((log_probabilities, feedback),) = spy.seen
    assert {n for n in COLUMNS if getattr(feedback, n.value) is not None} == spy.needs
    if need is Need.GOLD:
        assert ((feedback.gold == feedback.action) == feedback.outcome.bool()).all()
    if need is Need.REFERENCE:
        np.testing.assert_allclose(feedback.reference.log_softmax(1), log_probabilities, atol=1e-4)
    if need is Need.PROPENSITY:
        q = log_probabilities.exp().gather(1, feedback.action[:, None])[:, 0]
        np.testing.assert_allclose(feedback.propensity, 0.9 * q + 0.1 / 4, atol=1e-4)


def test_a_learner_that_needs_features_gets_each_records_embedding(
    simulated_workspace, reviser_learner
):
    simulated_workspace.train(learner="caps-log", settings=ONE_STEP)
    ((_, rows),) = reviser_learner.revised
    assert rows.features.shape == (360, 48)
    np.testing.assert_allclose(rows.features.norm(dim=1), 1, atol=1e-5)
    reviser_learner.needs = frozenset()
    simulated_workspace.train(learner="caps-log", settings=ONE_STEP)
    assert reviser_learner.revised[-1][1].features is None


def test_a_reviser_gets_the_heads_answers_before_each_epoch(simulated_workspace, reviser_learner):
    run = simulated_workspace.train(learner="caps-log", settings={"train.epochs": 4})
    answers = [log_probabilities for log_probabilities, _ in reviser_learner.revised]
    assert [answer.shape for answer in answers] == [(360, 4)] * 4
    np.testing.assert_allclose(answers[0].exp().sum(dim=1), 1, atol=1e-5)
    assert not np.allclose(answers[0], answers[1])
    assert reviser_learner.epochs_seen == {1, 2, 3, 4}
    assert run.criterion > run.start_criterion


class TestRealLogs:
    @pytest.fixture
    def rows(self, labelled_texts):
        actions = cycle(["billing", "cards", "fraud", "travel"])
        return [
            (text, a, a == label) for (text, label), a in zip(labelled_texts, actions, strict=False)
        ]

    @pytest.fixture
    def train(self, workspace, tiny_profile):
        return partial(workspace.train, profile=tiny_profile)

    def test_n_takes_the_newest_rows(self, add_log, rows, train, sql):
        add_log("real", rows)
        assert roles(sql, train(learner="caps-brier", n=100, settings=ONE_STEP)) == {
            "train": (401, 490, 90),
            "select": (491, 500, 10),
        }

    def test_pending_deferred_and_forced_rows_teach_nothing(self, add_log, rows, train):
        idle = [
            ("help", "cards", None),
            ("help", None, None, {"route": "defer"}),
            ("help", "cards", True, {"asked": make_stored_choice(["cards"])}),
        ]
        add_log("real", rows[:50] + idle * 10)
        assert train(learner="caps-brier", settings=ONE_STEP).n == 50

    def test_corrections_alone_are_learned_as_labels(
        self, add_log, labelled_texts, train, workspace, tickets
    ):
        add_log("real", [(t, None, None, {"correction": label}) for t, label in labelled_texts])
        train()
        assert accuracy(workspace, data=tickets) > 0.9

    def test_one_huge_group_is_trained_on_and_not_held_out(self, add_log, rows, train):
        add_log(
            "real", [(*r, {"group_id": "big" if i >= 60 else None}) for i, r in enumerate(rows)]
        )
        assert train(learner="caps-brier", settings=ONE_STEP).held_out == 50

    def test_a_group_stays_on_one_side(self, add_log, rows, train, sql):
        add_log("real", [(*row, {"group_id": f"g{i % 30}"}) for i, row in enumerate(rows)])
        train(learner="caps-brier", settings=ONE_STEP)
        sides = "SELECT count(DISTINCT role) FROM run_rows JOIN interactions USING (seq)"
        assert set(sql(f"{sides} GROUP BY group_id")) == {(1,)}

    @pytest.mark.parametrize(
        ("outcome", "words"), [(True, "only successes"), (False, "only failures")]
    )
    def test_a_one_sided_log_trains_with_a_warning(
        self, add_log, rows, train, warning_codes, warnings_text, outcome, words
    ):
        add_log("real", [row for row in rows if row[2] == outcome][:60])
        train(folds=2)
        assert words in warnings_text()
        assert "one_sided_outcomes" in warning_codes()

    def test_a_learner_that_lacks_what_it_needs_says_so(self, add_log, rows, train, spy):
        add_log("real", [row for row in rows if not row[2]])
        spy.needs = frozenset([Need.PROPENSITY])
        for learner, words in [
            ("full-sft", "needs a data set's labels"),
            ("caps-log", "weights by propensities"),
            ("positive-sft", "nothing to learn from"),
        ]:
            with pytest.raises(InputError, match=words):
                train(learner=learner)

    def test_every_question_type_is_learned_from_one_log(
        self, add_log, labelled_texts, train, workspace
    ):
        noul, score, tags = (
            make_stored_question(q.type, q.instructions, q.options())
            for q in (
                Noul(instructions="urgent"),
                Score(criteria=["no", "today", "now"]),
                Independent(criteria={"help": None, "need": None}),
            )
        )
        rows = []
        for i, (text, label) in enumerate(labelled_texts):
            level = {"billing": "0", "cards": "1"}.get(label, "2")
            for question, tag, asked, action, right in [
                ("urgent", "", noul, "true", label == "fraud"),
                ("harm", "", score, str(i % 3), level == str(i % 3)),
                ("tags", "help", tags, "true", label == "travel"),
                ("tags", "need", tags, "false", label != "cards"),
            ]:
                key = {"id": str(i), "question": question, "label": tag, "asked": asked}
                rows.append(({"text": text}, action, right, key))
        add_log("mixed", rows)
        result = train(learner="caps-log", settings={"train.epochs": 10})
        assert (result.n, result.held_out) == (2000, 200)
        assert result.start_criterion < -0.5 < -0.35 < result.criterion
        assert {(o.question, o.label) for o in workspace.log_stats().options} == {
            ("urgent", None),
            ("harm", None),
            ("tags", "help"),
            ("tags", "need"),
        }


def test_a_head_can_be_judged_on_another_log(simulated_workspace, tickets, tiny_profile):
    simulated_workspace.train(name="mine", n=100, folds=2)
    expected = accuracy(simulated_workspace)
    Workspace(simulated_workspace.path, log="second").simulate(
        tickets, n=20, seed=1, profile=tiny_profile
    )
    result = simulated_workspace.evaluate("mine")
    assert (result.log, result.head) == ("second", "tickets/mine")
    assert result.metrics["accuracy"].value == expected
