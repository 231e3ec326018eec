"""Supports `accelerate launch`, which starts the same command once in each process."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from decisiontool.cli.console import print_message

_EXIT_INTERRUPTED = 130


def run(command: Callable[[], None]) -> None:
    """Run `command` in the first process only. The other processes join in its training."""
    # A cluster may set WORLD_SIZE without any launcher, and then there are no peers to wait for.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    sizes = (os.environ.get(name) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    if not launched or next(filter(None, sizes), "1") == "1":
        if launched and "MASTER_PORT" in os.environ and "RANK" not in os.environ:
            print_message(
                "accelerate started only one process. Instead of --cpu, give it --multi_gpu "
                "--rdzv_backend loopback, which starts several processes even on a CPU.",
                "Warning: ",
            )
        return command()

    from decisiontool.learning.trainer import distributed, follower

    if not distributed.init_process_group():
        try:
            follower.run_follower()
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)
        return distributed.destroy_process_group()
    print_message(f"{distributed.world_size()} processes share the training.")
    try:
        return command()
    except SystemExit as system_exit:
        # After Ctrl-C the other processes may be mid-step, and the launcher stops them anyway.
        if system_exit.code != _EXIT_INTERRUPTED:
            with suppress(RuntimeError):
                distributed.broadcast_task(None)
                distributed.destroy_process_group()
        raise
