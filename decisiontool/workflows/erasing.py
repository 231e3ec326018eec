"""`log erase`: take a person's text, or old text, out of everything that the workspace keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from decisiontool.data import periods
from decisiontool.errors import InputError, listed
from decisiontool.schema import claims
from decisiontool.schema.media import KEPT, text_of
from decisiontool.schema.records import as_text
from decisiontool.schema.structured import inline_fields, unpack
from decisiontool.workflows.context import (
    Context,
    cache_folder,
    caution,
    find_log,
    media_folder,
    note,
    reading,
    unpacked_folder,
    writing,
)
from decisiontool.workflows.scoping import When
from decisiontool_store import connection, copies, erasure, features, inbox, logs, promotions, runs
from decisiontool_store.erasure import Marked, Request
from decisiontool_store.sql import Db, now


@dataclass(frozen=True)
class DerivedHead:
    head: str
    log: str
    run_id: str
    live: bool


@dataclass(frozen=True)
class DerivedCopy:
    path: str
    made_at: datetime
    exists: bool
    """Whether it is still at that path."""


@dataclass(frozen=True)
class Erased:
    log: str
    dry_run: bool
    interactions: int
    already_erased: int
    sharing: int
    """Other interactions that had the very same text, and so lose it too."""
    texts: int
    results: int
    """Rows of stored evaluations."""
    heads: list[DerivedHead]
    """Those whose weights the text had a part in."""
    backups: list[DerivedCopy]
    exported_heads: list[DerivedCopy]
    media_files: int = 0
    cached_features: int = 0


def erase(
    context: Context,
    /,
    ids: str | Sequence[str] = (),
    *,
    subject: str | Sequence[str] = (),
    older_than: When = None,
    dry_run: bool = False,
) -> Erased:
    """Erase the content of interactions. This can't be undone."""
    ids, subjects = (
        [each.strip() for each in ([given] if isinstance(given, str) else given)]
        for given in (ids, subject)
    )
    if sum(map(bool, (ids, subjects, older_than is not None))) != 1 or not all(ids + subjects):
        raise InputError("Say what to erase: some ids, or --subject, or --older-than.")
    before = None if older_than is None else periods.moment_of(older_than, "--older-than", now())
    if before is not None and before > now():
        raise InputError("--older-than lies in the future, which would block every import.")
    with reading(context) as db:
        log = find_log(db, context)
    request = Request(log.log_id, ids, subjects, before)
    with reading(context) if dry_run else writing(context) as db:
        marked = erasure.mark(db, request)
        if strays := erasure.unknown_ids(db, request):
            raise InputError(
                f"The log {log.name} has no interaction {listed(map(repr, strays), 5)}, so nothing "
                "was erased."
            )
        result = _summary(db, log, marked, dry_run)
        if dry_run:
            return result
        # These first: once the store has committed, nothing says any more what to look for.
        files, cached = _purge_files(context, db)
        inbox.forget(context.path, erasure.hit_ids(db))
        erasure.erase(db, request, marked)
        rewrite = erasure.awaits_rewrite(db)
    if rewrite:
        note(context, "Writing the store anew, so that no deleted byte is left in it.")
        connection.rewrite(context.path)
    if subjects and not marked.interactions + marked.already:
        caution(context, "No interaction has that subject, spelt exactly so. It is blocked anyway.")
    return replace(result, media_files=files, cached_features=cached)


def _summary(db: Db, log: logs.Log, marked: Marked, dry_run: bool) -> Erased:
    names, every = {each.log_id: each.name for each in logs.every(db)}, runs.every(db)
    live = {promotions.live_id(db, log_id) for log_id in names}
    heads = [
        DerivedHead(run.name, names[run.log_id], run.run_id, run.run_id in live)
        for run in every
        if run.run_id in marked.run_ids
    ]
    # A head that was removed since can't be cleared of having used these rows.
    cleared = {run.run_id for run in every} - marked.run_ids
    later = [
        (each.run_id, DerivedCopy(each.path, each.made_at.replace(tzinfo=UTC), _exists(each.path)))
        for each in copies.every(db)
        if each.run_id in marked.run_ids
        or (each.run_id not in cleared and each.last_seq >= (marked.first_seq or float("inf")))
    ]
    return Erased(
        *(log.name, dry_run, marked.interactions, marked.already, marked.sharing),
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
    for texts in erasure.doomed_texts(db):
        readings = {each for text in texts for each in _readings(text)}
        cached += features.forget(cache_folder(context), readings)
        named.update(match for text in texts for match in KEPT.findall(text))
    if named:
        others = erasure.surviving_texts_with(db, '"media:')
        named -= {match for text in others for match in KEPT.findall(text)}
    for digest, suffix in named:
        for folder in (media_folder(context), unpacked_folder(context)):
            (folder / (digest + suffix)).unlink(missing_ok=True)
    return len(named), cached + features.forget(cache_folder(context), [d for d, _ in named])


def _readings(stored: str) -> Iterator[str]:
    """Every text that a head may have cached features of it under."""
    plain, structured = unpack(stored)
    for state in (plain, inline_fields(plain, structured)) if structured else (plain,):
        evidence = claims.parts_of(state)[0]
        yield from filter(
            None, (as_text(state), text_of(state), evidence, evidence.rpartition("\n\n")[0])
        )
