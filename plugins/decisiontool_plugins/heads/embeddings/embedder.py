"""Embeds each text as one unit vector with a transformer encoder, and caches frozen vectors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize

from decisiontool.errors import ModelError
from decisiontool.events import Caution, OnEvent, Progress
from decisiontool.learning.backbones import Backbone, DownloadError
from decisiontool.learning.inference import batch_by_length, get_device
from decisiontool.learning.resources import Resources
from decisiontool_plugins.heads.batching import pad_right, padding_mask
from decisiontool_plugins.heads.caching import load_or_compute
from decisiontool_plugins.heads.embeddings import packed_bert, sentence_modules
from decisiontool_plugins.heads.embeddings.chunking import load_chunk_tokenizer, rechunk_with_prefix
from decisiontool_plugins.heads.pretrained import PretrainedSettings, pin_backbone
from decisiontool_runtime.arrays import Ints
from decisiontool_store.feature_cache import FeatureCache

Chunks: TypeAlias = list[list[int]]
"""A text's token ids, in as many pieces as the model's window needs."""

# Measured on two cores: smaller batches stay in the processor's cache, and pad less.
TOKENS_PER_BATCH = 1024
_TEXTS_PER_PART = 4096  # This bounds the memory that tokens take.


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


@dataclass(frozen=True)
class Embedder:
    """Tokenizes, encodes and pools texts. It holds no model, so it is cheap to copy and hash."""

    backbone: Backbone
    pooling: str
    max_tokens: int
    prefix: str
    chunked: bool
    """Whether all of a long text is read, or only its first window."""
    modules: sentence_modules.SentenceModules = sentence_modules.SentenceModules()  # noqa: RUF009
    prefix_every_chunk: bool = True

    @cached_property
    def hidden_size(self) -> int:
        config = self.backbone.config
        with self.backbone.report_load_errors():
            return int(config.get("hidden_size") or config["dim"])

    @cached_property
    def size(self) -> int:
        pooled = torch.zeros(1, self.hidden_size * len(self.pooling.split("+")))
        try:
            return self._apply_layers(pooled).shape[1]
        except RuntimeError as error:
            raise ModelError(
                f"The Dense modules of {self.backbone.name} don't fit the {pooled.shape[1]} values "
                f"that {self.pooling} pooling gives. Check head.pooling and the model's files."
            ) from error

    def with_hidden_size(self) -> Self:
        """Return an embedder of the token states' width, dropping Dense modules if necessary."""
        if self.size == self.hidden_size:
            return self
        modules = replace(self.modules, layers=())
        return replace(self, pooling=self.pooling.split("+")[0], modules=modules)

    @cached_property
    def tokenizer(self) -> Any:
        return self.backbone.load_tokenizer()

    def tokenize(self, texts: Sequence[str]) -> list[Chunks]:
        """Return the chunks of each text that the model reads: all, or only the first."""
        return [chunks if self.chunked else chunks[:1] for chunks in self.iter_chunks(texts)]

    @property
    def _repeats_prefix(self) -> bool:
        return self.prefix_every_chunk and bool(self.prefix)

    @property
    def _chunker(self) -> Tokenizer:
        lower_case, keep_start = self.modules.do_lower_case, self._repeats_prefix
        return load_chunk_tokenizer(self.backbone, self.max_tokens, lower_case, keep_start)

    @cached_property
    def _prompt_tokens(self) -> int:
        """The number of tokens at the start of a chunk that pooling leaves out."""
        if self.modules.include_prompt or not self.prefix:
            return 0
        ids = self._chunker.encode(self.prefix).ids
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def iter_chunks(self, texts: Sequence[str]) -> Iterator[Chunks]:
        """Yield all the chunks of each text, whether or not the model reads them."""
        for start in range(0, len(texts), _TEXTS_PER_PART):
            part = [self.prefix + text for text in texts[start : start + _TEXTS_PER_PART]]
            for first in self._chunker.encode_batch_fast(part):
                if self._repeats_prefix and first.overflowing:
                    yield rechunk_with_prefix(self._chunker, first, self.prefix)
                else:
                    yield [first.ids, *(rest.ids for rest in first.overflowing)]

    def encode(self, model: Any, texts: Sequence[Chunks]) -> Tensor:
        """Return [texts, size] unit vectors. A text's chunks are weighted by their token counts."""
        chunks = [chunk for text in texts for chunk in text]
        owners = torch.tensor([i for i, text in enumerate(texts) for _ in text])
        lengths = np.array([len(chunk) for chunk in chunks])
        packed = isinstance(model, packed_bert.PackedBert)
        sums = torch.zeros(len(texts), self.size, device="cpu" if packed else model.device)
        for batch in batch_by_length(lengths, TOKENS_PER_BATCH):
            part = [chunks[i] for i in batch]
            pooled = self._run_packed(model, part) if packed else self.encode_chunks(model, part)[0]
            sums = sums.index_add(0, owners[batch].to(sums.device), pooled)
        return normalize(sums, dim=1)

    def encode_chunks(self, model: Any, chunks: Chunks, **options: bool) -> tuple[Tensor, Any]:
        """Return each chunk's embedding times its length, and the transformers model's output."""
        ids = pad_right(chunks, self.tokenizer.pad_token_id or 0, model.device)
        mask = padding_mask([len(chunk) for chunk in chunks], model.device)
        output = model(input_ids=ids, attention_mask=mask.long(), **options)
        hidden, lengths = output.last_hidden_state.float(), mask.sum(dim=1)
        modes, skipped = self.pooling.split("+"), self._prompt_tokens
        pooled = [sentence_modules.pool(mode, hidden, lengths, skipped) for mode in modes]
        return self._apply_layers(torch.cat(pooled, dim=1)).float() * lengths[:, None], output

    def _run_packed(self, model: packed_bert.PackedBert, chunks: Chunks) -> Tensor:
        pooled = model.pool(chunks, self.pooling == "cls")
        if not self.modules.layers:
            return pooled
        lengths = torch.tensor([len(chunk) for chunk in chunks])[:, None]
        return self._apply_layers(pooled / lengths) * lengths

    def _apply_layers(self, pooled: Tensor) -> Tensor:
        for layer in self.modules.layers:
            pooled = layer(pooled)
        return pooled

    def _load_fastest_model(self) -> Any:
        packable = self.pooling in ("mean", "cls") and not self._prompt_tokens
        return (packable and packed_bert.load(self.backbone)) or load_frozen_model(self.backbone)

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Everything that a text's vector depends on. The revision covers the Dense weights."""
        flags = {
            "first": not self.chunked,
            "dense": self.modules.layers,
            "lower case": self.modules.do_lower_case,
            "prefix on every chunk": self._repeats_prefix,
            "prefix not pooled": self.prefix and not self.modules.include_prompt,
        }
        key = (self.backbone.revision, self.pooling, self.max_tokens, self.prefix)
        return (*key, *(name for name, is_set in flags.items() if is_set))

    def get_cache(self, resources: Resources) -> FeatureCache:
        return resources.features(repr(self.cache_key))

    def embed_frozen(self, texts: Sequence[str], resources: Resources) -> Tensor:
        """Return [texts, size] for distinct texts. The model is loaded only on a cache miss."""
        if self.max_tokens <= sentence_modules.DEFAULT_WINDOW:
            return self._embed_cached(texts, resources)
        # A text that fits the default window has the same vector in any wider one, so wider
        # windows share the default window's cache entry.
        narrow = self._at_default_window
        fits = np.array([len(chunks) == 1 for chunks in narrow.iter_chunks(texts)], bool)
        features = torch.empty(len(texts), self.size)
        for embedder, rows in ((narrow, np.flatnonzero(fits)), (self, np.flatnonzero(~fits))):
            if len(rows):
                part = [texts[i] for i in rows.tolist()]
                features[rows] = embedder._embed_cached(part, resources)
        return features

    @cached_property
    def _at_default_window(self) -> "Embedder":
        return replace(self, max_tokens=sentence_modules.DEFAULT_WINDOW)

    def _embed_cached(self, texts: Sequence[str], resources: Resources) -> Tensor:
        def compute(missing: list[int]) -> Iterator[tuple[int, bytes]]:
            done = 0
            for start in range(0, len(missing), _TEXTS_PER_PART):
                part = missing[start : start + _TEXTS_PER_PART]
                tokens, model = self.tokenize([texts[i] for i in part]), self._load_fastest_model()
                for batch in batch_by_length(count_tokens(tokens), TOKENS_PER_BATCH):
                    with torch.inference_mode():
                        vectors = self.encode(model, [tokens[i] for i in batch]).cpu().numpy()
                    for i, vector in zip(batch, vectors.astype("<f4"), strict=True):
                        yield part[i], vector.tobytes()
                    done += len(batch)
                    resources.on_event(Progress("Embedding", done, len(missing)))

        features = np.empty((len(texts), self.size), dtype="<f4")
        for index, stored in load_or_compute(self.get_cache(resources), texts, compute):
            features[index] = np.frombuffer(stored, dtype="<f4")
        return torch.from_numpy(features)


