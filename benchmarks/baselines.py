"""Six ten-line scikit-learn baselines: logistic regression on a log's successes and corrections.

Each reads TF-IDF words and word pairs, MiniLM embeddings or both, and is plain or class-balanced.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Memory
from log_cases import Row
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

FORMS = tuple(product(("words", "embeddings", "both"), (None, "balanced")))

_CACHE = os.environ.get("DECISIONTOOL_CACHE")
_FOLDS = 3


@dataclass(frozen=True)
class Texts:
    rows: Sequence[Row]
    embeddings: Any

    def take(self, places: Sequence[int]) -> "Texts":
        return Texts([self.rows[i] for i in places], self.embeddings[list(places)])


def _confirmed(row: Row) -> str | None:
    return row.get("correction") or (row["action"] if row["outcome"] else None)


def _picks(form: tuple[str, str | None], log: Texts, asked: Texts) -> list[str]:
    log = log.take([i for i, row in enumerate(log.rows) if _confirmed(row)])
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, dtype=np.float32)
    vectorizer.fit([row["state"] for row in log.rows])

    def features(texts: Texts) -> Any:
        words = vectorizer.transform([row["state"] for row in texts.rows])
        both = hstack([words, texts.embeddings], format="csr")
        return {"words": words, "embeddings": texts.embeddings, "both": both}[form[0]]

    model = LogisticRegression(C=10, class_weight=form[1], max_iter=300)
    model.fit(features(log), list(map(_confirmed, log.rows)))
    chances = model.predict_proba(features(asked))
    for own, row in zip(chances, asked.rows, strict=True):
        if "options" in row:
            own -= ~np.isin(model.classes_, row["options"])
    return list(model.classes_[chances.argmax(axis=1)].tolist())


def _credit(pick: str, row: Row) -> float:
    """1 or 0 where the log settles the pick, and a half where it only rules out another option."""
    if (confirmed := _confirmed(row)) is not None:
        return float(pick == confirmed)
    return 0.5 * (row["outcome"] is not None and pick != row["action"])


def _run(log: Texts, test: Texts) -> tuple[int, list[list[str]]]:
    timed = log.rows[0].get("time") is not None
    folds = KFold(_FOLDS) if timed else KFold(_FOLDS, shuffle=True, random_state=0)
    credits = np.zeros(len(FORMS))
    for kept, held in folds.split(log.embeddings):
        asked = log.take(held)
        for place, form in enumerate(FORMS):
            credits[place] += sum(map(_credit, _picks(form, log.take(kept), asked), asked.rows))
    return int(credits.argmax()), [_picks(form, log, test) for form in FORMS]


def run_baselines(log: Texts, test: Texts) -> tuple[int, list[list[str]]]:
    """The place of the form that out-of-fold outcomes favour, and every form's test picks."""
    used = ("state", "action", "outcome", "correction", "time", "options")
    log, test = (
        Texts([{k: row[k] for k in used if k in row} for row in each.rows], each.embeddings)
        for each in (log, test)
    )
    cached = Memory(_CACHE and Path(_CACHE, "baselines"), verbose=0).cache(_run)
    chosen, picks = cached(log, test)
    return chosen, picks
