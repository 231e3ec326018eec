"""Reads a model's sentence-transformers files.

The files say how token states are pooled, which Dense layers follow, and which prompt to use.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from safetensors import SafetensorError, safe_open

from decisiontool.errors import ModelError, shorten_error
from decisiontool.events import OnEvent
from decisiontool.learning import backbones
from decisiontool.learning.backbones import Backbone

Pooling: TypeAlias = Literal[
    "mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"
]
POOLING_MODES = get_args(Pooling)


DEFAULT_WINDOW = 256

# These commits hold mean pooling and nothing else, so only their window is listed. A copy that
# release 0.1 downloaded has no subfolders, and this table keeps such a copy working offline.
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
_ACTIVATIONS = {"torch.nn.modules.linear.Identity": "Identity"} | {
    f"torch.nn.modules.activation.{name}": name
    for name in ("Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
}
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Dense:
    path: Path
    inputs: int
    outputs: int
    activation: str
    """The name of a class in `torch.nn`."""
    has_bias: bool
    has_residual: bool

    def get_output_size(self, inputs: int) -> int:
        return self.outputs


@dataclass(frozen=True)
class Normalize:
    def get_output_size(self, inputs: int) -> int:
        return inputs


@dataclass(frozen=True)
class Truncate:
    size: int

    def get_output_size(self, inputs: int) -> int:
        return min(inputs, self.size)


Layer: TypeAlias = Dense | Normalize | Truncate


@dataclass(frozen=True)
class SentenceModules:
    """What a model's files say. The defaults describe a model that has no such files."""

    pooling: str = "mean"
    """The pooling mode, or several joined by `+`, whose results are concatenated."""
    include_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    """The frozen steps after pooling: Dense and Normalize modules, and `truncate_dim`."""
    prompt: str = ""
    max_seq_length: int = DEFAULT_WINDOW
    do_lower_case: bool = False


def read_modules(backbone: Backbone, on_event: OnEvent) -> SentenceModules | None:
    """Read the model's files, downloading missing ones. Return None if it has no `modules.json`."""
    if backbone.revision in _MEAN_POOLED:
        return SentenceModules(max_seq_length=_MEAN_POOLED[backbone.revision])
    if not backbones.has_file(backbone, "modules.json"):
        return None
    try:
        return _parse_files(backbone, on_event)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        reason = f"the key {error} is missing" if type(error) is KeyError else shorten_error(error)
        raise ModelError(
            f"Can't follow the sentence-transformers files of {backbone.name}: {reason}. Choose "
            "another model, or set head.sentence_transformers = false to use its bare transformer."
        ) from error


def _parse_files(backbone: Backbone, on_event: OnEvent) -> SentenceModules:
    root, modules = backbone.folder, []
    for module in _read_json(root / "modules.json"):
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
    encoder = _read_json(root / "sentence_bert_config.json", optional=True)
    if encoder.get("transformer_task", "feature-extraction") != "feature-extraction":
        raise ValueError(f"the transformer task {encoder['transformer_task']} isn't supported")
    if "message" in encoder.get("modality_config", {}):
        raise ValueError("it reads texts through a chat template, which isn't supported")
    config = _read_json(root / "config_sentence_transformers.json", optional=True)
    layers: list[Layer] = [
        Normalize() if kind == "Normalize" else _read_dense(root / path) for kind, path in after
    ]
    if size := int(config.get("truncate_dim") or 0):
        layers.append(Truncate(size))
    pooling = _read_json(root / pooling_path / "config.json")
    window = encoder.get("max_seq_length") or backbone.config.get("max_position_embeddings")
    return SentenceModules(
        pooling=_parse_pooling(pooling),
        include_prompt=bool(pooling.get("include_prompt", True)),
        layers=tuple(layers),
        prompt=_choose_prompt(config),
        max_seq_length=int(window or DEFAULT_WINDOW),
        do_lower_case=bool(encoder.get("do_lower_case")),
    )


def _read_json(path: Path, *, optional: bool = False) -> Any:
    return {} if optional and not path.exists() else json.loads(path.read_bytes())


def _parse_pooling(config: dict[str, Any]) -> str:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    setting = config.get("pooling_mode") or flagged or "mean"
    modes = [setting] if isinstance(setting, str) else setting
    if unknown := set(modes) - set(POOLING_MODES):
        raise ValueError(f"the pooling mode {min(unknown)} isn't supported")
    return "+".join(modes)


def _choose_prompt(config: dict[str, Any]) -> str:
    """Return the default prompt, or else the classification prompt, or else the query prompt."""
    prompts = config.get("prompts") or {}
    if (name := config.get("default_prompt_name")) is not None:
        return str(prompts[name] or "")
    by_name = {name.lower(): text for name, text in prompts.items()}
    return str(by_name.get("classification") or by_name.get("query") or "")


def _read_dense(folder: Path) -> Dense:
    config = _read_json(folder / "config.json")
    name = config.get("activation_function", "torch.nn.modules.activation.Tanh")
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name} of {folder.name} isn't supported")
    input_and_output = {config.get(key) for key in ("module_input_name", "module_output_name")}
    if not input_and_output <= {None, "sentence_embedding"}:
        raise ValueError(f"{folder.name} works on something other than the sentence embedding")
    if not (folder / _WEIGHTS).exists():
        raise ValueError(f"{folder.name} has no {_WEIGHTS}, and pickled weights are never loaded")
    has_bias, has_residual = bool(config.get("bias", True)), bool(config.get("use_residual"))
    with safe_open(folder / _WEIGHTS, "numpy") as weights:
        outputs, inputs = weights.get_slice("linear.weight").get_shape()
        needed = {"linear.bias": has_bias, "residual.weight": has_residual and inputs != outputs}
        if missing := {key for key in needed if needed[key]} - set(weights.keys()):
            raise KeyError(min(missing))
    return Dense(folder / _WEIGHTS, inputs, outputs, _ACTIVATIONS[name], has_bias, has_residual)
