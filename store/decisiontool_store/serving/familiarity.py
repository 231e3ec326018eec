"""Stores and reads a decision's familiarity, which is an entry of its `auxiliary` JSON."""

from collections.abc import Mapping

from decisiontool_store.sql import Db, fetch_column

# No auxiliary channel can have this name, since a channel's name can't contain "@".
_SECTION, _KEY = "@head", "familiarity"

Auxiliary = Mapping[str, dict[str, float]]


def add_score(channels: Auxiliary, familiarity: float | None) -> Auxiliary:
    return channels if familiarity is None else {**channels, _SECTION: {_KEY: familiarity}}


def get_score(stored: Auxiliary) -> float | None:
    return stored.get(_SECTION, {}).get(_KEY)


def remove_score(stored: Auxiliary) -> dict[str, dict[str, float]]:
    return {channel: values for channel, values in stored.items() if channel != _SECTION}


def list_scores(db: Db, log_id: int, run_id: str | None) -> list[float]:
    """Return the familiarity of each decision of a head, oldest first, under any policy.

    If `run_id` is None, the head is the one that made the log's newest decision.
    """
    query = f"""
        SELECT any_value(score) FROM (
            SELECT link, id, CASE WHEN json_valid(auxiliary)
                THEN try_cast(auxiliary ->> '$."{_SECTION}".{_KEY}' AS DOUBLE) END AS score
            FROM audit WHERE log_id = $1 AND run_id = coalesce(
                $2, (SELECT arg_max(run_id, link) FROM audit WHERE log_id = $1)
            )
        )
        WHERE score IS NOT NULL GROUP BY id ORDER BY min(link)
    """
    return fetch_column(db, query, [log_id, run_id])
