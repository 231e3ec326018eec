import json
import subprocess
import sys

HEAVY = {"torch", "transformers", "peft", "accelerate", "datasets", "scipy", "pandas", "textual"}
HELP_COMMANDS = ["--help", "train --help"]
READ_COMMANDS = [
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
]

# Runs each command in turn, and records its exit code and every module imported so far.
SCRIPT = """
import json, sys
from decisiontool.cli.main import main

results = {}
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as system_exit:
        results[command] = [system_exit.code, sorted(sys.modules)]
with open("results.json", "w") as stream:
    json.dump(results, stream)
"""


def test_help_and_commands_that_only_read_import_nothing_heavy(simulated_workspace, tmp_path):
    simulated_workspace.train(n=100)
    simulated_workspace.evaluate_all()
    simulated_workspace.decide("my pin")
    simulated_workspace.verify_audit()
    commands = HELP_COMMANDS + READ_COMMANDS
    subprocess.run([sys.executable, "-c", SCRIPT, *commands], check=True, timeout=280)
    results = json.loads((tmp_path / "results.json").read_text())

    assert list(results) == commands
    for command, (exit_code, modules) in results.items():
        forbidden = HEAVY | {"numpy", "duckdb", "rich"} if command in HELP_COMMANDS else HEAVY
        assert exit_code == 0, command
        assert "typer" in modules
        assert not forbidden & set(modules), command
