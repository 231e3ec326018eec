"""The commands that look into results: `sweep` and `diagnose`."""

import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from decisiontool.cli.console import print_result
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    HeadArgument,
    JsonFlag,
    LogFlag,
    SampleFlag,
    SetFlag,
    WorkspaceFlag,
    open_workspace,
    parse_overrides,
    reject_conflicts,
    suggest_next,
)

app = typer.Typer()

_ADDRESS = re.compile(r"auto|local|\w+://.+|[^-].*:\d+|\d+(\.\d+){3}")


class _OptionalRayAddressCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no option whose value may be left out."""
        filled = [
            "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(after) else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


@app.command(cls=_OptionalRayAddressCommand)
def sweep(
    ctx: typer.Context,
    study: Annotated[
        str | None, typer.Argument(help="A bundled study, or a TOML file. Default: list them.")
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="In place of the study's profiles. Repeatable."),
    ] = None,
    seed: Annotated[
        list[int] | None, typer.Option(help="In place of the study's seeds. Repeatable.")
    ] = None,
    settings: SetFlag = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Default: the study's, with any --profile."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the gates and list the cells. Change nothing.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]",
            help="Spread the cells over a Ray cluster: HOST:PORT, ray://HOST:PORT or auto. "
            "With no address, start one on this machine.",
        ),
    ] = None,
    cpus_per_cell: Annotated[
        int | None, typer.Option(metavar="N", help="With --ray: the cores of each. Default: 1.")
    ] = None,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Train and evaluate a grid of runs, and print its tables.

    Finished cells are skipped, an interrupted one goes on, and one that fails stops no other. Data
    that fails `data check` stops the study, with exit code 3.
    """
    from decisiontool.report.pages import experiments

    workspace = open_workspace(ctx, folder)
    if study is None:
        flags = {"--profile": profile, "--seed": seed, "--set": settings, "--dry-run": dry_run}
        reject_conflicts("Listing the studies", flags | {"--name": name, "--ray": ray})
        summaries = workspace.list_studies()
        return print_result(
            {"studies": summaries}, experiments.describe_studies(summaries), as_json
        )
    result = workspace.sweep(
        study,
        profile=profile or (),
        seeds=seed or (),
        settings=parse_overrides(settings),
        name=name,
        dry_run=dry_run,
        ray=ray,
        cpus_per_cell=cpus_per_cell,
    )
    blocks = list(experiments.describe_sweep(result))
    ran = result.passed and not dry_run and result.failed < len(result.cells)
    if ran and not as_json:
        blocks[:0] = experiments.describe_study_reports(workspace.report_studies(result.study))
    print_result(result, blocks, as_json)
    if ran:
        suggest_next(ctx, "report", "--study", result.study)
    raise typer.Exit(int(result.failed > 0) if result.passed else EXIT_CHECK_FAILED)


@app.command()
def diagnose(
    ctx: typer.Context,
    head: HeadArgument = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: test.")] = None,
    sample: SampleFlag = None,
    threshold: Annotated[
        float, typer.Option(metavar="C", help="The confidence from which answers are kept.")
    ] = 0.95,
    flip_rate: Annotated[
        float | None, typer.Option(metavar="F", help="Default: the rate that was simulated.")
    ] = None,
    earlier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SPLIT", help="Measure forgetting on this split of the starting head's data."
        ),
    ] = None,
    rewards: Annotated[
        bool,
        typer.Option("--rewards", help="Simulate which way each reward moves the gold logit."),
    ] = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Look for memorising, forgetting, position bias and the marks of noise in a head.

    It uses stored evaluations, and makes those that are missing.
    """
    from decisiontool.report.pages import diagnosis

    result = open_workspace(ctx, folder, log).diagnose(
        head,
        split=split,
        sample=sample,
        threshold=threshold,
        flip_rate=flip_rate,
        earlier=earlier or (),
        rewards=rewards,
    )
    print_result(result, diagnosis.describe_diagnosis(result), as_json)
