"""Runs a transformer on evidence and a claim together, to get logits for YES, NO and TBD."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from decisiontool.learning.backbones import Backbone
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.batching import map_batches, masked_mean, pad_right
from decisiontool.learning.encoders.conversion import TraceableModel
from decisiontool_runtime.arrays import Ints, Matrix
from decisiontool_runtime.heads.claim_pairs import ClaimPair
from decisiontool_runtime.schema import claims

PairTokens = dict[str, list[int]]
"""The tokenizer's output for one pair, such as `input_ids` and `attention_mask`."""

_Batch = dict[str, Tensor]

_TOKENS_PER_BATCH = 1024


class CrossEncoder(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        verdicts: Sequence[str] | None,
        max_tokens: int,
        dtype: torch.dtype,
    ) -> None:
        """Load the backbone. A plain encoder has no `verdicts`, and gets a new classifier."""
        super().__init__()
        self.tokenizer, self.dtype = backbone.load_tokenizer(), dtype
        self.window = min(max_tokens, self.tokenizer.model_max_length)
        verdicts = verdicts or claims.VERDICTS
        self._order = [verdicts.index(verdict) for verdict in claims.VERDICTS]
        self.model, self.new_parameter_names = backbone.load_classifier(len(verdicts))
        self.model.requires_grad_(False)

    def tokenize(self, pairs: Sequence[ClaimPair], mark_overflow: bool = False) -> list[PairTokens]:
        """Tokenize the pairs, truncating the longer text of each to fit the window.

        With `mark_overflow`, a pair that doesn't fit keeps one token more than the window.
        """
        cut = {text: self._shorten(text) for text in set(chain.from_iterable(pairs))}
        sides = ([cut[text] for text in side] for side in zip(*pairs, strict=True))
        return self._tokenize(self.window + mark_overflow, *sides)

    def _shorten(self, text: str) -> str:
        """Cut a long text to two windows, so that it isn't tokenized in full for every claim."""
        if len(text) < 8 * self.window or not self.tokenizer.is_fast:
            return text
        options = {"truncation": True, "max_length": 2 * self.window, "add_special_tokens": False}
        spans = self.tokenizer(text, return_offsets_mapping=True, **options)["offset_mapping"]
        cuts_end = len(spans) == 2 * self.window and self.tokenizer.truncation_side == "right"
        return text[: spans[-1][1]] if cuts_end else text

    def _tokenize(self, length: int, *texts: list[str]) -> list[PairTokens]:
        encoded = self.tokenizer(*texts, truncation=True, max_length=length)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def forward(self, pairs: Sequence[PairTokens]) -> Tensor:
        """Return [pairs, 3]: the logits of YES, NO and TBD."""
        return self._map(pairs, lambda inputs: self.model(**inputs).logits)[:, self._order]

    def forward_with_features(self, pairs: Sequence[PairTokens]) -> Tensor:
        """Return [pairs, 3 + hidden]: the logits, and then the mean token state of an inner layer.

        An inner layer's features are less specialised than the last layer's.
        """
        return self._map(pairs, self._run_with_features)

    def _run_with_features(self, inputs: _Batch) -> Tensor:
        output = self.model(**inputs, output_hidden_states=True)
        hidden = output.hidden_states[(len(output.hidden_states) - 1) * 2 // 3].float()
        mask = inputs.get("attention_mask")
        features = hidden.mean(dim=1) if mask is None else masked_mean(hidden, mask)
        return torch.cat([output.logits[:, self._order].float(), features], dim=1)

    def make_traceable(self) -> TraceableModel:
        def split_output(rows: Matrix) -> list[Matrix]:
            return [rows[:, :3] - rows[:, :3].mean(axis=1, keepdims=True), rows[:, 3:]]

        def run(inputs: _Batch) -> Tensor:
            if self.new_parameter_names:  # New weights belong to one head, and not to the cache.
                raise ValueError(f"its files lack the weights {self.new_parameter_names[0]}")
            return self._run_with_features(inputs)

        return TraceableModel(self.model, self.tokenizer, run, split_output, reads_pairs=True)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return [texts, hidden]: the last layer's mean token state for each text on its own."""

        def run(inputs: _Batch) -> Tensor:
            return masked_mean(self.model.base_model(**inputs)[0].float(), inputs["attention_mask"])

        return self._map(self._tokenize(self.window, list(texts)), run)

    def _map(self, rows: Sequence[PairTokens], run: Callable[[_Batch], Tensor]) -> Tensor:
        """Apply `run` to padded batches of the rows, and return its results in the rows' order."""
        device, padding = self.model.device, {"input_ids": self.tokenizer.pad_token_id or 0}

        def run_batch(batch: Ints) -> Tensor:
            columns = {key: [rows[i][key] for i in batch] for key in rows[0]}
            inputs = {k: pad_right(ids, padding.get(k, 0), device) for k, ids in columns.items()}
            return run(inputs).float()

        lengths = [len(row["input_ids"]) for row in rows]
        with precision.autocast(self.dtype, device):
            return map_batches(run_batch, lengths, _TOKENS_PER_BATCH)
