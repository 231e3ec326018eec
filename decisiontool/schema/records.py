"""The plugin contract for the records that a head reads. The runtime defines and documents them."""

from decisiontool_runtime.schema.records import (
    DEFAULT_QUESTION,
    Content,
    Field,
    Kind,
    Option,
    Record,
    Structured,
    as_text,
)

__all__ = [
    "DEFAULT_QUESTION",
    "Content",
    "Field",
    "Kind",
    "Option",
    "Record",
    "Structured",
    "as_text",
]
