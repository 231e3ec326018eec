"""Reads media files that are labelled by their folders, as in `[SPLIT/]LABEL/FILE`.

The folders may be on disk or in one archive.
"""

import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from decisiontool.data import media_files
from decisiontool.data.datasets.locations import SINGLE_SPLIT, SPLIT_ALIASES
from decisiontool.data.formats import Row
from decisiontool.errors import InputError, shorten_error
from decisiontool_runtime import limits

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_MEDIUM_BY_SUFFIX = {s: medium for medium, group in media_files.SUFFIXES.items() for s in group}


def find_archive(path: Path) -> Path | None:
    """Return `path` if it is an archive, or else the only archive in that folder, or None."""
    candidates = path.iterdir() if path.is_dir() else [path]
    archives = [file for file in candidates if file.name.endswith(_ARCHIVE_SUFFIXES)]
    return archives[0] if len(archives) == 1 else None


def _is_labelled(name: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix.lower() in _MEDIUM_BY_SUFFIX and len(name.parts) > 1 and not hidden


def read_class_folders(path: Path, unpacked: Path | None) -> dict[str, list[Row]]:
    """Return a row for each labelled media file, by split.

    The result is empty if there are none.
    """
    paths: dict[PurePosixPath, Any] = {}
    for file in path.rglob("*") if path.is_dir() else ():
        if _is_labelled(name := PurePosixPath(file.relative_to(path).as_posix())):
            paths[name] = str(file.absolute())
    if not paths and (archive := find_archive(path)):
        paths = dict(_unpack(archive, unpacked))
    splits: defaultdict[str, list[Row]] = defaultdict(list)
    for name in sorted(paths):
        split = SPLIT_ALIASES.get(name.parent.parent.name.lower(), SINGLE_SPLIT)
        medium, rows = _MEDIUM_BY_SUFFIX[name.suffix.lower()], splits[split]
        values = {"id": str(name), "label": name.parent.name, "state": {medium: paths[name]}}
        rows.append(Row(len(rows) + 1, values))
    return splits


def _unpack(archive: Path, unpacked: Path | None) -> Iterator[tuple[PurePosixPath, Any]]:
    """Yield each labelled member's name and the path of its unpacked copy.

    Copies are named by their hashes, so a member's name can't make us write outside `unpacked`.
    """
    total = 0
    try:
        for member, opener in _iter_members(archive):
            if _is_labelled(name := PurePosixPath(member)) and (stream := opener()):
                data = stream.read(limits.MEDIA_BYTES + 1)
                if (total := total + len(data)) > limits.UNPACKED_BYTES:
                    raise ValueError(f"it holds over {limits.UNPACKED_BYTES >> 30} GiB. Unpack it")
                if len(data) > limits.MEDIA_BYTES:
                    raise ValueError(f"{name} is larger than {limits.MEDIA_BYTES >> 20} MiB")
                file = {"bytes": data, "path": member}
                yield name, media_files.extract_inline_file(file, unpacked)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{archive} can't be unpacked: {shorten_error(error)}.") from error


def _iter_members(archive: Path) -> Iterator[tuple[str, Callable[[], IO[bytes] | None]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((name, partial(zipped.open, name)) for name in zipped.namelist())
    else:
        with tarfile.open(archive) as tar:
            yield from ((m.name, partial(tar.extractfile, m)) for m in tar if m.isfile())
