"""Media that are labelled by their folders: `[SPLIT/]LABEL/FILE`, loose or in one archive."""

import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from decisiontool import limits
from decisiontool.data import media_files
from decisiontool.data.datasets.locations import SINGLE_SPLIT, SPLIT_ALIASES
from decisiontool.data.formats import Row
from decisiontool.errors import InputError, shorten_error

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_MEDIUM_OF = {suffix: medium for medium, own in media_files.SUFFIXES.items() for suffix in own}


def find_archive(path: Path) -> Path | None:
    """The path itself, or the only archive in that folder."""
    found = [p for p in (path.iterdir() if path.is_dir() else [path]) if p.name.endswith(_ARCHIVES)]
    return found[0] if len(found) == 1 else None


def _is_labelled(name: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix.lower() in _MEDIUM_OF and len(name.parts) > 1 and not hidden


def read_class_folders(path: Path, unpacked: Path | None) -> dict[str, list[Row]]:
    """By split. Empty if it holds no such files."""
    found: dict[PurePosixPath, Any] = {}
    for file in path.rglob("*") if path.is_dir() else ():
        if _is_labelled(name := PurePosixPath(file.relative_to(path).as_posix())):
            found[name] = str(file.absolute())
    if not found and (archive := find_archive(path)):
        found = dict(_unpacked(archive, unpacked))
    splits: defaultdict[str, list[Row]] = defaultdict(list)
    for name in sorted(found):
        split = SPLIT_ALIASES.get(name.parent.parent.name.lower(), SINGLE_SPLIT)
        medium, rows = _MEDIUM_OF[name.suffix.lower()], splits[split]
        values = {"id": str(name), "label": name.parent.name, "state": {medium: found[name]}}
        rows.append(Row(len(rows) + 1, values))
    return splits


def _unpacked(archive: Path, unpacked: Path | None) -> Iterator[tuple[PurePosixPath, Any]]:
    """Files are written under their hashes, so a member's own name never becomes a path."""
    total = 0
    try:
        for listed, opener in _members(archive):
            if _is_labelled(name := PurePosixPath(listed)) and (stream := opener()):
                data = stream.read(limits.MEDIA_BYTES + 1)
                if (total := total + len(data)) > limits.UNPACKED_BYTES:
                    raise ValueError(f"it holds over {limits.UNPACKED_BYTES >> 30} GiB. Unpack it")
                if len(data) > limits.MEDIA_BYTES:
                    raise ValueError(f"{name} is larger than {limits.MEDIA_BYTES >> 20} MiB")
                yield (
                    name,
                    media_files.extract_inline_file({"bytes": data, "path": listed}, unpacked),
                )
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{archive} can't be unpacked: {shorten_error(error)}.") from error


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], IO[bytes] | None]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((name, partial(zipped.open, name)) for name in zipped.namelist())
    else:
        with tarfile.open(archive) as tar:
            yield from ((m.name, partial(tar.extractfile, m)) for m in tar if m.isfile())
