"""Turns options into the `candidate` head's queries, and enforces the limits on their size.

A query is the text of a question joined with the text of one of its options.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from decisiontool.errors import InputError
from decisiontool.learning.encoders.embedder import Embedder
from decisiontool.learning.encoders.torch_embedding import load_frozen_model
from decisiontool.learning.resources import Resources
from decisiontool_runtime.arrays import Ints, deduplicate, deduplicate_rows
from decisiontool_runtime.heads import option_text
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.records import Field, Option, Record, as_text

MAX_QUERY_TOKENS, MAX_PADDED_TOKENS, MAX_FIELDS = 512, 16_384, 64


def format_query(field: Field, option: Option) -> str:
    label = option_text.format_named_option(field.label) if field.label else ""
    parts = (as_text(field.instructions), label, option_text.format_choice_or_level(field, option))
    return " ".join(filter(None, parts))


@lru_cache(maxsize=1 << 16)
def _tokenize(embedder: Embedder, text: str) -> tuple[int, ...]:
    text = text.lower() if embedder.modules.do_lower_case else text
    ids = embedder.tokenizer(text, truncation=True, max_length=MAX_QUERY_TOKENS + 1).input_ids
    return tuple(ids or [0])


def check_limits(embedder: Embedder, records: Sequence[Record]) -> None:
    """Raise InputError for a record that exceeds a limit. Queries are never truncated to fit."""
    fields, field_of = deduplicate_fields(records)
    longest = [max(len(_tokenize(embedder, format_query(f, o))) for o in f.options) for f in fields]
    indices = iter(field_of.tolist())
    for record in records:
        tokens = max(longest[next(indices)] for _ in record.fields)
        padded = tokens * sum(len(field.options) for field in record.fields)
        if len(record.fields) > MAX_FIELDS:
            why = f"asks {len(record.fields)} fields, and the limit is {MAX_FIELDS}"
        elif tokens > MAX_QUERY_TOKENS:
            why = f"has a question and option that together exceed {MAX_QUERY_TOKENS} tokens"
        elif padded > MAX_PADDED_TOKENS:
            why = f"has {padded:,} padded query tokens, and the limit is {MAX_PADDED_TOKENS:,}"
        else:
            continue
        raise InputError(
            f"Record {record.id!r} {why}. Give the candidate head fewer or shorter questions and "
            "options, or use the encoder head (--profile default)."
        )


@dataclass(frozen=True)
class OptionQueries:
    """The distinct queries of some records."""

    field_of: Ints
    """[fields]: each field's row of `option_table`."""
    option_table: Ints
    """[distinct fields, K]: the index of each option's query, padded with -1."""
    tokens: list[Tensor]
    """Each query's token ids, which are rows of `token_embeddings`."""
    token_embeddings: Tensor
    """The backbone's input embedding matrix."""
    sentence_embeddings: Tensor
    """[queries, D]: the sentence embeddings that the `encoder` head would give the options."""
    blank: Tensor
    """[queries]: true for an independent label's "no", whose similarity is `label_cosine`."""


def build_queries(
    embedder: Embedder, records: Sequence[Record], resources: Resources
) -> OptionQueries:
    fields, field_of = deduplicate_fields(records)
    rows = [[_describe(field, option) for option in field.options] for field in fields]
    options, table = deduplicate_rows(rows)
    queries, sentences, blank = zip(*options, strict=True)
    tokens = [torch.tensor(_tokenize(embedder, query)) for query in queries]
    vocabulary = load_frozen_model(embedder.backbone).get_input_embeddings().weight.detach()
    texts, text_of = deduplicate(sentences)
    embedded = torch.from_numpy(embedder.build_encoder(resources).embed(texts)[text_of])
    return OptionQueries(field_of, table, tokens, vocabulary, embedded, torch.tensor(blank))


def _describe(field: Field, option: Option) -> tuple[str, str, bool]:
    """Return the option's query, its text for a sentence embedding, and its `blank` flag."""
    sentence = option_text.format_option_text(field, option)
    return format_query(field, option), sentence, option_text.is_negated_label(field, option)
