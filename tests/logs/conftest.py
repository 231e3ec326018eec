import shutil

import pytest

from decisiontool_store import connection


@pytest.fixture(scope="session")
def empty_store_template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    with connection.transaction(folder, write=True):
        return folder / connection.DATABASE_FILE


@pytest.fixture
def empty_store(workspace, empty_store_template):
    """Gives the workspace a store with no logs, which saves running the migrations in each test."""
    workspace.path.mkdir(exist_ok=True)
    shutil.copy(empty_store_template, workspace.path)
