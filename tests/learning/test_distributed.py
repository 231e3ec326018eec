import json

import pytest

from decisiontool.context import find_log
from decisiontool.evaluation.comparison import leaderboard
from decisiontool.runs import run_lookup

LAUNCH = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --rdzv_backend loopback"


def load_curve(workspace, name):
    with workspace.begin_read() as db:
        run = run_lookup.find_run(db, find_log(db, workspace), name)
    ((_, points),) = leaderboard.load_selection_curves(workspace, [run])
    return [figure for point in points for figure in (point.step, point.loss, point.criterion)]


@pytest.mark.slow
def test_two_processes_give_the_loss_curve_of_one_and_stay_on_loopback(
    simulated_workspace, run_watched, cli_json
):
    # POEM's loss has a variance over the batch, which a mean of two halves' losses would miss.
    # The profile adds noise to each state. A batch of 7 has a micro-batch of one record,
    # for which one process is idle.
    flags = ["--learner", "poem", "--steps", 20, "--set", "train.batch_size=7"]
    flags += ["--set", "train.micro_batch_size=2", "--set", "train.check_every=5"]
    one = cli_json("train", "--name", "one", *flags)
    launched = run_watched(
        *LAUNCH.split(),
        *["-m", "decisiontool", "train", "--name", "two", "--json", *flags],
        CUDA_VISIBLE_DEVICES="",
    )
    two = json.loads(launched.stdout)
    assert (one["processes"], two["processes"]) == (1, 2)
    assert launched.outside == set()
    expected = load_curve(simulated_workspace, "one")
    assert len(expected) == 12
    assert load_curve(simulated_workspace, "two") == pytest.approx(expected, abs=1e-4)
    assert two["criterion"] > two["start_criterion"]
    assert sorted(run.name for run in simulated_workspace.list_runs()) == ["one", "two"]
