"""Tests each part of the stack against scikit-learn, a direct computation or a simulation."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from decisiontool.stacking import baseline
from decisiontool.stacking.arrays import one_hot, to_scipy
from decisiontool.stacking.baseline import OutcomeSupport, bound_lead
from decisiontool.stacking.cross_fit import CrossFitPlan
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.linear import SoftmaxTargets, fit_softmax
from decisiontool.stacking.soft_labels import _leave_one_out
from decisiontool.stacking.stack import fit_stack
from decisiontool.stacking.stack_weights import WeightPrior, fit_weights
from decisiontool.stacking.trees import fit_trees
from decisiontool.stats.outcome_likelihood import NO_FLIPS, FlipRates
from decisiontool_runtime.stack.features import SparseRows, StateFeatures
from decisiontool_runtime.stack.linear_model import LinearModel
from decisiontool_runtime.stack.structured_fields import StructuredEncoder
from decisiontool_runtime.stack.tfidf import TfidfVocabulary, count_terms

F = np.float32


def clusters(seed, n, k, spread=0.25, size=12):
    """Unit vectors around k centres that are the same for every seed, with their labels."""
    centres = np.linalg.qr(np.random.default_rng(99).normal(size=(size, size)))[0][:k]
    random = np.random.default_rng(seed)
    gold = random.integers(k, size=n)
    x = centres[gold] + spread * random.normal(size=(n, size))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return StateFeatures(x.astype(F), csr_array((n, 0), dtype=F), np.zeros((n, 0), F)), gold


def feedback(k, action, outcome, **inputs):
    n, none = len(action), np.full(len(action), -1)
    usual = {"correction": none, "suggestion": none, "fold": np.arange(n) % 5}
    usual |= {"offered": np.ones((n, k), bool), "weight": np.ones(n, F), "unit": np.arange(n)}
    return FeedbackArrays(action=np.array(action), outcome=np.array(outcome, F), **usual | inputs)


def train(features, logged, timed=False):
    base = np.full(logged.offered.shape, -np.log(logged.offered.shape[1]), F)
    plan = CrossFitPlan(
        QuestionExamples(features, base, logged), logged.likelihood(NO_FLIPS), 5, timed, 0
    )
    return fit_stack(plan, lambda: None)


def answer(model, features, k, suggestion=None):
    n = len(features.embeddings)
    suggestion = np.full(n, -1) if suggestion is None else suggestion
    columns, base = np.tile(np.arange(k), (n, 1)), np.full((n, k), -np.log(k))
    return softmax(model.logits(features, columns, base, suggestion), axis=1)


def test_the_likelihood_of_each_kind_of_row_by_hand():
    rows = feedback(3, [0, 0, 0, 0], [1, 0, np.nan, 0], correction=np.array([-1, -1, -1, 2]))
    expected = [[0.8, 0.1, 0.1], [0.2, 0.9, 0.9], [1, 1, 1], [0, 0, 1]]
    assert rows.likelihood(FlipRates(0.1, 0.2)) == pytest.approx(np.array(expected))


def test_word_weights_match_scikit_learn():
    random = np.random.default_rng(0)
    words = ["card", "fee", "lost", "cash", "pin", "atm"]
    texts = [" ".join(random.choice(words, 6)) for _ in range(40)]
    counts = count_terms(texts, [[]] * 40)
    vocabulary = TfidfVocabulary.fit(counts, 1000)
    ours = to_scipy(vocabulary.transform(counts)[:, : vocabulary.word_columns]) * 2**0.5
    theirs = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2).fit_transform(texts)
    assert (ours @ ours.T).toarray() == pytest.approx((theirs @ theirs.T).toarray(), abs=1e-5)


def test_sparse_rows_select_and_multiply_as_scipy_does():
    random = np.random.default_rng(0)
    dense = (random.random((9, 7)) * (random.random((9, 7)) < 0.3)).astype(np.float32)
    dense[[0, 4, 8]] = 0
    rows, columns = dense.nonzero()
    sparse = SparseRows.from_sorted(dense[rows, columns], rows, columns, dense.shape)
    weights, picked = random.random((7, 3), np.float32), np.array([8, 2, 2, 5, 0])
    assert sparse[picked] @ weights == pytest.approx(dense[picked] @ weights, abs=1e-6)
    assert sparse[:, :4] @ weights[:4] == pytest.approx(dense[:, :4] @ weights[:4], abs=1e-6)


def test_a_texts_terms_do_not_depend_on_its_neighbours_in_the_batch():
    texts = ["", "a", "Ünï côdé 💳", "银行卡丢了", "NullPointerException in foo", "\ud800 x"]
    together = count_terms(texts, [[]] * len(texts))
    for index, text in enumerate(texts):
        assert (
            to_scipy(together[np.array([index])]) != to_scipy(count_terms([text], [[]]))
        ).nnz == 0


@pytest.mark.parametrize("pair", [("银行卡丢了", "我的银行卡"), ("refactoring", "Refactorings")])
def test_texts_with_no_whole_word_in_common_can_share_terms(pair):
    counts = to_scipy(count_terms([*pair, "unrelated"], [[]] * 3))
    shared = (counts @ counts.T).toarray()
    assert shared[0, 1] >= 5
    assert shared[0, 2] == 0


def test_softmax_regression_matches_scikit_learn():
    features, gold = clusters(0, 300, 4, spread=0.6)
    dense, sparse = features.embeddings[:, :6], csr_array(features.embeddings[:, 6:].clip(0))
    targets = SoftmaxTargets(one_hot(gold, 4), np.zeros((300, 4), F), np.ones(300, F))
    (model,) = fit_softmax(dense, sparse, targets, [(10.0, 50)])
    both = np.hstack([dense, sparse.toarray()])
    theirs = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(both, gold).predict_proba(both)
    ours = softmax(model.logits(StateFeatures(dense, sparse, features.table)), axis=1)
    assert ours == pytest.approx(theirs, abs=0.02)


def test_the_baseline_is_balanced_logistic_regression_on_the_successes():
    features, gold = clusters(0, 600, 4, spread=0.5)
    action = np.where(np.arange(600) % 3, 0, gold)
    logged = feedback(4, action, action == gold)
    ours = baseline.fit_baseline(QuestionExamples(features, np.zeros((600, 4), F), logged), 0)
    theirs = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    theirs.fit(features.embeddings[action == gold], gold[action == gold])
    expected = theirs.predict_proba(features.embeddings)
    assert softmax(ours.logits(features), axis=1) == pytest.approx(expected, abs=0.04)


def test_grades_by_hand():
    rows = feedback(3, [0] * 6, [1, 1, 0, 0, 0, 0], correction=np.array([-1] * 4 + [2, -1]))
    rows.offered[5, 2] = False
    assert baseline.grade_picks(np.array([0, 1, 0, 1, 1, 1]), rows).tolist() == [1, 0, 0, 0.5, 0, 1]


def test_the_loss_has_the_gradient_of_its_value():
    random = np.random.default_rng(0)
    labels, logits = random.dirichlet(np.ones(3), 5), random.normal(size=(5, 3))
    targets = SoftmaxTargets(labels, np.zeros((5, 3)), random.random(5), random.random((5, 3)))
    step = 1e-6 * random.normal(size=(5, 3))
    change = targets.loss(logits + step)[0] - targets.loss(logits - step)[0]
    assert change / 2 == pytest.approx(np.vdot(targets.loss(logits)[1], step), rel=1e-5)


def test_leave_one_out_equals_leaving_the_row_out():
    random = np.random.default_rng(0)
    vectors, labels = random.normal(size=(8, 4)), random.dirichlet(np.ones(3), 8)
    for inputs in (vectors, csr_array(vectors)):
        products, squares = _leave_one_out(inputs, labels)
        for row in range(8):
            sums = np.delete(vectors, row, 0).T @ np.delete(labels, row, 0)
            assert products[row] == pytest.approx(vectors[row] @ sums)
            assert squares[row] == pytest.approx((sums**2).sum(axis=0))


def test_weights_are_recovered_from_outcomes_alone():
    random = np.random.default_rng(0)
    scores = random.normal(size=(3, 20_000, 4)).astype(F)
    chances = softmax(1.5 * scores[0] + 0.5 * scores[1], axis=1)
    gold = (chances.cumsum(axis=1) < random.random((20_000, 1))).sum(axis=1)
    action = random.integers(4, size=20_000)
    logged = feedback(4, action, action == gold)
    inputs = (np.zeros_like(scores[0]), logged.likelihood(NO_FLIPS), logged.weight)
    assert fit_weights(scores, [WeightPrior(1, 1)] * 3, *inputs) == pytest.approx(
        [1.5, 0.5, 0], abs=0.06
    )


def test_trees_handle_missing_numbers_and_unseen_categories():
    """The answer is 2 with no amount, 1 for gold over 500, and 0 otherwise."""
    random = np.random.default_rng(0)
    rows = [{"tier": str(random.choice(["gold", "basic"]))} for _ in range(600)]
    rows = [row | {"amount": random.uniform(0, 1000)} for row in rows[:500]] + rows[500:]
    gold = [int(r["tier"] == "gold" and r["amount"] > 500) if "amount" in r else 2 for r in rows]
    schema = StructuredEncoder.fit(rows)
    inputs = (np.zeros((600, 3), F), one_hot(np.array(gold), 3), np.ones(600, F))
    trees = fit_trees(schema.transform(rows), *inputs)
    queries = [{"tier": "gold", "amount": a} for a in (450, 550, 1e300)]
    queries += [{"tier": "gold"}, {"tier": "new", "amount": 900}, {"amount": 900, "other": 1}]
    assert trees.logits(schema.transform(queries)).argmax(axis=1).tolist() == [0, 1, 1, 2, 0, 0]


def test_a_fold_model_does_not_depend_on_its_own_folds_feedback():
    features, gold = clusters(0, 300, 4)
    action = np.random.default_rng(1).integers(4, size=300)
    changed = np.where(np.arange(300) % 5 == 0, (action + 1) % 4, action)
    members = []
    for picks in (action, changed):
        logged = feedback(4, picks, action == gold, suggestion=picks)
        examples = QuestionExamples(features, np.zeros((300, 4), F), logged)
        members.append(
            list(CrossFitPlan(examples, logged.likelihood(NO_FLIPS), 5, False, 0).fit_folds())
        )
    before, after = ([np.stack(m.experts.scores(features)) for m in each] for each in members)
    assert np.array_equal(before[0], after[0])
    assert not np.allclose(before[1], after[1])


def test_an_option_that_the_logger_never_picks_is_learned_from_failures():
    features, gold = clusters(0, 800, 4)
    action = np.where(gold == 3, np.arange(800) % 3, gold)
    stack = train(features, feedback(4, action, action == gold))
    fresh, truth = clusters(1, 1000, 4)
    assert np.mean(answer(stack.model, fresh, 4).argmax(axis=1)[truth == 3] == 3) > 0.85
    assert not (stack.baseline_logits.argmax(axis=1) == 3).any()


@pytest.fixture(scope="module")
def informed():
    """A logger that is right 85% of the time, whatever the state shows, with half pending."""

    def draw(seed, n):
        features, gold = clusters(seed, n, 5, spread=0.55)
        random = np.random.default_rng([seed, 1])
        wrong = (gold + random.integers(1, 5, size=n)) % 5
        return features, gold, np.where(random.random(n) < 0.85, gold, wrong)

    features, gold, action = draw(0, 3000)
    outcome = np.where(np.arange(3000) % 2, np.nan, action == gold)
    return train(features, feedback(5, action, outcome, suggestion=action)).model, *draw(1, 8000)


def test_a_better_informed_logger_does_not_make_the_head_overconfident(informed):
    model, features, gold, _ = informed
    chances = answer(model, features, 5)
    accuracy = np.mean(chances.argmax(axis=1) == gold)
    assert 0.65 < accuracy < 0.8
    assert chances.max(axis=1).mean() == pytest.approx(accuracy, abs=0.03)


def test_a_second_opinion_beats_both_the_head_and_the_logger(informed):
    model, features, gold, action = informed
    chances = answer(model, features, 5, action)
    assert np.mean(chances.argmax(axis=1) == gold) > np.mean(action == gold) + 0.02
    assert chances[np.arange(len(gold)), action].mean() == pytest.approx(0.85, abs=0.03)


def test_a_mix_that_drifts_is_taken_from_the_newest_rows():
    """States say nothing. The commonest option is 0, then 1, and 2 at the end."""
    features, _ = clusters(0, 3000, 3, spread=50)
    random = np.random.default_rng(0)
    period = np.array([0, 0, 0, 0, 1, 1, 1, 2, 2, 2])[np.arange(3000) // 300]
    gold = np.where(random.random(3000) < 0.8, period, random.integers(3, size=3000))
    logged = feedback(3, gold, np.ones(3000), fold=np.arange(3000) // 600)
    assert answer(train(features, logged, True).model, features, 3).mean(axis=0).argmax() == 2


def test_the_baseline_is_kept_where_the_stack_is_shown_to_be_worse(monkeypatch):
    features, gold = clusters(0, 400, 4)
    useless = LinearModel.constant(np.zeros(4, F))
    monkeypatch.setattr("decisiontool.stacking.experts.fit_softmax", lambda *_: [useless] * 2)
    monkeypatch.setattr("decisiontool.stacking.experts.fit_discriminant", lambda *_: useless)
    stack = train(features, feedback(4, gold, np.ones(400)))
    assert stack.kept_baseline
    fresh, truth = clusters(1, 1000, 4)
    assert np.mean(answer(stack.model, fresh, 4).argmax(axis=1) == truth) > 0.95


@pytest.mark.parametrize(
    ("one_right", "random_outcomes", "missing", "expected"),
    [
        (True, True, 0, (1 / 3, 1 / 3)),
        (True, False, 0, (0, 0.5)),
        (False, True, 0, (0, 1 / 3)),
        (True, True, 0.25, (0, 0.5)),
    ],
)
def test_the_lead_over_the_baseline_covers_the_unknown_rows(
    one_right, random_outcomes, missing, expected
):
    """The models differ on two rows in four: a success of the head's pick, and a pending row."""
    outcome, theirs = np.tile([1, np.nan, 1, 0], 10_000), np.tile([1, 1, 0, 0], 10_000)
    n, zeros = len(outcome), np.zeros_like(theirs)
    feedback = FeedbackArrays(
        np.ones((n, 3), bool), zeros, outcome, zeros - 1, zeros, np.ones(n), zeros, np.arange(n)
    )
    support = OutcomeSupport(np.full(n, one_right), random_outcomes, missing)
    ends = bound_lead(np.eye(3)[zeros], np.eye(3)[theirs], feedback, support)
    assert ends == pytest.approx(expected, abs=0.01)
