"""The candidates of some records as the `candidate` head reads them, and the limits on those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from decisiontool.errors import InputError
from decisiontool.learning.head import Resources
from decisiontool.schema.distinct import deduplicate_fields
from decisiontool.schema.records import Field, Option, Record, as_text
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads.embeddings.embedder import Embedder, load_frozen_model
from decisiontool_plugins.heads.option_text import format_named_option, format_option_text

MAX_QUERY_TOKENS, MAX_PADDED_TOKENS, MAX_FIELDS = 512, 16_384, 64


def format_query(field: Field, option: Option) -> str:
    own = as_text(option.description) if field.kind == "score" else format_named_option(option)
    parts = (
        as_text(field.instructions),
        format_named_option(field.label) if field.label else "",
        own,
    )
    return " ".join(filter(None, parts))


@lru_cache(maxsize=1 << 16)
def _token_ids(embedder: Embedder, text: str) -> tuple[int, ...]:
    text = text.lower() if embedder.modules.do_lower_case else text
    ids = embedder.tokenizer(text, truncation=True, max_length=MAX_QUERY_TOKENS + 1).input_ids
    return tuple(ids or [0])


def check_limits(embedder: Embedder, records: Sequence[Record]) -> None:
    """Nothing is ever cut to fit."""
    fields, field_of = deduplicate_fields(records)
    longest = [
        max(len(_token_ids(embedder, format_query(f, o))) for o in f.options) for f in fields
    ]
    places = iter(field_of.tolist())
    for record in records:
        tokens = max(longest[next(places)] for _ in record.fields)
        padded = tokens * sum(len(field.options) for field in record.fields)
        if len(record.fields) > MAX_FIELDS:
            why = f"asks {len(record.fields)} fields, and the most is {MAX_FIELDS}"
        elif tokens > MAX_QUERY_TOKENS:
            why = f"has a question that with one of its options passes {MAX_QUERY_TOKENS} tokens"
        elif padded > MAX_PADDED_TOKENS:
            why = (
                f"has {padded:,} padded tokens of questions and options, over {MAX_PADDED_TOKENS:,}"
            )
        else:
            continue
        raise InputError(
            f"Record {record.id!r} {why}. Ask less at once of the candidate head, or use the "
            "encoder head (--profile default)."
        )


@dataclass(frozen=True)
class OptionQueries:
    menu_of: Ints
    """[fields]: a row of `menus`."""
    menus: Ints
    """[distinct fields, K]: queries, padded with -1."""
    tokens: list[Tensor]
    """For each query, rows of `table`."""
    token_embeddings: Tensor
    """The backbone's token embeddings."""
    sentence_embeddings: Tensor
    """[queries, D]: the sentence embeddings that the `encoder` head would give the options."""
    blank: Tensor
    """[queries]: true for the no of an independent label, which resembles nothing."""

    @classmethod
    def from_records(
        cls, embedder: Embedder, records: Sequence[Record], resources: Resources
    ) -> "OptionQueries":
        fields, menu_of = deduplicate_fields(records)
        found: dict[tuple[str, str, bool], int] = {}
        menus = np.full((len(fields), max(len(field.options) for field in fields)), -1)
        for menu, field in zip(menus, fields, strict=True):
            for k, option in enumerate(field.options):
                blank = field.label is not None and option.key == "false"
                key = (format_query(field, option), format_option_text(field, option), blank)
                menu[k] = found.setdefault(key, len(found))
        texts = {text: i for i, text in enumerate(dict.fromkeys(key[1] for key in found))}
        return cls(
            menu_of,
            menus,
            tokens=[torch.tensor(_token_ids(embedder, key[0])) for key in found],
            token_embeddings=load_frozen_model(embedder.backbone)
            .get_input_embeddings()
            .weight.detach(),
            sentence_embeddings=embedder.embed_frozen(list(texts), resources)[
                [texts[key[1]] for key in found]
            ],
            blank=torch.tensor([key[2] for key in found]),
        )
