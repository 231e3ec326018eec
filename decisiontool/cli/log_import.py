"""The `log` commands that take a user's own interactions and outcomes."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EncodingFlag,
    JsonFlag,
    LogFlag,
    MapFlag,
    OptionsFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    parse_pairs,
    reject_conflicts,
    suggest_next,
)
from decisiontool.errors import InputError, format_count

app = typer.Typer()

FormatFlag = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="NAME",
        help="csv, tsv, xlsx, json, jsonl, parquet, vw or dsjson. Default: worked out.",
    ),
]
RightFlag = Annotated[
    str | None, typer.Option(metavar="a,b", help="Outcome values that mean right.")
]
WrongFlag = Annotated[str | None, typer.Option(metavar="a,b", help="Those that mean wrong.")]
PendingFlag = Annotated[
    str | None, typer.Option(metavar="a,b", help="Those that mean not known yet.")
]
PendingIfFlag = Annotated[
    str | None,
    typer.Option(metavar="COLUMN=a,b", help="Such rows are pending, whatever else they say."),
]
DateOrderFlag = Annotated[
    str | None, typer.Option(metavar="dmy|mdy", help="How to read a date like 01/02/2026.")
]
TimezoneFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="The zone of times that name none. Default: UTC.")
]
SkipInvalidFlag = Annotated[
    bool, typer.Option("--skip-invalid", help="Keep the good rows, and write the others to a file.")
]
RejectsFlag = Annotated[
    str | None, typer.Option(metavar="FILE", help="That file. Default: NAME.invalid.csv or .jsonl.")
]


def _about_the_file(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that both commands share, as the workflows take them."""

    def values(text: str | None) -> list[str]:
        return [] if text is None else text.split(",")

    conditions = parse_pairs("--pending-if", [given["pending_if"]] if given["pending_if"] else [])
    return {
        "format": given["file_format"],
        "columns": parse_column_map(given["columns"]),
        "pending_if": {column: values(text) for column, text in conditions.items()},
        "rejects_file": given["rejects"],
        **{name: values(given[name]) for name in ("right", "wrong", "pending")},
        **{name: given[name] for name in ("encoding", "date_order", "timezone", "skip_invalid")},
    }


def _left_out(problems: Sequence[str], invalid: int, rejects: str | None) -> None:
    if invalid:
        where = f", and kept in {rejects}" if rejects else ""
        print_message(
            f"Left out as invalid{where}: {format_count(invalid, 'row')}.",
            "Warning: ",
            "bold yellow",
            problems,
        )


@app.command("import")
def import_log(
    ctx: typer.Context,
    file: Annotated[str, typer.Argument(help="A file of interactions, or - for stdin.")],
    file_format: FormatFlag = None,
    columns: MapFlag = None,
    options: OptionsFlag = None,
    fields: Annotated[
        str | None,
        typer.Option(
            metavar="a,b",
            help="Columns that are structured inputs. NAME:number or NAME:category sets a type.",
        ),
    ] = None,
    right: RightFlag = None,
    wrong: WrongFlag = None,
    pending: PendingFlag = None,
    pending_if: PendingIfFlag = None,
    date_order: DateOrderFlag = None,
    timezone: TimezoneFlag = None,
    encoding: EncodingFlag = None,
    skip_invalid: SkipInvalidFlag = False,
    rejects: RejectsFlag = None,
    append: Annotated[
        bool, typer.Option("--append", help="Add rows even if the log already has them.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be imported, and stop.")
    ] = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Add interactions from a spreadsheet or a bandit system's export.

    Each row needs a state or fields, and the action that was taken. Rows that the log already has
    are not added again, but their outcomes are updated.
    """
    from decisiontool.report.pages import logs

    result = open_workspace(ctx, folder, log).import_log(
        file,
        options=options,
        fields=fields or (),
        append=append,
        dry_run=dry_run,
        **_about_the_file(ctx.params),
    )
    print_result(result, logs.describe_import(result), as_json)
    _left_out(result.problems, result.invalid, result.rejects)
    if not dry_run and (result.current or ctx.meta["log"]):
        suggest_next(ctx, "log", "stats")
    elif not dry_run:
        print_message("Commands go on using the current log, a simulated one, until you switch.")
        suggest_next(ctx, "log", "use", result.log)


@app.command()
def outcome(
    ctx: typer.Context,
    id: Annotated[str | None, typer.Argument(help="The interaction's id.")] = None,
    outcome: Annotated[str | None, typer.Argument(help="right or wrong.")] = None,
    correction: Annotated[
        str | None, typer.Option(metavar="OPTION", help="The right answer, if a person gave it.")
    ] = None,
    action: Annotated[
        str | None, typer.Option(metavar="OPTION", help="What was done, if not what was logged.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which question, if it had several.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which label of an independent question.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="WHEN", help="When it became known. Default: now.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="FILE", help="Many outcomes; - for stdin.")
    ] = None,
    file_format: FormatFlag = None,
    columns: MapFlag = None,
    right: RightFlag = None,
    wrong: WrongFlag = None,
    pending: PendingFlag = None,
    pending_if: PendingIfFlag = None,
    date_order: DateOrderFlag = None,
    timezone: TimezoneFlag = None,
    encoding: EncodingFlag = None,
    skip_invalid: SkipInvalidFlag = False,
    rejects: RejectsFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Record how interactions turned out.

    Outcomes may come late, twice, revised, or before their interaction. The latest one counts.
    """
    from decisiontool.report.pages import logs

    workspace, about = open_workspace(ctx, folder, log), _about_the_file(ctx.params)
    told = {
        name: ctx.params[name] for name in ("correction", "action", "question", "label", "time")
    }
    if source is not None:
        reject_conflicts(
            "--from", {"an id": id} | {f"--{name}": value for name, value in told.items()}
        )
        result = workspace.log_outcomes(source, **about)
    elif id is None:
        raise InputError("Give an id with right or wrong, or a file with --from.")
    else:
        reject_conflicts("An id", {"the flags that describe a --from file": any(about.values())})
        result = workspace.log_outcome(id, outcome, **told)
    print_result(result, logs.describe_new_outcomes(result), as_json)
    _left_out(result.problems, result.invalid, result.rejects)
