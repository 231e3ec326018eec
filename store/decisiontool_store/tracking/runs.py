"""Stores runs, their checkpoints, and the role that each logged row had in them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from decisiontool_runtime.schema.stored_options import hash_content
from decisiontool_store import sql
from decisiontool_store.audit.events import RUN_ADDED, record_event
from decisiontool_store.audit.tables import RowSelection
from decisiontool_store.tracking.evaluations import StoredEstimate


class RunKind(StrEnum):
    """How a run was made. The values are stored."""

    START = "start"
    """A profile's untrained head."""
    TRAIN = "train"
    """Trained on a log's outcomes."""
    LABELS = "labels"
    """Trained on a labelled data set."""
    CORRECT = "correct"
    """The parent's weights with a new calibration."""
    IMPORT = "import"


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A typed view of a run's JSON columns. A key that the run lacks has its default."""

    # Tables of the settings.
    head: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    # From the provenance.
    command: str = ""
    device: str = ""
    processes: int = 1
    # From the diagnostics.
    held_out: int = 0
    held_out_sha256: str | None = None
    pending: int = 0
    criterion: float | None = None
    start_criterion: float | None = None
    gain: StoredEstimate | None = None
    fold_steps: list[int] = field(default_factory=list)
    steps_per_epoch: int | None = None
    counts: dict[str, int] = field(default_factory=dict)
    temperature: float | None = None
    false_right: float = 0.0
    false_wrong: float = 0.0
    noise: dict[str, Any] | None = None
    stack_weights: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, Any] | None = None
    tuned: bool = False
    auxiliary: list[str] = field(default_factory=list)
    method: str | None = None
    """For a correction: `temperature` or `backward`."""
    flip_rate: Any = None
    """For a correction: the `--flip-rate` that was given."""
    n: int = 0
    """For a correction: the number of outcomes that the two likelihoods are measured on."""
    likelihood_before: float | None = None
    likelihood_after: float | None = None
    worse: bool = False
    """For a correction: whether it explains held-out outcomes less well than its parent."""
    last_seq: int = 0
    """For an imported run: the newest interaction at the time of the import."""


@dataclass(frozen=True, kw_only=True)
class Run:
    run_id: str
    log_id: int
    name: str
    kind: RunKind
    profile: str
    settings: dict[str, Any]
    weights_sha256: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)
    parent_id: str | None = None
    learner: str | None = None
    seed: int | None = None
    n: int = 0
    steps: int = 0
    selected_step: int = 0
    outcome_cutoff: int | None = None
    data_sha256: str | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    created_at: datetime = field(default_factory=sql.utc_now)

    @property
    def info(self) -> RunInfo:
        origin = ("command", "device", "processes")
        stored = {key: value for key, value in self.provenance.items() if key in origin}
        stored |= self.settings | self.diagnostics
        return RunInfo(**{key: stored[key] for key in RunInfo.__annotations__ if key in stored})


@dataclass(frozen=True)
class StoredCheckpoint:
    step: int
    criterion: float
    loss: float
    diagnostics: dict[str, float] = field(default_factory=dict)


def add(
    db: sql.Db,
    run: Run,
    checkpoints: Sequence[StoredCheckpoint],
    roles: Mapping[str, Sequence[int]],
    folds: Mapping[int, int],
) -> None:
    """Store a finished run. `roles` lists interactions by seq, and `folds` maps seq to fold.

    The run inherits its parent's roles. The parent's fold rows become training rows, except in a
    correction, which has the same weights as its parent.
    """
    number, rows = (
        sql.read_next_number(db, "runs"),
        RowSelection("runs", "run_id = ?", [run.run_id]),
    )
    with record_event(db, run.log_id, RUN_ADDED, rows) as details:
        sql.insert_record(db, "runs", run, number=number, kind=str(run.kind))
        details.update(run_id=run.run_id, name=run.name, weights_sha256=run.weights_sha256)
    for checkpoint in checkpoints:
        sql.insert_record(db, "checkpoints", checkpoint, run_id=run.run_id)
    for role, seqs in roles.items():
        if len(seqs):
            with sql.stage_columns(db, {"seq": seqs}):
                query = "INSERT INTO run_rows SELECT ?, seq, ?, NULL FROM staged"
                db.execute(query, [run.run_id, role])
    if folds:
        with sql.stage_columns(db, {"seq": list(folds), "fold": list(folds.values())}):
            db.execute("INSERT INTO run_rows SELECT ?, seq, 'fold', fold FROM staged", [run.run_id])
    db.execute(
        "INSERT INTO run_rows SELECT $1, * FROM ("
        "  SELECT seq, if(role = 'fold' AND $3, 'train', role), if($3, NULL, fold)"
        "  FROM run_rows WHERE run_id = $2"
        "  EXCEPT SELECT seq, role, fold FROM run_rows WHERE run_id = $1)",
        [run.run_id, run.parent_id, run.kind != RunKind.CORRECT],
    )


