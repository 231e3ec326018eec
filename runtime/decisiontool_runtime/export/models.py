"""Gives each part of an exported head the models that were exported with it."""

from functools import cache
from pathlib import Path

from decisiontool_runtime.engine.caching import FeatureLru, InMemoryFeatureCache, VectorCache
from decisiontool_runtime.engine.chunking import Chunker
from decisiontool_runtime.engine.graph import Graph
from decisiontool_runtime.engine.pair_encoder import PairEncoder, PairTokenizer
from decisiontool_runtime.engine.text_encoder import OnnxTextEngine, TextEncoder
from decisiontool_runtime.errors import InputError
from decisiontool_runtime.export.manifest import (
    HEAD_FOLDER,
    ExportManifest,
    GraphEntry,
    PairEntry,
    TextEncoderEntry,
)
from decisiontool_runtime.heads.encoder import EncoderScorer, EncoderWeights
from decisiontool_runtime.heads.loading import SavedHead, load_scorer
from decisiontool_runtime.heads.pair import PairScorer, ProbeWeights
from decisiontool_runtime.heads.scorer import Scorer

_FEATURE_CACHE_BYTES = 8 << 20


def load_exported_scorer(folder: Path, manifest: ExportManifest) -> Scorer:
    """Load the head. The members of an ensemble share their models and features."""
    recent = FeatureLru(_FEATURE_CACHE_BYTES)

    @cache
    def open_graph(entry: GraphEntry) -> Graph:
        return Graph(folder / entry.folder, entry.precision)

    def create_cache(graph: Graph, *key: object) -> VectorCache:
        return VectorCache(InMemoryFeatureCache(recent, repr(key)), graph.size)

    @cache
    def build_text_encoder(entry: TextEncoderEntry) -> TextEncoder:
        graph = open_graph(entry.graph)
        chunker = Chunker(graph.load_tokenizer, entry.chunking)
        return TextEncoder(chunker, OnnxTextEngine(graph), create_cache(graph, entry))

    @cache
    def build_pair_encoder(entry: GraphEntry, max_tokens: int) -> PairEncoder:
        graph = open_graph(entry)
        tokenizer = PairTokenizer(graph, max_tokens)
        return PairEncoder(graph, tokenizer, create_cache(graph, entry, max_tokens))

    def load_leaf(saved: SavedHead) -> Scorer:
        entry = manifest.models.get(saved.folder.relative_to(folder / HEAD_FOLDER).as_posix())
        if entry is None:
            raise InputError(f"this export has no model for {saved.folder.name} questions")
        if isinstance(entry, PairEntry):
            probes = ProbeWeights.load(saved.folder) if saved.has_weights and entry.frozen else None
            return PairScorer(
                build_pair_encoder(entry.graph, entry.max_tokens), probes, entry.overlong
            )
        encoders = list(map(build_text_encoder, entry.encoders))
        size = sum(encoder.vectors.size for encoder in encoders)
        if saved.has_weights:
            weights = EncoderWeights.load(saved.folder, size)
        else:
            weights = EncoderWeights.create(size, entry.scale, projects=False)
        tuned = None if entry.tuned is None else build_text_encoder(entry.tuned)
        return EncoderScorer(encoders, weights, entry.overlong, entry.label_cosine, tuned)

    return load_scorer(folder / HEAD_FOLDER, load_leaf)
