"""`log erase`: take a person's text, or old text, out of everything that the workspace keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    caution,
    find_log,
    get_cache_folder,
    get_media_folder,
    get_unpacked_folder,
    note,
)
from decisiontool.data import datetimes
from decisiontool.errors import InputError, join_names
from decisiontool.logs.filters import TimeBound
from decisiontool.schema import claims
from decisiontool.schema.media import STORED_MEDIA_PATTERN, extract_text
from decisiontool.schema.records import as_text
from decisiontool.schema.stored_states import inline_fields, unpack_state
from decisiontool_store import connection, deletion, feature_cache, inbox, logs
from decisiontool_store.deletion import ErasurePlan, ErasureRequest
from decisiontool_store.serving import promotions
from decisiontool_store.sql import Db, utc_now
from decisiontool_store.tracking import copies, runs


@dataclass(frozen=True)
class AffectedHead:
    head: str
    log: str
    run_id: str
    live: bool


@dataclass(frozen=True)
class AffectedCopy:
    path: str
    made_at: datetime
    exists: bool
    """Whether it is still at that path."""


@dataclass(frozen=True)
class EraseResult:
    log: str
    dry_run: bool
    interactions: int
    already_erased: int
    sharing: int
    """Other interactions that had the very same text, and so lose it too."""
    texts: int
    results: int
    """Rows of stored evaluations."""
    heads: list[AffectedHead]
    """Those whose weights the text had a part in."""
    backups: list[AffectedCopy]
    exported_heads: list[AffectedCopy]
    media_files: int = 0
    cached_features: int = 0


def erase(
    context: Context,
    /,
    ids: str | Sequence[str] = (),
    *,
    subject: str | Sequence[str] = (),
    older_than: TimeBound = None,
    dry_run: bool = False,
) -> EraseResult:
    """Erase the content of interactions. This can't be undone."""
    ids, subjects = (
        [each.strip() for each in ([given] if isinstance(given, str) else given)]
        for given in (ids, subject)
    )
    if sum(map(bool, (ids, subjects, older_than is not None))) != 1 or not all(ids + subjects):
        raise InputError("Say what to erase: some ids, or --subject, or --older-than.")
    before = (
        None
        if older_than is None
        else datetimes.parse_moment(older_than, "--older-than", utc_now())
    )
    if before is not None and before > utc_now():
        raise InputError("--older-than lies in the future, which would block every import.")
    with begin_read(context) as db:
        log = find_log(db, context)
    request = ErasureRequest(log.log_id, ids, subjects, before)
    with begin_read(context) if dry_run else begin_write(context) as db:
        marked = deletion.plan_erasure(db, request)
        if strays := deletion.find_unknown_ids(db, request):
            raise InputError(
                f"The log {log.name} has no interaction {join_names(map(repr, strays), 5)}, so nothing "
                "was erased."
            )
        result = _summary(db, log, marked, dry_run)
        if dry_run:
            return result
        # These first: once the store has committed, nothing says any more what to look for.
        files, cached = _purge_files(context, db)
        inbox.clear_receipts(context.path, deletion.list_affected_decisions(db))
        deletion.erase(db, request, marked)
        rewrite = deletion.is_rewrite_pending(db)
    if rewrite:
        note(context, "Writing the store anew, so that no deleted byte is left in it.")
        connection.rewrite_database(context.path)
    if subjects and not marked.interactions + marked.already_erased:
        caution(
            context,
            "No interaction has that subject, spelt exactly so. It is blocked anyway.",
            "unknown_subject",
        )
    return replace(result, media_files=files, cached_features=cached)


def _summary(db: Db, log: logs.Log, marked: ErasurePlan, dry_run: bool) -> EraseResult:
    names, every = {each.log_id: each.name for each in logs.list_all(db)}, runs.list_all(db)
    live = {promotions.get_live_run_id(db, log_id) for log_id in names}
    heads = [
        AffectedHead(run.name, names[run.log_id], run.run_id, run.run_id in live)
        for run in every
        if run.run_id in marked.run_ids
    ]
    # A head that was removed since can't be cleared of having used these rows.
    cleared = {run.run_id for run in every} - marked.run_ids
    later = [
        (each.run_id, AffectedCopy(each.path, each.made_at.replace(tzinfo=UTC), _exists(each.path)))
        for each in copies.list_all(db)
        if each.run_id in marked.run_ids
        or (each.run_id not in cleared and each.last_seq >= (marked.first_seq or float("inf")))
    ]
    return EraseResult(
        *(log.name, dry_run, marked.interactions, marked.already_erased, marked.sharing),
        *(marked.texts, marked.results, heads),
        backups=[copy for run_id, copy in later if run_id is None],
        exported_heads=[copy for run_id, copy in later if run_id is not None],
    )


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:
        return False


def _purge_files(context: Context, db: Db) -> tuple[int, int]:
    """How many media files and cached features went. A file that another state names stays."""
    cached, named = 0, set[tuple[str, str]]()
    for texts in deletion.iter_texts_to_erase(db):
        readings = {each for text in texts for each in _readings(text)}
        cached += feature_cache.delete_features(get_cache_folder(context), readings)
        named.update(match for text in texts for match in STORED_MEDIA_PATTERN.findall(text))
    if named:
        others = deletion.find_kept_texts_containing(db, '"media:')
        named -= {match for text in others for match in STORED_MEDIA_PATTERN.findall(text)}
    for digest, suffix in named:
        for folder in (get_media_folder(context), get_unpacked_folder(context)):
            (folder / (digest + suffix)).unlink(missing_ok=True)
    return len(named), cached + feature_cache.delete_features(
        get_cache_folder(context), [d for d, _ in named]
    )


def _readings(stored: str) -> Iterator[str]:
    """Every text that a head may have cached features of it under."""
    plain, structured = unpack_state(stored)
    for state in (plain, inline_fields(plain, structured)) if structured else (plain,):
        evidence = claims.split_claim_state(state)[0]
        yield from filter(
            None, (as_text(state), extract_text(state), evidence, evidence.rpartition("\n\n")[0])
        )
