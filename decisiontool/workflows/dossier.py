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
from decisiontool.data import files, posing
from decisiontool.errors import InputError, first_line
from decisiontool.workflows import (
    dossier_tables,
    dossier_text,
    evaluate,
    heads,
    model_card,
    naming,
    policies,
    scored,
    splits,
    standing,
    stored_answers,
)
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, find_log, media_folder, note, reading
from decisiontool.workflows.dossier_tables import Table
from decisiontool.workflows.labels import DatasetSpec
from decisiontool.workflows.scored import Row, Scored
from decisiontool.workflows.splits import Labelled
from decisiontool_store import audit, logs, promotions
from decisiontool_store.runs import Run

FORMAT = 1
_MANIFEST, _FIGURES, _TEXT = "manifest.json", "figures.json", "figures.md"
_RECORDS, _PARENT, _REPEAT = "records.jsonl", "parent.jsonl", "repeat-"

_SEEDS = (42, 0, 7)
_REPEATED_RECORDS = 200


@dataclass(frozen=True)
class Evidence:
    path: str
    head: str
    split: str
    n: int
    manifest_sha256: str
    """Keep it elsewhere: the manifest vouches for every other file."""
    files: list[str]
    passed: bool
    problems: list[str]
    figures: dict[str, Table]


def write_evidence(
    context: Context, path: str | Path, head: str | None, data: DatasetSpec
) -> Evidence:
    """Write a folder of evidence for a head, on labelled rows as `evaluate` finds them."""
    with reading(context) as db:
        log = find_log(db, context)
        run = naming.find(db, log, head or naming.default(db, log))
        source = run and naming.uncorrected(db, run)
        parent_id = run and source and (source.parent_id or run.parent_id)
        parent = naming.by_id(db, parent_id) if parent_id else None
    rows = splits.named(context, log, run, data)
    with files.new_folder(Path(path)) as folder:
        run = run or heads.start_run(context, log, heads.log_profile(context, log, None, {}))
        own = records_of(context, log, run, rows)
        written = {_RECORDS: own}
        if parent and _keys(earlier := records_of(context, log, parent, rows)) == _keys(own):
            written[_PARENT] = earlier
        note(context, "Answering a sample again, to see that the answers repeat.")
        for seed in _SEEDS:
            written[f"{_REPEAT}{seed}.jsonl"] = _again(context, log, run, rows, own, seed)
        for name, records in written.items():
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records)
            (folder / name).write_text(text, encoding="utf-8")
        tables = _tables(folder)
        _write_json(folder / _FIGURES, tables)
        (folder / _TEXT).write_text(dossier_text.render(tables), encoding="utf-8")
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


def records_of(context: Context, log: logs.Log, run: Run, rows: Labelled) -> list[Row]:
    evaluation = evaluate.evaluation_for(context, log, run, rows)
    return scored.rows_of(stored_answers.read(context, [evaluation]))


def _keys(rows: list[Row]) -> list[tuple[str, str]]:
    return [(row["id"], row["question"]) for row in rows]


def _again(
    context: Context, log: logs.Log, run: Run, rows: Labelled, own: list[Row], seed: int
) -> list[Row]:
    import torch

    from decisiontool.learning.head import Resources
    from decisiontool.learning.inference import predict, probabilities_of

    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id)
    first = dict(zip(_keys(own), own, strict=True))
    answered = {record_id for record_id, _ in first}
    some = posing.sample([row for row in rows.rows if row.id in answered], _REPEATED_RECORDS)
    grouped = catalogue.group(posing.shuffled(some, np.random.default_rng(seed)))
    with tempfile.TemporaryDirectory() as cache, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = heads.load(context, run, own=Resources(Path(cache), media=media_folder(context)))
        probabilities = probabilities_of(head, grouped.fields, predict(head, grouped.records))
    found = []
    for row, field, p in zip(grouped.rows, grouped.fields, probabilities.tolist(), strict=True):
        before = first[row.id, scored.question_name(row.question, row.label)]
        new = {"probabilities": dict(zip(field.keys, p, strict=False)), "confidence": max(p)}
        found.append(
            {key: before[key] for key in ("id", "question", "label")} | new | {"tbd": None}
        )
    return found


def _describe(
    context: Context, log: logs.Log, run: Run, flags: list[str], folder: Path
) -> dict[str, Any]:
    """Write the model card, and the live policy if the head may act under it."""
    with reading(context) as db:
        line, live = naming.line_of(db, run), promotions.live_policy(db, log.log_id)
        card = model_card.of_run(db, log.log_id, run)
        policy = policies.summary(db, log, live) if standing.suits(live, run) else None
        link, chain_head = audit.last_link(db, log.log_id)
    commands = [
        each.provenance.get("command", "") for each in line[::-1] if each.kind != naming.START
    ]
    again = ["decisiontool", "report", "--log", log.name, "--head", run.name, *flags]
    commands += [
        shlex.join([*again, "--evidence", "FOLDER"]),
        "decisiontool report --verify FOLDER",
    ]
    commands = list(filter(None, commands))
    (folder / "README.md").write_text(model_card.with_evidence(card, commands), encoding="utf-8")
    if policy is not None:
        (folder / "policy.toml").write_text(policy.toml, encoding="utf-8")
    return {
        "format": FORMAT,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "log": log.name,
        "head": run.name,
        **{key: getattr(run, key) for key in ("run_id", "weights_sha256", "settings")},
        "policy": policy and {"version": policy.policy, "sha256": policy.sha256},
        "chain_head": f"{link}:{chain_head}",
        "commands": commands,
        "provenance": provenance.describe(context.command),
    }


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    """Hidden files are a file manager's or git's."""
    listed = (p for p in sorted(folder.iterdir()) if p.is_file() and not p.name.startswith("."))
    return {path.name: _sha256(path) for path in listed if path.name != _MANIFEST}


def _tables(folder: Path) -> dict[str, Table]:
    def read(path: Path) -> Scored:
        return Scored(list(map(json.loads, path.read_bytes().splitlines())))

    parent = read(folder / _PARENT) if (folder / _PARENT).exists() else None
    repeats = {path.stem: read(path) for path in sorted(folder.glob(f"{_REPEAT}*.jsonl"))}
    return dossier_tables.every(read(folder / _RECORDS), parent, repeats)


def verify_evidence(context: Context, /, path: str | Path) -> Evidence:
    """Check the hash of each file in an evidence folder, and recompute every figure."""
    folder = Path(path)
    try:
        about = json.loads((folder / _MANIFEST).read_bytes())
        if about["format"] > FORMAT:
            raise InputError(f"{path} has format {about['format']}. Upgrade decisiontool.")
        about |= {"head": str(about["head"]), "split": str(about["split"]), "n": int(about["n"])}
        listed, found = dict(about["files"]), _checksums(folder)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} isn't a folder from `report --evidence`: {first_line(error)}."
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
        if not wrong and text != dossier_text.render(stated):
            problems.append(f"{_TEXT} doesn't show the figures of {_FIGURES}.")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        tables = {}
        problems.append(f"The figures can't be recomputed: {first_line(error)}.")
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
    tables: dict[str, Table],
) -> Evidence:
    return Evidence(
        *(str(path), about["head"], about["split"], about["n"], _sha256(folder / _MANIFEST)),
        *([_MANIFEST, *_checksums(folder)], not problems, problems, tables),
    )
