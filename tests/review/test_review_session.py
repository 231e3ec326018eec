import shutil
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest

from decisiontool import Workspace
from decisiontool.errors import InputError
from decisiontool.evaluation.off_policy import holdout
from decisiontool.review import drawing
from decisiontool_store.tracking import reviews


def label_rows(session, truth, count):
    ids = []
    for _ in range(count):
        ids.append(session.case.id)
        session.answer(truth[ids[-1]])
    return ids


def evaluate(workspace):
    return workspace.evaluate("start", off_policy=True).metrics["accuracy"]


def read_draws(workspace):
    with workspace.open_log() as (db, log):
        return reviews.read_draws(db, log.log_id)


def test_stored_chances_match_how_often_rows_are_drawn(workspace, make_review_log, monkeypatch):
    truth = make_review_log(200, pending=0.7)
    draw = drawing.draw_review(workspace, drawing.ReviewConfig(n=30, purpose="policy"))
    session = workspace.start_review(n=30, purpose="policy")
    session.autosave = False
    label_rows(session, truth, 30)
    session.finish()
    stored = read_draws(workspace).chance
    chance = np.array([stored.get(row.seq, 0) for row in draw.judged.rows])
    assert chance == pytest.approx(np.minimum(draw.listed[-1].cut * draw.priority, 1))
    assert chance.max() > 3 * chance[chance > 0].min()

    # The same priorities, with new random numbers each time.
    random, repeats = np.random.default_rng(0), 1500
    monkeypatch.setattr(drawing, "_get_random_number", lambda row: random.random())
    drawn, claimed = np.zeros(len(chance)), np.zeros(len(chance))
    for _ in range(repeats):
        listed = drawing._draw(draw.judged, draw.priority, [], 30)
        drawn[[row.index_in_log for row in listed]] += 1 / repeats
        claimed += np.minimum(listed[-1].cut * draw.priority, 1) / repeats
    assert np.abs(drawn - claimed).max() < 0.06
    assert drawn.sum() == pytest.approx(claimed.sum(), rel=0.05)
    assert not drawn[chance == 0].any()


@pytest.mark.parametrize("pending", [0.0, 0.5, 1.0])
def test_the_last_interval_is_evals_and_a_second_review_extends_the_first(
    workspace, make_review_log, pending
):
    truth, ids, widths, chances = make_review_log(200, pending=pending), [], [], [{}]
    for _ in range(2):
        session = workspace.start_review(n=40)
        session.autosave = False
        ids.append(session.case.id)
        session.answer(None if len(ids) == 1 else truth[ids[-1]])
        ids += label_rows(session, truth, 14)
        accuracy = session.finish().accuracy
        assert astuple(accuracy) == pytest.approx(astuple(evaluate(workspace)))
        widths.append(accuracy.high - accuracy.low)
        chances.append(read_draws(workspace).chance)
    # Only the skipped row is offered again.
    assert [row_id for row_id, count in Counter(ids).items() if count > 1] == ids[:1]
    assert widths[1] < widths[0]
    assert all(chances[2][seq] >= chance for seq, chance in chances[1].items())


def test_skipped_rows_stay_unknown(workspace, make_review_log, read_corrections, fake_predictor):
    truth = make_review_log(20)
    session, right = workspace.start_review(), 0
    for position in range(20):
        case = session.case
        session.answer(None if position < 5 else truth[case.id])
        right += position >= 5 and truth[case.id] in case.state.split()
    result = session.finish()
    assert (result.labelled, result.skipped, len(read_corrections())) == (15, 5, 15)
    assert result.accuracy.low <= right / 20 < (right + 5) / 20 <= result.accuracy.high


def test_undo_leaves_no_trace(workspace, make_review_log, read_corrections):
    make_review_log()
    session = workspace.start_review()
    assert not session.undo()
    first = session.case.id
    for key in ("cards", "cards"):
        session.answer(key)
    assert [session.undo(), session.undo()] == [True, True]
    session.answer("fraud")
    session.finish()
    assert read_corrections() == {first: "fraud"}
    assert len(read_draws(workspace).drawn) == 1
    assert not session.undo()
    with pytest.raises(InputError, match="isn't the key"):
        session.answer("nothing")


def test_the_next_review_records_the_answers_of_one_that_crashed(
    workspace, make_review_log, read_corrections, cli
):
    truth = make_review_log()
    ids = label_rows(workspace.start_review(), truth, 3)
    assert read_corrections() == {}
    cli("audit", "verify")
    assert Workspace(workspace.path).start_review().case.id not in ids
    assert read_corrections() == {row_id: truth[row_id] for row_id in ids}
    cli("audit", "verify")


def test_training_reads_the_labels_and_a_new_option(workspace, make_review_log):
    truth = make_review_log()
    session = workspace.start_review()
    expected = {row_id: truth[row_id] for row_id in label_rows(session, truth, 3)}
    for typed, key in (("loans", "loans"), ("LOANS ", "loans"), ("Cards", "cards")):
        expected[session.case.id] = key
        session.answer_with_new_option(typed)
    session.finish()
    with workspace.open_log() as (db, log):
        rows = holdout.read_history(workspace, db, log).rows
    assert {row.id: row.correction for row in rows} == expected
    assert [o.name for o in workspace.list_options()] == ["billing", "cards", "fraud", "loans"]


def test_a_review_for_training_finds_an_option_that_the_logger_never_tried(
    workspace, fake_predictor, tiny_default_profile
):
    teams, rows = ["billing", "cards", "fraud"], []
    for i in range(200):
        team = "fraud" if i % 20 == 7 else teams[i % 2]
        action = teams[i % 2] if i % 3 else teams[1 - i % 2]
        row = {"id": f"{team}{i}", "state": f"n{i} {team}", "action": action, "options": teams}
        rows.append(row | {"outcome": action == team})
    workspace.import_log(rows)
    session = workspace.start_review(n=20, purpose="training")
    ids = label_rows(session, {row["id"]: row["state"].split()[1] for row in rows}, 20)
    assert sum(row_id.startswith("fraud") for row_id in ids) == 10
    assert session.finish().accuracy is None
    assert not read_draws(workspace).chance


def test_reviews_survive_a_backup_and_an_erasure_and_go_with_their_log(
    workspace, make_review_log, read_corrections, cli, sql, tmp_path
):
    truth = make_review_log()
    session = workspace.start_review()
    text = session.case.state
    ids = label_rows(session, truth, 12)
    before = session.finish().accuracy
    workspace.backup(tmp_path / "copy")
    shutil.rmtree(workspace.path)
    shutil.copytree(tmp_path / "copy", workspace.path)
    assert astuple(evaluate(workspace)) == pytest.approx(astuple(before))
    cli("audit", "verify")

    cli("log", "erase", ids[0], "--yes")
    assert set(read_corrections()) == set(ids[1:])
    files = [path for path in workspace.path.rglob("*") if path.is_file()]
    assert not any(text.encode() in path.read_bytes() for path in files)
    assert workspace.start_review().case.id not in ids
    cli("audit", "verify")

    workspace.remove_log("imported")
    for table in ("reviews", "review_frames", "review_rows", "outcomes"):
        assert sql(f"FROM {table}") == []
    make_review_log()
    assert workspace.start_review().case.id == ids[0]
    cli("audit", "verify")
