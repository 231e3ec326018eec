import re
import tomllib
from pathlib import Path

import pytest
import typer

from decisiontool.cli import console
from decisiontool.cli.main import app
from decisiontool.report.blocks import Verbose


def read_sections(text):
    """Return the text under each heading of a help page."""
    parts = re.split(r"^([A-Z][a-z ]+):\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_help_lists_everyday_commands_and_flags_first(cli):
    commands = read_sections(cli("--help").stdout)
    assert list(commands) == ["Everyday", "Maintenance", "Research", "Common"]
    assert commands["Everyday"].split()[0] == "demo"

    flags = read_sections(cli("train", "--help").stdout)
    assert list(flags) == ["Flags", "Rows", "Input file", "Advanced", "Common"]
    for text, flag in zip(flags.values(), ["name", "since", "map", "folds", "json"], strict=True):
        assert f"--{flag} " in text


def test_every_help_text_is_a_sentence():
    pending = [typer.main.get_command(app)]
    while pending:
        command = pending.pop()
        pending += getattr(command, "commands", {}).values()
        for text in (command.help, *(parameter.help for parameter in command.params)):
            assert re.fullmatch(r"[A-Z].*\.", text.strip(), re.DOTALL), (command.name, text)


def test_verbose_adds_detail_and_the_default_keeps_the_caveats(simulated_workspace, cli):
    simulated_workspace.train(learner="temperature")
    brief = cli("eval", "--off-policy").stdout
    full = cli("eval", "--off-policy", "--verbose").stdout
    assert "SNIPS" in full
    assert "SNIPS" not in brief
    assert re.search(r"estimated from \d+ logged outcomes", brief)
    assert re.search(r"accuracy +[\d.]+ +\[[\d.]+, [\d.]+\]", brief)
    assert "the log doesn't show whether the head was right" in brief


def test_a_verbose_policy_is_still_the_same_toml(simulated_workspace, cli):
    policy = simulated_workspace.set_policy(changes={"threshold": 0.7}, activate=True)
    text = cli("policy", "show", "--verbose").stdout
    assert policy.sha256 in text
    assert tomllib.loads(text) == tomllib.loads(policy.toml)


def test_import_always_says_which_columns_it_guessed_or_ignored(cli):
    Path("in.csv").write_text("text,action,outcome,colour\nhi,a,right,red\nbye,b,wrong,blue\n")
    page = cli("log", "import", "in.csv").stdout
    assert "state from 'text'" in page
    assert "Ignored columns: colour" in page


@pytest.mark.parametrize(
    ("page", "is_terminal", "verbose", "has_hint"),
    [
        (["answer", Verbose("detail")], True, False, True),
        (["answer", Verbose("detail")], True, True, False),
        (["answer", Verbose("detail")], False, False, False),
        (["answer", Verbose("same", brief="same")], True, False, False),
    ],
)
def test_a_terminal_is_told_when_detail_was_left_out(
    capsys, monkeypatch, page, is_terminal, verbose, has_hint
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    console.print_page(page, verbose)
    printed = capsys.readouterr()
    assert ("detail" in printed.out) == verbose
    assert ("--verbose" in printed.err) == has_hint
