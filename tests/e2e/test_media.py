"""Images, audio and video, from files and requests to trained heads, exports and backups."""

import shutil
import sys
import tarfile
import wave
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from decisiontool import DecisionToolError, InputError, Workspace
from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool_plugins.heads.cross_attention import media_encoders
from decisiontool_runtime import limits

COLOURS = {"billing": (220, 30, 30), "cards": (30, 220, 30), "fraud": (30, 30, 220)}
PITCHES = {"billing": 200, "cards": 900, "fraud": 2500}


def draw_picture(label, seed):
    noise = np.random.default_rng(seed).normal(0, 25, (32, 32, 3))
    return Image.fromarray((COLOURS[label] + noise).clip(0, 255).astype("u1"))


def save_image(path, label, seed):
    draw_picture(label, seed).save(path)


def save_sound(path, label, seed, seconds=0.3):
    times, random = np.arange(int(8000 * seconds)) / 8000, np.random.default_rng(seed)
    samples = np.sin(2 * np.pi * PITCHES[label] * times) + random.normal(0, 0.02, len(times))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((samples * 9000).astype("<i2").tobytes())


def save_frames(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def save_video(path, label, seed):
    save_frames(path, [draw_picture(label, 10 * seed + i) for i in range(4)])


SAVERS = {"png": save_image, "wav": save_sound, "mp4": save_video}


@pytest.fixture
def profile(media_profile):
    return media_profile


def write_class_folders(suffix, train=14, test=10):
    for split, first, count in (("train", 0, train), ("test", 100, test)):
        for label in COLOURS:
            (folder := Path("data", split, label)).mkdir(parents=True)
            for seed in range(first, first + count):
                SAVERS[suffix](folder / f"{seed}.{suffix}", label, seed)
    return "data"


@pytest.mark.parametrize("suffix", SAVERS)
def test_each_medium_is_learned_and_really_read(workspace, profile, suffix):
    workspace.train(labels=write_class_folders(suffix), profile=profile)
    result = workspace.evaluate()
    assert result.media.right.value == result.metrics["accuracy"].value > 0.9
    assert result.media.missing.value == result.reference.metrics["accuracy"].value == 1 / 3
    assert result.media.mismatched.value < 0.55


def test_a_log_keeps_its_own_copies(workspace, profile, exported, tmp_path):
    Path("in").mkdir()
    rows = ["image,text,action,outcome"]
    for i, label in enumerate(list(COLOURS) * 20):
        save_image(f"in/{i}.png", label, i)
        action = list(COLOURS)[i // 3 % 3]
        rows.append(f"{i}.png,help,{action},{action == label}")
    Path("in/log.csv").write_text("\n".join(rows))
    assert workspace.import_log("in/log.csv").added == 60
    shutil.move("in/1.png", "green.png")
    shutil.rmtree("in")
    workspace.backup("moved")
    moved = Workspace("moved")
    moved.select(moved.train(profile=profile).run, promote=True, force=True)
    reply = moved.decide({"images": "green.png", "text": "help"})
    assert reply["answers"]["answer"]["choice"] == "cards"
    assert moved.verify_audit().passed and len(list(Path("moved/media").iterdir())) == 60

    state = exported()[1]["state"]
    assert Path(state["images"][0]).read_bytes() == Path("green.png").read_bytes()
    for name in ("out.jsonl", "out.csv"):
        workspace.export_log(name)
        assert workspace.import_log(name).duplicates == 60
    workspace.remove_log("log")
    assert not list((workspace.path / "media").iterdir())


def test_an_archive_is_a_data_set_and_its_log_outlives_the_cache(workspace, profile):
    write_class_folders("png", 6, 2)
    with tarfile.open("pictures.tar.gz", "w:gz") as archive:
        archive.add("data", ".")
        archive.add("data/train/cards/0.png", "../../escape/0.png")
    shutil.rmtree("data")
    assert workspace.simulate("pictures.tar.gz", profile=profile).interactions == 18
    shutil.rmtree(workspace.path / "cache")
    assert workspace.evaluate("start").n == 6
    assert not Path("../escape").exists()


def test_a_copy_under_another_name_is_still_a_duplicate(workspace):
    shutil.copy(
        Path(write_class_folders("png", 4, 2), "test/cards/100.png"), "data/train/cards/x.png"
    )
    assert [gate.shared for gate in workspace.check_data("data").duplicates] == [1]


def test_a_bad_file_is_named_with_its_record_and_stops_no_other(workspace, profile, monkeypatch):
    save_image("good.png", "cards", 0)
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:200])
    Path("big.png").write_bytes(b"0" * (2 << 20))
    Image.new("L", (200, 200)).save("wide.png")
    save_sound("long.wav", "cards", 0, seconds=4)
    save_sound("short.wav", "cards", 0)
    Path("list.wav").write_text("ffconcat version 1.0\nfile short.wav\n")
    monkeypatch.setattr(limits, "MEDIA_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MEDIA_PIXELS", 10_000)
    bad = [
        ("images", "absent.png", "is missing"),
        ("images", "cut.png", "truncated"),
        ("images", "short.wav", "isn't a JPEG"),
        ("images", "big.png", "larger than 1 MiB"),
        ("images", "wide.png", "more than 10,000 pixels"),
        ("images", "http://127.0.0.1:9/a.png", "never opened"),
        ("audio", "long.wav", "longer than 3 s"),
        ("audio", "list.wav", "no known audio format"),
        ("videos", "short.wav", "holds no video"),
    ]
    states = [{medium: [name]} for medium, name, _ in bad] + [{"images": ["good.png"]}]
    requests = ({"id": f"r{i}", "state": s, "options": ["a", "b"]} for i, s in enumerate(states))
    *refused, good = workspace.decider(profile=profile).decide(requests)
    for i, (reply, (_, name, reason)) in enumerate(zip(refused, bad, strict=True)):
        assert reply["id"] == f"r{i}" and name in reply["error"] and reason in reply["error"]
    assert good["answers"]["answer"]["route"] == "act"
    assert len(list((workspace.path / "media").iterdir())) == 1