def add_labelled_states(
    db: sql.Db, data_sha256: str | None, states: Mapping[str, Sequence[str]]
) -> None:
    """Record the states of the labelled data set with this hash. `states` is keyed by role."""
    for role, texts in states.items():
        if texts:
            with sql.stage_columns(db, {"state_id": list(map(hash_content, dict.fromkeys(texts)))}):
                db.execute(
                    "INSERT INTO labelled_states SELECT $1, state_id, $2 FROM staged "
                    "EXCEPT FROM labelled_states WHERE data_sha256 = $1",
                    [data_sha256, role],
                )


def list_all(db: sql.Db, log_id: int | None = None) -> list[Run]:
    """Return a log's runs, or all runs of the workspace, oldest first."""
    source = "runs WHERE $1::INTEGER IS NULL OR log_id = $1 ORDER BY number"
    decoders = dict.fromkeys(("settings", "provenance", "diagnostics"), json.loads)
    return sql.read_records(db, Run, source, [log_id], kind=RunKind, **decoders)


def read_checkpoints(db: sql.Db, run_id: str) -> list[StoredCheckpoint]:
    source = "checkpoints WHERE run_id = ? ORDER BY step"
    return sql.read_records(db, StoredCheckpoint, source, [run_id], diagnostics=json.loads)


def read_rows_used(db: sql.Db, run_id: str, *roles: str) -> set[int]:
    """Return the seq of each interaction that had one of these roles in the run or an ancestor."""
    query = "SELECT seq FROM run_rows WHERE run_id = ? AND list_contains(?, role)"
    return set(sql.fetch_column(db, query, [run_id, list(roles)]))


def find_related_rows(db: sql.Db, run_id: str) -> list[tuple[int, str, int | None]]:
    """Return the rows that the run didn't use but that share a record or group with one it did.

    Each is given as its seq, with the role and fold of the row that was used.
    """
    return db.execute(
        """
        WITH used AS (FROM run_rows WHERE run_id = ?), units AS (
            SELECT seq, log_id, coalesce('g' || group_id, 'i' || id) AS unit FROM interactions
        )
        SELECT seq, role, fold FROM units
        JOIN (SELECT DISTINCT log_id, unit, role, fold FROM units JOIN used USING (seq))
            USING (log_id, unit)
        ANTI JOIN used USING (seq)
        """,
        [run_id],
    ).fetchall()


def read_logged_states(db: sql.Db, run_id: str, except_log: int | None) -> list[tuple[str, bool]]:
    """Return the state of each interaction that the run used, and whether it was trained on."""
    return db.execute(
        "SELECT content, role IN ('train', 'fold') FROM interactions "
        "JOIN (FROM run_rows WHERE run_id = ?) USING (seq) JOIN states USING (state_id) "
        "WHERE log_id IS DISTINCT FROM ?::INTEGER",
        [run_id, except_log],
    ).fetchall()


def read_folds(db: sql.Db, run_id: str) -> dict[int, int]:
    """Return, by seq, the member of the run's ensemble that didn't train on each interaction."""
    query = "SELECT seq, fold FROM run_rows WHERE run_id = ? AND role = 'fold'"
    return dict(db.execute(query, [run_id]).fetchall())


def find_seen_states(
    db: sql.Db, run_id: str, states: Sequence[str], except_log: int | None = None
) -> dict[str, bool]:
    """Return the states that the run or an ancestor used, each with whether it was trained on.

    Both logged and labelled rows count, apart from the rows of `except_log`.
    """
    by_id = {hash_content(state): state for state in states}
    rows = db.execute(
        """
        WITH RECURSIVE lineage AS (
            SELECT parent_id, data_sha256, kind, weights_sha256 FROM runs WHERE run_id = $1
            UNION
            SELECT runs.parent_id, runs.data_sha256, runs.kind, runs.weights_sha256
            FROM runs, lineage
            WHERE runs.run_id = lineage.parent_id
                OR (lineage.kind = 'import' AND runs.weights_sha256 = lineage.weights_sha256)
        )
        SELECT state_id, bool_or(role IN ('train', 'fold')) FROM (
            SELECT state_id, role FROM interactions
            JOIN (FROM run_rows WHERE run_id = $1) USING (seq)
            WHERE log_id IS DISTINCT FROM $3::INTEGER
            UNION ALL
            SELECT state_id, role FROM labelled_states SEMI JOIN lineage USING (data_sha256)
        )
        WHERE state_id IN (SELECT unnest(string_split($2, ' '))) GROUP BY state_id
        """,
        [run_id, " ".join(by_id), except_log],
    ).fetchall()
    return {by_id[state_id]: trained for state_id, trained in rows}
