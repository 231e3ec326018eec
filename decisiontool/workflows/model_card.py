"""The README of an exported head, in the Hub's model card form."""

import json
from collections.abc import Sequence
from pathlib import Path

from decisiontool.errors import listed
from decisiontool.markup import markdown_text
from decisiontool.workflows.results import metrics_of
from decisiontool_store.content import StoredOption
from decisiontool_store.evaluations import OFF_POLICY, Evaluation
from decisiontool_store.runs import Run


def write(
    run: Run,
    trained: Run,
    options: Sequence[StoredOption],
    evaluations: Sequence[Evaluation],
    folder: Path,
) -> str:
    """`trained` is `run` itself, or the run that it corrects."""
    backbone = str(trained.settings["head"].get("backbone", ""))
    source = "labels" if trained.kind == "labels" else "a log of right and wrong outcomes"
    facts = {
        "Head": f"{trained.settings['head']['type']}, on {backbone}",
        "Learner": trained.learner or "none",
        "Labelled records" if trained.kind == "labels" else "Interactions": f"{trained.n:,}",
        "Step": f"{trained.selected_step:,} of {trained.steps:,}, chosen on held-out rows",
        "Folds": str(trained.settings["train"].get("folds", 1)),
        "Correction": run.diagnostics.get("method", "none"),
        "Options seen": listed((option.name for option in options), 200),
        "SHA-256 of the weights": run.weights_sha256,
    }
    lines = [
        *("---", "library_name: decisiontool"),
        *([] if Path(backbone).is_absolute() else [f"base_model: {json.dumps(backbone)}"]),
        *("---", "", f"# {markdown_text(run.name)}", ""),
        f"A decision head, learned from {source}. It gives a probability for each option that it "
        "is offered.",
        *("", "| | |", "|---|---|"),
        *(f"| {name} | {markdown_text(text)} |" for name, text in facts.items()),
        *("", "## Use", "", "```console", "decisiontool runs import FOLDER"),
        *("decisiontool select --promote", 'decisiontool decide "some text"', "```"),
    ]
    for adapter in folder.rglob("adapter_config.json"):
        where = adapter.parent.relative_to(folder).as_posix()
        lines += ["", f"`{where}` is a PEFT adapter for the backbone."]
    lines += ["", "## Results", ""]
    for evaluation in evaluations:
        figures = metrics_of(evaluation)
        shown = ", ".join(
            f"{name} {figures[name].value:.3f}"
            for name in ("accuracy", "ece", "aurc")
            if name in figures
        )
        where = markdown_text(evaluation.split)
        if evaluation.kind == OFF_POLICY:
            where = "Estimated from logged outcomes"
        lines.append(f"- {where}, {evaluation.n:,} answers: {shown}.")
    if not evaluations:
        lines.append("It has not been evaluated.")
    limits = (
        "Its confidences hold only for traffic like the log that it learned from. Options that the "
        "log seldom tried are learned least."
    )
    return "\n".join([*lines, "", "## Limits", "", limits, ""])
