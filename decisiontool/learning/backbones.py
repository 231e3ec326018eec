"""Finds, pins and loads pretrained models, by Hub name or from a local folder."""

import gc
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.errors import ModelError, shorten_error
from decisiontool.events import Note, OnEvent
from decisiontool.hub import silence_hub
from decisiontool.provenance import hash_files, hash_rows

# These are the Hub commits of the models that the bundled profiles name. They aren't in the
# profiles, because a profile that extends one and changes `backbone` would inherit the commit of
# another model.
MINILM_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MPNET_REVISION = "e8c3b32edf5434bc2275fc9bab85f82640a19130"
MULTILINGUAL_MINILM_REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"

TESTED_REVISIONS = {
    "sentence-transformers/all-MiniLM-L6-v2": MINILM_REVISION,
    "sentence-transformers/all-mpnet-base-v2": MPNET_REVISION,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": MULTILINGUAL_MINILM_REVISION,
    "cross-encoder/nli-MiniLM2-L6-H768": "b95119ce93d3e065de6214e38cd4a97b0f2f2c6d",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
}


# Pickles are never downloaded. Nor are subfolders, which hold ONNX and other copies of the model.
_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model"]
_VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model"]
_COMMIT = re.compile("[0-9a-f]{40}")
_LARGE_BYTES = 200 << 20

# A config.json may name an attention or experts kernel on the Hub. None overrides it.
_NO_HUB_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
# On CUDA, transformers downloads a kernel for these architectures whatever it is told.
_ALWAYS_FETCH_KERNELS = ("mra", "rwkv", "yoso")


class DownloadError(ModelError):
    """Model files that aren't on this machine can't be downloaded from the Hub."""


@dataclass(frozen=True)
class Backbone:
    """A pretrained model whose files are in `folder`. Loading never runs the model's own code."""

    name: str
    revision: str
    """The Hub commit, or a hash of a local folder's files."""
    folder: Path

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def config(self) -> dict[str, Any]:
        with self.report_load_errors():
            return dict(json.loads((self.folder / "config.json").read_text(encoding="utf-8")))

    @contextmanager
    def report_load_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ModelError(
                f"Can't load the model {self.name} from {self.folder}: {shorten_error(error)}. "
                "It needs a config, a tokenizer and safetensors weights."
            ) from error

    def load_tokenizer(self) -> Any:
        tokenizer = self.load_processor("AutoTokenizer")
        # Without its files, transformers builds a tokenizer that reads every word as unknown.
        files = list(tokenizer.vocab_files_names.values())
        has_files = any(any(self.folder.glob(name)) for name in [*files, *_VOCABULARIES])
        if files and not (has_files and len(tokenizer) > len(tokenizer.added_tokens_decoder)):
            raise ModelError(
                f"The tokenizer of {self.name} has no vocabulary. Restore its files, such as "
                f"tokenizer.json, in {self.folder}."
            )
        return tokenizer

    def load_processor(self, auto_class: str) -> Any:
        import transformers

        with self.report_load_errors(), _hide_progress_bars():
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(self.folder, trust_remote_code=False)

    def load_classifier(self, classes: int) -> tuple[Any, list[str]]:
        """Return the model with a classifier on top, and the names of newly initialised weights."""
        from transformers.utils import logging

        level = logging.get_verbosity()
        logging.set_verbosity_error()  # transformers would warn about the new weights.
        try:
            model, loaded = self.load_model(
                "AutoModelForSequenceClassification", num_labels=classes, output_loading_info=True
            )
        finally:
            logging.set_verbosity(level)
        missing = loaded["missing_keys"]
        return model, [name for name, _ in model.named_parameters() if name in missing]

    def load_model(self, auto_class: str = "AutoModel", **options: Any) -> Any:
        import torch
        import transformers

        # Some layers fetch a kernel as they run, and only this variable stops them.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
        if self.config.get("model_type") in _ALWAYS_FETCH_KERNELS and torch.cuda.is_available():
            raise ModelError(
                f"On a GPU, {self.name} would download and run code from the Hub. Choose another "
                "model, or hide the GPU with CUDA_VISIBLE_DEVICES."
            )
        if sum(path.stat().st_size for path in self.folder.glob("*.safetensors")) > _LARGE_BYTES:
            gc.collect()  # A discarded model may still hold memory that this one needs.
        with self.report_load_errors(), _hide_progress_bars():
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(
                self.folder, use_safetensors=True, dtype=torch.float32, **_NO_HUB_CODE | options
            )


