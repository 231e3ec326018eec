import pytest

HEAVY = {"torch", "transformers", "peft", "accelerate", "datasets", "scipy", "pandas", "textual"}


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "train --help",
        "report",
        "report --compare latest start",
        "select",
        "log stats",
        "log list",
        "log export",
        "profiles",
        "runs list",
        "policy show",
        "policy replay",
        "policy check --max-risk 0.1",
        "audit verify",
    ],
)
def test_commands_that_only_read_import_nothing_heavy(simulated_workspace, run_program, command):
    simulated_workspace.train()
    simulated_workspace.evaluate_all()
    simulated_workspace.decide("my pin")
    simulated_workspace.verify_audit()
    result = run_program(*command.split(), python=["-X", "importtime"])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "typer" in imported) == (0, True)
    assert imported & (HEAVY | ({"numpy", "duckdb"} if "--help" in command else set())) == set()
