import csv
import json
import random
from pathlib import Path

import pytest

from decisiontool.stats import leak_probe

NAMES = [f"queue {i}" for i in range(30)]


def write(path, rows, header=("text", "label")):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def make_questions(flaw, n=400, seed=0):
    draw = random.Random(seed)
    for _ in range(n):
        options, gold, asked = draw.sample(NAMES, 4), draw.randrange(4), ""
        if flaw == "first" and draw.random() < 0.5:
            gold = 0
        elif flaw == "longest":
            options[gold] += " " + "".join(draw.choices("abcdefgh", k=9))
        elif flaw == "marked":
            options = [f"{o} {'yes' if i == gold else 'nah'}" for i, o in enumerate(options)]
        elif flaw == "echoed":
            asked = f"Is it {options[gold]}?"
        elif flaw == "negated":
            options, gold = ["false", "true"], draw.randrange(2)
            asked = f"Is it {'not ' * gold}{draw.choice(NAMES)}?"
        elif flaw == "decoys":
            options = [
                *["none", "other", "unsure"][:gold],
                options[0],
                *["none", "other", "unsure"][gold:],
            ]
        elif flaw == "skewed":
            (label,) = draw.choices(NAMES, [1 / rank**1.5 for rank in range(1, 31)])
            options[gold] = options[gold] if label in options else label
            gold = options.index(label)
        elif flaw == "common":
            options = draw.sample(NAMES[:4], 4)
            gold = options.index(draw.choices(NAMES[:4], [17, 1, 1, 1])[0])
        yield leak_probe.ProbeQuestion(asked, tuple(options), gold)


@pytest.mark.parametrize("flaw", ["first", "longest", "marked", "echoed", "negated", "decoys"])
def test_the_probe_finds_a_planted_leak(flaw):
    assert not leak_probe.run_probe(list(make_questions(flaw)), 0.1).passed


def test_a_base_rate_is_no_leak():
    result = leak_probe.run_probe(list(make_questions("common")), 0.1)
    assert (result.passed, result.null) == (True, pytest.approx(0.85, abs=0.05))


def test_skewed_labels_are_no_leak_among_options_that_were_sampled():
    skewed = list(make_questions("skewed"))
    assert [leak_probe.run_probe(skewed, 0.1, sampled).passed for sampled in (True, False)] == [
        True,
        False,
    ]
    assert not leak_probe.run_probe(list(make_questions("first")), 0.1, sampled=True).passed


def test_small_clean_sets_dont_fail_by_luck():
    assert all(
        leak_probe.run_probe(list(make_questions(None, 40, seed)), 0.1).passed for seed in range(30)
    )


def test_shared_texts_fail_the_gate_until_they_are_dropped(cli, cli_json, workspace):
    write("d/train.csv", [("Where's my card?", "a"), ("hi", "b"), ("HI!", "b"), ("bye", "a")])
    write("d/test.csv", [("where s my  CARD", "a"), ("hello", "b")])
    result = json.loads(cli("data", "check", "d", "--json", code=3).stdout)
    assert (result["passed"], result["repeats"]) == (False, 1)
    assert [(g["split"], g["examples"]) for g in result["duplicates"]] == [
        ("test", ["where s my  CARD"])
    ]
    assert [gate["passed"] for gate in result["leaks"]] == [None, None]
    assert cli_json("data", "check", "d", "--drop-duplicates")["dropped"] == 2
    assert not workspace.path.exists()


def test_a_file_whose_answer_always_comes_first_fails(cli):
    rows = [
        (f"text {i}", q.options[0], "|".join(q.options)) for i, q in enumerate(make_questions(None))
    ]
    write("first.csv", rows, ("text", "label", "options"))
    assert "gives answers away" in cli("data", "check", "first.csv", code=3).stdout
    cli("data", "check", "first.csv", "--margin", 1)


def test_the_log_is_checked_by_default(simulated_workspace, cli_json):
    result = cli_json("data", "check")
    assert (result["data"], result["passed"]) == ("tickets", True)
    assert {gate["split"] for gate in result["duplicates"]} == {"test", "unlogged"}