def test_a_bad_file_in_a_data_set_is_named(workspace, profile, write_jsonl):
    write_jsonl("rows.jsonl", [{"state": {"audio": ["gone.wav"]}, "label": "a"}])
    with pytest.raises(InputError, match=r"row 1.*gone\.wav is missing"):
        loader.load("rows.jsonl", ignore_event)
    Path(write_class_folders("png", 5, 1), "train/cards/2.png").write_text("no picture")
    with pytest.raises(InputError, match=r"Record 'train/cards/2\.png'.*isn't a JPEG"):
        workspace.train(labels="data", profile=profile)


@pytest.mark.parametrize("name", ["tiny_profile", "candidate_profile", "by_type_profile"])
def test_a_head_that_cant_read_images_refuses_them(workspace, request, mixed_questions, name):
    save_image("a.png", "cards", 0)
    arguments = {
        "profile": request.getfixturevalue(name),
        "questions": {"q": mixed_questions["urgent"]},
    }
    with pytest.raises(InputError, match="can't read images, which record 'x' has"):
        workspace.decide({"text": "pin", "images": ["a.png"]}, id="x", **arguments)


def test_a_missing_media_extra_says_what_to_install(load_head, profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DecisionToolError, match=r"pip install '\.\[media\]'"):
        load_head(profile=profile)


def test_frames_are_capped_and_spread_over_the_whole_video():
    save_frames("ramp.mp4", [Image.new("RGB", (32, 32), (5 * i,) * 3) for i in range(40)])
    greys = [np.mean(frame) / 5 for frame in media_encoders.decode_frames(Path("ramp.mp4"), 4, 60)]
    assert greys == pytest.approx([5, 15, 25, 35], abs=0.7)
    assert len(media_encoders.decode_frames(Path("ramp.mp4"), 64, 60)) == 40
    with pytest.raises(ValueError, match="longer than 2 s"):
        media_encoders.decode_frames(Path("ramp.mp4"), 4, 2)


def test_sound_is_resampled_to_the_encoders_rate():
    save_sound("tone.wav", "cards", 0, seconds=1)
    samples = media_encoders.decode_audio(Path("tone.wav"), 16000, 5)
    assert (len(samples), abs(np.fft.rfft(samples)).argmax()) == (16000, 900)
