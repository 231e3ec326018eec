import hashlib
import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import connected_components

from decisiontool import InputError
from decisiontool.data.datasets import near_duplicates
from decisiontool.learning.trainer import schedule

PARTITIONS = ("train", "development", "calibration", "test")


def read_partitions(folder):
    files = {name: Path(folder, f"{name}.jsonl") for name in PARTITIONS}
    return {
        name: list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        for name, path in files.items()
    }


@pytest.fixture
def prepare(workspace, tiny_model):
    def run(*sources, head="", output=None):
        tables = "".join(f"[[source]]\n{each}\n" for each in sources)
        Path("mix.toml").write_text(f"tokenizer = {json.dumps(str(tiny_model))}\n{head}\n{tables}")
        return workspace.prepare_data("mix.toml", output)

    return run


@pytest.fixture
def two_sources(tickets, mixed_dataset):
    return [
        f'data = {json.dumps(str(path))}\nlicence = "made up"\nlanguage = "{language}"'
        for path, language in ((tickets, "en"), (mixed_dataset, "xx"))
    ]


@given(st.lists(st.lists(st.integers(0, 12), max_size=3), min_size=1, max_size=12))
def test_groups_are_connected_components(items):
    shared = [[bool(set(a) & set(b)) for b in items] for a in items]
    expected, actual = (
        connected_components(np.array(shared))[1],
        np.array(near_duplicates.find_components(items)),
    )
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_preparing_twice_gives_the_same_manifest(prepare, two_sources, cli):
    first, second = prepare(*two_sources), prepare(*two_sources, output="again")
    assert first.manifest_sha256 == second.manifest_sha256
    assert Path("mix/manifest.json").read_bytes() == Path("again/manifest.json").read_bytes()
    assert "Nothing has changed" in cli("data", "prepare", "mix.toml").stdout
    manifest, rows = json.loads(Path("mix/manifest.json").read_text()), read_partitions("mix")
    for name, own in manifest["partitions"].items():
        assert own["sha256"] == hashlib.sha256(Path("mix", own["file"]).read_bytes()).hexdigest()
        assert own["records"] == len(rows[name]) > 40
    source = manifest["sources"]["tickets"]
    assert (source["licence"], source["weight"], source["records"]["test"]) == ("made up", 0.5, 120)
    assert set(source["files"]) == {"train.csv", "test.csv"}
    with pytest.raises(InputError, match="holds other prepared data"):
        prepare(*two_sources, head="seed = 1")
    assert (
        prepare(*two_sources, head="seed = 1", output="other").manifest_sha256
        != first.manifest_sha256
    )


