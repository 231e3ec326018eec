"""`report --evidence` and `--verify`: a folder from which a reviewer can check a head's figures."""

import hashlib
import json
import math
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool import provenance
from decisiontool.artifacts import evidence_tables, model_card
from decisiontool.artifacts.evidence_tables import EvidenceTable
from decisiontool.context import Context, begin_read, find_log, get_media_folder, note
from decisiontool.data import files
from decisiontool.data.datasets import sampling
from decisiontool.errors import InputError, shorten_error
from decisiontool.evaluation import evaluate, prediction_records
from decisiontool.evaluation.labelled import stored_answers
from decisiontool.evaluation.prediction_records import PredictionRecord, PredictionTable
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import DatasetSpec
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.learning.predictor import Resources
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies import policy_versions
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool_store import logs
from decisiontool_store.serving import audit_chain, promotions
from decisiontool_store.tracking.runs import Run, RunKind

FORMAT_VERSION = 1
_MANIFEST, _FIGURES, _TEXT = "manifest.json", "figures.json", "figures.md"
_RECORDS, _PARENT, _REPEAT = "records.jsonl", "parent.jsonl", "repeat-"

_SEEDS = (42, 0, 7)
_REPEATED_RECORDS = 200


@dataclass(frozen=True)
class EvidenceResult:
    path: str
    head: str
    split: str
    n: int
    manifest_sha256: str
    """Keep it elsewhere: the manifest vouches for every other file."""
    files: list[str]
    passed: bool
    problems: list[str]
    figures: dict[str, EvidenceTable]


def write_evidence(
    context: Context, path: str | Path, head: str | None, data: DatasetSpec
) -> EvidenceResult:
    """Write a folder of evidence for a head, on labelled rows as `evaluate` finds them."""
    with begin_read(context) as db:
        log = find_log(db, context)
        run = run_lookup.find_run_or_default(db, log, head)
        source = run and run_lookup.get_uncorrected_run(db, run)
        parent = run_lookup.get_parent(db, source) or run_lookup.get_parent(db, run)
    rows = labelled_splits.resolve_split(context, log, run, data)
    with files.create_folder_atomically(Path(path)) as folder:
        run = heads.resolve_run(context, log, run)
        own = load_prediction_records(context, log, run, rows)
        written = {_RECORDS: own}
        if parent and _keys(
            earlier := load_prediction_records(context, log, parent, rows)
        ) == _keys(own):
            written[_PARENT] = earlier
        note(context, "Answering a sample again, to see that the answers repeat.")
        for seed in _SEEDS:
            written[f"{_REPEAT}{seed}.jsonl"] = _again(context, log, run, rows, own, seed)
        for name, records in written.items():
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records)
            (folder / name).write_text(text, encoding="utf-8")
        tables = _tables(folder)
        _write_json(folder / _FIGURES, tables)
        (folder / _TEXT).write_text(evidence_tables.render_markdown(tables), encoding="utf-8")
        given = {"--data": data.source, "--split": data.split, "--sample": data.sample}
        flags = [word for flag, x in given.items() if x is not None for word in (flag, str(x))]
        flags += [
            word for pair in (data.columns or {}).items() for word in ("--map", "=".join(pair))
        ]
        about = _describe(context, log, run, flags, folder)
        about |= {"split": rows.name, "n": len(own), "data_sha256": rows.sha256}
        about |= {"parent": parent.name if parent and _PARENT in written else None}
        _write_json(folder / _MANIFEST, about | {"files": _checksums(folder)})
        return _result(path, folder, about, [], tables)


def load_prediction_records(
    context: Context, log: logs.Log, run: Run, rows: LabelledSplit
) -> list[PredictionRecord]:
    evaluation = evaluate.get_or_evaluate(context, log, run, rows)
    return prediction_records.build_records(stored_answers.read_answers(context, [evaluation]))


def _keys(rows: list[PredictionRecord]) -> list[tuple[str, str]]:
    return [(row["id"], row["question"]) for row in rows]


def _again(
    context: Context,
    log: logs.Log,
    run: Run,
    rows: LabelledSplit,
    own: list[PredictionRecord],
    seed: int,
) -> list[PredictionRecord]:
    from decisiontool.learning.inference import fixed_seed

    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id)
    first = dict(zip(_keys(own), own, strict=True))
    answered = {record_id for record_id, _ in first}
    some = sampling.sample_records(
        [row for row in rows.rows if row.id in answered], _REPEATED_RECORDS
    )
    grouped = catalogue.group_rows(sampling.shuffle_records(some, np.random.default_rng(seed)))
    with tempfile.TemporaryDirectory() as cache, fixed_seed(seed):
        uncached = Resources(Path(cache), media=get_media_folder(context))
        predictor = heads.load_predictor(context, HeadRef(run), own=uncached)
        probabilities = predictor.predict(grouped.records).probabilities
    found = []
    for row, field, p in zip(grouped.rows, grouped.fields, probabilities.tolist(), strict=True):
        before = first[row.id, prediction_records.format_question_name(row.question, row.label)]
        new = {"probabilities": dict(zip(field.keys, p, strict=False)), "confidence": max(p)}
        found.append(
            {key: before[key] for key in ("id", "question", "label")} | new | {"tbd": None}
        )
    return found


