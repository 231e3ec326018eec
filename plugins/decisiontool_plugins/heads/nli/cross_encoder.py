"""A transformer that reads evidence and a claim together, and gives YES, NO and TBD a logit."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decisiontool.errors import ModelError
from decisiontool.learning.backbones import Backbone
from decisiontool.learning.inference import batch_by_length
from decisiontool.schema import claims
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.nli.claim_pairs import ClaimPair

PairTokens = dict[str, list[int]]

_TOKENS_PER_BATCH = 1024


class CrossEncoder(nn.Module):
    def __init__(self, backbone: Backbone, max_tokens: int, dtype: torch.dtype) -> None:
        """A backbone that classifies inference keeps its classifier. Any other gets a new one."""
        super().__init__()
        self.tokenizer, self.dtype = backbone.load_tokenizer(), dtype
        self.window = min(max_tokens, self.tokenizer.model_max_length)
        config = backbone.config
        labels = {int(place): name for place, name in config.get("id2label", {}).items()}
        verdicts = claims.parse_verdicts(tuple(labels[place] for place in sorted(labels))) or ()
        if claims.TBD not in verdicts:
            if any("SequenceClassification" in name for name in config.get("architectures", [])):
                raise ModelError(
                    f"{backbone.name} classifies into something other than entailment, "
                    "contradiction and neutral. Name an inference model or a plain encoder."
                )
            verdicts = claims.VERDICTS
        self._order = [verdicts.index(verdict) for verdict in claims.VERDICTS]
        self.model, self.new_parameter_names = backbone.load_classifier(len(verdicts))
        self.model.requires_grad_(False)

    def tokenize(self, pairs: Sequence[ClaimPair], *, whole: bool = False) -> list[PairTokens]:
        """The longer of the two texts is cut to fit. `whole` keeps one token more, to show that."""
        cut = {text: self._start_of(text) for text in set(chain.from_iterable(pairs))}
        sides = ([cut[text] for text in side] for side in zip(*pairs, strict=True))
        return self._tokenize(self.window + whole, *sides)

    def _start_of(self, text: str) -> str:
        """More than a window of it. Or all of a long one would be tokenised for each claim."""
        if len(text) < 8 * self.window or not self.tokenizer.is_fast:
            return text
        given = {"truncation": True, "max_length": 2 * self.window, "add_special_tokens": False}
        spans = self.tokenizer(text, return_offsets_mapping=True, **given)["offset_mapping"]
        cuts_end = len(spans) == 2 * self.window and self.tokenizer.truncation_side == "right"
        return text[: spans[-1][1]] if cuts_end else text

    def _tokenize(self, length: int, *texts: list[str]) -> list[PairTokens]:
        encoded = self.tokenizer(*texts, truncation=True, max_length=length)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def forward(self, pairs: Sequence[PairTokens]) -> Tensor:
        """[pairs, 3]"""
        return self._each(pairs, lambda inputs: self.model(**inputs).logits)[:, self._order]

    def forward_with_features(self, pairs: Sequence[PairTokens]) -> Tensor:
        """[pairs, 3 + hidden]. The features are an inner layer's, which are less specialised."""

        def both(inputs: dict[str, Tensor]) -> Tensor:
            output = self.model(**inputs, output_hidden_states=True)
            hidden = output.hidden_states[(len(output.hidden_states) - 1) * 2 // 3]
            return torch.cat([output.logits[:, self._order].float(), _mean(hidden, inputs)], dim=1)

        return self._each(pairs, both)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """[texts, hidden]: the mean of the last layer over each text on its own."""
        tokens = self._tokenize(self.window, list(texts))
        return self._each(tokens, lambda inputs: _mean(self.model.base_model(**inputs)[0], inputs))

    def _each(self, rows: Sequence[PairTokens], run: Callable[[dict[str, Tensor]], Any]) -> Tensor:
        batches = batch_by_length(
            np.array([len(row["input_ids"]) for row in rows]), _TOKENS_PER_BATCH
        )
        with precision.autocast(self.dtype, self.model.device):
            parts = [run(self._padded([rows[i] for i in batch])).float() for batch in batches]
        return torch.cat(parts)[np.argsort(np.concatenate(batches))]

    def _padded(self, rows: Sequence[PairTokens]) -> dict[str, Tensor]:
        # Always on the right, whatever the tokenizer prefers: positions count from the left.
        width, pad = len(rows[0]["input_ids"]), {"input_ids": self.tokenizer.pad_token_id or 0}
        return {
            key: torch.tensor(
                [row[key] + [pad.get(key, 0)] * (width - len(row[key])) for row in rows],
                device=self.model.device,
            )
            for key in rows[0]
        }


def _mean(hidden: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    mask = inputs["attention_mask"]
    return (hidden.float() * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
