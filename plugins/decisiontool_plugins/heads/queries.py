"""The candidates of some records as the `candidate` head reads them, and the limits on those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from decisiontool.errors import InputError
from decisiontool.learning.head import Resources
from decisiontool.schema.distinct import distinct_fields
from decisiontool.schema.records import Field, Option, Record, as_text
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads.embedding import Embedder, frozen_model
from decisiontool_plugins.heads.option_text import named, option_text

QUERY_TOKENS, PADDED_TOKENS, FIELDS = 512, 16_384, 64


def query_text(field: Field, option: Option) -> str:
    own = as_text(option.description) if field.kind == "score" else named(option)
    parts = (as_text(field.instructions), named(field.label) if field.label else "", own)
    return " ".join(filter(None, parts))


@lru_cache(maxsize=1 << 16)
def _token_ids(embedder: Embedder, text: str) -> tuple[int, ...]:
    text = text.lower() if embedder.modules.do_lower_case else text
    ids = embedder.tokenizer(text, truncation=True, max_length=QUERY_TOKENS + 1).input_ids
    return tuple(ids or [0])


def check_limits(embedder: Embedder, records: Sequence[Record]) -> None:
    """Nothing is ever cut to fit."""
    fields, field_of = distinct_fields(records)
    longest = [max(len(_token_ids(embedder, query_text(f, o))) for o in f.options) for f in fields]
    places = iter(field_of.tolist())
    for record in records:
        tokens = max(longest[next(places)] for _ in record.fields)
        padded = tokens * sum(len(field.options) for field in record.fields)
        if len(record.fields) > FIELDS:
            why = f"asks {len(record.fields)} fields, and the most is {FIELDS}"
        elif tokens > QUERY_TOKENS:
            why = f"has a question that with one of its options passes {QUERY_TOKENS} tokens"
        elif padded > PADDED_TOKENS:
            why = f"has {padded:,} padded tokens of questions and options, over {PADDED_TOKENS:,}"
        else:
            continue
        raise InputError(
            f"Record {record.id!r} {why}. Ask less at once of the candidate head, or use the "
            "encoder head (--profile default)."
        )


@dataclass(frozen=True)
class Queries:
    menu_of: Ints
    """[fields]: a row of `menus`."""
    menus: Ints
    """[distinct fields, K]: queries, padded with -1."""
    tokens: list[Tensor]
    """For each query, rows of `table`."""
    table: Tensor
    """The backbone's token embeddings."""
    meanings: Tensor
    """[queries, D]: the sentence embeddings that the `encoder` head would give the options."""
    blank: Tensor
    """[queries]: true for the no of an independent label, which resembles nothing."""

    @classmethod
    def of(cls, embedder: Embedder, records: Sequence[Record], resources: Resources) -> "Queries":
        fields, menu_of = distinct_fields(records)
        found: dict[tuple[str, str, bool], int] = {}
        menus = np.full((len(fields), max(len(field.options) for field in fields)), -1)
        for menu, field in zip(menus, fields, strict=True):
            for k, option in enumerate(field.options):
                blank = field.label is not None and option.key == "false"
                key = (query_text(field, option), option_text(field, option), blank)
                menu[k] = found.setdefault(key, len(found))
        texts = {text: i for i, text in enumerate(dict.fromkeys(key[1] for key in found))}
        return cls(
            menu_of,
            menus,
            tokens=[torch.tensor(_token_ids(embedder, key[0])) for key in found],
            table=frozen_model(embedder.backbone).get_input_embeddings().weight.detach(),
            meanings=embedder.frozen(list(texts), resources)[[texts[key[1]] for key in found]],
            blank=torch.tensor([key[2] for key in found]),
        )
