"""`data`: the commands that list, prepare and judge labelled data."""

import shlex
from typing import Annotated

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    EncodingFlag,
    JsonFlag,
    LogFlag,
    MapFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    suggest_next,
)
from decisiontool.errors import InputError

app = typer.Typer(
    no_args_is_help=True, help="List, mix and check labelled data, and audit its labels."
)
audit = typer.Typer(no_args_is_help=True, help="Find how many labels are wrong, from samples.")
app.add_typer(audit, name="audit")


@app.command("list")
def list_sources(
    ctx: typer.Context, folder: WorkspaceFlag = None, as_json: JsonFlag = False
) -> None:
    """List the known data sets, with their licences."""
    from decisiontool.report.pages import labels

    found = open_workspace(ctx, folder).list_sources()
    print_result({"sources": found}, labels.describe_sources(found), as_json)


@app.command()
def prepare(
    ctx: typer.Context,
    mixture: Annotated[str, typer.Argument(help="A TOML file with a [[source]] table for each.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: the file's name, less .toml."),
    ] = None,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn a mixture into train, development, calibration and test partitions, with a manifest.

    Whatever shares a passage, an image or any other group stays in one partition.
    """
    from decisiontool.report.pages import labels

    result = open_workspace(ctx, folder).prepare_data(mixture, output)
    print_result(result, labels.describe_preparation(result), as_json)
    suggest_next(ctx, "train", "--labels", result.path)


@app.command()
def check(
    ctx: typer.Context,
    dataset: Annotated[
        str | None,
        typer.Argument(
            help="A known name, a Hub id, a file or a folder. Default: the log's labels."
        ),
    ] = None,
    options: Annotated[
        str | None, typer.Option(metavar="K|all", help="How many options each question offers.")
    ] = None,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Check only what training would keep.")
    ] = False,
    margin: Annotated[
        float | None, typer.Option(help="The lead that the leak probe may have. Default: 0.1.")
    ] = None,
    columns: MapFlag = None,
    encoding: EncodingFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that no training text is held out too, and that no question gives its answer away.

    Exits with 3 if either gate fails.
    """
    from decisiontool.report.pages import labels

    result = open_workspace(ctx, folder, log).check_data(
        dataset,
        options=options,
        drop_duplicates=drop_duplicates,
        margin=margin,
        columns=parse_column_map(columns),
        encoding=encoding,
    )
    print_result(result, labels.describe_data_check(result), as_json)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)


@audit.command()
def export(
    ctx: typer.Context,
    heads: Annotated[
        list[str] | None,
        typer.Argument(help="The heads whose shared errors to sample. Default: the newest run."),
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A new file, or - for stdout.")
    ] = "-",
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: test.")] = None,
    uniform: Annotated[int, typer.Option(help="The uniform sample's size.")] = 50,
    shared_errors: Annotated[int, typer.Option(help="The shared-error sample's size.")] = 100,
    seed: Annotated[int, typer.Option(help="Seeds both samples.")] = 0,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write samples of a split for a judge: a uniform one, and one that all the heads miss."""
    from decisiontool.report.pages import labels

    if as_json and output == "-":
        raise InputError("--json and the rows both want stdout. Add --output.")
    result = open_workspace(ctx, folder, log).export_label_audit(
        output, heads or (), split=split, uniform=uniform, shared_errors=shared_errors, seed=seed
    )
    if as_json:
        print_result(result, [], as_json)
    elif output != "-":
        print_message(labels.format_audit_export(result))
        print_message(
            shlex.join(["decisiontool", "data", "audit", "read", output]), "Next: ", "dim"
        )


@audit.command()
def read(
    ctx: typer.Context,
    paths: Annotated[list[str], typer.Argument(metavar="FILE...", help="One for each judge.")],
    encoding: EncodingFlag = None,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Read verdicts back, and give the accuracy that wrong labels leave within reach."""
    from decisiontool.report.pages import labels

    workspace = open_workspace(ctx, folder)
    results = [workspace.read_label_audit(path, encoding=encoding) for path in paths]
    print_result({"audits": results}, labels.describe_label_audits(results), as_json)
