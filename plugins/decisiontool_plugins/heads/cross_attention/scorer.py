"""The `candidate` head's own network. Its output layers start at zero, and so add nothing."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from decisiontool_plugins.heads.cross_attention.token_features import TokenFeatures

_HEADS, _BLOCKS = 4, 2
_POSITION_WEIGHT = 0.3
_SUMMARY_GAIN = 4.0


def _positions(count: int, width: int, where: torch.device) -> Tensor:
    angles = torch.arange(count)[:, None] * 1e4 ** -torch.linspace(0, 1, width // 2)
    return _POSITION_WEIGHT * torch.cat([angles.sin(), angles.cos()], dim=1).to(where)


def _zeroed(inputs: int, outputs: int) -> nn.Linear:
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
            *(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU()),
            *(nn.Linear(2 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        parts = (self.query(queries), *self.memory(memory).chunk(2, dim=2))
        q, k, v = (each.unflatten(2, (_HEADS, -1)).transpose(1, 2) for each in parts)
        read = scaled_dot_product_attention(q, k, v, mask[:, None, None])
        queries = queries + self.out(read.transpose(1, 2).flatten(2))
        mixed: Tensor = queries + self.mix(queries)
        return mixed


class _InputProjection(nn.Module):
    """Brings one medium's frozen features to the network's scale and width."""

    moments: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.project, self.read = nn.Linear(size, width), _zeroed(width, size)
        self.register_buffer("moments", torch.tensor([0.0, 1, 0, 1])[:, None].repeat(1, size))
        """The mean and the spread of summaries, and then of tokens."""

    def standardise(self, sample: Sequence[TokenFeatures]) -> None:
        """Only until it has learned something, which this would undo."""
        if self.read.weight.any() or len(sample) < 2:
            return
        summaries, tokens = zip(*sample, strict=True)
        for row, values in ((0, torch.stack(summaries)), (2, torch.cat(tokens).float())):
            spread = values.std(dim=0)
            self.moments[row] = values.mean(dim=0)
            self.moments[row + 1] = ((spread + spread.mean()) / 2).clamp(min=1e-3)

    def summaries(self, values: Tensor) -> Tensor:
        return (values - self.moments[0]) / (self.moments[1] * math.sqrt(values.shape[1]))

    def tokens(self, values: Tensor) -> Tensor:
        projected: Tensor = self.project((values.float() - self.moments[2]) / self.moments[3])
        return projected


class CandidateScorer(nn.Module):
    def __init__(self, sizes: Mapping[str, int], width: int, dropout: float, noise: float) -> None:
        """`sizes` gives the features' size for `text`, and for each medium."""
        super().__init__()
        self.width, self.noise = width, noise
        self.inlets = nn.ModuleDict(
            {name: _InputProjection(size, width) for name, size in sizes.items()}
        )
        self.words, self.meaning = (nn.Linear(sizes["text"], width) for _ in range(2))
        self.query_block, self.peers = _AttentionBlock(width, dropout), nn.Linear(width, width)
        self.blocks = nn.ModuleList(_AttentionBlock(width, dropout) for _ in range(_BLOCKS))
        self.nothing = nn.Parameter(torch.zeros(1, width))
        """In every memory, so that a query can attend to none of the state."""
        self.norm, self.out = nn.LayerNorm(width), _zeroed(width, 1)

    def get_projection(self, name: str) -> _InputProjection:
        found = self.inlets[name]
        assert isinstance(found, _InputProjection)
        return found

    def encode_queries(self, tokens: Tensor, mask: Tensor, meanings: Tensor) -> Tensor:
        """[queries, width], from their token embeddings and their sentence embeddings."""
        words = self.words(layer_norm(tokens, tokens.shape[2:]))
        words = words + _positions(words.shape[1], self.width, words.device)
        words = self.query_block(words, words, mask) * mask[:, :, None]
        meaning: Tensor = self.meaning(meanings * math.sqrt(meanings.shape[1]))
        return meaning.add(words.sum(dim=1) / mask.sum(dim=1, keepdim=True))

    def add_field_context(self, candidates: Tensor, mask: Tensor) -> Tensor:
        """[fields, K, width]: each with a pooled view of its own field's candidates."""
        mean = (candidates * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return candidates.add(self.peers(mean)[:, None])

    def forward(
        self, candidates: Tensor, states: Sequence[Sequence[tuple[str, TokenFeatures]]]
    ) -> Tensor:
        """[records, candidates]: each record's candidates, scored against its one memory."""
        where, scores = candidates.device, candidates.new_zeros(candidates.shape[:2])
        asking = layer_norm(candidates, [self.width]) * (_SUMMARY_GAIN / math.sqrt(self.width))
        memories: list[list[Tensor]] = [[self.nothing] for _ in states]
        for name in self.inlets:
            own = [(i, f) for i, state in enumerate(states) for kind, f in state if kind == name]
            if not own:
                continue
            inlet, lengths = (
                self.get_projection(name),
                [len(features.tokens) for _, features in own],
            )
            tokens = inlet.tokens(torch.cat([features.tokens for _, features in own]).to(where))
            # A text's features already know their place, and pooled media's don't.
            order = _positions(max(lengths), self.width, where) * (name != "text")
            for (owner, _), piece in zip(own, tokens.split(lengths), strict=True):
                memories[owner].append(piece + order[: len(piece)])
            summaries = inlet.summaries(torch.stack([f.summary for _, f in own]).to(where))
            if self.training:
                summaries += torch.randn_like(summaries) * self.noise / summaries.shape[1] ** 0.5
            owners = torch.tensor([owner for owner, _ in own], device=where)
            wanted = candidates.new_zeros(len(states), self.width)
            wanted = wanted.index_add(0, owners, summaries @ inlet.read.weight)
            scores = scores + (asking * wanted[:, None]).sum(dim=2)
        joined = list(map(torch.cat, memories))
        memory = pad_sequence(joined, batch_first=True)
        mask = torch.arange(memory.shape[1]) < torch.tensor(list(map(len, joined)))[:, None]
        for block in self.blocks:
            candidates = block(candidates, memory, mask.to(where))
        return scores.add(self.out(self.norm(candidates))[:, :, 0])
