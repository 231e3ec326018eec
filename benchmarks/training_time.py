"""Times `train` as the log grows, with texts already embedded. Run it on an idle machine.

    python benchmarks/training_time.py

Each log has Banking77's 77 options, and a logger that is right 60% of the time. Each row is one of
the data set's messages with a number added. Embedding isn't being timed, so the cache is given that
message's vector with a little noise.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from speed import measure, tabulate_timings

from decisiontool import Workspace, profiles
from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool.report.render import markdown
from decisiontool.runs import heads
from decisiontool_plugins.heads.encoder import EncoderHead

ROUNDS = 3


def create_encoder(workspace: Workspace) -> EncoderHead:
    head = heads.create_untrained_head(workspace, profiles.load("encoder", workspace.path))
    assert isinstance(head, EncoderHead)
    return head


def main() -> None:
    data, random, timings = loader.load("banking77", ignore_event), np.random.default_rng(0), {}
    labelled = {str(e.state): e.label for e in data.splits["train"]}
    texts, labels = list(labelled), data.labels
    with tempfile.TemporaryDirectory() as folder:
        head = create_encoder(Workspace(folder))
        vectors = head.embedder.build_encoder(head.resources).embed(texts)
        os.environ.pop("DECISIONTOOL_CACHE", None)  # The commands use the workspace's cache.

        def build_workspace(count: int) -> str:
            workspace = Workspace(Path(folder, str(count)))
            drawn = np.resize(random.permutation(len(texts)), count)
            states = [f"{texts[i]} Order {number}." for number, i in enumerate(drawn)]
            noisy = vectors[drawn] + 0.01 * random.standard_normal((count, len(vectors.T)), "f4")
            noisy /= np.linalg.norm(noisy, axis=1, keepdims=True)
            encoder = create_encoder(workspace)
            names = [name.replace("_", " ") for name in labels]
            encoder.embedder.build_encoder(encoder.resources).embed(names)
            encoder.embedder.get_cache(encoder.resources).put(
                dict(zip(states, map(bytes, noisy), strict=True))
            )
            right = [labelled[texts[i]] for i in drawn]
            actions = np.where(random.random(count) < 0.6, right, random.choice(labels, count))
            workspace.import_log(
                {"state": state, "action": action, "outcome": action == gold}
                for state, action, gold in zip(states, actions.tolist(), right, strict=True)
            )
            return str(workspace.path)

        small, commands = build_workspace(5000), ("train --learner caps-brier", "train")
        rounds = [[measure(command, small) for command in commands] for _ in range(ROUNDS)]
        for command, (seconds, peak) in zip(commands, np.median(rounds, axis=0), strict=True):
            timings[f"{command}, 5,000 rows (median of {ROUNDS})"] = seconds, peak
        for count in (50_000, 200_000):
            timings[f"train, {count:,} rows"] = measure("train", build_workspace(count))
    print(markdown.render([tabulate_timings(timings)]))


if __name__ == "__main__":
    main()
