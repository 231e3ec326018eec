from pathlib import Path

import pytest

from decisiontool import InputError, profiles


def test_every_bundled_profile_is_valid(workspace):
    names = [profile.name for profile in workspace.list_profiles()]
    assert {"default", "tuned"} <= set(names)
    assert all(workspace.check_profile(name).description for name in names)


def test_a_file_extends_a_profile_and_a_flag_beats_both(workspace):
    Path("mine.toml").write_text(
        'extends = "tuned"\n[head.lora]\nrank = 4\n[train]\nepochs = 7\nseed = 5'
    )
    config = profiles.load("mine.toml", workspace.path, {"train.seed": 6}).config
    assert (config.head["lora"]["rank"], config.head["lora"]["alpha"]) == (4, 32)
    assert (config.train.epochs, config.train.seed, config.train.learner) == (7, 6, "caps-log")


def test_a_flag_beats_the_profile_only_when_it_is_typed(
    simulated_workspace, cli_json, tiny_profile
):
    Path("mine.toml").write_text(
        f'extends = "{tiny_profile}"\n[train]\nlearner = "caps-log"\nsteps = 11\nseed = 4'
    )
    keys = ("learner", "steps", "seed")
    plain = cli_json("train", "--profile", "mine.toml")
    flags = ("--learner", "caps-brier", "--steps", 12, "--seed", 0)
    flagged = cli_json("train", "--profile", "mine.toml", *flags)
    assert [plain[key] for key in keys] == ["caps-log", 11, 4]
    assert [flagged[key] for key in keys] == ["caps-brier", 12, 0]


def test_a_workspace_profile_can_extend_the_bundled_one_that_it_hides(workspace):
    (workspace.path / "profiles").mkdir(parents=True)
    (workspace.path / "profiles/default.toml").write_text(
        'extends = "default"\n[train]\nepochs = 2'
    )
    config = profiles.load("default", workspace.path).config
    assert (config.train.epochs, config.head["type"]) == (2, "encoder")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[train]\nepoch = 1", "'train.epoch'. Did you mean 'train.epochs'?"),
        ("[trian]\nepochs = 1", "'trian'. Did you mean 'train'?"),
        ("[head]\nbackbon = 'x'", "'head.backbon'. Did you mean 'head.backbone'?"),
        ("[head.lora]\nrnak = 1", "'head.lora.rnak'. Did you mean 'head.lora.rank'?"),
        ("[learner]\nclip = 1", "'learner.clip'"),
        ("[head]\ntype = 'encodr'", "Did you mean 'encoder'?"),
        ("[train]\nepochs = '3'", "train.epochs is '3'"),
        ("[train]\nlearning_rate = nan", "train.learning_rate is nan"),
        ("[train]\nheld_out = 1.0\nbatch_size = 0", "batch_size is 0"),
        ("[train\n", "line 2"),
    ],
)
def test_a_mistake_in_a_profile_is_named(workspace, text, words):
    Path("mine.toml").write_text(f'extends = "default"\n{text}')
    with pytest.raises(InputError) as refusal:
        workspace.check_profile("mine.toml")
    assert words in str(refusal.value)


def test_profiles_that_extend_each_other_are_refused(workspace):
    Path("a.toml").write_text('extends = "b.toml"')
    Path("b.toml").write_text('extends = "a.toml"')
    with pytest.raises(InputError, match="extends itself"):
        profiles.load("a.toml", workspace.path)
