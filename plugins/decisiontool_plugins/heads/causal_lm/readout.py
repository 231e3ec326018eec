"""One forward pass of a causal language model, read only at the answer slots.

A row holds a state once, followed by its questions. Each question attends to the state and to
itself, and its positions go on from the state's end, so it is answered as if it were alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from decisiontool_plugins.heads.causal_lm.prompts import TokenIds

_STATE, _PADDING = 0, -1

# A mask of our own replaces the model's, and with it any limit on how far back it may attend.
_LOCAL_ATTENTION = ("sliding_window", "window_size", "attention_chunk_size")


@dataclass(frozen=True)
class PromptTree:
    state: TokenIds
    branches: list[TokenIds]


class LetterLogits(nn.Module):
    """Stands in for the output layer, so that what a model does to its logits still applies."""

    def __init__(self, whole: nn.Linear, letters: TokenIds) -> None:
        super().__init__()
        self.weight = nn.Parameter(whole.weight[letters], requires_grad=False)
        self.bias = None if whole.bias is None else nn.Parameter(whole.bias[letters], False)
        self.slots: tuple[list[int], list[int]] = ([], [])
        """The row and the column of each slot in the pass that is under way."""

    def forward(self, hidden: Tensor) -> Tensor:
        """[rows, tokens, size] to [1, slots, letters]."""
        # Half precision would round logits of about 20 to the nearest eighth.
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden[self.slots].float(), self.weight, self.bias)[None]


class LetterReadout(nn.Module):
    def __init__(self, model: Any, letters: TokenIds, window: int) -> None:
        """`model` is a causal language model under peft. Its output layer is replaced."""
        super().__init__()
        self.model = model
        self.output = LetterLogits(model.get_output_embeddings(), letters)
        model.set_output_embeddings(self.output)
        config = model.config.get_text_config()
        limits = (getattr(config, name, None) for name in _LOCAL_ATTENTION)
        self.row_tokens = min([window, *filter(None, limits)])
        """The longest row that holds several questions."""
        if not self._keeps_branches_apart(letters):
            self.row_tokens = 0

    @torch.no_grad()
    def _keeps_branches_apart(self, tokens: TokenIds) -> bool:
        """Recurrent models ignore a mask, and ALiBi positions. They get a row for each question."""
        self.eval()
        state, first, second = tokens[:2], tokens[2:7], tokens[7:9]
        alone = self._read([PromptTree(state, [first]), PromptTree(state, [second])])
        with suppress(Exception):
            return _same(self._read([PromptTree(state, [first, second])]), alone)
        return False

    @torch.no_grad()
    def is_causal(self, tokens: TokenIds) -> bool:
        """transformers also loads BERT as a causal model, whose answers would depend on padding."""
        short, long = PromptTree(tokens[:2], [tokens[2:4]]), PromptTree(tokens[:2], [tokens[4:12]])
        return _same(self._read([short, long])[:1], self._read([short]))

    def forward(self, trees: Sequence[PromptTree]) -> Tensor:
        """[branches, letters], in the order given."""
        rows: list[PromptTree] = []
        for tree in trees:
            room = 0
            for branch in tree.branches:
                if len(branch) > room:
                    rows.append(PromptTree(tree.state, []))
                    room = self.row_tokens - len(tree.state)
                rows[-1].branches.append(branch)
                room -= len(branch)
        return self._read(rows)

    def _read(self, rows: Sequence[PromptTree]) -> Tensor:
        ids, positions, parts = [], [], []
        self.output.slots = slot_rows, slot_columns = [], []
        for number, row in enumerate(rows):
            start = len(row.state)
            ids.append(list(row.state))
            positions.append(list(range(start)))
            parts.append([_STATE] * start)
            for part, branch in enumerate(row.branches, 1):
                ids[-1] += branch
                positions[-1] += range(start, start + len(branch))
                parts[-1] += [part] * len(branch)
                slot_rows.append(number)
                slot_columns.append(len(ids[-1]) - 1)
        # Padding goes on the right, where no real token can see it, so plain rows need no mask.
        inputs = {"input_ids": self._padded(ids, 0)}
        if len(slot_rows) > len(rows):
            inputs["position_ids"] = self._padded(positions, 0)
            inputs["attention_mask"] = _mask(self._padded(parts, _PADDING))
        logits: Tensor = self.model(**inputs, use_cache=False).logits[0]
        return logits

    def _padded(self, rows: Sequence[TokenIds], filler: int) -> Tensor:
        width = max(map(len, rows))
        padded = [row + [filler] * (width - len(row)) for row in rows]
        return torch.tensor(padded, device=self.output.weight.device)


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * second.abs().max())


def _mask(parts: Tensor) -> Tensor:
    """[rows, 1, tokens, tokens], to be added to the attention scores."""
    query, key = parts[:, None, :, None], parts[:, None, None, :]
    seen = ((key == _STATE) | (key == query)).tril()
    return torch.where(seen, 0.0, torch.finfo(torch.float32).min)
