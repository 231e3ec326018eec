"""Writes a head's README in the form of a Hugging Face model card."""

import json
from collections.abc import Sequence
from pathlib import Path

from decisiontool.artifacts.folder_format import format_table
from decisiontool.errors import join_names
from decisiontool.escaping import escape_controls, escape_markdown
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.evaluation.labelled.results import is_for_run, read_metrics
from decisiontool.runs import run_lookup
from decisiontool.runs.training_stats import is_stack
from decisiontool_store import content
from decisiontool_store.sql import Db
from decisiontool_store.tracking.evaluations import LABELLED, OFF_POLICY, list_all
from decisiontool_store.tracking.runs import Run, RunKind


def build_card(
    db: Db, log_id: int, run: Run, folder: Path | None = None, runtime_policy: int | None = None
) -> str:
    """Build a card with the run's results in a log.

    `folder` holds any exported weights. `runtime_policy` is a runtime export's policy.
    """
    trained = run_lookup.get_uncorrected_run(db, run)
    options = [option for option in content.read_options(db, run.log_id) if option.usual]
    evaluations = [
        e for k in (LABELLED, OFF_POLICY) for e in list_all(db, log_id, k) if is_for_run(e, run)
    ]
    backbone = str(trained.info.head.get("backbone", ""))
    source = "labels" if trained.kind == RunKind.LABELS else "a log of right and wrong outcomes"
    fitting = {"Step": f"{trained.selected_step:,} of {trained.steps:,}, chosen on held-out rows"}
    if is_stack(trained):
        fitting = {"Method": "A stack of models, weighted and calibrated out of fold"}
    facts = {
        "Head": f"{trained.info.head['type']}, on {backbone}",
        "Learner": trained.learner or "none",
        "Labelled records" if trained.kind == RunKind.LABELS else "Interactions": f"{trained.n:,}",
        **fitting,
        "Folds": str(trained.info.train.get("folds", 1)),
        "Correction": run.info.method or "none",
        "Options seen": join_names((option.name for option in options), 200),
        "SHA-256 of the weights": run.weights_sha256,
    }
    base_model = "" if Path(backbone).is_absolute() else f"base_model: {json.dumps(backbone)}\n"
    lines = [
        f"---\nlibrary_name: decisiontool\n{base_model}---\n\n# {escape_markdown(run.name)}\n",
        f"A decision head, learned from {source}. It gives a probability for each option that it "
        "is offered.\n",
        *format_table(("", ""), facts.items()),
    ]
    if folder is not None:
        lines += ["", "## Use", "", "```console", "decisiontool runs import FOLDER"]
        lines += ["decisiontool select --promote", 'decisiontool decide "some text"', "```"]
        for adapter in folder.rglob("adapter_config.json"):
            where = adapter.parent.relative_to(folder).as_posix()
            lines += ["", f"`{where}` is a PEFT adapter for the backbone."]
    if runtime_policy is not None:
        lines += ["", "## Use", "", f"This folder decides under policy {runtime_policy}.", ""]
        lines += ["```python", "import decisiontool_runtime", ""]
        lines += ['decisiontool_runtime.load("FOLDER").decide([{"state": "some text"}])', "```"]
        lines += [
            "",
            "`models/` holds converted copies of pretrained models, under their licences.",
        ]
    lines += ["", "## Results", ""]
    for evaluation in evaluations:
        figures = read_metrics(evaluation)
        names = (name for name in ("accuracy", "ece", "aurc") if name in figures)
        shown = ", ".join(f"{name} {figures[name].value:.3f}" for name in names)
        where = escape_markdown(evaluation.split)
        if evaluation.kind == OFF_POLICY:
            where = "Estimated from logged outcomes"
        lines.append(f"- {where}, {evaluation.n:,} answers: {shown}.")
    if not evaluations:
        lines.append("It has not been evaluated.")
    for name, (check, _) in channel_validation.read_validations(db, run).items():
        verdict = "validated" if check["validated"] else "not validated"
        figure = f", with a mean AUROC of {check['auroc']['value']:.3f}" if check["auroc"] else ""
        line = f"- The {name} channel is {verdict} on {check['data']}{figure}."
        lines.append(escape_markdown(line))
    limits = (
        "Its confidences hold only for traffic like the log that it learned from. Options that the "
        "log seldom tried are learned least."
    )
    return "\n".join([*lines, "", "## Limits", "", limits, ""])


def add_evidence_section(card: str, commands: Sequence[str]) -> str:
    text = (
        "`figures.md` has the figures in full. They follow from `records.jsonl` and the other "
        "per-record files alone, and `manifest.json` has every file's SHA-256. These commands made "
        "the head and this folder, and the last one checks it:"
    )
    code = (f"    {escape_controls(command)}" for command in commands)
    return "\n".join([card, "## Evidence", "", text, "", *code, ""])
