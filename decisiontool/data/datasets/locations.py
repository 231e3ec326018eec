"""Where a data set's rows are: in a file, in a folder, or on the Hub."""

import csv
import gzip
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from decisiontool import registry
from decisiontool.data import files, media_files
from decisiontool.data.formats import Row
from decisiontool.data.recipe import Recipe
from decisiontool.errors import (
    DecisionToolError,
    InputError,
    build_unknown_error,
    join_names,
    shorten_error,
)
from decisiontool.events import Note, OnEvent
from decisiontool.hub import silence_hub

DATA_VARIABLE = "DECISIONTOOL_DATA"
SINGLE_SPLIT = "all"
"""The only split of a data set that is one file."""

VALIDATION, CALIBRATION = "validation", "calibration"
SPLIT_ALIASES = {"train": "train", "test": "test", CALIBRATION: CALIBRATION} | dict.fromkeys(
    (VALIDATION, "validation_matched", "development", "dev", "valid", "val"), VALIDATION
)

_ROWS_AT_ONCE = 256


class DatasetUnavailableError(DecisionToolError):
    """A known data set is neither on this machine nor reachable."""


def normalise_split(name: str) -> str:
    return SPLIT_ALIASES.get(name.lower(), name)


def find_in_data_folder(name: str) -> Path | None:
    root = os.environ.get(DATA_VARIABLE)
    path = Path(root).expanduser() / name if root and name else None
    return path if path and path.is_dir() else None


def find_source_folder(name: str, recipe: Recipe) -> Path | None:
    if recipe.folder is not None:
        return Path(recipe.folder)
    return find_in_data_folder(name) or find_in_data_folder(recipe.local_name or "")


def find_local_path(name: str, recipe: Recipe, known: bool) -> Path | None:
    """Where the data set is on this machine, or None if the Hub should be asked."""
    path = Path(name).expanduser()
    if (
        not known
        and name
        and (name == files.STDIO_PATH or Path(files.split_sheet_name(path)[0]).exists())
    ):
        return path
    if (found := find_source_folder(name, recipe)) is not None:
        if not found.exists():
            raise InputError(f"The recipe of {name} names the folder {found}, which isn't there.")
        return found
    if known and recipe.hub is None:
        where = f" Get it from {recipe.url}." * bool(recipe.url)
        raise DatasetUnavailableError(
            f"{name} isn't on the Hugging Face Hub.{where} Set {DATA_VARIABLE} to a folder that "
            f"holds its files in {name}/."
        )
    is_file_name = files.find_format(name) is not None or name.endswith(".toml")
    if known or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file_name):
        return None
    if is_file_name or os.sep in name:
        raise InputError(f"There is no file or folder {name}.")
    advice = "A file, a folder with train.* and test.*, a recipe or a Hub id works too."
    raise build_unknown_error("data set", name, registry.list_names("source"), advice)


def verify_hashes(folder: Path, expected: dict[str, str], advice: str) -> None:
    for name, digest in expected.items():
        if not (folder / name).is_file():
            raise InputError(f"{folder / name} is missing. {advice}")
        if (found := media_files.hash_file(folder / name)) != digest.lower():
            raise InputError(f"{folder / name} has the SHA-256 {found}, not {digest}. {advice}")


def find_split_files(folder: Path, recipe: Recipe, strict: bool) -> list[tuple[str, Path]]:
    """Those that the recipe names, or else those that are called after a split.

    Unless `strict`, a pattern may match nothing: people fetch only part of a public set.
    """
    named = []
    for name, pattern in recipe.files.items():
        own = Path(pattern).expanduser()
        root = Path(own.anchor) if own.anchor else folder
        matches = sorted(root.glob(str(own.relative_to(own.anchor)))) if own.name else []
        if strict and not matches:
            raise InputError(f"No file in {folder} matches {pattern!r}, the recipe's {name} files.")
        named += [(normalise_split(name), path) for path in matches]
    if named:
        return named
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        split = SPLIT_ALIASES.get(files.strip_suffixes(path).lower())
        if split is not None and files.find_format(path) is not None:
            if split in found:
                raise InputError(
                    f"{folder} has two files for the {split} split, {found[split].name} and "
                    f"{path.name}. Move one away."
                )
            found[split] = path
    return list(found.items())


def read_unquoted_tsv(path: Path) -> Iterator[Row]:
    """Of a TSV file in which a quotation mark is just a character."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            header = next(lines, [])
            for number, line in enumerate(lines, 2):
                uneven = f"it has {len(line)} columns" if len(line) != len(header) else None
                if line:
                    yield Row(number, dict(zip(header, line, strict=False)), uneven)
    except (UnicodeDecodeError, csv.Error, OSError, EOFError) as error:
        raise InputError(f"{path} can't be read as UTF-8 TSV: {shorten_error(error)}.") from error


def load_from_hub(
    name: str, recipe: Recipe, on_event: OnEvent, wanted: Collection[str] | None
) -> Iterator[tuple[str, Iterator[Row]]]:
    import datasets

    hub_id = recipe.hub or name
    given = recipe.model_dump(include={"revision", "data_dir"}, exclude_none=True)
    try:
        with silence_hub():
            loaded = datasets.load_dataset(hub_id, recipe.config, **given)
    except Exception as error:
        failure = (
            f"Can't load the data set {hub_id} from the Hugging Face Hub: {shorten_error(error)}."
        )
        if recipe.hub is None:
            raise InputError(
                f"{failure} Known: {join_names(registry.list_names('source'))}."
            ) from error
        advice = f"Set {DATA_VARIABLE} to a folder that holds {name}/train.* and {name}/test.*."
        raise DatasetUnavailableError(f"{failure} {advice}") from error
    on_event(Note(f"Using {hub_id} from the Hugging Face Hub."))
    for split, table in loaded.items():
        if wanted is None or normalise_split(split) in wanted:
            yield normalise_split(split), _named_classes(table)


def _named_classes(table: Any) -> Iterator[Row]:
    """Through Arrow, so that media stay as bytes, and few are in memory at once."""
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in table.features.items()
        if hasattr(feature, "int2str")
    }
    batches = table.with_format("arrow").iter(_ROWS_AT_ONCE)
    for number, values in enumerate((row for each in batches for row in each.to_pylist()), 1):
        named = {column: names.get(values[column]) for column, names in classes.items()}
        # Many sets hide their test labels, as -1, and some mark a row with no agreed label so.
        if not named or any(name is not None for name in named.values()):
            yield Row(number, values | named)
