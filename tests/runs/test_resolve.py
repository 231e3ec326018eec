def test_heads_are_named_by_name_id_or_role(simulated_workspace, cli_json):
    train = ("train", "--learner", "caps-brier", "--steps", 1)
    first, second = cli_json(*train, "--name", "first"), cli_json(*train, "--seed", 1)
    names = {"first": "first", first["run_id"]: "first", "latest": second["run"], "live": "start"}
    assert {name: cli_json("eval", name)["head"] for name in names} == names
    assert cli_json("eval")["head"] == second["run"]


def test_changed_weights_are_refused(simulated_workspace, cli):
    run = simulated_workspace.train(n=100, folds=2)
    folder = simulated_workspace.path / "runs" / run.run_id / f"step-{run.selected_step}"
    (folder / "weights.safetensors").write_bytes(b"")
    assert "missing or have changed" in cli("eval", code=1).stderr
