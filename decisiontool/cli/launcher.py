"""Running under `accelerate launch`, which starts the same command once for each process."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from decisiontool.cli.console import print_message

_INTERRUPTED = 130


def run(command: Callable[[], None]) -> None:
    """Only the first process runs `command`. The others help whenever it trains."""
    # A cluster's own WORLD_SIZE, with no launcher behind it, must not make us wait for others.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    sizes = (os.environ.get(name) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    if not launched or next(filter(None, sizes), "1") == "1":
        if launched and "MASTER_PORT" in os.environ and "RANK" not in os.environ:
            print_message(
                "accelerate started only one process. In place of --cpu, give it --multi_gpu "
                "--rdzv_backend loopback: that starts several, on a CPU too.",
                "Warning: ",
            )
        return command()

    from decisiontool.learning.trainer import distributed, follower

    if not distributed.init_process_group():
        try:
            follower.run_follower()
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        return distributed.destroy_process_group()
    print_message(f"{distributed.world_size()} processes share the training.")
    try:
        return command()
    except SystemExit as leaving:
        # After Ctrl-C the others may be in mid-step, and the launcher stops them anyway.
        if leaving.code != _INTERRUPTED:
            with suppress(RuntimeError):
                distributed.broadcast_task(None)
                distributed.destroy_process_group()
        raise
