"""Lists the interface that programs rely on: flags, method keywords and the keys of results.

`interface_0_1.txt` is this script's output for release 0.1.
"""

import ast
import dataclasses
import inspect
import sys
import typing
from functools import cache

import typer

from decisiontool import Workspace
from decisiontool.cli.main import app


def list_interface():
    """Returns one line for each command and its flags, and for each keyword and result key."""
    lines = list(list_flags(typer.main.get_command(app), "decisiontool"))
    for name in dir(Workspace):
        if name.startswith("_") or hasattr(
            Workspace.__mro__[-2], name
        ):  # The base class is internal.
            continue
        method = inspect.unwrap(getattr(Workspace, name))
        for parameter in list(inspect.signature(method).parameters)[1:]:
            lines.append(f"{name}({parameter}=)")
        result = typing.get_type_hints(method, load_names(method.__module__))["return"]
        lines += sorted(set(list_keys(result, name)))
    return lines


def list_flags(command, path):
    yield path
    for parameter in command.params:
        for flag in parameter.opts + parameter.secondary_opts:
            if flag.startswith("-"):
                yield f"{path} {flag}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_flags(subcommand, f"{path} {name}")


def list_keys(annotation, path, parents=()):
    if annotation in parents:  # Some results hold another of their own type.
        return
    if not dataclasses.is_dataclass(annotation):
        for argument in typing.get_args(annotation):
            yield from list_keys(argument, path, parents)
        return
    names = {}
    for base in reversed(annotation.__mro__):
        names |= load_names(base.__module__)
    types = typing.get_type_hints(annotation, names)
    for field in dataclasses.fields(annotation):
        yield f"{path}.{field.name}"
        yield from list_keys(types[field.name], f"{path}.{field.name}", (*parents, annotation))


@cache
def load_names(module_name):
    """Returns a module's names, including those that it imports only for type checking."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    if module_name.startswith("decisiontool"):
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                exec(ast.unparse(node.body), names)
    return names


if __name__ == "__main__":
    print("\n".join(list_interface()))
