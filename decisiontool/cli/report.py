"""The `report` command, which shows or saves stored evaluations."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command
from decisiontool.cli.console import print_message
from decisiontool.cli.flags import Keywords, Text, Texts, flag
from decisiontool.errors import InputError, join_names
from decisiontool.report import documents, pages
from decisiontool.report.documents import ReportFormat

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.results_table import EvaluationReport

app = typer.Typer()


class FigureFormat(StrEnum):
    SVG = "svg"
    PNG = "png"


@command(app)
def report(
    cli: Invocation,
    columns: flags.ColumnMap,
    compare: Annotated[
        tuple[str, str] | None, flag("Show paired differences of two heads or two recipes.", "A B")
    ] = None,
    split: Annotated[Text, flag("Show only this split.", "NAME")] = None,
    head: Annotated[
        Texts,
        flag(
            "Plot this head. May be repeated. Default: live and the best of each learner, or the "
            "newest run for --evidence.",
            "NAME",
        ),
    ] = None,
    output: flags.OutputFlag = "-",
    file_format: Annotated[
        ReportFormat | None,
        flag("Write this format. Default: by the suffix, or table.", "--format"),
    ] = None,
    *,
    study: Annotated[
        Texts, flag("Show the tables of a study that `sweep` has run.", "NAME|all")
    ] = None,
    baseline: Annotated[
        Text, flag("Compare the recipes with this one. Default: the first.", "RECIPE")
    ] = None,
    figures: Annotated[Path | None, flag("Also save each figure in this folder.", "DIR")] = None,
    figure_format: Annotated[
        FigureFormat | None, flag("Save the figures in this format. Default: svg.")
    ] = None,
    evidence: Annotated[
        Text, flag("Write a head's evidence for a reviewer to this new folder.", "DIR")
    ] = None,
    data: Annotated[Text, flag("Use these labelled rows for --evidence.", "FILE|DATASET")] = None,
    sample: flags.SampleFlag = None,
    verify: Annotated[
        Text, flag("Recompute an evidence folder's figures. Exit with 3 if they differ.", "DIR")
    ] = None,
) -> None:
    """Show stored evaluations with means over seeds, or a study's tables.

    A recipe is a set of runs that differ only in their seed. It is usually named after its learner.
    """
    if cli.as_json and file_format not in (None, ReportFormat.JSON):
        raise InputError(f"--json and --format {file_format} disagree. Give one of them.")
    file_format = (
        ReportFormat.JSON if cli.as_json else file_format or documents.infer_format(output)
    )
    cli.as_json = file_format is ReportFormat.JSON
    if figure_format and not figures:
        raise InputError("--figure-format goes with --figures, which is missing.")
    values: Keywords = {"--verify": verify is not None, "--evidence": evidence is not None}
    values |= {"--study": study, "--compare": compare, "--baseline": baseline, "--head": head}
    values |= {"--data": data, "--sample": sample, "--map": columns, "--split": split}
    values |= {"--output": output != "-", "--figures": figures}
    values["--format"] = file_format not in (ReportFormat.TABLE, ReportFormat.JSON)
    values["a second --head"] = len(head or ()) > 1 and evidence is not None
    _check_mode(values)

    if verify is not None:
        result = cli.workspace.verify_evidence(verify)
        cli.show(result, pages.artifacts.describe_evidence(result, written=False), result.passed)
    elif evidence is not None:
        result = cli.workspace.write_evidence(
            evidence,
            head[0] if head else None,
            columns=columns,
            data=data,
            split=split,
            sample=sample,
        )
        cli.show(result, pages.artifacts.describe_evidence(result, written=True), result.passed)
    elif study:
        _emit(cli, documents.build_study_report(cli.workspace, study), file_format, output)
    elif compare:
        _emit(cli, documents.build_comparison(cli.workspace, compare, split), file_format, output)
    else:
        overview = cli.workspace.report(split=split, baseline=baseline)
        document = documents.build_overview(
            cli.workspace, overview, split, head or (), file_format, output, figures is not None
        )
        if figures:
            saved = document.save_figures(figures, figure_format or FigureFormat.SVG)
            print_message(f"Wrote {join_names(path.name for path in saved)} to {figures}.")
        _emit(cli, document, file_format, output)
        _suggest_next_step(cli, overview)


_FLAGS_BY_MODE = {
    "--verify": (),
    "--evidence": ("--head", "--split", "--data", "--sample", "--map"),
    "--study": ("--output", "--format"),
    "--compare": ("--output", "--format", "--split"),
}
"""The flags that choose a kind of report, each with the other flags that it allows."""


def _check_mode(values: dict[str, object]) -> None:
    """Raise InputError for a flag that the chosen kind of report would ignore."""
    for name in ("--data", "--sample", "--map"):
        if values[name] and not (values["--evidence"] or values["--verify"]):
            raise InputError(f"{name} goes with --evidence, which is missing.")
    for mode, allowed in _FLAGS_BY_MODE.items():
        if values[mode]:
            others = {name: value for name, value in values.items() if name not in (mode, *allowed)}
            flags.reject_conflicts(mode, others)


def _emit(
    cli: Invocation, document: documents.Document, file_format: ReportFormat, output: str
) -> None:
    if file_format is ReportFormat.TABLE and output == "-":
        cli.show(document.result, document.blocks)
    else:
        document.write(file_format, output)
    if output != "-":
        print_message(f"Wrote {output}.")


def _suggest_next_step(cli: Invocation, result: "EvaluationReport") -> None:
    if result.studies:
        print_message(f"These studies have their own tables: {join_names(result.studies)}.")
        cli.suggest("report", "--study", result.studies[-1])
    elif result.not_evaluated:
        print_message(f"Not evaluated yet: {join_names(result.not_evaluated, 5)}.")
        cli.suggest("eval", "--all")
    elif not (result.evaluations or result.estimates):
        cli.suggest("train" if result.log else "demo")
