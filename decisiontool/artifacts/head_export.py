"""A head as a folder of its own, for another workspace to load."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from decisiontool import profiles, provenance
from decisiontool.artifacts import model_card
from decisiontool.context import (
    Context,
    begin_read,
    begin_write,
    find_log,
    get_or_create_log,
    resolve_log_name,
)
from decisiontool.data import files
from decisiontool.errors import InputError, shorten_error
from decisiontool.runs import folders, heads, run_lookup
from decisiontool_store import content, interactions, logs
from decisiontool_store.sql import Db
from decisiontool_store.tracking import copies, runs
from decisiontool_store.tracking.runs import Run, RunKind

FORMAT_VERSION = 1
_ABOUT, _CARD = "run.json", "README.md"
_CARRIED = ("name", "learner", "profile", "settings", "seed", "n", "steps", "selected_step")
_OPTION_FIELDS = (
    "question",
    "option_id",
    "name",
    "description",
    "usual",
    "former_names",
    "merged_into",
)


@dataclass(frozen=True)
class HeadTransferResult:
    head: str
    run_id: str
    log: str
    path: str
    weights_sha256: str


def export_head(context: Context, /, head: str, destination: str | Path) -> HeadTransferResult:
    """Write a head to a new folder, with a model card. No state goes into the folder."""
    with begin_read(context) as db:
        log = find_log(db, context)
        if (run := run_lookup.find_run(db, log, head)) is None:
            raise InputError(f"{head} is the untrained head. Any workspace has it already.")
        trained = run_lookup.get_uncorrected_run(db, run)
        options = [
            o
            for o in content.read_options(db, run.log_id)
            if o.usual and (o.merged_into or not o.is_gone)
        ]
        card = model_card.build_card(db, log.log_id, run, folders.weights_folder(context, run))
    about = {
        "format": FORMAT_VERSION,
        **{name: getattr(trained, name) for name in (*_CARRIED, "data_sha256")},
        "name": run.name,
        "weights_sha256": run.weights_sha256,
        # The command can hold the user's own paths, which shouldn't travel with a head.
        "provenance": {key: value for key, value in trained.provenance.items() if key != "command"},
        "options": [{key: getattr(option, key) for key in _OPTION_FIELDS} for option in options],
    }
    source = folders.verify_weights(context, run)
    with files.create_folder_atomically(Path(destination)) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)
        (draft / _ABOUT).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
        (draft / _CARD).write_text(card, encoding="utf-8")
    with begin_write(context) as db:
        copies.add(db, str(Path(destination).expanduser().absolute()), run.run_id)
    return HeadTransferResult(run.name, run.run_id, log.name, str(destination), run.weights_sha256)


def import_head(
    context: Context, /, source: str | Path, *, name: str | None = None
) -> HeadTransferResult:
    """Check and load an exported head, and add it to the log as a run."""
    from decisiontool.learning.wrappers import storage

    about, options = _about(Path(source))
    with begin_read(context) as db:
        log_name = resolve_log_name(db, context)
        run_lookup.check_name_available(db, logs.find_by_name(db, log_name), name)
    with folders.lock_run_folder(context) as folder:
        carried = {key: about[key] for key in (*_CARRIED, "data_sha256", "provenance")}
        draft = Run(run_id=folder.name, log_id=0, kind=RunKind.IMPORT, **carried)
        weights = folders.weights_folder(context, draft)

        def not_weights(parent: str, names: list[str]) -> list[str]:
            """Also what git, the Hub or a file manager adds on the way."""
            ours = (_ABOUT, _CARD) if Path(parent) == Path(source) else ()
            return [each for each in names if each in ours or each.startswith(".")]

        shutil.copytree(source, weights, ignore=not_weights)
        if provenance.hash_files(weights) != about["weights_sha256"]:
            raise InputError(
                f"The files in {source} aren't those that were exported. Copy it again."
            )
        storage.load_head(weights, heads.make_resources(context))
        with begin_write(context) as db:
            log = get_or_create_log(db, log_name)
            described = {
                (o.question, o.option_id)
                for o in content.read_options(db, log.log_id)
                if o.description
            }
            new = [o for o in options if (o.question, o.option_id) not in described]
            content.save_option_descriptions(db, log.log_id, new)
            roles, folds, facts = _rows_behind(db, about["weights_sha256"])
        draft = replace(draft, log_id=log.log_id, diagnostics=facts)
        run = heads.save_run(context, draft, (), roles, name, None, folds)
    return HeadTransferResult(run.name, run.run_id, log.name, str(source), run.weights_sha256)


def _rows_behind(
    db: Db, weights_sha256: str
) -> tuple[dict[str, list[int]], dict[int, int], dict[str, int]]:
    """Roles and folds, if the head was made here. Otherwise any row so far may have made it."""
    made = (run for run in runs.list_all(db) if run.kind != RunKind.IMPORT)
    if (twin := next((run for run in made if run.weights_sha256 == weights_sha256), None)) is None:
        return {}, {}, {"last_seq": interactions.read_last_seq(db)}
    roles = ("train", "select", "calibrate")
    used = {role: sorted(runs.read_rows_used(db, twin.run_id, role)) for role in roles}
    return used, runs.read_folds(db, twin.run_id), {}


def _about(folder: Path) -> tuple[dict[str, Any], list[content.StoredOption]]:
    try:
        about = json.loads((folder / _ABOUT).read_text(encoding="utf-8"))
        if about["format"] > FORMAT_VERSION:
            raise InputError(f"{folder} has format {about['format']}. Upgrade decisiontool.")
        profiles.build("", str(folder / _ABOUT), about["settings"], {})
        # These become a path and typed columns, so they must be what they claim.
        about |= {key: int(about[key]) for key in ("n", "steps", "selected_step")}
        about |= {key: str(about[key]) for key in ("name", "profile", "weights_sha256")}
        about |= {key: about[key] for key in ("learner", "seed", "data_sha256", "provenance")}
        return about, [content.StoredOption(**option) for option in about["options"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} isn't a head from `decisiontool runs export`: {shorten_error(error)}."
        ) from error
