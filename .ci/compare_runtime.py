"""Checks the installed runtime's size, and its replies against those that `decide` gave."""

import json
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import decisiontool_runtime

MAX_MEGABYTES, MAX_DIFFERENCE = 250, 1e-5

assert decisiontool_runtime.__file__.startswith(sys.prefix), decisiontool_runtime.__file__
assert not any(map(find_spec, ("torch", "transformers", "decisiontool")))
files = (path for path in Path(sys.prefix).rglob("*") if path.is_file() and not path.is_symlink())
megabytes = sum(path.stat().st_size for path in files) / 1e6
assert megabytes < MAX_MEGABYTES, megabytes

requests, expected = (
    [json.loads(line) for line in Path(name).read_bytes().splitlines()]
    for name in ("requests.jsonl", "replies.jsonl")
)
runtime = decisiontool_runtime.load("exported", log="decisions.jsonl")
# The batches differ from those of `decide`, which must not change an answer.
replies = [x for i in range(0, len(requests), 37) for x in runtime.decide(requests[i : i + 37])]
routes, largest = Counter(), 0.0
for ours, theirs in zip(replies, expected, strict=True):
    first, second = (reply.pop("answers")["answer"] for reply in (ours, theirs))
    p, q = (
        answer.pop("probabilities") | {"": answer.pop("confidence")} for answer in (first, second)
    )
    assert (ours, first, p.keys()) == (theirs, second, q.keys())
    largest = max(largest, *(abs(p[name] - q[name]) for name in p))
    routes[first["route"]] += 1
assert largest <= MAX_DIFFERENCE, largest
assert len(replies) == 5000 and routes["act"] and routes["defer"], routes
print(f"The runtime takes {megabytes:.0f} MB. Routes: {dict(routes)}. Largest gap: {largest:.0e}.")
