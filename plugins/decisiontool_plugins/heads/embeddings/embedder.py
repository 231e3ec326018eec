"""One unit vector for each text, from a transformer encoder."""

from collections.abc import Mapping, Sequence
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
from decisiontool.learning import backbones
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.head import Resources
from decisiontool.learning.inference import batch_by_length, get_device
from decisiontool.profiles import Settings
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads.embeddings import packed_bert, sentence_modules
from decisiontool_plugins.heads.embeddings.chunking import load_chunk_tokenizer, rechunk_with_prefix
from decisiontool_plugins.heads.embeddings.sentence_modules import (
    DEFAULT_WINDOW,
    Pooling,
    SentenceModules,
    pool,
)
from decisiontool_store.feature_cache import FeatureCache

Chunks: TypeAlias = list[list[int]]
"""A text's token ids, in as many pieces as the model's window needs."""

# Measured on two cores: smaller batches stay in the processor's cache, and pad less.
TOKENS_PER_BATCH = 1024
_TEXTS_PER_COMMIT = 4096


class BackboneSettings(Settings):
    backbone: str
    """A model on the Hugging Face Hub, or a folder. It needs safetensors weights and a fast
    tokenizer."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the one that it was made with."""
    sentence_transformers: bool | None = None
    """Whether to follow the model's [sentence-transformers files](profiles.md#other-encoders). By
    default they are followed if the model has them."""
    pooling: Pooling | None = None
    """How token states become one vector. By default, as those files say, or else `"mean"`."""
    prefix: str | None = None
    """Text put before every input, such as `"query: "` for E5. By default, the prompt in those
    files, if there is one."""


class EmbeddingSettings(BackboneSettings):
    legacy_defaults: ClassVar[Mapping[str, Any]] = {
        "sentence_transformers": False,
        "prefix_every_chunk": False,
    }

    prefix_every_chunk: bool = True
    """Whether every chunk of a long text starts with the prefix, or only the first."""


S = TypeVar("S", bound=BackboneSettings)


def resolve_backbone(settings: S, on_event: OnEvent) -> tuple[S, Backbone, SentenceModules]:
    """Find a backbone and its modules. The settings come back pinned, for a head to save."""
    found, modules = backbones.find_backbone(settings.backbone, settings.revision, on_event), None
    if settings.sentence_transformers is not False:
        try:
            modules = sentence_modules.read_modules(found, on_event)
        except backbones.DownloadError:
            if settings.sentence_transformers:
                raise
            warning = (
                f"The Hub can't be reached for the sentence-transformers files of {found.name}, "
                "so this head ignores any pooling, Dense modules and prompt that they name."
            )
            on_event(Caution(warning, "encoder_files_unavailable"))
    if settings.sentence_transformers and modules is None:
        raise ModelError(
            f"head.sentence_transformers is true, but {found.name} has no modules.json in "
            f"{found.folder}. For a Hub model, check the network."
        )
    pinned = {"backbone": found.name, "revision": found.revision}
    settings = settings.model_copy(update=pinned | {"sentence_transformers": modules is not None})
    return settings, found, modules or SentenceModules()


