import random
from datetime import UTC, datetime, timedelta

import pytest

from decisiontool_store import sql

WORDS = {
    "billing": "billing invoice charge receipt payment",
    "cards": "cards pin chip wallet plastic",
    "fraud": "fraud stolen scam thief suspicious",
    "travel": "travel flight abroad hotel visa",
}
FILLERS = ["my", "the", "please", "help", "today", "again", "why", "is", "now", "about", "need"]


class Clock:
    def __init__(self):
        self.time = datetime(2030, 1, 1, tzinfo=UTC)

    def now(self, zone):
        return self.time

    def advance(self, **length):
        self.time += timedelta(**length)

    def ago(self, **length):
        return (self.time - timedelta(**length)).strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(sql, "datetime", own := Clock())
    return own


@pytest.fixture
def ticket():
    """Draws a text and its topic."""
    draw = random.Random(0)

    def make(topics=("billing", "cards", "fraud")):
        topic = draw.choice(topics)
        words = draw.sample(WORDS[topic].split(), 2) + draw.sample(FILLERS, 3)
        return " ".join(draw.sample(words, 5)), topic

    return make


@pytest.fixture
def routed(ticket, clock):
    """Rows of an old router that is right four times in five, and is corrected when it isn't."""
    draw = random.Random(1)

    def make(count, topics=("billing", "cards", "fraud"), days=(20, 10), prefix="t"):
        rows = []
        for i in range(count):
            text, topic = ticket(topics)
            action = topic if draw.random() < 0.7 else draw.choice(topics)
            time = clock.ago(days=days[0] + (days[1] - days[0]) * i / count)
            rows.append({"id": f"{prefix}{i}", "state": text, "action": action, "time": time})
            rows[-1] |= {"correction": topic}
        return rows

    return make


@pytest.fixture
def live(empty, tiny_default, routed):
    """A log of 600 rows, with a live head under a fitted policy."""
    empty.import_log(routed(600))
    empty.train(name="first")
    empty.fit_policy(max_risk=0.1)
    empty.select(promote=True, policy="latest")
    return empty


@pytest.fixture
def answer(empty):
    return lambda text, **given: empty.decide(text, **given)["answers"]["answer"]
