"""Media files: finding them, telling them apart by content, and keeping copies."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from decisiontool import limits
from decisiontool.data import files
from decisiontool.schema import media
from decisiontool.schema.records import Content

SUFFIXES = {
    "images": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"),
    "videos": (".mp4", ".mov", ".mkv", ".webm", ".avi"),
}


def resolve_media_path(file: Any, base: Path, kept: Path | None = None) -> Path:
    """A file that is there, and not too large. Raises ValueError."""
    if not isinstance(file, str) or not file:
        raise ValueError("a media file must be given by its path")
    if re.match(r"(\w[\w+.-]+://|data:)", file):
        raise ValueError(f"{file[:80]} is a link, and links are never opened")
    own = kept is not None and media.STORED_MEDIA_PATTERN.fullmatch(file)
    try:
        path = kept / file.partition(":")[2] if kept and own else base / Path(file).expanduser()
        size = path.stat().st_size if path.is_file() else None
    except (OSError, RuntimeError) as error:
        raise ValueError(f"the file {file[:200]} can't be opened ({error})"[:400]) from None
    if size is None:
        raise ValueError(f"the file {path} is missing")
    if size > limits.MEDIA_BYTES:
        raise ValueError(f"the file {path} is larger than {limits.MEDIA_BYTES >> 20} MiB")
    return path.absolute()


def hash_file(path: Path) -> str:
    about = path.stat()
    return _digest(path, about.st_size, about.st_mtime_ns)


@lru_cache(maxsize=1 << 17)
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify_file(file: Any) -> str:
    """The same for copies of a file, wherever they are. One that is gone has only its name."""
    if found := media.STORED_MEDIA_PATTERN.fullmatch(str(file)):
        return found[1]
    with suppress(ValueError, OSError):
        return hash_file(resolve_media_path(file, Path()))
    return str(file)


def extract_inline_file(file: Any, unpacked: Path | None) -> Any:
    """A Hub data set or an archive holds a file as bytes. Those are written to `unpacked`."""
    if not isinstance(file, Mapping):
        return file
    if unpacked is None or not isinstance(file.get("bytes"), bytes):
        return file.get("path")
    path = unpacked / (hashlib.sha256(file["bytes"]).hexdigest() + _suffix(file.get("path") or ""))
    if not path.exists():
        unpacked.mkdir(parents=True, exist_ok=True)
        with files.write_atomically(path) as stream:
            stream.write(file["bytes"])
    return str(path.absolute())


def resolve_state_paths(state: Content, base: Path, unpacked: Path | None = None) -> Content:
    """With absolute paths."""
    return media.map_media_files(
        state, lambda file: str(resolve_media_path(extract_inline_file(file, unpacked), base))
    )


def _suffix(path: str | Path) -> str:
    suffix = Path(path).suffix.lower()
    return suffix if re.fullmatch(r"\.\w{1,8}", suffix, re.ASCII) else ""


def make_copy_name(path: Path) -> str:
    """That of a copy."""
    return hash_file(path) + _suffix(path)


class MediaCopier:
    """Renames located files by their content, and then copies them into one folder."""

    def __init__(self, prefix: str = "media:") -> None:
        self._prefix = prefix
        self._paths: dict[str, Path] = {}

    def rename_files(self, state: Content) -> Content:
        return media.map_media_files(state, self._name)

    def _name(self, file: str) -> str:
        try:
            name = make_copy_name(Path(file))
        except OSError as error:
            raise ValueError(f"the file {file} can't be read ({error.strerror})") from None
        self._paths[name] = Path(file)
        return self._prefix + name

    def write(
        self, folder: Path, states: Iterable[str] | None = None, *, durably: bool = False
    ) -> None:
        """All of them, or those that these states, as JSON, name."""
        found = (
            media.STORED_MEDIA_PATTERN.findall(state)
            for state in (states if self._paths else ()) or ()
        )
        wanted = self._paths if states is None else {"".join(x) for own in found for x in own}
        for name, path in self._paths.items():
            if name in wanted and not (folder / name).exists():
                folder.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as source, files.write_atomically(folder / name) as copy:
                    shutil.copyfileobj(source, copy)
                    if durably:
                        copy.flush()
                        os.fsync(copy.fileno())


def expand_stored_paths(state: Content, kept: Path) -> Content:
    """With the path of each of a workspace's copies, for use outside it."""
    return media.map_media_files(
        state,
        lambda f: (
            str(kept / f.partition(":")[2]) if media.STORED_MEDIA_PATTERN.fullmatch(str(f)) else f
        ),
    )
