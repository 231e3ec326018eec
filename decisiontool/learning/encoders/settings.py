"""The settings of the heads that are built on a pretrained text encoder."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import Field, ValidationInfo, field_validator, model_validator

from decisiontool.events import OnEvent
from decisiontool.learning.backbones import Backbone, find_backbone
from decisiontool.learning.encoders import sentence_modules
from decisiontool.profiles import Settings

_INT8_NEEDS_ONNX = "precision int8 needs a frozen model, and an engine other than torch"


class PretrainedSettings(Settings):
    backbone: str
    """A model on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the commit that it was made with."""


S = TypeVar("S", bound=PretrainedSettings)


def pin_backbone(settings: S, on_event: OnEvent) -> tuple[S, Backbone]:
    """Return the settings with the backbone's exact name and revision, and the backbone."""
    backbone = find_backbone(settings.backbone, settings.revision, on_event)
    pinned = {"backbone": backbone.name, "revision": backbone.revision}
    return settings.model_copy(update=pinned), backbone


Precision: TypeAlias = Literal["auto", "float32", "bfloat16", "float16"]
_Engine: TypeAlias = Literal["auto", "onnx", "torch"]


class LoraSettings(Settings):
    rank: int = Field(default=16, ge=1)
    """The adapter's rank."""
    alpha: int = Field(default=32, ge=1)
    """The adapter's updates are scaled by `alpha` / `rank`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout rate on the adapter's input."""
    backbone_dropout: bool = False
    """Whether the backbone's own dropout runs in training."""
    targets: str | list[str] = "all-linear"
    """The modules to adapt, as peft's `target_modules`."""


class BackboneSettings(PretrainedSettings):
    backbone: str
    """A model on the Hugging Face Hub, or a folder. It needs safetensors weights and a fast
    tokenizer."""
    sentence_transformers: bool | None = None
    """Whether to follow the model's [sentence-transformers files](profiles.md#other-encoders). By
    default they are followed if the model has them."""
    pooling: sentence_modules.Pooling | None = None
    """How token states become one vector. The default comes from the model's sentence-transformers
    files, or else is `"mean"`."""
    prefix: str | None = None
    """Text put before every input, such as `"query: "` for E5. The default is the prompt in the
    model's sentence-transformers files, if there is one."""


class EmbeddingSettings(BackboneSettings):
    legacy_defaults: ClassVar[Mapping[str, Any]] = {
        "sentence_transformers": False,
        "prefix_every_chunk": False,
    }

    prefix_every_chunk: bool = True
    """Whether every chunk of a long text starts with the prefix, or only the first."""


class _EngineSettings(Settings):
    engine: _Engine = "auto"
    """The [engine](../concepts/engines.md) that runs the frozen model. `auto` is torch if there is
    a CUDA GPU, and otherwise onnxruntime."""
    precision: Literal["auto", "int8", "float32"] = "auto"
    """`auto` is int8 on onnxruntime, unless the model's int8 vectors stray too far."""

    @property
    def can_use_onnx(self) -> bool:
        return self.engine != "torch"

    @model_validator(mode="after")
    def _check_int8(self) -> Self:
        if self.precision == "int8" and not self.can_use_onnx:
            raise ValueError(_INT8_NEEDS_ONNX)
        return self


class CompanionSettings(_EngineSettings, BackboneSettings):
    pass


