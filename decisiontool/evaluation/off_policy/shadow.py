"""`log shadow`: where a shadowing head and the system that acted disagree, and who was right."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from decisiontool.context import Context, begin_read, find_log, get_media_folder
from decisiontool.data import files, media_files
from decisiontool.errors import InputError
from decisiontool.logs import filters
from decisiontool.logs.filters import RowFilter
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import policy_lookup
from decisiontool.schema.stored_states import unpack_inline
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_store import interactions
from decisiontool_store.interactions import Interaction
from decisiontool_store.serving import decisions

ShadowVerdict = Literal[
    "both_right",
    "both_wrong",
    "head_right",
    "other_right",
    "neither_right",
    "other_wrong",
    "pending",
]

_COLUMNS = ("id", "question", "label", "state", "recommendation", "action", "correction", "verdict")


@dataclass(frozen=True)
class DisagreementCounts:
    n: int
    head_right: int
    other_right: int
    neither_right: int
    other_wrong: int
    """With no correction, so nobody knows whether the head was right."""
    pending: int


@dataclass(frozen=True)
class DisagreementPair(DisagreementCounts):
    question: str
    label: str
    recommendation: str
    action: str


@dataclass(frozen=True)
class AgreementCounts:
    n: int
    both_right: int
    both_wrong: int
    pending: int


@dataclass(frozen=True)
class ShadowReport:
    log: str
    heads: list[str]
    n: int
    awaiting_action: int
    """Nobody has said yet what was done."""
    agreed: AgreementCounts
    disagreed: DisagreementCounts
    other_accuracy: Share
    """This and what follows are of the rows that have an outcome."""
    head_accuracy_low: Share
    head_accuracy_high: Share
    """If it was wrong on every row of `other_wrong`, and if it was right on every one."""
    would_act: Share
    """Of all the recommendations, those that the policy would have acted on."""
    risk: Share
    """Errors among those, where the outcome settles it."""
    inferred: int
    """Of `other_right`, those that count so only because nobody complained."""
    pairs: list[DisagreementPair]
    """The commonest first."""


def build_shadow_report(
    context: Context, head: str | None, row_filter: RowFilter, output: str | Path | None
) -> ShadowReport:
    """Compare the recommendations of `decide --shadow` with the actions that were taken."""
    if str(output) == files.STDIO_PATH:
        raise InputError("The report goes to stdout, so --output needs a file's name.")
    writer = None if output is None else files.find_writer(output, None)
    with begin_read(context) as db:
        log = find_log(db, context)
        run = policy_lookup.find_acting_run(context, db, log, head) if head else None
    scope = filters.resolve_for_learning(context, log, row_filter.scope)
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id)
        passed = decisions.find_shadow_passes(db, log.log_id)
        scope = replace(scope, where={**scope.where, "route": ["shadow"]})
        rows = [
            catalogue.remap_interaction(row)
            for row in interactions.read(db, log.log_id, scope)
            if row.recommendation is not None and (not head or row.run_id == (run and run.run_id))
        ]
        names = [
            policy_lookup.get_head_name(db, each)
            for each in {r.run_id: 0 for r in rows if r.run_id}
        ]
    if not rows:
        raise InputError(
            f"The log {log.name} has no settled shadow decision{f' of {head}' * bool(head)}. "
            "`decisiontool decide --shadow` makes them."
        )
    done = [(row, _verdict(row, catalogue)) for row in rows if row.action is not None]
    differ = [(row, verdict) for row, verdict in done if row.action != row.recommendation]
    same = Counter(verdict for row, verdict in done if row.action == row.recommendation)
    if writer is not None and output is not None:
        files.write_rows(output, writer, _COLUMNS, _listed(context, catalogue, differ))
    every = Counter(verdict for _, verdict in done)
    answered, right = every.total() - every["pending"], every["both_right"]
    acting = Counter(v for row, v in done if (row.id, row.question, row.label) in passed)
    errors = acting["both_wrong"] + acting["other_right"] + acting["neither_right"]
    return ShadowReport(
        *(log.name, names, len(rows), len(rows) - len(done)),
        agreed=AgreementCounts(same.total(), right, same["both_wrong"], same["pending"]),
        disagreed=_tally([verdict for _, verdict in differ]),
        other_accuracy=estimate_share(right + every["other_right"], answered),
        head_accuracy_low=estimate_share(right + every["head_right"], answered),
        head_accuracy_high=estimate_share(
            right + every["head_right"] + every["other_wrong"], answered
        ),
        would_act=estimate_share(
            sum((r.id, r.question, r.label) in passed for r in rows), len(rows)
        ),
        risk=estimate_share(errors, errors + acting["both_right"] + acting["head_right"]),
        inferred=sum(row.inferred for row, _ in differ),
        pairs=_pairs(catalogue, differ),
    )


def _verdict(row: Interaction, catalogue: OptionCatalog) -> ShadowVerdict:
    if row.outcome is None:
        return "pending"
    if row.action == row.recommendation:
        return "both_right" if row.outcome else "both_wrong"
    if row.outcome:
        return "other_right"
    if row.correction is not None:
        return "head_right" if row.correction == row.recommendation else "neither_right"
    return "head_right" if len(catalogue.build_field(row).keys) == 2 else "other_wrong"


def _tally(verdicts: Sequence[ShadowVerdict]) -> DisagreementCounts:
    counts = Counter(map(str, verdicts))
    return DisagreementCounts(
        len(verdicts), *(counts[k] for k in list(DisagreementCounts.__annotations__)[1:])
    )


def _pairs(
    catalogue: OptionCatalog, differ: Sequence[tuple[Interaction, ShadowVerdict]]
) -> list[DisagreementPair]:
    found: defaultdict[tuple[str, ...], list[ShadowVerdict]] = defaultdict(list)
    for row, verdict in differ:
        keys = (row.label, row.recommendation or "", row.action or "")
        found[row.question, *(catalogue.get_name(row.question, key) for key in keys)].append(
            verdict
        )
    commonest = sorted(found, key=lambda key: (-len(found[key]), key))
    return [DisagreementPair(*vars(_tally(found[key])).values(), *key) for key in commonest]


def _listed(
    context: Context, catalogue: OptionCatalog, differ: Sequence[tuple[Interaction, ShadowVerdict]]
) -> Iterator[dict[str, Any]]:
    for row, verdict in differ:
        keys = {k: getattr(row, k) for k in ("label", "recommendation", "action", "correction")}
        yield {
            "id": row.id,
            "question": row.question,
            "state": media_files.expand_stored_paths(
                unpack_inline(row.state), get_media_folder(context)
            ),
            **{k: key and catalogue.get_name(row.question, key) for k, key in keys.items()},
            "verdict": verdict,
        }
