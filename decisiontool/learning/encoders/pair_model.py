"""Builds the runtime form of a frozen inference model, if the model can run on onnxruntime."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING

from decisiontool.errors import ModelError
from decisiontool.events import Progress
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.encoders import graph_cache
from decisiontool.learning.encoders.settings import PairSettings, pin_backbone
from decisiontool.learning.resources import Resources
from decisiontool_runtime.engine.caching import VectorCache
from decisiontool_runtime.engine.graph import Graph
from decisiontool_runtime.engine.pair_encoder import PairEncoder, PairTokenizer
from decisiontool_runtime.schema import claims

if TYPE_CHECKING:
    from decisiontool.learning.encoders.conversion import TraceableModel


def create_pair_encoder(
    settings: PairSettings, resources: Resources
) -> tuple[PairSettings, Backbone, PairEncoder | None]:
    """Return the pinned settings, the backbone, and its encoder or None if it must run on torch."""
    settings, backbone = pin_backbone(settings, resources.on_event)
    graph = None
    # A plain encoder gets a new classifier, which belongs to the head and not to the cached graph.
    architectures = backbone.config.get("architectures", [])
    has_classifier = any("SequenceClassification" in name for name in architectures)
    if read_verdicts(backbone) and has_classifier and settings.can_use_onnx:
        key, load = ("pair", backbone.revision), partial(_load_traceable, backbone)
        source = graph_cache.GraphSource(backbone.name, key, load)
        graph = graph_cache.choose_graph(source, settings.engine, settings.precision, resources)
    elif settings.precision == "int8":
        raise ModelError(f"{backbone.name} isn't an inference model, so it can't run in int8.")
    settings = settings.model_copy(update=graph_cache.describe_engine(graph))
    if graph is None:
        return settings, backbone, None

    def report(done: int, total: int) -> None:
        resources.on_event(Progress("Reading pairs", done, total))

    tokenizer = _get_tokenizer(graph, settings.max_tokens)
    cache = resources.features(repr(("pair", backbone.revision, tokenizer.window, graph.precision)))
    return settings, backbone, PairEncoder(graph, tokenizer, VectorCache(cache, graph.size, report))


def read_verdicts(backbone: Backbone) -> tuple[str, ...] | None:
    """Return the verdict of each of the model's classes, or None if it is a plain encoder."""
    config = backbone.config
    labels = {int(index): name for index, name in config.get("id2label", {}).items()}
    verdicts = claims.parse_verdicts(tuple(labels[index] for index in sorted(labels))) or ()
    if claims.TBD in verdicts:
        return verdicts
    if any("SequenceClassification" in name for name in config.get("architectures", [])):
        raise ModelError(
            f"{backbone.name} classifies into something other than entailment, "
            "contradiction and neutral. Name an inference model or a plain encoder."
        )
    return None


@lru_cache(maxsize=4)
def _get_tokenizer(graph: Graph, max_tokens: int) -> PairTokenizer:
    return PairTokenizer(graph, max_tokens)


def _load_traceable(backbone: Backbone) -> "TraceableModel":
    import torch

    from decisiontool.learning.encoders.cross_encoder import CrossEncoder

    return CrossEncoder(backbone, read_verdicts(backbone), 0, torch.float32).make_traceable()
