"""Defines `runtime.json`, which describes an exported folder."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from decisiontool_runtime.engine.chunking import ChunkSettings
from decisiontool_runtime.engine.graph import GraphPrecision
from decisiontool_runtime.errors import ModelError, shorten_error
from decisiontool_runtime.hashing import hash_file
from decisiontool_runtime.heads.encoder import Overlong
from decisiontool_runtime.routing.rules import Rules
from decisiontool_runtime.schema.stored_options import StoredOption

EXPORT_FORMAT_VERSION = 1
EXPORT_MANIFEST, HEAD_FOLDER = "runtime.json", "head"


class GraphEntry(BaseModel, frozen=True):
    folder: str
    precision: GraphPrecision


class TextEncoderEntry(BaseModel, frozen=True):
    graph: GraphEntry
    chunking: ChunkSettings


class EncoderEntry(BaseModel):
    type: Literal["encoder"] = "encoder"
    encoders: list[TextEncoderEntry]
    tuned: TextEncoderEntry | None
    """The encoder of states, with its LoRA adapter merged in."""
    overlong: Overlong
    label_cosine: float | None
    scale: float


class PairEntry(BaseModel):
    type: Literal["pair"] = "pair"
    graph: GraphEntry
    max_tokens: int
    overlong: Literal["truncate", "defer"]
    frozen: bool


class ExportManifest(BaseModel):
    format: int = EXPORT_FORMAT_VERSION
    head: str
    weights_sha256: str
    policy: int
    rules: dict[str, object]
    options: list[StoredOption]
    models: dict[str, EncoderEntry | PairEntry]
    """The models of each head that wraps no other, by its folder's path inside `head/`."""
    files: dict[str, str]
    """The SHA-256 of every file that answering needs, by path."""

    def parse_rules(self) -> Rules:
        return Rules.model_validate(self.rules)


def read_export_manifest(folder: Path) -> ExportManifest:
    """Return the manifest, having checked the files. Raise ModelError if anything is amiss."""
    try:
        text = (folder / EXPORT_MANIFEST).read_bytes()
        if (version := json.loads(text)["format"]) > EXPORT_FORMAT_VERSION:
            raise ModelError(f"{folder} has format {version}. Upgrade decisiontool-runtime.")
        manifest = ExportManifest.model_validate_json(text)
        manifest.parse_rules()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{folder} isn't a folder from `decisiontool runs export HEAD DIR --runtime`: "
            f"{shorten_error(error)}."
        ) from error
    for name, digest in manifest.files.items():
        try:
            fault = None if hash_file(folder / name) == digest else "has changed since the export"
        except OSError as error:
            fault = f"can't be read ({error.strerror})"
        if fault:
            raise ModelError(f"{folder / name} {fault}. Copy the folder again.")
    return manifest
