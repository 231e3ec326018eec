"""Six scikit-learn baselines, each a logistic regression on a log's successes and corrections.

A baseline reads TF-IDF words and word pairs, MiniLM embeddings or both. It weights either all rows
or all classes equally.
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

    def take(self, indices: Sequence[int]) -> "Texts":
        return Texts([self.rows[i] for i in indices], self.embeddings[list(indices)])


def _get_known_answer(row: Row) -> str | None:
    return row.get("correction") or (row["action"] if row["outcome"] else None)


def _fit_and_predict(form: tuple[str, str | None], log: Texts, test: Texts) -> list[str]:
    log = log.take([i for i, row in enumerate(log.rows) if _get_known_answer(row)])
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, dtype=np.float32)
    vectorizer.fit([row["state"] for row in log.rows])

    def features(texts: Texts) -> Any:
        words = vectorizer.transform([row["state"] for row in texts.rows])
        both = hstack([words, texts.embeddings], format="csr")
        return {"words": words, "embeddings": texts.embeddings, "both": both}[form[0]]

    model = LogisticRegression(C=10, class_weight=form[1], max_iter=300)
    model.fit(features(log), list(map(_get_known_answer, log.rows)))
    probabilities = model.predict_proba(features(test))
    for scores, row in zip(probabilities, test.rows, strict=True):
        if "options" in row:
            # An option that the row doesn't offer can't win.
            scores -= ~np.isin(model.classes_, row["options"])
    return list(model.classes_[probabilities.argmax(axis=1)].tolist())


def _score_pick(pick: str, row: Row) -> float:
    """Return 1 or 0 if the right answer is known, or 0.5 for avoiding an action that failed."""
    if (confirmed := _get_known_answer(row)) is not None:
        return float(pick == confirmed)
    return 0.5 * (row["outcome"] is not None and pick != row["action"])


def _run(log: Texts, test: Texts) -> tuple[int, list[list[str]]]:
    timed = log.rows[0].get("time") is not None
    folds = KFold(_FOLDS) if timed else KFold(_FOLDS, shuffle=True, random_state=0)
    credits = np.zeros(len(FORMS))
    for train, held_out in folds.split(log.embeddings):
        validation = log.take(held_out)
        for index, form in enumerate(FORMS):
            credits[index] += sum(
                map(
                    _score_pick,
                    _fit_and_predict(form, log.take(train), validation),
                    validation.rows,
                )
            )
    return int(credits.argmax()), [_fit_and_predict(form, log, test) for form in FORMS]


def run_baselines(log: Texts, test: Texts) -> tuple[int, list[list[str]]]:
    """Return the index of the best form by cross-validation, and every form's test picks."""
    used = ("state", "action", "outcome", "correction", "time", "options")
    log, test = (
        Texts([{k: row[k] for k in used if k in row} for row in texts.rows], texts.embeddings)
        for texts in (log, test)
    )
    cached = Memory(_CACHE and Path(_CACHE, "baselines"), verbose=0).cache(_run)
    chosen, picks = cached(log, test)
    return chosen, picks
