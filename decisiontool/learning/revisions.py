"""The Hub commits of the models that the bundled profiles name.

They are kept here and not in the profiles, because a profile that extends a bundled one and changes
`backbone` would inherit the commit of another model.
"""

MINILM = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MPNET = "e8c3b32edf5434bc2275fc9bab85f82640a19130"
MULTILINGUAL_MINILM = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"

TESTED = {
    "sentence-transformers/all-MiniLM-L6-v2": MINILM,
    "sentence-transformers/all-mpnet-base-v2": MPNET,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": MULTILINGUAL_MINILM,
    "cross-encoder/nli-MiniLM2-L6-H768": "b95119ce93d3e065de6214e38cd4a97b0f2f2c6d",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
}
