"""Describes a frozen text encoder, and builds its runtime form on the engine that it should use."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from decisiontool.errors import ModelError
from decisiontool.events import Caution, OnEvent, Progress
from decisiontool.learning.backbones import Backbone, DownloadError
from decisiontool.learning.encoders import graph_cache, sentence_modules
from decisiontool.learning.encoders.sentence_modules import SentenceModules
from decisiontool.learning.encoders.settings import (
    BackboneSettings,
    CompanionSettings,
    EncoderSettings,
    pin_backbone,
)
from decisiontool.learning.resources import Resources
from decisiontool_runtime.engine.caching import FeatureCache, VectorCache
from decisiontool_runtime.engine.chunking import Chunker, ChunkSettings
from decisiontool_runtime.engine.graph import Graph, LoadedTokenizer
from decisiontool_runtime.engine.text_encoder import OnnxTextEngine, TextEncoder, TextEngine

if TYPE_CHECKING:
    from decisiontool.learning.encoders.conversion import TraceableModel


@dataclass(frozen=True)
class Embedder:
    """How texts are tokenized, encoded and pooled. It holds no model, so it is cheap to copy."""

    backbone: Backbone
    pooling: str
    chunking: ChunkSettings
    modules: SentenceModules = SentenceModules()  # noqa: RUF009
    graph: Graph | None = None
    """The graph to run, or None to run the model on torch."""

    @cached_property
    def hidden_size(self) -> int:
        config = self.backbone.config
        with self.backbone.report_load_errors():
            return int(config.get("hidden_size") or config["dim"])

    @cached_property
    def size(self) -> int:
        size = pooled = self.hidden_size * len(self.pooling.split("+"))
        for layer in self.modules.layers:
            if isinstance(layer, sentence_modules.Dense) and layer.inputs != size:
                raise ModelError(
                    f"The Dense modules of {self.backbone.name} don't fit the {pooled} values "
                    f"that {self.pooling} pooling gives. Check head.pooling and the model's files."
                )
            size = layer.get_output_size(size)
        return size

    def with_hidden_size(self) -> Self:
        """Return an embedder of the token states' width, dropping Dense modules if necessary."""
        if self.size == self.hidden_size:
            return self
        modules = replace(self.modules, layers=())
        return replace(self, pooling=self.pooling.split("+")[0], modules=modules)

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, which only code that uses torch needs."""
        return self.backbone.load_tokenizer()

    @property
    def chunker(self) -> Chunker:
        return _get_chunker(self.graph or self.backbone, self.chunking)

    @property
    def unpooled_prefix(self) -> str:
        """The prefix, if pooling leaves it out."""
        return "" if self.modules.include_prompt else self.chunking.prefix

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything that a text's vector depends on. The revision covers the Dense weights."""
        chunking = self.chunking
        flags = {
            "first": not chunking.chunked,
            "dense": self.modules.layers,
            "lower case": chunking.lower_case,
            "prefix on every chunk": chunking.repeats_prefix,
            "prefix not pooled": self.unpooled_prefix,
            "int8": self.graph and self.graph.precision == "int8",
        }
        key = (self.backbone.revision, self.pooling, chunking.max_tokens, chunking.prefix)
        return (*key, *(name for name, is_set in flags.items() if is_set))

    @property
    def graph_source(self) -> graph_cache.GraphSource:
        prefix = self.unpooled_prefix and (self.unpooled_prefix, self.chunking.lower_case)
        key = ("text", self.backbone.revision, self.pooling, self.size, len(self.modules.layers))
        plain = Embedder(self.backbone, self.pooling, self.chunking, self.modules)
        load = partial(_load_traceable, plain)
        return graph_cache.GraphSource(self.backbone.name, (*key, prefix), load)

    def get_cache(self, resources: Resources) -> FeatureCache:
        return resources.features(repr(self.cache_key))

    def build_encoder(self, resources: Resources) -> TextEncoder:
        def report(done: int, total: int) -> None:
            resources.on_event(Progress("Embedding", done, total))

        engine: TextEngine
        if self.graph is not None:
            engine = OnnxTextEngine(self.graph)
        else:
            from decisiontool.learning.encoders.torch_embedding import TorchTextEngine

            engine = TorchTextEngine(self)
        vectors = VectorCache(self.get_cache(resources), self.size, report)
        return TextEncoder(self.chunker, engine, vectors)


