"""`decisiontool report`"""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from decisiontool.cli.console import print_message, print_result, render_text
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    JsonFlag,
    LogFlag,
    MapFlag,
    SampleFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    reject_conflicts,
    suggest_next,
)
from decisiontool.errors import InputError, join_names

if TYPE_CHECKING:
    from decisiontool.artifacts.evidence_folder import EvidenceResult
    from decisiontool.report.blocks import PageBlock
    from decisiontool.report.report_data import ReportData

app = typer.Typer()


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    HTML = "html"


class FigureFormat(StrEnum):
    SVG = "svg"
    PNG = "png"


@app.command()
def report(
    ctx: typer.Context,
    compare: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Paired differences of two heads, or of two recipes."),
    ] = None,
    study: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|all", help="The tables of a study that `sweep` has run."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="RECIPE", help="What verdicts compare with. Default: the first."),
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")] = None,
    style: Annotated[ReportFormat | None, typer.Option("--format", help="Default: table.")] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A file, or - for stdout.")
    ] = "-",
    evidence: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Write a head's evidence for a reviewer, to a new folder."
        ),
    ] = None,
    head: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A head to plot; may be repeated. Default: live, and the best of each learner. "
            "For --evidence, the newest run.",
        ),
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each figure into this folder.")
    ] = None,
    figure_format: Annotated[FigureFormat | None, typer.Option(help="Default: svg.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE|DATASET", help="Labelled rows for --evidence.")
    ] = None,
    sample: SampleFlag = None,
    columns: MapFlag = None,
    verify: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Recompute such a folder's figures, or exit with 3."),
    ] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show stored evaluations, with means over seeds, or a study's tables.

    A recipe is the runs that differ only in their seed, and is usually named by its learner.
    """
    from decisiontool.context import translate_store_errors
    from decisiontool.data import files
    from decisiontool.report import report_data
    from decisiontool.report.pages import evaluation, experiments
    from decisiontool.report.render import markdown, serialization

    style = _style(style, as_json, output)
    workspace = open_workspace(ctx, folder, log)
    for_evidence = {"--data": data, "--sample": sample, "--map": columns}
    for_tables: dict[str, object] = {"--compare": compare, "--study": study, "--baseline": baseline}
    for_tables |= {
        "--output": output != "-",
        "--format": style not in (ReportFormat.TABLE, ReportFormat.JSON),
    }
    for_tables |= {"--figures": figures}
    if figure_format and not figures:
        raise InputError("--figure-format goes with --figures, which is missing.")
    if study or compare:
        reject_conflicts(
            "--study" if study else "--compare", {"--head": head, "--figures": figures}
        )
    if verify is not None:
        reject_conflicts(
            "--verify",
            for_tables | for_evidence | {"--evidence": evidence, "--head": head, "--split": split},
        )
        return _evidence(workspace.verify_evidence(verify), style, written=False)
    if evidence is not None:
        reject_conflicts("--evidence", for_tables | {"a second --head": len(head or ()) > 1})
        given: dict[str, Any] = {"data": data, "split": split, "sample": sample}
        found = workspace.write_evidence(
            evidence, head[0] if head else None, columns=parse_column_map(columns), **given
        )
        return _evidence(found, style, written=True)
    if stray := [flag for flag, value in for_evidence.items() if value]:
        raise InputError(f"{stray[0]} goes with --evidence, which is missing.")
    result: object
    if study:
        reject_conflicts(
            "--study", {"--compare": compare, "--baseline": baseline, "--split": split}
        )
        swept = workspace.report_studies(study)
        result = {"studies": swept}
        blocks, as_csv = (
            list(experiments.describe_study_reports(swept)),
            serialization.studies_to_csv(swept),
        )
    elif compare:
        reject_conflicts("--compare", {"--baseline": baseline})
        result = comparison = workspace.compare(*compare, split=split)
        blocks, as_csv = (
            list(evaluation.describe_comparison(comparison)),
            serialization.comparison_to_csv(comparison),
        )
    else:
        result = overview = workspace.report(split=split, baseline=baseline)
        blocks, as_csv = (
            list(evaluation.describe_report(overview)),
            serialization.report_to_csv(overview),
        )
    surveyed = None
    if not (study or compare):
        if figures or style is ReportFormat.HTML:
            files.check_target(output)
            with translate_store_errors():
                surveyed = report_data.collect_report_data(workspace, split, head or ())
        if style is ReportFormat.TABLE:
            with translate_store_errors():
                blocks += evaluation.describe_curves(
                    report_data.load_risk_curves(workspace, split, head or ())
                )
    if figures and surveyed:
        from decisiontool.report.render import report_figures

        saved = report_figures.save_figures(
            report_figures.list_figures(surveyed), figures, figure_format or FigureFormat.SVG
        )
        print_message(f"Wrote {join_names(path.name for path in saved)} to {figures}.")
    if style is ReportFormat.TABLE and output == "-":
        print_result(result, blocks, as_json=False)
    else:
        text = {
            ReportFormat.TABLE: lambda: render_text(blocks, for_terminal=False),
            ReportFormat.JSON: lambda: serialization.to_json(result),
            ReportFormat.CSV: lambda: as_csv,
            ReportFormat.MARKDOWN: lambda: markdown.render(blocks),
            ReportFormat.HTML: lambda: _web_page(blocks, surveyed),
        }[style]()
        with files.write_atomically(output) as stream:
            stream.write(text.encode())
    if output != "-":
        print_message(f"Wrote {output}.")
    if study or compare:
        return None
    if overview.studies:
        print_message(f"Studies with tables of their own: {join_names(overview.studies)}.")
        suggest_next(ctx, "report", "--study", overview.studies[-1])
    elif overview.not_evaluated:
        print_message(f"Not evaluated yet: {join_names(overview.not_evaluated, 5)}.")
        suggest_next(ctx, "eval", "--all")
    elif not (overview.evaluations or overview.estimates):
        suggest_next(ctx, "train" if overview.log else "demo")
    return None


def _web_page(blocks: "list[PageBlock]", surveyed: "ReportData | None") -> str:
    from decisiontool.report.render import html_report

    return html_report.render(blocks, surveyed)


def _evidence(result: "EvidenceResult", style: ReportFormat, written: bool) -> None:
    from decisiontool.report.pages import artifacts

    print_result(result, artifacts.describe_evidence(result, written), style is ReportFormat.JSON)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)


def _style(style: ReportFormat | None, as_json: bool, output: str) -> ReportFormat:
    if as_json and style not in (None, ReportFormat.JSON):
        raise InputError(f"--json and --format {style} disagree. Give one of them.")
    by_suffix = {
        "json": ReportFormat.JSON,
        "csv": ReportFormat.CSV,
        "md": ReportFormat.MARKDOWN,
        "html": ReportFormat.HTML,
    }
    implied = by_suffix.get(output.rpartition(".")[2].lower(), ReportFormat.TABLE)
    return ReportFormat.JSON if as_json else style or implied
