"""What is needed to tell, later, how a run was made."""

import getpass
import hashlib
import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("decisiontool", "torch", "transformers", "peft", "accelerate", "numpy", "duckdb")


def describe_environment(command: str | None) -> dict[str, Any]:
    """`command` defaults to this process's arguments."""
    commit, modified = _commit()
    return {
        "command": command or shlex.join(sys.argv),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: metadata.version(name) for name in _PACKAGES},
        "commit": commit,
        "modified": modified,
    }


def get_user() -> str:
    """The login name, for the record of who promoted what."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "unknown"


def _commit() -> tuple[str | None, bool | None]:
    """The commit of decisiontool's own code, never of a repository that it is installed inside."""
    root = Path(__file__).parent.parent
    if (root / ".git").exists() and (root / "profiles").is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            return _git(root, "rev-parse", "HEAD"), bool(_git(root, "status", "--porcelain"))
    origin = json.loads(metadata.distribution("decisiontool").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id"), None


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    return subprocess.check_output(
        command, text=True, stderr=subprocess.DEVNULL, timeout=10
    ).strip()


def hash_files(folder: Path, pattern: str = "**/*") -> str:
    """The SHA-256 of the lines `HASH  PATH` that sha256sum prints for the files, sorted by path."""
    paths = sorted(p.relative_to(folder).as_posix() for p in folder.glob(pattern) if p.is_file())
    digest = hashlib.sha256()
    for path in paths:
        with (folder / path).open("rb") as file:
            digest.update(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path}\n".encode())
    return digest.hexdigest()


def hash_rows(rows: Iterable[tuple[object, ...]]) -> str:
    """The SHA-256 of the rows as JSON Lines."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode() + b"\n")
    return digest.hexdigest()