def _load_traceable(embedder: Embedder) -> "TraceableModel":
    from decisiontool.learning.encoders import torch_embedding

    return torch_embedding.make_traceable(embedder, embedder.backbone.load_model())


@lru_cache(maxsize=8)
def _get_chunker(source: Graph | Backbone, settings: ChunkSettings) -> Chunker:
    """Share one tokenizer among all the heads on a model."""
    if isinstance(source, Graph):
        return Chunker(source.load_tokenizer, settings)
    return Chunker(partial(_load_tokenizer, source), settings)


def _load_tokenizer(backbone: Backbone) -> LoadedTokenizer:
    wrapper = backbone.load_tokenizer()
    with backbone.report_load_errors():
        max_length = int(wrapper.model_max_length)
        return LoadedTokenizer(wrapper.backend_tokenizer, max_length, wrapper.truncation_side)


S = TypeVar("S", bound=BackboneSettings)
E = TypeVar("E", EncoderSettings, CompanionSettings)


def create_embedder(
    settings: S, *, window: int | None, chunked: bool, prefix_every_chunk: bool, on_event: OnEvent
) -> tuple[S, Embedder]:
    """Return the settings, pinned for a head to save, and the embedder on torch that they describe.

    The settings and `window` override what the model's sentence-transformers files say.
    """
    settings, backbone = pin_backbone(settings, on_event)
    modules = _find_modules(backbone, settings.sentence_transformers, on_event)
    settings = settings.model_copy(update={"sentence_transformers": modules is not None})
    modules = modules or SentenceModules()
    pooling, window = settings.pooling or modules.pooling, window or modules.max_seq_length
    prefix = modules.prompt if settings.prefix is None else settings.prefix
    chunking = ChunkSettings(window, prefix, chunked, prefix_every_chunk, modules.do_lower_case)
    return settings, Embedder(backbone, pooling, chunking, modules)


def create_head_embedders(
    settings: EncoderSettings, resources: Resources
) -> tuple[EncoderSettings, list[Embedder]]:
    """Return an encoder head's pinned settings, and its backbone's and companions' embedders."""

    def create(table: E) -> tuple[E, Embedder]:
        pinned, embedder = create_embedder(
            table,
            window=settings.max_tokens,
            chunked=settings.overlong == "chunk",
            prefix_every_chunk=settings.prefix_every_chunk,
            on_event=resources.on_event,
        )
        engine = "torch" if settings.lora else table.engine
        graph = graph_cache.choose_graph(embedder.graph_source, engine, table.precision, resources)
        chosen = {"precision": "float32"} | graph_cache.describe_engine(graph)
        return pinned.model_copy(update=chosen), replace(embedder, graph=graph)

    pinned, embedder = create(settings)
    companions = [create(companion) for companion in settings.inheriting_companions]
    pinned = pinned.model_copy(update={"companions": [table for table, _ in companions]})
    return pinned, [embedder, *(other for _, other in companions)]


def _find_modules(
    backbone: Backbone, required: bool | None, on_event: OnEvent
) -> SentenceModules | None:
    """Read the sentence-transformers files. If `required` is None, they may be absent."""
    try:
        modules = None if required is False else sentence_modules.read_modules(backbone, on_event)
    except DownloadError:
        if required:
            raise
        warning = (
            f"The Hub can't be reached for the sentence-transformers files of {backbone.name}, "
            "so this head ignores any pooling, Dense modules and prompt that they name."
        )
        on_event(Caution(warning, "encoder_files_unavailable"))
        return None
    if required and modules is None:
        raise ModelError(
            f"head.sentence_transformers is true, but {backbone.name} has no modules.json in "
            f"{backbone.folder}. For a Hub model, check the network."
        )
    return modules
