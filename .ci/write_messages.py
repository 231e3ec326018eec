"""Prints 5,000 distinct requests, made from the bundled support messages."""

import json
import random

from decisiontool.data.datasets import loader
from decisiontool.events import ignore_event

data, generator = loader.load("support_sample", ignore_event), random.Random(0)
texts = [str(example.state) for split in data.splits.values() for example in split]
for number in range(5000):
    # Mixed messages are uncertain, so the policy defers some. Every 500th needs several chunks.
    parts = generator.sample(texts, 40 if number % 500 == 0 else generator.choice([1, 1, 2]))
    print(json.dumps({"id": str(number), "state": f"{' '.join(parts)} Ticket {number}."}))
