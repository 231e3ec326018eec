from collections import Counter

import datasets
import pytest

from decisiontool import InputError
from decisiontool.data import sources
from decisiontool.data.datasets import loader, sampling
from decisiontool.data.examples import Example
from decisiontool.events import ignore_event

LABELS = [f"intent_{i}" for i in range(20)]


def dataset(**splits):
    examples = {
        split: [Example(f"{split}{i}", text, "a") for i, text in enumerate(texts)]
        for split, texts in splits.items()
    }
    return sources.Dataset("made", examples, sources.Source())


def test_repeats_and_test_texts_are_dropped_whatever_their_case_and_punctuation():
    data = dataset(train=["My card", "my card!", "Lost  it.", "?", "!", "kept"], test=["lost it"])
    parts = sampling.split_dataset(data, ignore_event)
    assert [example.state for example in parts.train] == ["My card", "?", "!", "kept"]
    assert (parts.repeats, parts.overlaps) == (1, 1)


def test_texts_that_differ_in_an_emoji_or_a_vowel_sign_are_not_repeats():
    texts = ["fine \U0001f600", "fine \U0001f621", "\u0926\u093f\u0928", "\u0926\u093e\u0928"]
    assert sampling.split_dataset(dataset(train=texts, test=["x"]), ignore_event).repeats == 0


def test_a_fifth_is_set_aside_where_there_is_no_test_split():
    parts = sampling.split_dataset(dataset(train=[f"text {i}" for i in range(100)]), ignore_event)
    assert (len(parts.train), len(parts.held_out["test"])) == (80, 20)
    assert parts.overlaps == 0
    assert not set(parts.train) & set(parts.held_out["test"])


def test_a_sampled_question_has_gold_uniform_distractors_and_other():
    sampled = sampling.assign_options([Example("", "", "intent_7")] * 3000, LABELS, 10, [0])
    assert all(len(set(example.options)) == 10 for example in sampled)
    offered = Counter(option for example in sampled for option in example.options)
    assert offered.pop("intent_7") == offered.pop("other") == 3000
    assert list(offered.values()) == pytest.approx([3000 * 8 / 19] * 19, rel=0.08)
    positions = Counter(example.options.index("intent_7") for example in sampled)
    assert list(positions.values()) == pytest.approx([300] * 10, rel=0.2)


def test_a_real_label_called_other_is_not_added_again():
    sampled = sampling.assign_options([Example("", "", "Other")] * 20, ["Other", *LABELS], 5, [0])
    assert all(len(e.options) == 5 and "other" not in e.options for e in sampled)


@pytest.fixture
def hub_copy():
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["b", "a"])}
    return lambda labels: datasets.Dataset.from_dict(
        {"text": ["one", "two"], "label": labels}, datasets.Features(features)
    )


def test_a_known_name_falls_back_to_the_hub_and_names_its_classes(monkeypatch, hub_copy):
    calls = []
    copy = {"train": hub_copy([1, 0]), "test": hub_copy([-1, -1])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *given: calls.append(given) or copy)
    loaded = loader.load("banking77", ignore_event)
    assert calls == [("legacy-datasets/banking77", None)]
    assert {s: [e.label for e in rows] for s, rows in loaded.splits.items()} == {
        "train": ["a", "b"]
    }


def test_a_downloaded_hub_file_names_its_classes_too(hub_copy):
    hub_copy([1, 0]).to_parquet("rows.parquet")
    assert [e.label for e in loader.load("rows.parquet", ignore_event).splits["all"]] == ["a", "b"]


def test_a_known_name_is_looked_up_in_the_data_folder_first(monkeypatch, tmp_path):
    (tmp_path / "data/emotion").mkdir(parents=True)
    (tmp_path / "data/emotion/train.csv").write_text("text,label\nhi,joy\n")
    monkeypatch.setenv("DECISIONTOOL_DATA", str(tmp_path / "data"))
    assert loader.load("emotion", ignore_event).labels == ["joy"]


def test_a_hub_id_that_fails_lists_the_known_names(monkeypatch):
    def refuse(*given):
        raise ConnectionError("no route\nand much more")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match=r"some/thing .*no route\. Known: ag_news, aokvqa"):
        loader.load("some/thing", ignore_event)


def test_the_bundled_sample_is_varied_and_keeps_its_splits_apart():
    sample = loader.load("support_sample", ignore_event)
    parts = sampling.split_dataset(sample, ignore_event)
    texts = [example.state for rows in sample.splits.values() for example in rows]
    assert len(texts) == 1050
    assert len(sample.labels) == 14
    assert (parts.repeats, parts.overlaps) == (0, 0)
    assert len({" ".join(text.lower().split()[:4]) for text in texts}) > 950


def test_banking77_loses_the_known_number_of_rows(public_data):
    parts = sampling.split_dataset(loader.load("banking77", ignore_event), ignore_event)
    assert (parts.repeats, parts.overlaps) == (31, 25)
    assert len(parts.held_out["test"]) == 3080