def find_backbone(name: str, revision: str | None, on_event: OnEvent) -> Backbone:
    """Return the model, downloading it only if this machine has no copy."""
    if (backbone := _find_on_disk(name, revision)) is not None:
        return backbone
    on_event(Note(f"Fetching the model {name}."))
    folder = _download(name, revision or TESTED_REVISIONS.get(name), _DOWNLOAD_PATTERNS, ["*/*"])
    return Backbone(name, folder.name, folder)


def pin_revision(name: str, revision: str | None) -> tuple[str, str]:
    """Return the name and revision that `find_backbone` would give, without downloading weights."""
    if (backbone := _find_on_disk(name, revision)) is not None:
        return backbone.name, backbone.revision
    revision = revision or TESTED_REVISIONS.get(name)
    if revision is not None and _COMMIT.fullmatch(revision):
        return name, revision
    return name, _download(name, revision, ["config.json"]).name


def has_file(backbone: Backbone, name: str) -> bool:
    """Return whether the model has this top-level JSON file, downloading the file if needed.

    Another program may have cached the model without it.
    """
    if not backbone.is_local and not (backbone.folder / name).is_file():
        # The Hub client caches each commit's file list, so this makes at most one request.
        _download(backbone.name, backbone.revision, ["*.json"], ["*/*"])
    return (backbone.folder / name).is_file()


def fetch_files(backbone: Backbone, names: list[str], on_event: OnEvent) -> None:
    """If a Hub model's copy lacks one of these files, download them and its top-level configs."""
    if not backbone.is_local and not all((backbone.folder / name).is_file() for name in names):
        on_event(Note(f"Fetching the sentence-transformers files of {backbone.name}."))
        # The configs come first, so that a copy which has the named files is complete.
        _download(backbone.name, backbone.revision, ["*.json"], ["*/*"])
        _download(backbone.name, backbone.revision, names)


def _find_on_disk(name: str, revision: str | None) -> Backbone | None:
    """Return the model from a local folder or the Hub cache, or None if it must be downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Backbone(str(folder.resolve()), _hash_folder(folder, revision), folder)
    if folder.is_absolute() or name.startswith("."):
        raise ModelError(f"There is no model folder {folder}. Check head.backbone in the profile.")
    cached = _find_in_cache(name, revision or TESTED_REVISIONS.get(name)) or _find_in_cache(
        name, revision
    )
    return None if cached is None else Backbone(name, cached.name, cached)


def _hash_folder(folder: Path, pinned: str | None) -> str:
    """Return a local model's revision, and raise ModelError if it doesn't match `pinned`.

    The hash covers the visible files, and the subfolders of sentence-transformers modules.
    """
    revision = top_hash = hash_files(folder, "[!.]*")
    with suppress(OSError, ValueError, LookupError, TypeError):
        modules = [module["path"] for module in json.loads((folder / "modules.json").read_bytes())]
        subfolders = sorted(path for path in folder.iterdir() if path.name in modules)
        hashes = [(path.name, hash_files(path, "[!.]*")) for path in subfolders]
        revision = hash_rows([("", top_hash), *hashes])
    # Release 0.1 pinned the top folder's files alone, and counted hidden ones.
    if pinned not in (None, revision, top_hash) and pinned != hash_files(folder, "*"):
        raise ModelError(
            f"The model in {folder} has changed since this head was made. "
            "Restore its files, or train again."
        )
    return pinned or revision


def _find_in_cache(name: str, revision: str | None) -> Path | None:
    """Return the model's folder in the Hub cache, or None if it may be incomplete."""
    if (folder := _find_snapshot(name, revision)) is None:
        return None

    def has(*patterns: str) -> bool:
        return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))

    # An interrupted download leaves some of the files.
    has_processor = (has("tokenizer*.json") and has(*_VOCABULARIES)) or has(
        "preprocessor_config.json"
    )
    is_complete = has_processor and has("*.safetensors") and not has("model.safetensors.index.json")
    return folder if is_complete else None


def _find_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    # The Hub's client takes a tenth of a second to import, and a commit's folder is documented.
    if revision is not None and _COMMIT.fullmatch(revision):
        folder = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", revision)
        return folder if (folder / "config.json").is_file() else None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _download(
    name: str, revision: str | None, include: list[str], exclude: list[str] | None = None
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with silence_hub():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=include, ignore_patterns=exclude
            )
        return Path(folder)
    except Exception as error:
        raise DownloadError(
            f"Can't download the model {name}: {shorten_error(error)}. Check the name and the "
            "network, or set head.backbone in a profile to a folder that holds the model."
        ) from error


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the progress bars of transformers, which draws them even without a terminal."""
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
