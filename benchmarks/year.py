"""Times the script of docs/guides/nightly.md on a year of traffic. Run it on an idle machine.

    python benchmarks/year.py [FOLDER]

3,000 tickets a day go to 40 queues. Each is a Banking77 message with a number added. An old router
gets 70% right and logs no propensities, and only re-routes are reported. The last day goes through
`decide`. In real use, earlier nights would have embedded all but the newest settled day, so each of
those tickets gets its message's vector in the cache. If a folder is named, it is kept.
"""

import csv
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from dashboard import Terminal
from speed import measure, tabulate_timings

from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event
from decisiontool.report.render import markdown

PER_DAY, DAYS, QUEUES = 3000, 367, 40
TOTAL = PER_DAY * DAYS
DATA = loader.load("banking77", ignore_event)
NAMES = DATA.labels[:QUEUES]
EXAMPLES = [e for e in DATA.splits["train"] if e.label in NAMES]
PICKS = np.random.default_rng(0).integers(len(EXAMPLES), size=TOTAL)


def make_state(i: int) -> str:
    return f"{EXAMPLES[PICKS[i]].state} Order {i}."


def generate_rows(first: int, last: int, now: datetime) -> Iterator[tuple[object, ...]]:
    draws = np.random.default_rng(1).random(TOTAL)
    yield "id", "state", "action", "correction", "time", "subject", "meta"
    for i in range(first, last):
        right, when = EXAMPLES[PICKS[i]].label, now - timedelta(days=(TOTAL - i) / PER_DAY)
        action = right if draws[i] < 0.7 else NAMES[int(draws[i] * 1e6) % QUEUES]
        meta = json.dumps({"channel": ("email", "chat", "app")[i % 3]})
        correction = "" if action == right else right
        yield (
            f"t-{i}",
            make_state(i),
            action,
            correction,
            f"{when:%Y-%m-%dT%H:%M:%SZ}",
            f"c{i % 200_000}",
            meta,
        )


def build(folder: Path) -> None:
    from decisiontool import Workspace, profiles
    from decisiontool.runs import heads
    from decisiontool_plugins.heads.encoder import EncoderHead

    today, now = TOTAL - PER_DAY, datetime.now(UTC)
    spans = {"year.csv": (0, today), "week.csv": (TOTAL - 7 * PER_DAY, TOTAL)}
    for name, span in spans.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(generate_rows(*span, now))
    workspace = Workspace(folder / "workspace")
    head = heads.create_untrained_head(workspace, profiles.load("encoder", workspace.path))
    assert isinstance(head, EncoderHead)
    texts = sorted({str(e.state) for e in EXAMPLES})
    vectors = head.embedder.build_encoder(head.resources).embed(texts)
    by_text = dict(zip(texts, vectors, strict=True))
    recent = range(TOTAL - 31 * PER_DAY, TOTAL - 4 * PER_DAY)
    cached = {make_state(i): by_text[str(EXAMPLES[PICKS[i]].state)].tobytes() for i in recent}
    head.embedder.get_cache(head.resources).put(cached)
    requests = (json.dumps({"id": f"t-{i}", "state": make_state(i)}) for i in range(today, TOTAL))
    (folder / "today.jsonl").write_text("\n".join(requests), encoding="utf-8")


def measure_night(folder: Path) -> dict[str, tuple[float, float]]:
    """Run the guide's commands one by one, and return the time and memory of each."""
    guide = (Path(__file__).parents[1] / "docs/guides/nightly.md").read_text(encoding="utf-8")
    script = guide.partition("```bash")[2].partition("```")[0]
    timings = {}
    for line in re.findall(r"^decisiontool (.*?)(?: \|\|.*)?$", script, re.MULTILINE):
        command = shlex.join(shlex.split(line.replace("$1", str(folder / "week.csv"))))
        title = " ".join(re.findall(r"^[a-z]+(?: check)?", command))
        timings[f"night: {title}"] = measure(command, str(folder / "workspace"), allow_gate=True)
    seconds, peaks = zip(*timings.values(), strict=True)
    return timings | {"the whole night": (sum(seconds), max(peaks))}


def main(folder: Path) -> None:
    workspace = str(folder / "workspace")
    timings = {"log import, the year": measure(f"log import {folder / 'year.csv'}", workspace)}
    timings["log settle 3d --infer-right"] = measure("log settle 3d --infer-right", workspace)
    for command in ("train --since 30d --until 29d", "policy fit --max-risk 0.1"):
        measure(command, workspace)
    measure("select --promote --policy latest", workspace)
    timings["decide, a day"] = measure("decide --shadow", workspace, folder / "today.jsonl")
    timings |= measure_night(folder)
    for command in ("log stats", "log stats --since 30d", "eval live --since 7d --by channel"):
        timings[command] = measure(command, workspace)
    print(markdown.render([tabulate_timings(timings)]), flush=True)
    terminal = Terminal(Path(workspace), 200, 50)
    first, log_tab = terminal.wait_for("learn-"), terminal.wait_for("By option", "7")
    print(f"Dashboard: {first:.1f} s to start, {log_tab:.1f} s for the Log tab; {terminal.close()}")
    seconds, peak = measure("log erase --subject c4711 --yes", workspace)
    size = (Path(workspace) / "store.duckdb").stat().st_size / 1e6
    print(f"log erase --subject: {seconds:.1f} s, {peak:,.0f} MB. The store has {size:,.0f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()
        path.mkdir(exist_ok=True)
        os.environ.pop("DECISIONTOOL_CACHE", None)
        if not (path / "today.jsonl").exists():
            build(path)
        main(path)
