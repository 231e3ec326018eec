"""Runs the real command line with a `FakePredictor`, so that the process needn't import torch.

Start it with `start_program`. The workspace's live head must already have a run.
"""

import os
import subprocess
import sys
from pathlib import Path


def start_program(workspace, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"DECISIONTOOL_WORKSPACE": str(workspace.path)} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


if __name__ == "__main__":
    from decisiontool.cli.main import main
    from decisiontool.runs import heads
    from tests.fixtures.predictors import FakePredictor

    heads.load_predictor = lambda *arguments, **keywords: FakePredictor()
    main()
