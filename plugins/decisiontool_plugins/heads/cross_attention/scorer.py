"""The `candidate` head's trainable network, in which each option attends to the state's tokens.

The output layers start at zero, so an untrained scorer adds nothing to a logit.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from decisiontool.learning.encoders.batching import masked_mean, padding_mask
from decisiontool_plugins.heads.cross_attention.token_features import StateFeatures, TokenFeatures

_HEADS, _BLOCKS = 4, 2
_POSITION_WEIGHT = 0.3
_SUMMARY_GAIN = 4.0


def _encode_positions(count: int, width: int, device: torch.device) -> Tensor:
    """Return [count, width] sinusoidal position encodings."""
    angles = torch.arange(count)[:, None] * 1e4 ** -torch.linspace(0, 1, width // 2)
    return _POSITION_WEIGHT * torch.cat([angles.sin(), angles.cos()], dim=1).to(device)


def _make_zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class _AttentionBlock(nn.Module):
    """Each query attends to `memory`, and never to another query."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.memory = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mix = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        parts = (self.query(queries), *self.memory(memory).chunk(2, dim=2))
        q, k, v = (part.unflatten(2, (_HEADS, -1)).transpose(1, 2) for part in parts)
        context = scaled_dot_product_attention(q, k, v, mask[:, None, None])
        queries = queries + self.out(context.transpose(1, 2).flatten(2))
        mixed: Tensor = queries + self.mix(queries)
        return mixed


class _InputProjection(nn.Module):
    """Standardises one medium's frozen features, and projects them to the network's width."""

    moments: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.project, self.read = nn.Linear(size, width), _make_zero_linear(width, size)
        self.register_buffer("moments", torch.tensor([0.0, 1, 0, 1])[:, None].repeat(1, size))
        """[4, size]: the mean and the spread of the summaries, and then of the tokens."""

    def standardise(self, sample: Sequence[TokenFeatures]) -> None:
        """Set `moments` from a sample, unless training has begun and relies on the old ones."""
        if self.read.weight.any() or len(sample) < 2:
            return
        summaries, tokens = zip(*sample, strict=True)
        for row, values in ((0, torch.stack(summaries)), (2, torch.cat(tokens).float())):
            spread = values.std(dim=0)
            self.moments[row] = values.mean(dim=0)
            self.moments[row + 1] = ((spread + spread.mean()) / 2).clamp(min=1e-3)

    def scale_summaries(self, values: Tensor) -> Tensor:
        return (values - self.moments[0]) / (self.moments[1] * math.sqrt(values.shape[1]))

    def project_tokens(self, values: Tensor) -> Tensor:
        projected: Tensor = self.project((values.float() - self.moments[2]) / self.moments[3])
        return projected


class CandidateScorer(nn.Module):
    def __init__(self, sizes: Mapping[str, int], width: int, dropout: float, noise: float) -> None:
        """Build the network. `sizes` holds the feature size of `text` and of each other medium."""
        super().__init__()
        self.width, self.noise = width, noise
        self.inlets = nn.ModuleDict(
            {name: _InputProjection(size, width) for name, size in sizes.items()}
        )
        self.words, self.meaning = (nn.Linear(sizes["text"], width) for _ in range(2))
        self.query_block, self.peers = _AttentionBlock(width, dropout), nn.Linear(width, width)
        self.blocks = nn.ModuleList(_AttentionBlock(width, dropout) for _ in range(_BLOCKS))
        self.nothing = nn.Parameter(torch.zeros(1, width))
        """An extra token in every memory, which lets a query attend to no part of the state."""
        self.norm, self.out = nn.LayerNorm(width), _make_zero_linear(width, 1)

    def get_projection(self, name: str) -> _InputProjection:
        projection = self.inlets[name]
        assert isinstance(projection, _InputProjection)
        return projection

    def encode_queries(self, tokens: Tensor, mask: Tensor, meanings: Tensor) -> Tensor:
        """Return [queries, width] from the queries' token embeddings and sentence embeddings."""
        words = self.words(layer_norm(tokens, tokens.shape[2:]))
        words = words + _encode_positions(words.shape[1], self.width, words.device)
        words = self.query_block(words, words, mask)
        meaning: Tensor = self.meaning(meanings * math.sqrt(meanings.shape[1]))
        return meaning + masked_mean(words, mask)

    def add_field_context(self, candidates: Tensor, mask: Tensor) -> Tensor:
        """Add to each of the [fields, K, width] candidates a projection of its field's mean."""
        return candidates.add(self.peers(masked_mean(candidates, mask))[:, None])

    def forward(self, candidates: Tensor, states: Sequence[StateFeatures]) -> Tensor:
        """Score [records, candidates, width] against each record's state.

        A score is a bilinear term in the state's summaries, plus a term from attending to the
        state's tokens (its memory).
        """
        device, scores = candidates.device, candidates.new_zeros(candidates.shape[:2])
        normed = layer_norm(candidates, [self.width]) * (_SUMMARY_GAIN / math.sqrt(self.width))
        memories: list[list[Tensor]] = [[self.nothing] for _ in states]
        for name in self.inlets:
            parts = [(i, f) for i, state in enumerate(states) for kind, f in state if kind == name]
            if not parts:
                continue
            owners, features = zip(*parts, strict=True)
            projection, lengths = self.get_projection(name), [len(f.tokens) for f in features]
            tokens = projection.project_tokens(torch.cat([f.tokens for f in features]).to(device))
            # A text's features already encode their positions. Pooled media features don't.
            positions = _encode_positions(max(lengths), self.width, device)
            for owner, piece in zip(owners, tokens.split(lengths), strict=True):
                memories[owner].append(piece if name == "text" else piece + positions[: len(piece)])
            summaries = torch.stack([f.summary for f in features]).to(device)
            summaries = projection.scale_summaries(summaries)
            if self.training:
                summaries += torch.randn_like(summaries) * self.noise / summaries.shape[1] ** 0.5
            by_state = candidates.new_zeros(len(states), self.width).index_add(
                0, torch.tensor(owners, device=device), summaries @ projection.read.weight
            )
            scores = scores + (normed * by_state[:, None]).sum(dim=2)
        joined = list(map(torch.cat, memories))
        memory = pad_sequence(joined, batch_first=True)
        mask = padding_mask(list(map(len, joined)), device)
        for block in self.blocks:
            candidates = block(candidates, memory, mask)
        return scores.add(self.out(self.norm(candidates))[:, :, 0])
