"""The research commands that look into results: `sweep` and `diagnose`."""

import re
from typing import Annotated, Any

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command
from decisiontool.cli.flags import Text, Texts, argument, flag
from decisiontool.cli.help_layout import HeadedCommand
from decisiontool.report import pages

app = typer.Typer()

_RAY_ADDRESS = re.compile(r"auto|local|\w+://.+|[^-].*:\d+|\d+(\.\d+){3}")


class _OptionalRayAddressCommand(HeadedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read a bare --ray as --ray=local, because Typer has no flag with an optional value."""
        filled = [
            "--ray=local" if word == "--ray" and not _RAY_ADDRESS.fullmatch(next_word) else word
            for word, next_word in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, filled)


@command(app, log_flag=None, cls=_OptionalRayAddressCommand)
def sweep(
    cli: Invocation,
    settings: flags.SettingOverrides,
    study: Annotated[
        Text, argument("A bundled study or a TOML file. Default: list the bundled studies.")
    ] = None,
    profile: Annotated[
        Texts, flag("Replace the study's profiles. May be repeated.", "NAME|FILE")
    ] = None,
    seed: Annotated[list[int] | None, flag("Replace the study's seeds. May be repeated.")] = None,
    name: Annotated[
        Text,
        flag("Name the results. Default: the study's name, with any --profile.", "--name", "NAME"),
    ] = None,
    dry_run: Annotated[
        bool, flag("Check the data and list the cells, but change nothing.", "--dry-run")
    ] = False,
    *,
    ray: Annotated[
        Text,
        flag(
            "Spread the cells over a Ray cluster: HOST:PORT, ray://HOST:PORT or auto. With no "
            "address, start a cluster on this machine.",
            "[ADDRESS]",
        ),
    ] = None,
    cpus_per_cell: Annotated[
        int | None, flag("With --ray, give each cell N cores. Default: 1.", "N")
    ] = None,
) -> None:
    """Train and evaluate a grid of runs, and print its tables.

    Finished cells are skipped, an interrupted cell is resumed, and a failed cell doesn't stop the
    others. If the data fails `data check`, the study stops with exit code 3.
    """
    if study is None:
        others = {"--profile": profile, "--seed": seed, "--set": settings, "--dry-run": dry_run}
        flags.reject_conflicts("Listing the studies", others | {"--name": name, "--ray": ray})
        summaries = cli.workspace.list_studies()
        return cli.show({"studies": summaries}, pages.experiments.describe_studies(summaries))
    result = cli.workspace.sweep(
        study,
        profile=profile or (),
        seeds=seed or (),
        settings=settings,
        name=name,
        dry_run=dry_run,
        ray=ray,
        cpus_per_cell=cpus_per_cell,
    )
    page = list(pages.experiments.describe_sweep(result))
    has_results = result.passed and not dry_run and result.failed < len(result.cells)
    if has_results and not cli.as_json:
        reports = cli.workspace.report_studies(result.study)
        page = [*pages.experiments.describe_study_reports(reports), *page]
    cli.show(result, page, result.passed)
    if has_results:
        cli.suggest("report", "--study", result.study)
    raise typer.Exit(1 if result.failed else 0)


@command(app)
def diagnose(
    cli: Invocation,
    head: flags.HeadArgument = None,
    split: flags.TestSplitFlag = None,
    sample: flags.SampleFlag = None,
    threshold: Annotated[float, flag("Keep the answers at this confidence or above.", "C")] = 0.95,
    flip_rate: Annotated[
        float | None, flag("Assume this flip rate. Default: the simulated rate.", "F")
    ] = None,
    earlier: Annotated[
        Texts, flag("Measure forgetting on this split of the starting head's data.", "SPLIT")
    ] = None,
    rewards: Annotated[
        bool, flag("Simulate which way each reward moves the gold logit.", "--rewards")
    ] = False,
) -> None:
    """Check a head for memorising, forgetting, position bias and label noise.

    The command uses stored evaluations, and runs any that are missing.
    """
    result = cli.workspace.diagnose(
        head,
        split=split,
        sample=sample,
        threshold=threshold,
        flip_rate=flip_rate,
        earlier=earlier or (),
        rewards=rewards,
    )
    cli.show(result, pages.diagnosis.describe_diagnosis(result))