class EncoderSettings(_EngineSettings, EmbeddingSettings):
    legacy_defaults: ClassVar[Mapping[str, Any]] = {
        **EmbeddingSettings.legacy_defaults,
        "precision": "float32",
    }

    companions: list[CompanionSettings] = Field(default_factory=list)
    """More frozen encoders, whose embeddings are concatenated with the backbone's. Each is a table
    with `backbone`, `revision`, `sentence_transformers`, `pooling`, `prefix`, `engine` and
    `precision`. They can't be combined with `lora`."""
    max_tokens: int | None = Field(default=None, ge=8)
    """The window, in tokens. The default is each encoder's `max_seq_length`, or else 256."""
    overlong: Literal["chunk", "truncate", "defer"] = "chunk"
    """What to do with a [state that exceeds the window](requests.md#long-texts)."""
    scale: float = Field(default=25.0, gt=0)
    """The initial value of the factor that turns a cosine into a logit."""
    label_cosine: float | None = None
    """An untrained head applies an independent label when the cosine is above this value. If this
    is unset, the label's text is compared with its negation instead."""
    noise: float = Field(default=0.0, ge=0)
    """The length of the Gaussian noise that training adds to a state's unit vector."""
    offset_rate: float = Field(default=1.0, ge=0)
    """The options' offsets learn at this multiple of `learning_rate`. 0 freezes them."""
    projection_rate: float = Field(default=0.05, ge=0)
    """The projection W learns at this multiple of `learning_rate`."""
    scale_rate: float = Field(default=1.0, ge=0)
    """The scale learns at this multiple of `learning_rate`."""
    lora: LoraSettings | None = None
    """With [this table](#headlora), the state's encoder is trained too."""

    @field_validator("lora")
    @classmethod
    def _check_lora(cls, value: LoraSettings | None, info: ValidationInfo) -> LoraSettings | None:
        if value is not None and info.data.get("companions"):
            raise ValueError("can't be combined with head.companions, which are frozen")
        return value

    @property
    def can_use_onnx(self) -> bool:
        return self.engine != "torch" and self.lora is None

    @property
    def inheriting_companions(self) -> list[CompanionSettings]:
        """The companions, with the head's values for the keys that they leave open."""
        inherited: dict[str, Any] = {"engine": self.engine, "precision": self.precision}
        if self.sentence_transformers is False:
            inherited["sentence_transformers"] = False
        return [
            x.model_copy(
                update={k: v for k, v in inherited.items() if dict(x)[k] in (None, "auto")}
            )
            for x in self.companions
        ]


class PairSettings(PretrainedSettings):
    backbone: str
    """A model on the Hub, or a folder. One that classifies into entailment, contradiction and
    neutral keeps its classifier, and a plain encoder gets a new one."""
    max_tokens: int = Field(default=256, ge=8)
    """The window for the evidence and the claim together, in tokens."""
    overlong: Literal["truncate", "defer"] = "truncate"
    """What to do with a pair that exceeds the window: truncate its longer text, or defer."""
    engine: _Engine = "auto"
    """The [engine](../concepts/engines.md) of a frozen model. Any other model runs on torch."""
    precision: Precision | Literal["int8"] = "auto"
    """The type that the model computes in. On onnxruntime, `auto` is int8 unless the model's int8
    outputs stray too far. On torch, it is bfloat16 on CUDA (float16 if the GPU lacks bfloat16), and
    float32 elsewhere."""
    frozen: bool = False
    """Whether to freeze the model, cache each pair's features, and learn only a linear correction
    for each claim. Claims with fewer than ten training pairs share one correction."""
    classifier_rate: float = Field(default=1.0, ge=0)
    """The classifier learns at this multiple of `learning_rate`."""
    auxiliary_rate: float = Field(default=30.0, ge=0)
    """The auxiliary heads, which aren't pretrained, learn at this multiple of `learning_rate`."""

    @property
    def can_use_onnx(self) -> bool:
        is_half = self.precision in ("bfloat16", "float16")
        return self.frozen and self.engine != "torch" and not is_half

    @model_validator(mode="after")
    def _check_int8(self) -> Self:
        if self.precision == "int8" and not self.can_use_onnx:
            raise ValueError(_INT8_NEEDS_ONNX)
        return self

    @classmethod
    def upgrade(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Before a head recorded its engine, the precision `auto` never meant int8."""
        is_open = saved.get("frozen") and saved.get("precision", "auto") == "auto"
        return {**saved, "precision": "float32"} if is_open and "engine" not in saved else {**saved}


RUNTIME_HEADS: dict[str, type[Settings]] = {"encoder": EncoderSettings, "pair": PairSettings}
"""The settings of the heads that the runtime can compute. Loading their classes imports torch."""
