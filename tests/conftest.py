import os

import pytest
from hypothesis import settings

# `data` comes first because the other modules import its constants.
pytest_plugins = [
    "tests.fixtures.data",
    "tests.fixtures.models",
    "tests.fixtures.predictors",
    "tests.fixtures.workspaces",
    "tests.fixtures.history",
    "tests.fixtures.cli",
]

# Tiny models gain nothing from threads, and the test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# These are cleared on import because session fixtures are built before any test's fixtures.
for name in ("WORKSPACE", "LOG", "CACHE", "DEBUG"):
    os.environ.pop(f"DECISIONTOOL_{name}", None)


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("DECISIONTOOL_DATA", raising=False)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)
