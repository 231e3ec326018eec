"""Adds a LoRA adapter to a backbone through peft, and saves the adapter in peft's layout."""

import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from decisiontool.errors import InputError, shorten_error
from decisiontool.learning import layerwise_lr
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.encoders.settings import LoraSettings
from decisiontool.learning.head import ParameterGroup

_FOLDER = "adapter"
_WEIGHTS = "adapter_model.safetensors"


def add_adapter(backbone: Backbone, settings: LoraSettings, auto_class: str = "AutoModel") -> Any:
    """Load the backbone with the transformers class `auto_class`, and wrap it in a peft model."""
    # peft takes seconds to import, and frozen heads don't need it.
    from peft import LoraConfig, get_peft_model

    model = backbone.load_model(auto_class)
    if not settings.backbone_dropout:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=settings.targets,
    )
    try:
        with warnings.catch_warnings():
            # peft detects that GPT-2's layers are transposed and handles them, but still warns.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"head.lora.targets doesn't fit {backbone.name}: {shorten_error(error)}."
        ) from error


def group_parameters(model: Any) -> list[ParameterGroup]:
    adapters = ((name, weight) for name, weight in model.named_parameters() if ".lora_" in name)
    return layerwise_lr.group_by_depth(adapters)


def save(model: Any, backbone: Backbone, folder: Path) -> None:
    config = model.peft_config["default"]
    config.base_model_name_or_path = backbone.name
    # peft keeps the targets in a set, whose order would give equal adapters different hashes.
    if not isinstance(config.target_modules, str):
        config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder / _FOLDER)
    weights = {name: value.cpu() for name, value in _get_weights(model).items()}
    save_file(weights, folder / _FOLDER / _WEIGHTS, metadata={"format": "pt"})


def restore(model: Any, folder: Path) -> None:
    from peft import set_peft_model_state_dict

    weights = load_file(folder / _FOLDER / _WEIGHTS)
    if missing := _get_weights(model).keys() - weights.keys():
        raise ValueError(f"the adapter lacks {min(missing)}")
    set_peft_model_state_dict(model, weights)


def _get_weights(model: Any) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    # With its default of "auto", peft asks the Hub whether the embeddings were resized.
    return dict(get_peft_model_state_dict(model, save_embedding_layers=False))
