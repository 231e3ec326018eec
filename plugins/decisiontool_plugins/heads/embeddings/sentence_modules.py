"""Pooling token states into one vector, with the modes and names of sentence-transformers.

What a model's sentence-transformers files say about turning a text into an embedding.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from decisiontool.errors import ModelError, shorten_error
from decisiontool.events import OnEvent
from decisiontool.learning import backbones
from decisiontool.learning.backbones import Backbone

Pooling: TypeAlias = Literal[
    "mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"
]
POOLING_MODES = get_args(Pooling)


def pool(mode: str, hidden: Tensor, lengths: Tensor, skipped: int) -> Tensor:
    """Pool [chunks, tokens, size], padded on the right, without the first `skipped` tokens."""
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    rows, last = torch.arange(len(hidden), device=hidden.device), lengths - 1
    first = last.clamp(max=skipped)
    if mode in ("cls", "lasttoken"):
        return hidden[rows, first if mode == "cls" else last]
    mask = ((positions >= first[:, None]) & (positions <= last[:, None]))[:, :, None]
    if mode == "max":
        return hidden.masked_fill(~mask, -torch.inf).amax(dim=1)
    weights = mask * (positions[:, None] + 1) if mode == "weightedmean" else mask
    total = weights.sum(dim=1)
    return (hidden * weights).sum(dim=1) / (total.sqrt() if "sqrt" in mode else total)


DEFAULT_WINDOW = 256

# These commits hold mean pooling and nothing else, so only their window is listed. A copy that
# release 0.1 downloaded has no subfolders, and this lets it go on working offline.
_MEAN_POOLED = {
    backbones.MINILM_REVISION: 256,
    backbones.MPNET_REVISION: 384,
    backbones.MULTILINGUAL_MINILM_REVISION: 128,
}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    f"{each.__module__}.{each.__name__}": each
    for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)
}
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class SentenceModules:
    """The defaults describe a model that has no such files."""

    pooling: str = "mean"
    """Several modes, whose results are concatenated, are joined by `+`."""
    include_prompt: bool = True
    layers: tuple[Callable[[Tensor], Tensor], ...] = ()
    """What follows pooling: Dense and Normalize modules and `truncate_dim`. None is trained."""
    prompt: str = ""
    max_seq_length: int = DEFAULT_WINDOW
    do_lower_case: bool = False


def read_modules(backbone: Backbone, on_event: OnEvent) -> SentenceModules | None:
    """Return None for a model without `modules.json`. Files that the cache lacks are downloaded."""
    if backbone.revision in _MEAN_POOLED:
        return SentenceModules(max_seq_length=_MEAN_POOLED[backbone.revision])
    if not backbones.has_file(backbone, "modules.json"):
        return None
    try:
        return _read(backbone, on_event)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        reason = f"the key {error} is missing" if type(error) is KeyError else shorten_error(error)
        raise ModelError(
            f"Can't follow the sentence-transformers files of {backbone.name}: {reason}. Choose "
            "another model, or set head.sentence_transformers = false to use its bare transformer."
        ) from error


def _read(backbone: Backbone, on_event: OnEvent) -> SentenceModules:
    root, modules = backbone.folder, []
    for module in _json(root / "modules.json"):
        library, *_, kind = module["type"].split(".")
        known = kind in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
        if library != "sentence_transformers" or not known:
            raise ValueError(f"the module {module['type']} isn't supported")
        if Path(module["path"]).name != module["path"] or module["path"] == "..":
            raise ValueError(f"the module path {module['path']!r} isn't a subfolder of the model")
        modules.append((kind, module["path"]))
    transformer, (second, pooling_path), *after = modules
    if transformer != ("Transformer", "") or second != "Pooling":
        raise ValueError("its first modules must be a Transformer in the top folder, and Pooling")
    needed = [f"{path}/config.json" for kind, path in modules if kind in ("Pooling", "Dense")]
    needed += [f"{path}/{_WEIGHTS}" for kind, path in modules if kind == "Dense"]
    backbones.fetch_files(backbone, needed, on_event)
    # Offline, the Hub's client returns an incomplete copy as it is.
    if not backbone.is_local and not (root / needed[0]).exists():
        raise backbones.DownloadError(f"Can't download {needed[0]} of the model {backbone.name}.")

    after = [(kind, path) for kind, path in after if kind != "Dropout"]
    if after and after[-1][0] == "Normalize":
        after.pop()  # Every embedding is normalised anyway, once its chunks are averaged.
    encoder = _json(root / "sentence_bert_config.json", optional=True)
    if encoder.get("transformer_task", "feature-extraction") != "feature-extraction":
        raise ValueError(f"the transformer task {encoder['transformer_task']} isn't supported")
    if "message" in encoder.get("modality_config", {}):
        raise ValueError("it reads texts through a chat template, which isn't supported")
    about = _json(root / "config_sentence_transformers.json", optional=True)
    layers = [
        partial(normalize, dim=-1) if kind == "Normalize" else _dense(root / path)
        for kind, path in after
    ]
    if kept := int(about.get("truncate_dim") or 0):
        layers.append(lambda x: x[:, :kept])
    pooled, positions = _json(root / pooling_path / "config.json"), "max_position_embeddings"
    window = encoder.get("max_seq_length") or backbone.config.get(positions) or DEFAULT_WINDOW
    return SentenceModules(
        pooling=_pooling_modes(pooled),
        include_prompt=bool(pooled.get("include_prompt", True)),
        layers=tuple(layers),
        prompt=_prompt(about),
        max_seq_length=int(window),
        do_lower_case=bool(encoder.get("do_lower_case")),
    )


def _json(path: Path, *, optional: bool = False) -> Any:
    return {} if optional and not path.exists() else json.loads(path.read_bytes())


def _pooling_modes(config: dict[str, Any]) -> str:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = [given] if isinstance(given, str) else given
    if unknown := set(modes) - set(POOLING_MODES):
        raise ValueError(f"the pooling mode {min(unknown)} isn't supported")
    return "+".join(modes)


def _prompt(config: dict[str, Any]) -> str:
    """The default prompt, or else the one for classification, or else the one for queries."""
    prompts = config.get("prompts") or {}
    if (name := config.get("default_prompt_name")) is not None:
        return str(prompts[name] or "")
    by_name = {name.lower(): text for name, text in prompts.items()}
    return str(by_name.get("classification") or by_name.get("query") or "")


def _dense(folder: Path) -> Callable[[Tensor], Tensor]:
    config = _json(folder / "config.json")
    name = config.get("activation_function", "torch.nn.modules.activation.Tanh")
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name} of {folder.name} isn't supported")
    ends = {config.get(key) for key in ("module_input_name", "module_output_name")}
    if not ends <= {None, "sentence_embedding"}:
        raise ValueError(f"{folder.name} works on something other than the sentence embedding")
    if not (folder / _WEIGHTS).exists():
        raise ValueError(f"{folder.name} has no {_WEIGHTS}, and pickled weights are never loaded")
    weights = {key: each.float() for key, each in load_file(folder / _WEIGHTS).items()}
    weight, activation = weights["linear.weight"], _ACTIVATIONS[name]()
    bias = weights["linear.bias"] if config.get("bias", True) else torch.zeros(len(weight))
    residual = None
    if config.get("use_residual"):
        square = weight.shape[0] == weight.shape[1]
        residual = torch.eye(len(weight)) if square else weights["residual.weight"]

    def apply(x: Tensor) -> Tensor:
        out: Tensor = activation(linear(x, weight.to(x.device), bias.to(x.device)))
        return out if residual is None else out + linear(x, residual.to(x.device))

    return apply
