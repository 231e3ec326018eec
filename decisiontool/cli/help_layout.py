"""Lays out `--help` with flags and commands under headings, the everyday ones first.

Typer shows headings only through Rich, which is too slow to import for `--help`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from typer.core import TyperCommand, TyperGroup

_FLAG_HEADINGS = (
    "Arguments",
    "Flags",
    "Rows",
    "Input file",
    "New version",
    "Language model",
    "Advanced",
    "Common",
)


def list_flags_by_heading(command: Any, ctx: Any) -> dict[str, list[tuple[str, str]]]:
    """Return each flag's usage and help text by heading, in the order that `--help` uses."""
    sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _FLAG_HEADINGS}
    headings = getattr(command.callback, "headings", {})  # The `command` decorator sets these.
    for parameter in command.get_params(ctx):
        if record := parameter.get_help_record(ctx):
            is_argument = parameter.param_type_name == "argument"
            heading = "Arguments" if is_argument else headings.get(parameter.name, "Common")
            sections[heading].append(record)
    return {heading: records for heading, records in sections.items() if records}


def _write_sections(formatter: Any, sections: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows)


class HeadedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, list_flags_by_heading(self, ctx))


class HeadedGroup(TyperGroup):
    headings: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Command names by heading. Any other command is listed last, under "Commands"."""

    def list_commands_by_heading(self) -> dict[str, Sequence[str]]:
        listed = {name for names in self.headings.values() for name in names}
        others = [name for name in self.commands if name not in listed]
        return {**self.headings, **({"Commands": others} if others else {})}

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in self.list_commands_by_heading().values() for name in names]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        sections = {
            heading: [(n.ljust(width), self.commands[n].get_short_help_str(200)) for n in names]
            for heading, names in self.list_commands_by_heading().items()
        }
        _write_sections(formatter, sections | list_flags_by_heading(self, ctx))
