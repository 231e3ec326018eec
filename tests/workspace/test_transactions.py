"""Checks that a command reads the store once, and writes to it once."""

import pytest

from decisiontool_store import connection

COMMANDS = {
    "train": lambda workspace: workspace.train(
        learner="caps-brier", from_head="second", flip_rate="auto", settings={"train.steps": 2}
    ),
    "eval": lambda workspace: workspace.evaluate("second"),
    "eval --off-policy": lambda workspace: workspace.evaluate("second", off_policy=True),
    "select": lambda workspace: workspace.select("second", promote=True, force=True),
    "policy fit": lambda workspace: workspace.fit_policy("second", costs="wrong=2,defer=1"),
    "correct": lambda workspace: workspace.correct("second"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_reads_once_and_then_writes_once(trained_workspace, monkeypatch, command):
    opened, open_store = [], connection._open

    def spy(path, write, *arguments, **keywords):
        opened.append("write" if write else "read")
        return open_store(path, write, *arguments, **keywords)

    monkeypatch.setattr(connection, "_open", spy)
    COMMANDS[command](trained_workspace)
    assert opened == ["read", "write"]
