import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.sparse import csr_array

from decisiontool.stacking.clusters import fit_clusters
from decisiontool_runtime.schema.records import Record
from decisiontool_runtime.stack.features import StateFeatures


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def fit(embeddings, texts=None, table=None, folds=5):
    size = len(embeddings)
    records = [Record("", text, ()) for text in texts or map(str, range(size))]
    table = np.zeros((size, 0)) if table is None else table
    features = StateFeatures(embeddings, csr_array((size, 0)), table.astype(np.float32))
    return fit_clusters(records, features, np.arange(size) % folds)


def draw_topics(random, topics, size):
    return unit(topics[random.integers(len(topics), size=size)] + random.normal(size=(size, 64)))


def test_other_topics_are_unfamiliar_and_out_of_fold_scores_are_like_new_ones():
    random = np.random.default_rng(0)
    topics = random.normal(size=(12, 64))
    logged, new = draw_topics(random, topics[:6], 600), draw_topics(random, topics[:6], 600)
    clusters = fit(logged)
    held_out = np.concatenate([clusters.familiarity(logged[k::5], k) for k in range(5)])
    assert clusters.familiarity(new).mean() == pytest.approx(held_out.mean(), abs=0.01)
    assert clusters.familiarity(logged).mean() > held_out.mean() + 0.02
    others = clusters.familiarity(draw_topics(random, topics[6:], 200))
    assert np.mean(others < np.quantile(held_out, 0.02)) > 0.99


def test_every_centre_mixes_five_different_texts_and_no_text_is_in_two():
    vectors = unit(np.random.default_rng(0).normal(size=(120, 256)))
    # The first text is pasted 30 more times into its fold, with other case and punctuation.
    rows = [*range(120), *[0, 1] * 30]
    texts = [f"text {row}" if i < 120 else f"TEXT {row}" + "!" * i for i, row in enumerate(rows)]
    clusters = fit(vectors[rows], texts, folds=2)
    weights = np.array([nnls(vectors.T, centre.astype(float))[0] for centre in clusters.centres])
    members = weights > 0.01
    assert members.sum(axis=1).min() >= 5
    assert (members.sum(axis=0) == 1).all()
    assert all(np.ptp(row[row > 0.01]) < 0.01 for row in weights)


def test_too_few_different_states_give_no_clusters():
    vectors = unit(np.random.default_rng(0).normal(size=(200, 8)))
    assert fit(vectors[:20]) is None
    assert fit(vectors, ["yes", "no", "maybe", "later"] * 50) is None
    assert fit(vectors[:, :0]) is None


def test_without_text_extreme_structured_fields_are_unfamiliar():
    random = np.random.default_rng(0)
    table = np.column_stack(
        [random.normal(50, 10, 600), random.normal(0, 1e-3, 600), random.random(600) < 0.3]
    )
    table[::7, 1] = np.nan
    clusters = fit(np.ones((500, 1), np.float32), [""] * 500, table[:500])
    extreme = np.array([[500, 0, 0], [50, -0.01, 1], [1e30, np.nan, 0]])
    assert clusters.familiarity(extreme).max() < clusters.familiarity(table[500:]).min()