S = TypeVar("S", bound=BackboneSettings)


def create_embedder(
    settings: S, *, window: int | None, chunked: bool, prefix_every_chunk: bool, on_event: OnEvent
) -> tuple[S, Embedder]:
    """Return the settings, pinned for a head to save, and the embedder that they describe.

    The settings and `window` override what the model's sentence-transformers files say.
    """
    settings, backbone = pin_backbone(settings, on_event)
    modules = _find_modules(backbone, settings.sentence_transformers, on_event)
    settings = settings.model_copy(update={"sentence_transformers": modules is not None})
    modules = modules or sentence_modules.SentenceModules()
    pooling, window = settings.pooling or modules.pooling, window or modules.max_seq_length
    prefix = modules.prompt if settings.prefix is None else settings.prefix
    embedder = Embedder(backbone, pooling, window, prefix, chunked, modules, prefix_every_chunk)
    return settings, embedder


def _find_modules(
    backbone: Backbone, required: bool | None, on_event: OnEvent
) -> sentence_modules.SentenceModules | None:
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


def count_tokens(texts: Sequence[Chunks]) -> Ints:
    return np.array([sum(map(len, chunks)) for chunks in texts], dtype=np.int64)


@lru_cache(maxsize=4)
def load_frozen_model(backbone: Backbone) -> Any:
    return backbone.load_model().eval().to(get_device())
