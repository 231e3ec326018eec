"""Reads ContractNLI's nested JSON and ESCI's two Parquet tables."""

from collections.abc import Iterator
from typing import Any

from decisiontool.data.sources import Raw

_VERDICTS = {
    "entailment": "the contract says so",
    "contradiction": "the contract says otherwise",
    "not_mentioned": "the contract doesn't say",
}


def read_contract_nli(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each whole contract. The spans that annotators marked as evidence are left out."""
    for split in ("train", "dev", "test"):
        for dataset in raw.json(f"**/{split}.json*"):
            questions = {
                name: {"type": "choice", "instructions": entry["hypothesis"], "criteria": _VERDICTS}
                for name, entry in dataset["labels"].items()
            }
            for document in dataset["documents"]:
                targets = {
                    name: entry["choice"].replace("NotM", "not_m")
                    for name, entry in document["annotation_sets"][0]["annotations"].items()
                }
                row = {"id": document["id"], "text": document["text"]}
                yield split, row | {"questions": questions, "targets": targets}


def read_esci(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow.parquet as pq

    key = ["product_locale", "product_id"]
    columns = ["product_title", "product_brand", "product_color", "product_bullet_point"]
    examples, products = (raw.files(f"**/*_{name}.parquet") for name in ("examples", "products"))
    for example_file, product_file in zip(examples, products, strict=True):
        details = pq.read_table(product_file, columns=key + columns)
        joined = pq.read_table(example_file).join(details, key)
        for batch in joined.sort_by("example_id").to_batches(4096):
            yield from ((row["split"], row) for row in batch.to_pylist())
