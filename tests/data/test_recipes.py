"""Tests of recipes on the kinds of export that users have."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from decisiontool import InputError
from decisiontool.data.datasets import loader, near_duplicates, sampling
from decisiontool.events import ignore_event
from decisiontool_plugins.heads.cross_attention import media_encoders

STARS = 'type = "score"\ncriteria = ["1", "2", "3", "4", "5"]\ntarget = "{a}"'


def load_recipe(csv, head='state = "{text}"', **questions):
    Path("own.csv").write_text(csv)
    tables = "".join(f"[questions.{name}]\n{body}\n" for name, body in questions.items())
    files = "" if "files" in head else 'files = { all = "own.csv" }\n'
    Path("own.toml").write_text(f"{files}{head}\n{tables}")
    return loader.load("own.toml", ignore_event)


def list_answers(data):
    return [(e.state, e.item or e.question, e.label) for e in data.splits["all"]]


def prepare_mixture(workspace, *tables):
    Path("mix.toml").write_text("".join(f"[[source]]\n{item}\n" for item in tables))
    workspace.prepare_data("mix.toml")
    return loader.load("mix", ignore_event).splits


def test_each_choice_offers_only_its_own_labels_and_skips_its_blanks():
    csv = "text,a,b,Excluded\nx,billing,high,no\ny,shipping,low,no\nz,billing,,no\n"
    data = load_recipe(csv, team='target = "{a}"', priority='target = "{b}"')
    options = {e.question: e.options for e in data.splits["all"]}
    assert options == {"team": ("billing", "shipping"), "priority": ("high", "low")}
    assert [item for item in list_answers(data) if item[0] == "z"] == [("z", "team", "billing")]


def test_a_semicolon_export_is_read_by_the_recipes_own_columns():
    data = load_recipe(
        'Note;Team\n"lost, sadly";a\nfound;b\n', 'state = "{Note}"', q='target = "{Team}"'
    )
    assert list_answers(data) == [("lost, sadly", "q", "a"), ("found", "q", "b")]


def test_stars_mean_their_number_and_survive_a_mixture(workspace):
    data = load_recipe("text,a\n" + "".join(f"t{n},{n}\n" for n in range(1, 6)), stars=STARS)
    expected = {f"t{n}": str(n - 1) for n in range(1, 6)}
    assert {state: label for state, _, label in list_answers(data)} == expected
    splits = prepare_mixture(workspace, 'data = "own.toml"')
    assert {e.state: e.label for rows in splits.values() for e in rows} == expected
    with pytest.raises(InputError, match="don't fit"):
        load_recipe("text,a\nx,0\n", stars=STARS)


def test_values_apply_to_each_item_whatever_its_case():
    tags = 'type = "independent"\ncriteria = ["x", "y", "other"]\ntarget = "{a}"\n'
    votes = 'criteria = ["cat", "dog"]\ntarget = "{c|b}"\ntarget_is = "votes"'
    values = 'values = { A = "x", B = "y", "*" = "other" }'
    data = load_recipe("text,a,b,c\nt,a|B,cat|dog|dog|dog,\n", tags=tags + values, pet=votes)
    expected = [("x", "true"), ("y", "true"), ("other", "false"), ("pet", "dog")]
    assert [answer[1:] for answer in list_answers(data)] == expected
    assert data.splits["all"][-1].soft == (0.25, 0.75)


def test_a_photo_is_optional_and_a_cell_may_name_several():
    for name in ("a.png", "b.png"):
        Image.new("L", (4, 4)).save(name)
    head = 'state = { text = "{text}", images = "{img}" }'
    data = load_recipe("text,img,a\nx,a.png|b.png,p\ny,,q\n", head, q='target = "{a}"')
    assert [len(state.get("images", ())) for state, *_ in list_answers(data)] == [2, 0]


def test_a_pattern_may_be_absolute_and_must_match():
    head = (
        f'files = {{ train = {json.dumps(str(Path("own.csv").absolute()))}%s }}\nstate = "{{text}}"'
    )
    assert len(load_recipe("text,a\nx,p\n", head % "", q='target = "{a}"').splits["train"]) == 1
    with pytest.raises(InputError, match=r"matches 'tst\*'"):
        load_recipe("text,a\nx,p\n", head % ', test = "tst*"', q='target = "{a}"')


def test_a_split_of_an_unknown_name_never_trains(workspace):
    rows = "".join(f"t{n},{'pq'[n % 2]},{'train' if n < 40 else 'holdout'}\n" for n in range(60))
    load_recipe("text,a,s\n" + rows, 'state = "{text}"\nsplit_column = "s"', q='target = "{a}"')
    splits = prepare_mixture(workspace, 'data = "own.toml"')
    assert {e.state for rows in splits.values() for e in rows} == {f"t{n}" for n in range(40)}


def test_a_wrapped_copy_of_a_held_out_text_never_trains(workspace, write_jsonl):
    rows = [{"text": f"text {n}", "label": "pq"[n % 2]} for n in range(60)]
    write_jsonl("a.jsonl", rows)
    write_jsonl("b.jsonl", [row | {"text": {"body": row["text"]}} for row in rows[:30]])
    splits = prepare_mixture(workspace, 'data = "a.jsonl"', 'data = "b.jsonl"\nhold_out = true')
    assert splits["train"] and all(int(e.state.split()[1]) >= 30 for e in splits["train"])


def test_a_state_with_other_options_is_no_repeat(write_jsonl):
    rows = [{"text": "same", "options": [f"o{n}", "z"], "label": "z"} for n in (0, 1, 2, 2)]
    write_jsonl("ranked/train.jsonl", rows)
    parts = sampling.split_dataset(loader.load("ranked", ignore_event), ignore_event)
    assert (len(parts.train), parts.repeats) == (3, 1)


def test_numbers_in_a_state_are_compared_exactly():
    values = (18, -18, 1.8, [1, 8])
    fingerprints = {near_duplicates.fingerprint({"temperature": value}) for value in values}
    assert len(fingerprints) == len(values)


def test_a_key_or_column_named_like_a_medium_can_be_plain_data(write_jsonl):
    state = {"product": "tv", "audio": "stereo"}
    write_jsonl("tv.jsonl", [{"state": state, "label": "a", "video": "no"}])
    assert loader.load("tv.jsonl", ignore_event).splits["all"][0].state == state


def test_a_deep_greyscale_image_keeps_its_greys():
    Image.fromarray(np.array([[1000, 26500, 52000]], np.uint16)).save("scan.png")
    pixels = np.asarray(media_encoders.decode_image(Path("scan.png")))
    assert pixels[0, :, 0].tolist() == [0, 128, 255]


def test_a_mixture_is_used_to_evaluate_every_run_and_its_tags_are_exported(
    workspace, labelled_texts, write_jsonl, tiny_default_profile
):
    write_jsonl("a.jsonl", [{"text": text, "label": label} for text, label in labelled_texts[:80]])
    prepare_mixture(workspace, 'data = "a.jsonl"\nlanguage = "en"')
    workspace.train(labels="mix", settings={"train.steps": 2})
    start, run = workspace.evaluate_all()
    assert start.split == run.split == "mix:test"
    workspace.simulate("mix", n=20)
    workspace.export_log("test.jsonl", split="test")
    row = json.loads(Path("test.jsonl").read_text().splitlines()[0])
    assert row["language"] == "en" and row["group"] and row["source"]
