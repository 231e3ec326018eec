"""How `train` grows with the log once texts are embedded, as Markdown. Run it on an idle machine.

    python benchmarks/training_time.py

Each log has Banking77's 77 options, and is taken by a logger that is right 60% of the time. Past
the data set's own messages, a row is a message with a number added, and its cached vector is that
message's with a little noise, since embedding is not what is being timed.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from speed import measure, table_of

from decisiontool import Workspace, profiles
from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool.report.render import markdown
from decisiontool.runs import heads
from decisiontool_plugins.heads.encoder import EncoderHead

ROUNDS = 3


def encoder(workspace: Workspace) -> EncoderHead:
    head = heads.create_untrained_head(workspace, profiles.load("encoder", workspace.path))
    assert isinstance(head, EncoderHead)
    return head


def main() -> None:
    data, random, found = loader.load("banking77", ignore_event), np.random.default_rng(0), {}
    labelled = {str(each.state): each.label for each in data.splits["train"]}
    texts, labels = list(labelled), data.labels
    with tempfile.TemporaryDirectory() as folder:
        head = encoder(Workspace(folder))
        vectors = head.embedder.embed_frozen(texts, head.resources).numpy()
        os.environ.pop("DECISIONTOOL_CACHE", None)  # The commands use the workspace's own.

        def fill(count: int) -> str:
            workspace = Workspace(Path(folder, str(count)))
            drawn = np.resize(random.permutation(len(texts)), count)
            states = [f"{texts[i]} Order {number}." for number, i in enumerate(drawn)]
            noisy = vectors[drawn] + 0.01 * random.standard_normal((count, len(vectors.T)), "f4")
            noisy /= np.linalg.norm(noisy, axis=1, keepdims=True)
            own = encoder(workspace)
            own.embedder.embed_frozen([name.replace("_", " ") for name in labels], own.resources)
            own.embedder.get_cache(own.resources).put(
                dict(zip(states, map(bytes, noisy), strict=True))
            )
            right = [labelled[texts[i]] for i in drawn]
            actions = np.where(random.random(count) < 0.6, right, random.choice(labels, count))
            workspace.import_log(
                {"state": state, "action": action, "outcome": action == gold}
                for state, action, gold in zip(states, actions.tolist(), right, strict=True)
            )
            return str(workspace.path)

        small, commands = fill(5000), ("train --learner caps-brier", "train")
        rounds = [[measure(command, small) for command in commands] for _ in range(ROUNDS)]
        for command, (seconds, peak) in zip(commands, np.median(rounds, axis=0), strict=True):
            found[f"{command}, 5,000 rows (median of {ROUNDS})"] = seconds, peak
        for count in (50_000, 200_000):
            found[f"train, {count:,} rows"] = measure("train", fill(count))
    print(markdown.render([table_of(found)]))


if __name__ == "__main__":
    main()
