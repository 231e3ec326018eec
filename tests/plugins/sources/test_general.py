import csv
from collections import Counter

import numpy as np
import pytest

from decisiontool.data.datasets import loader, sampling
from decisiontool.events import ignore_event


@pytest.fixture
def copies(tmp_path, monkeypatch):
    write_copies(tmp_path, intents=150, repeats=10)
    monkeypatch.setenv("DECISIONTOOL_DATA", str(tmp_path))


@pytest.fixture
def small_copies(tmp_path, monkeypatch):
    write_copies(tmp_path, intents=45, repeats=1)
    monkeypatch.setenv("DECISIONTOOL_DATA", str(tmp_path))


def write_copies(folder, intents, repeats):
    """Write invented stand-ins for the six data sets, in the shapes that their Hub copies have."""
    labels = {
        "clinc150": [f"intent_{i}" for i in range(intents)] + ["oos"],
        "sst5": list("01234") * 12 * repeats,
        "yelp": ["1 star", "2 star", "3 stars", "4 stars", "5 stars"] * 10,
        "ag_news": ["World", "Sports"] * 30,
        "emotion": ["joy", "fear", "anger"] * 20,
        "banking77": [f"queue_{i}" for i in range(77)],
    }
    for name, names in labels.items():
        (folder / name).mkdir()
        for split in ("train", "validation", "test"):
            many = names * (repeats if (name, split) == ("clinc150", "train") else 1)
            rows = [(f"{name} {split} {i} is {label}", label) for i, label in enumerate(many)]
            with (folder / name / f"{split}.csv").open("w", newline="") as stream:
                header = ("text", "intent" if name == "clinc150" else "label")
                csv.writer(stream).writerows([header, *rows])


def read_label(example):
    return example.state.split()[-1]


def test_the_general_data_set_is_made_as_described(copies):
    splits = loader.load("general", ignore_event).splits
    unseen = {"unseen_intents", "ag_news", "yelp", "emotion", "banking77"}
    assert set(splits) == {"train", "validation", "test", "sst5", *unseen}
    intents = [e for e in splits["train"] if e.question == "intent"]
    held = {read_label(e) for e in splits["unseen_intents"]}
    assert (len(held), len({read_label(e) for e in intents})) == (20, 130)
    assert not held & {option for e in intents for option in e.options}
    assert {len(set(e.options)) for e in intents} == set(range(3, 11))
    assert all("other" in e.options for e in intents)
    assert all(
        e.label == (read_label(e) if read_label(e) in e.options else "other") for e in intents
    )
    assert np.mean([e.label != "other" for e in intents]) == pytest.approx(0.8, abs=0.04)

    checks = [e for e in splits["train"] if e.kind == "noul" and "intent" in e.state]
    negated = ["other than" in e.instructions for e in checks]
    assert np.mean(negated) == pytest.approx(0.5, abs=0.05)
    for e, flipped in zip(checks, negated, strict=True):
        about_it = e.instructions.endswith(f" {read_label(e).replace('_', ' ')}?")
        assert e.label == str(about_it != flipped).lower()

    levels = [e for e in splits["train"] if e.kind == "score"]
    assert np.mean([len(e.options) == 3 for e in levels]) == pytest.approx(0.3, abs=0.05)
    for e in levels:
        side = ["negative", "negative", "neutral", "positive", "positive"][int(read_label(e))]
        assert e.descriptions[int(e.label)].endswith(side)
    assert Counter(e.label for e in splits["yelp"]) == dict.fromkeys("01234", 10)
    assert {len(e.options) for e in splits["banking77"]} == {2, 10}


@pytest.mark.parametrize("head", ["encoder", "letter"])
def test_either_head_learns_the_general_data_set(
    small_copies, workspace, tiny_profile, letter_profile, head
):
    profile = letter_profile if head == "letter" else tiny_profile
    settings = {"train.steps": 2, "train.validation_records": 20}
    run = workspace.train(labels="general", profile=profile, n=64, settings=settings)
    assert run.n == 64
    assert run.criterion != run.start_criterion
    assert workspace.evaluate(split="unseen_intents", sample=30).n == 60
    assert list(workspace.diagnose(split="sst5", sample=30).by_kind) == ["noul", "score"]


def test_the_real_general_data_set_passes_its_gates(public_data, workspace):
    checked = workspace.check_data("general", drop_duplicates=True)
    assert (checked.passed, len(checked.leaks)) == (True, 19)


def test_a_records_questions_stay_together_when_it_is_deduplicated_or_sampled(small_copies):
    data = loader.load("general", ignore_event)
    parts = sampling.split_dataset(data, ignore_event)
    assert (parts.train, parts.repeats) == (data.splits["train"], 0)
    small, large = (sampling.sample_records(data.splits["test"], size) for size in (10, 20))
    assert len(small) == 20
    assert set(small) < set(large)
