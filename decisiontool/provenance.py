"""Records how a run was made: its environment, its user, and hashes of its inputs."""

import getpass
import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from decisiontool_runtime.hashing import hash_file

_PACKAGES = (
    "decisiontool",
    "onnxruntime",
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "numpy",
    "duckdb",
)


def describe_environment(command: str | None) -> dict[str, Any]:
    """Return the command, versions and commit. `command` defaults to this process's arguments."""
    commit, modified = _read_commit()
    return {
        "command": command or shlex.join(sys.argv),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: metadata.version(name) for name in _PACKAGES},
        "commit": commit,
        "modified": modified,
    }


def get_user() -> str:
    """Return the login name, which is recorded with each promotion."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "unknown"


def _read_commit() -> tuple[str | None, bool | None]:
    """Return decisiontool's own commit, and whether the checkout has uncommitted changes.

    If decisiontool is installed inside another project's repository, that repository is ignored.
    """
    root = Path(__file__).parent.parent
    if (root / ".git").exists() and (root / "profiles").is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            return _run_git(root, "rev-parse", "HEAD"), bool(
                _run_git(root, "status", "--porcelain")
            )
    origin = json.loads(metadata.distribution("decisiontool").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id"), None


def _run_git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    return subprocess.check_output(
        command, text=True, stderr=subprocess.DEVNULL, timeout=10
    ).strip()


def sync_file(path: Path) -> None:
    """Wait until the file is on disk, so that it survives a power cut."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def hash_files(folder: Path, pattern: str = "**/*") -> str:
    """Return the SHA-256 of sha256sum's `HASH  PATH` lines for the files, sorted by path."""
    paths = sorted(p.relative_to(folder).as_posix() for p in folder.glob(pattern) if p.is_file())
    digest = hashlib.sha256()
    for path in paths:
        digest.update(f"{hash_file(folder / path)}  {path}\n".encode())
    return digest.hexdigest()


def hash_rows(rows: Iterable[tuple[object, ...]]) -> str:
    """Return the SHA-256 of the rows written as JSON Lines."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode() + b"\n")
    return digest.hexdigest()
