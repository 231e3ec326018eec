"""Runs a causal language model once, and reads the letters' logits at the answer slots.

A row holds a state once, followed by its questions. Each question attends only to the state and to
itself, and its positions continue from the state's end, so it is answered as if it were alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from decisiontool.learning.encoders.batching import pad_right
from decisiontool_plugins.heads.causal_lm.prompts import TokenIds

# Each token has a segment: the state, padding, or its question's number, counted from 1.
_STATE, _PADDING = 0, -1

# Our attention mask replaces the model's, and would lift these limits on how far back a token may
# attend. So a row with several questions must be no longer than any of them.
_LOCAL_ATTENTION = ("sliding_window", "window_size", "attention_chunk_size")


@dataclass(frozen=True)
class PromptTree:
    """A state and the questions that follow it. Each question is one branch."""

    state: TokenIds
    branches: list[TokenIds]


class LetterLogits(nn.Module):
    """An output layer that computes only the letters' logits, and only at the answer slots.

    It replaces the model's own layer, so any scaling or soft-capping of logits still applies.
    """

    def __init__(self, layer: nn.Linear, letters: TokenIds) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight[letters], requires_grad=False)
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias[letters], False)
        self.slots: tuple[list[int], list[int]] = ([], [])
        """The row and the column of each slot in the current forward pass."""

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [rows, tokens, size] to [1, slots, letters]."""
        # Half precision would round logits of about 20 to the nearest eighth.
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden[self.slots].float(), self.weight, self.bias)[None]


class LetterReadout(nn.Module):
    def __init__(self, model: Any, letters: TokenIds, window: int) -> None:
        """Replace the output layer of `model`, which is a causal language model under peft."""
        super().__init__()
        self.model = model
        self.output = LetterLogits(model.get_output_embeddings(), letters)
        model.set_output_embeddings(self.output)
        config = model.config.get_text_config()
        limits = (getattr(config, name, None) for name in _LOCAL_ATTENTION)
        self.max_row_tokens = min([window, *filter(None, limits)])
        """The maximum length of a row with several questions, or 0 for one question per row."""
        if not self._keeps_branches_apart(letters):
            self.max_row_tokens = 0

    @torch.no_grad()
    def _keeps_branches_apart(self, tokens: TokenIds) -> bool:
        """Test whether questions that share a row are answered as they are alone.

        They are not by recurrent models, which ignore the mask, or by ALiBi models, which ignore
        the positions.
        """
        self.eval()
        state, first, second = tokens[:2], tokens[2:7], tokens[7:9]
        alone = self._run([PromptTree(state, [first]), PromptTree(state, [second])])
        with suppress(Exception):
            return _is_close(self._run([PromptTree(state, [first, second])]), alone)
        return False

    @torch.no_grad()
    def is_causal(self, tokens: TokenIds) -> bool:
        """Test whether padding leaves the answers unchanged.

        transformers also loads bidirectional models, such as BERT, as causal ones.
        """
        short, long = PromptTree(tokens[:2], [tokens[2:4]]), PromptTree(tokens[:2], [tokens[4:12]])
        return _is_close(self._run([short, long])[:1], self._run([short]))

    def forward(self, trees: Sequence[PromptTree]) -> Tensor:
        """Pack the branches into rows, and return [branches, letters] in the order given."""
        rows: list[PromptTree] = []
        for tree in trees:
            room = 0
            for branch in tree.branches:
                if len(branch) > room:
                    rows.append(PromptTree(tree.state, []))
                    room = self.max_row_tokens - len(tree.state)
                rows[-1].branches.append(branch)
                room -= len(branch)
        return self._run(rows)

    def _run(self, rows: Sequence[PromptTree]) -> Tensor:
        ids, positions, segments = [], [], []
        self.output.slots = slot_rows, slot_columns = [], []
        for number, row in enumerate(rows):
            start = len(row.state)
            ids.append(list(row.state))
            positions.append(list(range(start)))
            segments.append([_STATE] * start)
            for segment, branch in enumerate(row.branches, 1):
                ids[-1] += branch
                positions[-1] += range(start, start + len(branch))
                segments[-1] += [segment] * len(branch)
                slot_rows.append(number)
                slot_columns.append(len(ids[-1]) - 1)
        # Padding goes on the right, where no real token can see it, so plain rows need no mask.
        device = self.output.weight.device
        inputs = {"input_ids": pad_right(ids, 0, device)}
        if len(slot_rows) > len(rows):
            inputs["position_ids"] = pad_right(positions, 0, device)
            inputs["attention_mask"] = _build_mask(pad_right(segments, _PADDING, device))
        logits: Tensor = self.model(**inputs, use_cache=False).logits[0]
        return logits


def _is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * second.abs().max())


def _build_mask(segments: Tensor) -> Tensor:
    """Return the [rows, 1, tokens, tokens] mask to add to the attention scores."""
    query, key = segments[:, None, :, None], segments[:, None, None, :]
    visible = ((key == _STATE) | (key == query)).tril()
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min)
