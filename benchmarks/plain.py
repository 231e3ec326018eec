"""The speed baseline of peers.py: embeds a JSON list of texts with sentence-transformers."""

import json
import statistics
import sys
import time
from pathlib import Path

from sentence_transformers import SentenceTransformer

texts = json.loads(Path(sys.argv[1]).read_bytes())
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", local_files_only=True)
began = time.time()
model.encode(texts)
ended, singles = time.time(), []
for text in texts[: int(sys.argv[2])]:
    start = time.perf_counter()
    model.encode(text)
    singles.append(time.perf_counter() - start)
print(json.dumps({"began": began, "ended": ended, "one": statistics.median(singles)}))