def _describe(
    context: Context, log: logs.Log, run: Run, flags: list[str], folder: Path
) -> dict[str, Any]:
    """Write the model card, and the live policy if the head may act under it."""
    with begin_read(context) as db:
        line, live = run_lookup.get_lineage(db, run), promotions.get_live_policy(db, log.log_id)
        card = model_card.build_card(db, log.log_id, run)
        policy = (
            policy_versions.summarise_policy(db, log, live)
            if policy_lookup.is_compatible(live, run)
            else None
        )
        link, chain_head = audit_chain.read_last_link(db, log.log_id)
    commands = [each.info.command for each in line[::-1] if each.kind != RunKind.START]
    again = ["decisiontool", "report", "--log", log.name, "--head", run.name, *flags]
    commands += [
        shlex.join([*again, "--evidence", "FOLDER"]),
        "decisiontool report --verify FOLDER",
    ]
    commands = list(filter(None, commands))
    (folder / "README.md").write_text(
        model_card.add_evidence_section(card, commands), encoding="utf-8"
    )
    if policy is not None:
        (folder / "policy.toml").write_text(policy.toml, encoding="utf-8")
    return {
        "format": FORMAT_VERSION,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "log": log.name,
        "head": run.name,
        **{key: getattr(run, key) for key in ("run_id", "weights_sha256", "settings")},
        "policy": policy and {"version": policy.policy, "sha256": policy.sha256},
        "chain_head": f"{link}:{chain_head}",
        "commands": commands,
        "provenance": provenance.describe_environment(context.command),
    }


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    """Hidden files are a file manager's or git's."""
    listed = (p for p in sorted(folder.iterdir()) if p.is_file() and not p.name.startswith("."))
    return {path.name: _sha256(path) for path in listed if path.name != _MANIFEST}


def _tables(folder: Path) -> dict[str, EvidenceTable]:
    def read(path: Path) -> PredictionTable:
        return PredictionTable(list(map(json.loads, path.read_bytes().splitlines())))

    parent = read(folder / _PARENT) if (folder / _PARENT).exists() else None
    repeats = {path.stem: read(path) for path in sorted(folder.glob(f"{_REPEAT}*.jsonl"))}
    return evidence_tables.build_tables(read(folder / _RECORDS), parent, repeats)


def verify_evidence(context: Context, /, path: str | Path) -> EvidenceResult:
    """Check the hash of each file in an evidence folder, and recompute every figure."""
    folder = Path(path)
    try:
        about = json.loads((folder / _MANIFEST).read_bytes())
        if about["format"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {about['format']}. Upgrade decisiontool.")
        about |= {"head": str(about["head"]), "split": str(about["split"]), "n": int(about["n"])}
        listed, found = dict(about["files"]), _checksums(folder)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} isn't a folder from `report --evidence`: {shorten_error(error)}."
        ) from error
    problems = [f"{name} is missing." for name in listed if name not in found]
    problems += [f"{name} isn't in the manifest." for name in found if name not in listed]
    problems += [
        f"{name} was altered." for name in listed if found.get(name, listed[name]) != listed[name]
    ]
    try:
        tables, stated = _tables(folder), json.loads((folder / _FIGURES).read_bytes())
        wrong = [name for name, table in tables.items() if not _agree(table, stated.get(name))]
        problems += [f"The {name} figures don't follow from the records." for name in wrong]
        text = (folder / _TEXT).read_text(encoding="utf-8")
        if not wrong and text != evidence_tables.render_markdown(stated):
            problems.append(f"{_TEXT} doesn't show the figures of {_FIGURES}.")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        tables = {}
        problems.append(f"The figures can't be recomputed: {shorten_error(error)}.")
    return _result(path, folder, about, problems, tables)


def _agree(found: Any, stated: Any) -> bool:
    """Another machine may round a sum differently."""
    if isinstance(found, list) and isinstance(stated, list):
        return len(found) == len(stated) and all(map(_agree, found, stated))
    if isinstance(found, dict) and isinstance(stated, dict):
        return found.keys() == stated.keys() and all(_agree(found[k], stated[k]) for k in found)
    if isinstance(found, float) and isinstance(stated, float):
        return math.isclose(found, stated, abs_tol=1e-9)
    return bool(found == stated)


def _result(
    path: str | Path,
    folder: Path,
    about: Mapping[str, Any],
    problems: list[str],
    tables: dict[str, EvidenceTable],
) -> EvidenceResult:
    return EvidenceResult(
        *(str(path), about["head"], about["split"], about["n"], _sha256(folder / _MANIFEST)),
        *([_MANIFEST, *_checksums(folder)], not problems, problems, tables),
    )
