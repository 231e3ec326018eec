import shutil
import subprocess
import sys

import duckdb
import pytest

from decisiontool import Workspace
from decisiontool_store import logs, migrator
from decisiontool_store.connection import transaction
from decisiontool_store.errors import StoreError
from decisiontool_store.feature_cache import DiskFeatureCache


def add_log(folder, name):
    with transaction(folder, write=True) as db:
        logs.create(db, name, simulated=False, settings={})


def list_log_names(folder):
    with transaction(folder) as db:
        return [log.name for log in logs.list_all(db)]


def test_reading_a_missing_workspace_creates_nothing(tmp_path):
    assert list_log_names(tmp_path / "absent") == []
    assert not (tmp_path / "absent").exists()


def test_a_reader_lets_go_of_the_file_even_when_it_fails(tmp_path):
    workspace = tmp_path / "it's here"
    with transaction(workspace, write=True) as db:
        db.execute("INSERT INTO workspace VALUES ('a', 'b')")
    with (
        pytest.raises(duckdb.InvalidInputException, match="read-only"),
        transaction(workspace) as db,
    ):
        db.execute("DELETE FROM workspace")
    writer = (
        "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('UPDATE workspace SET value = 1')"
    )
    subprocess.run([sys.executable, "-c", writer, workspace / "store.duckdb"], check=True)
    with transaction(workspace) as db:
        assert db.execute("FROM workspace").fetchall() == [("a", "1")]


def test_a_failed_transaction_changes_nothing(tmp_path):
    add_log(tmp_path, "kept")
    with pytest.raises(KeyboardInterrupt), transaction(tmp_path, write=True) as db:
        logs.create(db, "lost", simulated=False, settings={})
        raise KeyboardInterrupt
    assert list_log_names(tmp_path) == ["kept"]


def test_even_a_reader_upgrades_an_older_store_and_keeps_its_rows(tmp_path, monkeypatch):
    add_log(tmp_path, "old")
    later = [*migrator.load_migrations(), "ALTER TABLE logs ADD COLUMN colour TEXT DEFAULT 'red'"]
    monkeypatch.setattr(migrator, "load_migrations", lambda: later)
    with transaction(tmp_path) as db:
        assert db.execute("SELECT name, colour FROM logs").fetchall() == [("old", "red")]
        assert migrator.read_format_version(db) == len(later)


@pytest.fixture(scope="module")
def evaluated_template(tmp_path_factory, simulated_template):
    workspace = Workspace(shutil.copytree(simulated_template, tmp_path_factory.mktemp("old") / "w"))
    workspace.evaluate(workspace.train().run)
    return workspace.path


@pytest.mark.parametrize("version", range(1, len(migrator.load_migrations())))
def test_an_older_store_opens_with_its_runs_and_results(workspace, evaluated_template, version):
    shutil.copytree(evaluated_template, workspace.path)
    before, store = workspace.report(), workspace.path / "store.duckdb"
    with duckdb.connect(workspace.path / "old.duckdb") as db:
        migrator.upgrade(db, migrator.load_migrations()[:version])
        tables = [name for (name,) in db.execute("SHOW TABLES").fetchall() if name != "migrations"]
        db.execute(f"ATTACH '{store}' AS newer")
        for table in tables:
            columns = ", ".join(f'"{name}"' for name in db.table(table).columns)
            db.execute(f"INSERT INTO {table} SELECT {columns} FROM newer.{table}")
    (workspace.path / "old.duckdb").replace(store)
    assert workspace.report() == before
    assert workspace.evaluate().metrics == before.evaluations[0].metrics


def test_a_failed_migration_leaves_the_format_before_it():
    with duckdb.connect() as db:
        with pytest.raises(duckdb.CatalogException):
            migrator.upgrade(db, ["CREATE TABLE a (x INT)", "CREATE TABLE b (x INT); FROM absent"])
        assert migrator.read_format_version(db) == 1
        assert db.execute("SHOW TABLES").fetchall() == [("a",), ("migrations",)]


def test_a_newer_format_is_refused(simulated_workspace, sql, cli):
    sql("INSERT INTO migrations VALUES (99, now())")
    assert "format 99" in cli("log", "list", code=1).stderr


def test_a_damaged_store_is_named(tmp_path):
    (tmp_path / "store.duckdb").write_bytes(b"not a database" * 999)
    with pytest.raises(StoreError, match=r"store\.duckdb"):
        list_log_names(tmp_path)


WRITER = """
import sys
from pathlib import Path
from decisiontool import Workspace
from decisiontool_store import logs
from decisiontool_store.connection import transaction
for i in range(5):
    with transaction(Path(sys.argv[1]), write=True) as db:
        logs.create(db, f"{sys.argv[2]}{i}", simulated=False, settings={})
    with transaction(Path(sys.argv[1])) as db:
        assert logs.find_by_name(db, f"{sys.argv[2]}{i}")
"""


def test_processes_that_share_a_new_workspace_queue_and_lose_nothing(tmp_path):
    folder = tmp_path / "new"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, folder, w]) for w in "abcd"]
    assert [writer.wait(120) for writer in writers] == [0] * 4
    assert sorted(list_log_names(folder)) == [f"{w}{i}" for w in "abcd" for i in range(5)]


def test_features_are_cached_by_model_and_text_without_the_text(tmp_path):
    cache = DiskFeatureCache(tmp_path, "model")
    cache.put({f"secret {i}": bytes([i % 256]) for i in range(1200)})
    texts = ["absent", *(f"secret {i}" for i in range(1200))]
    assert dict(cache.get(texts)) == {i + 1: bytes([i % 256]) for i in range(1200)}
    assert list(DiskFeatureCache(tmp_path, "another").get(texts)) == []
    assert b"secret" not in cache.path.read_bytes()
