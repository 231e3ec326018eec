"""Tokenizing a text into chunks that fit a backbone's window."""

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
    """Each encoding is a text's first window, and its `overflowing` the rest."""
    if (found := _plain_bert(backbone)) is None:
        whole = backbone.load_tokenizer()
        with backbone.report_load_errors():
            found = whole.backend_tokenizer, whole.model_max_length, whole.truncation_side
    tokenizer, most, side = found
    tokenizer.no_padding()
    tokenizer.enable_truncation(
        int(min(max_tokens, most)), direction="right" if keep_start else side
    )
    if lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([each for each in steps if each is not None])
    return tokenizer


def rechunk_with_prefix(tokenizer: Tokenizer, first: Encoding, prefix: str) -> list[list[int]]:
    """Cut what overflows the first chunk again, so that every chunk starts with the prefix."""
    # The prefix's last space belongs to the next word's token, in tokenizers that keep spaces.
    repeated = tokenizer.encode(prefix.rstrip(" "), add_special_tokens=False).ids
    own = [place for place, special in enumerate(first.special_tokens_mask) if not special]
    if (room := len(own) - len(repeated)) < 1:
        raise InputError(
            f"The prefix {prefix!r} fills the window of {len(first)} tokens. Shorten head.prefix, "
            "or widen the window."
        )
    before, after = first.ids[: own[0]] + repeated, first.ids[own[-1] + 1 :]
    rest = [i for each in first.overflowing for i in each.ids[own[0] : len(each) - len(after)]]
    return [first.ids, *(before + rest[i : i + room] + after for i in range(0, len(rest), room))]


def _plain_bert(backbone: Backbone) -> tuple[Tokenizer, float, str] | None:
    """Without importing transformers, if it would build just the tokenizer that is in the file."""
    with suppress(Exception):  # transformers then says what is wrong.
        config = json.loads((backbone.folder / "tokenizer_config.json").read_bytes())
        if config["tokenizer_class"] not in ("BertTokenizer", "BertTokenizerFast"):
            return None
        tokenizer = Tokenizer.from_file(str(backbone.folder / "tokenizer.json"))
        own = tokenizer.normalizer
        if isinstance(own, normalizers.BertNormalizer) and (
            own.lowercase == config.get("do_lower_case", True)
            and own.strip_accents == config.get("strip_accents")
            and own.handle_chinese_chars == config.get("tokenize_chinese_chars", True)
            and tokenizer.post_processor is not None
        ):
            most = config.get("model_max_length", float("inf"))
            return tokenizer, most, config.get("truncation_side", "right")
    return None