def test_no_group_straddles_partitions(prepare, write_jsonl, mixed_questions):
    groups = {}

    def row(i, group, state=None):
        own = {"question": mixed_questions["urgent"], "target": i % 2 == 0}
        groups[f"r{i}"] = group
        return {"id": f"r{i}", "state": state or f"text {i}", "group": f"g{group}", **own}

    write_jsonl("a/train.jsonl", [row(i, i // 3) for i in range(300)])
    write_jsonl("a/dev.jsonl", [row(300, 0), row(301, 1)])
    write_jsonl("a/test.jsonl", [row(302, 1), row(303, 500, "TEXT, 6!")])
    write_jsonl("b.jsonl", [row(400 + i, 600 + i // 2, f"text {30 + 5 * i}") for i in range(120)])
    result = prepare('data = "a"', 'data = "b.jsonl"')
    partitions, rows = {}, read_partitions("mix")
    for name, own in rows.items():
        for each in own:
            for key in (
                near_duplicates.fingerprint(each["state"]),
                groups[each["id"].split("/")[2]],
            ):
                assert partitions.setdefault(key, name) == name
    assert all(rows.values())
    # Groups 0, 1 and 2 of train lose to dev or test, and so does dev's row of group 1.
    assert result.sources[0].excluded == {"its group is in another partition": 10}


def test_translations_stay_together(prepare, public_data):
    prepare('data = "massive_en"', 'data = "massive_zh"', head="most_groups = { train = 300 }")
    partitions = {}
    for name, rows in read_partitions("mix").items():
        assert {row["language"] for row in rows} == {"en", "zh"}
        assert all(partitions.setdefault(row["id"].split("/")[2], name) == name for row in rows)


def test_benchmarks_and_long_states_are_left_out_and_counted(
    prepare, write_jsonl, workspace, tiny_default_profile
):
    long = "pin chip " * 400
    texts = [f"help {i}" for i in range(40)] + ["Stolen wallet!", long + "now", "my " * 2100]
    write_jsonl("a/train.jsonl", ({"text": t, "label": "ab"[i % 2]} for i, t in enumerate(texts)))
    tests = ["why " * 2100, "why " * 4100, "The  SCAM", "fraud"]
    write_jsonl("a/test.jsonl", ({"text": text, "label": "a"} for text in tests))
    write_jsonl("frozen.jsonl", [{"text": "stolen wallet"}, {"text": long[:3000]}])
    Path("hashes.json").write_text(json.dumps([hashlib.sha256(b"the scam").hexdigest()]))
    (source,) = prepare('data = "a"', head='exclude = ["frozen.jsonl", "hashes.json"]').sources
    assert source.excluded == {
        "its group matches a frozen benchmark": 3,
        **{"over 2,048 tokens": 1, "over 4,096 tokens": 1},
    }
    assert [row["state"] for row in read_partitions("mix")["test"]] == [tests[0].strip(), "fraud"]
    assert workspace.evaluate("start", data="mix").filtered_share == 0.5


def test_held_out_sources_and_options_never_reach_training(prepare, two_sources):
    prepare(two_sources[0] + "\nhold_out_options = 0.5", two_sources[1] + "\nhold_out = true")
    *trained, test = read_partitions("mix").values()
    seen = {o for rows in trained for r in rows for o in r["questions"]["tickets"]["criteria"]}
    unseen = [r for r in test if r["source"] == "tickets:unseen-options"]
    held = {option for row in unseen for option in row["questions"]["tickets"]["criteria"]}
    assert (len(seen), len(held), seen & held) == (2, 2, set())
    assert {row["source"] for rows in trained for row in rows} == {"tickets"}
    assert sum(row["source"] == "mixed" for row in test) == 80


def test_each_source_is_drawn_equally_often():
    strata = np.repeat([0, 1, 2], [900, 90, 10])
    drawn = np.concatenate(list(islice(schedule.iter_batches(1000, 20, 0, None, strata), 50)))
    assert np.bincount(strata[drawn]).tolist() == pytest.approx([333] * 3, abs=2)
    assert Counter(drawn[strata[drawn] == 0]).most_common(1)[0][1] == 1


def test_development_selects_and_calibration_sets_the_temperature(
    prepare, two_sources, workspace, candidate_profile, sql, cli
):
    prepared, settings = prepare(*two_sources), {"train.steps": 30, "train.source_cap": 100}
    run = workspace.train(labels="mix", profile=candidate_profile, settings=settings)
    assert run.n == 100 + 100 // 4  # The second source asks four questions of each state.
    assert run.calibration_status == "temperature" and run.temperature != 1
    roles = dict(sql("SELECT role, count(*) FROM labelled_states GROUP BY ALL"))
    assert roles["select"] == 2 * prepared.records["development"]
    assert roles["calibrate"] == 2 * prepared.records["calibration"]

    # At the best temperature, no other does better on the calibration partition.
    workspace.evaluate(split="calibration", output="answers.jsonl")
    rows = list(map(json.loads, Path("answers.jsonl").read_text().splitlines()))
    sizes = Counter(row["id"].split("/")[0] for row in rows)

    def loss(power):
        scaled = [{k: p**power for k, p in row["probabilities"].items()} for row in rows]
        each = [-np.log(p[r["label"]] / sum(p.values())) for p, r in zip(scaled, rows, strict=True)]
        return np.average(each, weights=[1 / sizes[row["id"].split("/")[0]] for row in rows])

    assert loss(1) < min(loss(0.97), loss(1.03))
    result = workspace.evaluate()
    assert [part.name for part in result.breakdowns["language"]] == ["en", "xx"]
    assert "By source" in cli("eval", "--split", "development").stdout


def test_a_changed_folder_is_refused_and_a_moved_one_is_not(prepare, workspace):
    for i in range(30):
        Path(f"photos/{'ab'[i % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), i).save(f"photos/{'ab'[i % 2]}/{i}.png")
    prepare('data = "photos"')
    shutil.rmtree("photos")
    shutil.move("mix", "moved")
    assert workspace.check_data("moved").passed
    for path in (next(Path("moved/media").iterdir()), Path("moved/test.jsonl")):
        path.write_bytes(path.read_bytes() + b"\n")
        with pytest.raises(InputError, match=f"{path.name}.*SHA-256.*prepare it again"):
            workspace.check_data("moved")


@pytest.mark.parametrize(
    ("source", "head", "words"),
    [
        ('data = "bankng77"', "", "Did you mean 'banking77'"),
        ('data = "a.csv"\nsha256 = { "a.csv" = "00" }', "", "has the SHA-256"),
        ('data = "a.csv"\n[[source]]\ndata = "a.csv"', "", "two sources called a"),
        ('data = "a.csv"\nhold_out_options = 0.5', "", "at least two on each side"),
        ('data = "a.csv"', "test = 0.9", "leave nothing to train on"),
        ('data = "a.csv"', 'exclude = ["gone.txt"]', "gone.txt, which isn't there"),
    ],
)
def test_a_mistake_in_a_mixture_is_named(prepare, source, head, words):
    Path("a.csv").write_text("text,label\nhi,a\nho,b\n")
    with pytest.raises(InputError, match=words):
        prepare(source, head=head)
    assert not Path("mix").exists()
