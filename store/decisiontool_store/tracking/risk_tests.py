"""Records each test of a risk limit, so that refitting can't wear the guarantee away."""

from datetime import datetime
from typing import NamedTuple

from decisiontool_store import sql
from decisiontool_store.sql import Db


class RiskTest(NamedTuple):
    last_seq: int | None
    """The newest logged row that was tested, or None if the rows were labelled data."""
    data_sha256: str
    max_risk: float
    created_at: datetime
    method: str = "risk"
    """The kind of limit that `max_risk` holds."""


def list_all(db: Db, log_id: int) -> list[RiskTest]:
    source = "risk_tests WHERE log_id = ? ORDER BY created_at"
    return sql.read_records(db, RiskTest, source, [log_id])


def add(db: Db, log_id: int, test: RiskTest) -> None:
    sql.insert_record(db, "risk_tests", test, log_id=log_id)