@dataclass(frozen=True)
class Embedder:
    backbone: Backbone
    pooling: str
    max_tokens: int
    prefix: str
    chunked: bool
    """Whether all of a long text is read, or only its first window."""
    modules: SentenceModules = SentenceModules()  # noqa: RUF009
    prefix_every_chunk: bool = True

    @classmethod
    def from_settings(
        cls,
        settings: BackboneSettings,
        backbone: Backbone,
        modules: SentenceModules,
        *,
        window: int | None,
        chunked: bool,
        prefix_every_chunk: bool,
    ) -> Self:
        """A profile's keys override what the model's files say."""
        pooling, window = settings.pooling or modules.pooling, window or modules.max_seq_length
        prefix = modules.prompt if settings.prefix is None else settings.prefix
        return cls(backbone, pooling, window, prefix, chunked, modules, prefix_every_chunk)

    @cached_property
    def hidden_size(self) -> int:
        config = self.backbone.config
        with self.backbone.report_load_errors():
            return int(config.get("hidden_size") or config["dim"])

    @cached_property
    def size(self) -> int:
        pooled = torch.zeros(1, self.hidden_size * len(self.pooling.split("+")))
        try:
            return self._after_pooling(pooled).shape[1]
        except RuntimeError as error:
            raise ModelError(
                f"The Dense modules of {self.backbone.name} don't fit the {pooled.shape[1]} values "
                f"that {self.pooling} pooling gives. Check head.pooling and the model's files."
            ) from error

    def with_hidden_size(self) -> Self:
        """An embedder whose vectors are as wide as token states, at the cost of Dense modules."""
        if self.size == self.hidden_size:
            return self
        modules = replace(self.modules, layers=())
        return replace(self, pooling=self.pooling.split("+")[0], modules=modules)

    @cached_property
    def tokenizer(self) -> Any:
        return self.backbone.load_tokenizer()

    def tokenize(self, texts: Sequence[str]) -> list[Chunks]:
        """What the model reads of each text."""
        windows = self.split_into_chunks(texts)
        return windows if self.chunked else [chunks[:1] for chunks in windows]

    @property
    def _repeats_prefix(self) -> bool:
        return self.prefix_every_chunk and bool(self.prefix)

    @property
    def _chunker(self) -> Tokenizer:
        lower_case = self.modules.do_lower_case
        return load_chunk_tokenizer(
            self.backbone, self.max_tokens, lower_case, self._repeats_prefix
        )

    @cached_property
    def _prompt_tokens(self) -> int:
        """How many tokens at the start of a chunk pooling leaves out."""
        if self.modules.include_prompt or not self.prefix:
            return 0
        ids = self._chunker.encode(self.prefix).ids
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def split_into_chunks(self, texts: Sequence[str]) -> list[Chunks]:
        tokenizer = self._chunker
        return [
            rechunk_with_prefix(tokenizer, first, self.prefix)
            if self._repeats_prefix and first.overflowing
            else [first.ids, *(rest.ids for rest in first.overflowing)]
            for first in tokenizer.encode_batch_fast([self.prefix + text for text in texts])
        ]

    def encode(self, model: Any, texts: Sequence[Chunks]) -> Tensor:
        """[texts, size]. A text's chunks are averaged by their token counts."""
        chunks = [chunk for text in texts for chunk in text]
        owners = torch.tensor([i for i, text in enumerate(texts) for _ in text])
        lengths = np.array([len(chunk) for chunk in chunks])
        packed = isinstance(model, packed_bert.PackedBert)
        sums = torch.zeros(len(texts), self.size, device="cpu" if packed else model.device)
        for batch in batch_by_length(lengths, TOKENS_PER_BATCH):
            own = [chunks[i] for i in batch]
            pooled = self._read_packed(model, own) if packed else self.encode_chunks(model, own)[0]
            sums = sums.index_add(0, owners[batch].to(sums.device), pooled)
        return normalize(sums, dim=1)

    def encode_chunks(self, model: Any, chunks: Chunks, **wanted: bool) -> tuple[Tensor, Any]:
        """Each chunk's embedding times its length, and the model's whole output."""
        # Always padded on the right, whatever the tokenizer prefers: positions count from the left.
        width, pad = max(map(len, chunks)), self.tokenizer.pad_token_id or 0
        ids = torch.tensor([c + [pad] * (width - len(c)) for c in chunks], device=model.device)
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=model.device)[:, None]
        mask = torch.arange(width, device=model.device) < lengths
        output = model(input_ids=ids, attention_mask=mask.long(), **wanted)
        hidden: Tensor = output.last_hidden_state.float()
        modes, skipped = self.pooling.split("+"), self._prompt_tokens
        pooled = torch.cat([pool(mode, hidden, lengths[:, 0], skipped) for mode in modes], dim=1)
        return self._after_pooling(pooled).float() * lengths, output

    def _read_packed(self, model: packed_bert.PackedBert, chunks: Chunks) -> Tensor:
        pooled = model.pool(chunks, self.pooling == "cls")
        if not self.modules.layers:
            return pooled
        lengths = torch.tensor([len(chunk) for chunk in chunks])[:, None]
        return self._after_pooling(pooled / lengths) * lengths

    def _after_pooling(self, pooled: Tensor) -> Tensor:
        for layer in self.modules.layers:
            pooled = layer(pooled)
        return pooled

    def _frozen_model(self) -> Any:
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
        own = (self.backbone.revision, self.pooling, self.max_tokens, self.prefix)
        return (*own, *(name for name, is_set in flags.items() if is_set))

    def cache(self, resources: Resources) -> FeatureCache:
        return resources.features(repr(self.cache_key))

    def embed_frozen(self, texts: Sequence[str], resources: Resources) -> Tensor:
        """[texts, size] for distinct texts. The model loads only if the cache lacks one."""
        if self.max_tokens <= DEFAULT_WINDOW:
            return self._cached(texts, resources)
        # A text that fits the default window has the same vector in any wider one, so those
        # windows share its cache entry.
        narrow = self._at_default_window
        parts = (texts[i : i + _TEXTS_PER_COMMIT] for i in range(0, len(texts), _TEXTS_PER_COMMIT))
        fits = np.array(
            [len(own) == 1 for part in parts for own in narrow.split_into_chunks(part)], bool
        )
        features = torch.empty(len(texts), self.size)
        for embedder, rows in ((narrow, np.flatnonzero(fits)), (self, np.flatnonzero(~fits))):
            if len(rows):
                features[rows] = embedder._cached([texts[i] for i in rows.tolist()], resources)
        return features

    @cached_property
    def _at_default_window(self) -> "Embedder":
        return replace(self, max_tokens=DEFAULT_WINDOW)

    def _cached(self, texts: Sequence[str], resources: Resources) -> Tensor:
        cache = self.cache(resources)
        features = np.empty((len(texts), self.size), dtype="<f4")
        known = np.zeros(len(texts), dtype=bool)
        for i, stored in cache.get(texts):
            features[i], known[i] = np.frombuffer(stored, dtype="<f4"), True
        missing, done = np.flatnonzero(~known), 0
        # Committed in parts, so that an interrupted run keeps most of its work.
        for start in range(0, len(missing), _TEXTS_PER_COMMIT):
            part = missing[start : start + _TEXTS_PER_COMMIT]
            tokens, model = self.tokenize([texts[i] for i in part]), self._frozen_model()
            for batch in batch_by_length(count_tokens(tokens), TOKENS_PER_BATCH):
                with torch.inference_mode():
                    encoded = self.encode(model, [tokens[i] for i in batch])
                features[part[batch]] = encoded.cpu().numpy()
                done += len(batch)
                resources.on_event(Progress("Embedding", done, len(missing)))
            cache.put({texts[i]: features[i].tobytes() for i in part})
        return torch.from_numpy(features)


def count_tokens(texts: Sequence[Chunks]) -> Ints:
    return np.array([sum(map(len, chunks)) for chunks in texts], dtype=np.int64)


@lru_cache(maxsize=4)
def load_frozen_model(backbone: Backbone) -> Any:
    return backbone.load_model().eval().to(get_device())
