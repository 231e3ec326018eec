"""Finding and loading pretrained models, by Hub name or from a folder."""

import gc
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.errors import ModelError, first_line
from decisiontool.events import Note, OnEvent
from decisiontool.hub import quiet_hub
from decisiontool.learning import revisions
from decisiontool.provenance import sha256_of_files, sha256_of_rows

# No pickles, and none of the ONNX or other copies that a repository keeps in subfolders.
_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model"]
_VOCABULARIES = ["tokenizer.json", "vocab.*", "*.model"]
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
    """Files that this machine lacks can't be fetched from the Hub."""


@dataclass(frozen=True)
class Backbone:
    name: str
    revision: str
    """The Hub commit, or a hash of a local folder's files."""
    folder: Path

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def config(self) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads((self.folder / "config.json").read_text(encoding="utf-8")))

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ModelError(
                f"Can't load the model {self.name} from {self.folder}: {first_line(error)}. "
                "It needs a config, a tokenizer and safetensors weights."
            ) from error

    def tokenizer(self) -> Any:
        tokenizer = self.processor("AutoTokenizer")
        # Without its files, transformers builds a tokenizer that reads every word as unknown.
        files = list(tokenizer.vocab_files_names.values())
        has_files = any(any(self.folder.glob(name)) for name in [*files, *_VOCABULARIES])
        if files and not (has_files and len(tokenizer) > len(tokenizer.added_tokens_decoder)):
            raise ModelError(
                f"The tokenizer of {self.name} has no vocabulary. Restore its files, such as "
                f"tokenizer.json, in {self.folder}."
            )
        return tokenizer

    def processor(self, auto_class: str) -> Any:
        import transformers

        with self.loading(), _quiet():
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(self.folder, trust_remote_code=False)

    def classifier(self, classes: int) -> tuple[Any, list[str]]:
        """The model with a classifier on top, and the weights that had to be made up for it."""
        from transformers.utils import logging as library

        level = library.get_verbosity()
        library.set_verbosity_error()  # It would warn of those weights.
        try:
            model, loaded = self.model(
                "AutoModelForSequenceClassification", num_labels=classes, output_loading_info=True
            )
        finally:
            library.set_verbosity(level)
        return model, [
            name for name, _ in model.named_parameters() if name in loaded["missing_keys"]
        ]

    def model(self, auto_class: str = "AutoModel", **given: Any) -> Any:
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
            gc.collect()  # A model that is done with may still hold the memory that this one needs.
        with self.loading(), _quiet():
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(
                self.folder, use_safetensors=True, dtype=torch.float32, **_NO_HUB_CODE | given
            )


def find(name: str, revision: str | None, on_event: OnEvent) -> Backbone:
    """A copy on this machine is used as it is, so that nothing needs the network twice."""
    if (found := _at_hand(name, revision)) is not None:
        return found
    on_event(Note(f"Fetching the model {name}."))
    folder = _download(name, revision or revisions.TESTED.get(name), _WANTED, ["*/*"])
    return Backbone(name, folder.name, folder)


def pin(name: str, revision: str | None) -> tuple[str, str]:
    """The name and exact revision that `find` would give, without downloading any weights."""
    if (found := _at_hand(name, revision)) is not None:
        return found.name, found.revision
    revision = revision or revisions.TESTED.get(name)
    if revision is not None and re.fullmatch("[0-9a-f]{40}", revision):
        return name, revision
    return name, _download(name, revision, ["config.json"]).name


def has_file(backbone: Backbone, name: str) -> bool:
    """Whether the model has this top-level config, which another program may not have cached."""
    if not backbone.is_local and not (backbone.folder / name).is_file():
        # The Hub's client keeps each commit's list of files, so it asks the Hub only once.
        _download(backbone.name, backbone.revision, ["*.json"], ["*/*"])
    return (backbone.folder / name).is_file()


def fetch_files(backbone: Backbone, names: list[str], on_event: OnEvent) -> None:
    """If a Hub model's copy lacks one of these files, download them and its top-level configs."""
    if not backbone.is_local and not all((backbone.folder / name).is_file() for name in names):
        on_event(Note(f"Fetching the sentence-transformers files of {backbone.name}."))
        # The configs come first, so that a copy which has the named files is complete.
        _download(backbone.name, backbone.revision, ["*.json"], ["*/*"])
        _download(backbone.name, backbone.revision, names)


def _at_hand(name: str, revision: str | None) -> Backbone | None:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Backbone(str(folder.resolve()), _folder_revision(folder, revision), folder)
    if folder.is_absolute() or name.startswith("."):
        raise ModelError(f"There is no model folder {folder}. Check head.backbone in the profile.")
    cached = _cached(name, revision or revisions.TESTED.get(name)) or _cached(name, revision)
    return None if cached is None else Backbone(name, cached.name, cached)


def _folder_revision(folder: Path, pinned: str | None) -> str:
    """Hash a model's visible files, and the subfolders of its sentence-transformers modules."""
    found = top = sha256_of_files(folder, "[!.]*")
    with suppress(OSError, ValueError, LookupError, TypeError):
        paths = [module["path"] for module in json.loads((folder / "modules.json").read_bytes())]
        subfolders = sorted(each for each in folder.iterdir() if each.name in paths)
        hashes = [(each.name, sha256_of_files(each, "[!.]*")) for each in subfolders]
        found = sha256_of_rows([("", top), *hashes])
    # Release 0.1 pinned the top folder's files alone, and counted hidden ones.
    if pinned not in (None, found, top) and pinned != sha256_of_files(folder, "*"):
        raise ModelError(
            f"The model in {folder} has changed since this head was made. "
            "Restore its files, or train again."
        )
    return pinned or found


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent

    def has(*patterns: str) -> bool:
        return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))

    # An interrupted download leaves some of the files.
    reads = (has("tokenizer*.json") and has(*_VOCABULARIES)) or has("preprocessor_config.json")
    whole = reads and has("*.safetensors") and not has("model.safetensors.index.json")
    return folder if whole else None


def _download(
    name: str, revision: str | None, wanted: list[str], unwanted: list[str] | None = None
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with quiet_hub():
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
                )
            )
    except Exception as error:
        raise DownloadError(
            f"Can't download the model {name}: {first_line(error)}. Check the name and the "
            "network, or set head.backbone in a profile to a folder that holds the model."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers draws bars even when there is no terminal."""
    from transformers.utils import logging as library

    shown = library.is_progress_bar_enabled()
    library.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            library.enable_progress_bar()
