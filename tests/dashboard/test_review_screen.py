import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest
from filelock import FileLock
from textual import events as textual_events
from typer import testing

from decisiontool.dashboard.review.app import ReviewApp
from decisiontool.dashboard.review.option_search import rank_options
from decisiontool_runtime.schema.records import Option

pytestmark = pytest.mark.anyio

MANY = [f"topic_{letter}" for letter in "abcdefghij"] + ["quota", "card_arrival", "card"]


def type_ahead(app, *keys):
    """Queue keys without waiting for the screen, as a terminal does."""
    for key in keys:
        app.post_message(textual_events.Key(key, key if len(key) == 1 else None))


def read_screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


@pytest.fixture
def open_review(workspace):
    @asynccontextmanager
    async def open_it(**keywords):
        session = workspace.start_review(**keywords)
        app = ReviewApp(session)
        async with asyncio.timeout(60), app.run_test(size=(80, 24)) as pilot:

            async def press(*keys, waits=True):
                type_ahead(app, *keys)
                await pilot.pause(0.02)
                while waits and not all(worker.is_finished for worker in app.workers):
                    await pilot.pause(0.02)
                await pilot.pause(0)
                return read_screen(app)

            yield session, press
        session.finish()

    return open_it


@pytest.fixture
def read_answers(sql):
    query = "SELECT answer FROM review_rows WHERE status <> 'waiting' ORDER BY position"
    return lambda: [answer for (answer,) in sql(query)]


async def test_keys_typed_ahead_reach_their_rows_while_the_store_is_busy(
    workspace, make_review_log, open_review, read_answers
):
    make_review_log()
    async with open_review(n=6) as (session, press):
        with FileLock(workspace.path / "store.lock"):
            assert "4 of 6, 1 skipped" in await press(*"123us9x3", waits=False)
        await press()
        assert read_answers() == ["billing", "cards", None, "fraud"]
        assert "last row" in await press(*"1123")
        assert session.case is None
        await press(*"uuu2")
    assert read_answers() == ["billing", "cards", None, "cards"]


async def test_search_and_adding_an_option(workspace, make_review_log, open_review, read_answers):
    make_review_log(teams=MANY)
    async with open_review() as (_, press):
        await press(*"qu", "enter", "enter", *"crd arv", "enter", *"card", "enter", "ctrl+s")
        await press(*"card", "down", "enter", *"topic j", "enter", "ctrl+z")
        assert "No option matches" in await press(*"laons", "enter")
        assert 'Add the option "laons"' in await press("ctrl+n", "enter")
        assert "No option was added" in await press("enter")
        await press("ctrl+n", *"loans", "enter", "y", *"loa", "enter")
    expected = ["quota", "card_arrival", "card", None, "card_arrival", "loans", "loans"]
    assert read_answers() == expected
    assert {option.name for option in workspace.list_options()} == {*MANY, "loans"}


def test_search_reads_descriptions_and_puts_an_exact_name_first():
    options = [Option(n, n, d) for n, d in [("pin_top", None), ("top", None), ("x", "A top-up")]]
    assert [option.name for option in rank_options(options, "Top")] == ["top", "pin_top", "x"]


async def test_the_estimate_never_moves_with_a_single_answer(make_review_log, open_review):
    truth = make_review_log(100)
    async with open_review() as (session, press):
        lines = []
        for _ in range(10):
            lines.append((await press()).splitlines()[1])
            await press(str(["billing", "cards", "fraud"].index(truth[session.case.id]) + 1))
        assert len(set(lines)) == 1
        estimate = session.estimate_accuracy()
        assert f"{estimate.low:.1%} to {estimate.high:.1%}" in await press()
        assert "0.0% to 100.0%" in lines[0]
        assert estimate.low > 0


async def test_each_type_of_question_is_shown_as_plain_text(
    decided_questions, open_review, read_corrections
):
    steps = {
        "urgent": ("Must someone come tonight?", "y"),
        "crew": ("1  cooling  Fridges, freezers", "2"),
        "loss": ("3  all the stock", "3"),
        "stars": ("1  1", "1"),
        "tags": ('Does "warranty" apply? Under two years old', "n"),
    }
    async with open_review() as (session, press):
        while session.case:
            words, key = steps[session.case.field.question]
            screen = await press()
            assert all(x in screen for x in (words, "shop  north", "[b]Freezer[/x]"))
            assert "\x1b" not in screen
            await press(key)
    labels = {question: label for (_, question, _), label in read_corrections(True).items()}
    assert labels == {"urgent": "true", "crew": "power", "loss": "2", "stars": "0", "tags": "false"}


async def test_a_long_text_scrolls_and_the_logged_answers_are_not_shown(
    workspace, fake_predictor, tiny_default_profile, open_review
):
    screens, text = [], "\n".join(f"line {i}" for i in range(30)) + "\n[/end]\x1b[2J"
    for log, options in (("one", ["a", "b"]), ("two", ["b", "a"])):
        workspace.log = log
        row = {"id": "x", "state": text, "options": options}
        workspace.import_log([row | {"action": options[0], "suggestion": options[0]}])
        async with open_review() as (_, press):
            screens.append(await press())
            assert "[/end]\\x1b[2J" in await press(*["pagedown"] * 5)
    assert screens[0] == screens[1]
    assert "[/end]" not in screens[0]


@pytest.mark.parametrize(
    ("ending", "code"), [("q", 0), ("ctrl+c", 130), ("ctrl+q", 0), (None, 143)]
)
def test_every_way_out_of_the_command_records_the_answers(
    make_review_log, read_corrections, cli, monkeypatch, ending, code
):
    make_review_log(2)
    run = ReviewApp.run

    async def label_rows(pilot):
        await pilot.press("1", "3", *filter(None, [ending]))
        if ending is None:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(
        ReviewApp, "run", lambda app: run(app, headless=True, auto_pilot=label_rows)
    )
    monkeypatch.setattr(testing._NamedTextIOWrapper, "isatty", lambda _: True)
    assert "Recorded 2 labels" in cli("review", code=code).stdout
    assert sorted(read_corrections().values()) == ["billing", "fraud"]
    assert "No row needs a label" in cli("review").stdout


async def test_the_dashboard_tab(make_review_log, open_dashboard, read_corrections, sql):
    make_review_log()
    async with open_dashboard() as d:
        assert "Press enter" in await d.press("9")
        assert "9 Review" in d.text
        assert "0 of 60" in await d.press("enter")
        assert "Recorded 2 labels" in await d.press("1", "2", "q")
        assert sorted(read_corrections().values()) == ["billing", "cards"]
        assert "Quit" in d.text
        assert "chosen for training" in await d.press("n")
        await d.press("3")
    d.app.record_answers()
    assert len(read_corrections()) == 3
