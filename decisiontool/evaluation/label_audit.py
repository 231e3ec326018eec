"""`data audit`: how many of a split's labels are wrong, and so how accurate a head can look."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.context import Context, begin_read, caution, find_log, get_media_folder
from decisiontool.data import files, media_files
from decisiontool.data.logfiles import verdict_files
from decisiontool.data.logfiles.verdict_files import BOTH, SHARED_ERROR, UNIFORM, VERDICTS
from decisiontool.errors import InputError
from decisiontool.evaluation.evaluate import get_or_evaluate
from decisiontool.evaluation.labelled import stored_answers
from decisiontool.labels import labelled_splits
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, run_lookup
from decisiontool.schema.records import Option, as_text
from decisiontool.schema.stored_states import unpack_inline
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_store.gold import GoldLabel

_COLUMNS = ("id", "question", "sample", "state", "instructions", "options", "label", "verdict")


@dataclass(frozen=True)
class LabelAuditExport:
    output: str
    split: str
    heads: list[str]
    rows: int
    uniform: int
    shared_error: int
    shared_errors: int
    """The questions that every one of the heads gets wrong, from which that sample is drawn."""


@dataclass(frozen=True)
class LabelAuditSample:
    sample: str
    judged: int
    blank: int
    verdicts: dict[str, Share]
    problem: Share
    """Any verdict but `correct`."""


@dataclass(frozen=True)
class LabelAuditResult:
    file: str
    samples: list[LabelAuditSample]
    ceiling: Share
    """The uniform sample's labels that aren't wrong."""
    ceiling_without_conventions: Share
    """The same for a reader of the options alone, who also misses the `convention` rows."""


def export_label_audit(
    context: Context,
    /,
    output: str | Path,
    names: str | Sequence[str] = (),
    *,
    split: str | None = None,
    uniform: int = 50,
    shared_errors: int = 100,
    seed: int = 0,
) -> LabelAuditExport:
    """Write two samples of a split for a person to check the labels."""
    if min(uniform, shared_errors, seed) < 0 or not uniform + shared_errors:
        raise InputError("The samples' sizes and the seed can't be negative, nor both sizes 0.")
    writer = files.find_writer(output, None)
    if Path(output).is_file():
        raise InputError(f"{output} already exists, and may hold verdicts. Name a new file.")
    with begin_read(context) as db:
        log = find_log(db, context)
        named: Sequence[str | None] = [names] if isinstance(names, str) else names or [None]
        found = [run_lookup.find_run_or_default(db, log, name) for name in named]
        catalogue = OptionCatalog.load(db, log.log_id)
    labelled = labelled_splits.load_default_split(context, log, found[0], split)
    wrong = set(map(_key, labelled.rows))
    judged = []
    for run in found:
        run = heads.resolve_run(context, log, run)
        evaluation = get_or_evaluate(context, log, run, labelled)
        answers = stored_answers.read_answers(context, [evaluation])
        wrong &= {_key(row) for row in answers if row.predicted != row.gold}
        judged.append(evaluation.name)
    rows, random = labelled.rows, np.random.default_rng(seed)
    first = random.permutation(len(rows))[:uniform].tolist()
    missed = [i for i, row in enumerate(rows) if _key(row) in wrong]
    second = [missed[i] for i in random.permutation(len(missed))[:shared_errors]]
    samples = dict.fromkeys(first, UNIFORM) | {
        i: BOTH if i in first else SHARED_ERROR for i in second
    }
    order = random.permutation(list(samples)).tolist()
    shown = [_for_judging(rows[i], samples[i], catalogue, get_media_folder(context)) for i in order]
    files.write_rows(output, writer, _COLUMNS, shown)
    return LabelAuditExport(
        str(output), labelled.name, judged, len(samples), len(first), len(second), len(missed)
    )


def _key(row: Any) -> tuple[str, str, str]:
    return row.id, row.question, row.label


def _for_judging(
    row: GoldLabel, sample: str, catalogue: OptionCatalog, kept: Path
) -> dict[str, Any]:
    field = catalogue.build_field(row)

    def shown(option: Option) -> str:
        return (
            f"{option.name}: {as_text(option.description)}" if option.description else option.name
        )

    return {
        "id": row.id,
        "question": f"{row.question}/{row.label}" if row.label else row.question,
        "sample": sample,
        "state": media_files.expand_stored_paths(unpack_inline(row.state), kept),
        "instructions": field.instructions,
        "options": list(map(shown, field.options)),
        "label": shown(field.options[field.keys.index(row.answer)]),
        "verdict": None,
    }


def read_label_audit(
    context: Context, /, path: str | Path, *, encoding: str | None = None
) -> LabelAuditResult:
    """Summarize one judge's verdicts: correct, ambiguous, wrong or convention."""
    rows = verdict_files.read_verdicts(path, context.on_event, encoding)
    origin = files.describe_path(path)
    blank = sum(row.verdict is None for row in rows)
    if blank == len(rows):
        raise InputError(
            f"{origin} has no verdict yet. Give each row one of: {', '.join(VERDICTS)}."
        )
    if blank:
        caution(
            context,
            f"{blank:,} of {len(rows):,} rows of {origin} have no verdict, and are left out. "
            "If they are the hard ones, these shares flatter the labels.",
            "missing_verdicts",
        )
    samples = []
    for name in (UNIFORM, SHARED_ERROR):
        own = [row.verdict for row in rows if row.sample in (name, BOTH)]
        judged = len(own) - own.count(None)
        shares = {verdict: estimate_share(own.count(verdict), judged) for verdict in VERDICTS}
        problem = estimate_share(judged - own.count("correct"), judged)
        samples.append(LabelAuditSample(name, judged, own.count(None), shares, problem))
    judged, shares = samples[0].judged, samples[0].verdicts
    sound = judged - shares["wrong"].count
    return LabelAuditResult(
        origin,
        samples,
        estimate_share(sound, judged),
        estimate_share(sound - shares["convention"].count, judged),
    )
