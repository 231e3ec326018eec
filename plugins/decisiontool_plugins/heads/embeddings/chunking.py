"""Splits the tokens of a text into chunks that fit a backbone's window."""

import json
from contextlib import suppress
from functools import lru_cache

from tokenizers import Encoding, Tokenizer, normalizers

from decisiontool.errors import InputError
from decisiontool.learning.backbones import Backbone


@lru_cache(maxsize=8)
def load_chunk_tokenizer(
    backbone: Backbone, max_tokens: int, lower_case: bool = False, keep_start: bool = False
) -> Tokenizer:
    """Return a tokenizer whose encoding of a text is the first chunk, with the rest `overflowing`.

    With `keep_start`, the first chunk is the text's start even if the model truncates on the left.
    """
    if (loaded := _load_plain_bert(backbone)) is None:
        wrapper = backbone.load_tokenizer()
        with backbone.report_load_errors():
            loaded = wrapper.backend_tokenizer, wrapper.model_max_length, wrapper.truncation_side
    tokenizer, max_length, side = loaded
    tokenizer.no_padding()
    direction = "right" if keep_start else side
    tokenizer.enable_truncation(int(min(max_tokens, max_length)), direction=direction)
    if lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer


def rechunk_with_prefix(tokenizer: Tokenizer, first: Encoding, prefix: str) -> list[list[int]]:
    """Split the overflow of the first chunk again, so that every chunk starts with the prefix."""
    # The prefix's last space belongs to the next word's token, in tokenizers that keep spaces.
    repeated = tokenizer.encode(prefix.rstrip(" "), add_special_tokens=False).ids
    body = [i for i, special in enumerate(first.special_tokens_mask) if not special]
    if (room := len(body) - len(repeated)) < 1:
        raise InputError(
            f"The prefix {prefix!r} fills the window of {len(first)} tokens. Shorten head.prefix, "
            "or widen the window."
        )
    before, after = first.ids[: body[0]] + repeated, first.ids[body[-1] + 1 :]
    rest = [i for part in first.overflowing for i in part.ids[body[0] : len(part) - len(after)]]
    return [first.ids, *(before + rest[i : i + room] + after for i in range(0, len(rest), room))]


def _load_plain_bert(backbone: Backbone) -> tuple[Tokenizer, float, str] | None:
    """Load a BERT tokenizer, its maximum length and its truncation side without transformers.

    Return None unless transformers would build exactly the tokenizer in `tokenizer.json`.
    """
    with suppress(Exception):  # The caller falls back on transformers, which reports the fault.
        config = json.loads((backbone.folder / "tokenizer_config.json").read_bytes())
        if config["tokenizer_class"] not in ("BertTokenizer", "BertTokenizerFast"):
            return None
        tokenizer = Tokenizer.from_file(str(backbone.folder / "tokenizer.json"))
        normalizer = tokenizer.normalizer
        if isinstance(normalizer, normalizers.BertNormalizer) and (
            normalizer.lowercase == config.get("do_lower_case", True)
            and normalizer.strip_accents == config.get("strip_accents")
            and normalizer.handle_chinese_chars == config.get("tokenize_chinese_chars", True)
            and tokenizer.post_processor is not None
        ):
            max_length = config.get("model_max_length", float("inf"))
            return tokenizer, max_length, config.get("truncation_side", "right")
    return None
