"""The speed baselines of peers.py: each only embeds a JSON list of texts with all-MiniLM-L6-v2.

    python benchmarks/plain.py sentence-transformers|fastembed TEXTS SINGLES

Without HF_HUB_OFFLINE=1, the library first downloads whatever it lacks.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

Embed = Callable[[list[str]], object]


def load_sentence_transformers() -> Embed:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return lambda texts: model.encode(texts)


def load_fastembed() -> Embed:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    # fastembed's own entry for this model may fall back on a host other than the Hub.
    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name)
    # fastembed pads each batch, so it is given the sorted batches that sentence-transformers makes.
    return lambda texts: list(model.embed(sorted(texts, key=len), batch_size=32))


def main(library: str, path: str, count: str) -> None:
    texts = json.loads(Path(path).read_bytes())
    embed = load_fastembed() if library == "fastembed" else load_sentence_transformers()
    began = time.time()
    embed(texts)
    ended, singles = time.time(), []
    for text in texts[: int(count)]:
        start = time.perf_counter()
        embed([text])
        singles.append(time.perf_counter() - start)
    print(json.dumps({"began": began, "ended": ended, "one": statistics.median(singles)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
