"""Readers for ContractNLI's nested JSON, and for ESCI's two tables."""

from collections.abc import Iterator
from typing import Any

from decisiontool.data.sources import Raw

_VERDICTS = {
    "entailment": "the contract says so",
    "contradiction": "the contract says otherwise",
    "not_mentioned": "the contract doesn't say",
}


def read_contract_nli(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    """The whole contract, and never the spans that were marked as evidence."""
    for split in ("train", "dev", "test"):
        for whole in raw.json(f"**/{split}.json*"):
            questions = {
                name: {"type": "choice", "instructions": own["hypothesis"], "criteria": _VERDICTS}
                for name, own in whole["labels"].items()
            }
            for document in whole["documents"]:
                targets = {
                    name: own["choice"].replace("NotM", "not_m")
                    for name, own in document["annotation_sets"][0]["annotations"].items()
                }
                row = {"id": document["id"], "text": document["text"]}
                yield split, row | {"questions": questions, "targets": targets}


def read_esci(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow.parquet as pq

    key = ["product_locale", "product_id"]
    about = ["product_title", "product_brand", "product_color", "product_bullet_point"]
    examples, products = (raw.files(f"**/*_{name}.parquet") for name in ("examples", "products"))
    for first, second in zip(examples, products, strict=True):
        joined = pq.read_table(first).join(pq.read_table(second, columns=key + about), key)
        for batch in joined.sort_by("example_id").to_batches(4096):
            yield from ((row["split"], row) for row in batch.to_pylist())
