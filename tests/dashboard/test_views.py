import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from scipy.stats import beta

from decisiontool import Progress, Workspace
from decisiontool.dashboard.app import Dashboard
from decisiontool.dashboard.slider import Slider

pytestmark = pytest.mark.anyio

WIDE, LIVE = (200, 50), "demo-auto"


def answers(workspace, head):
    """Return each test row's confidence and correctness, computed without the dashboard."""
    workspace.evaluate(head, output="p.jsonl")
    rows = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    top = np.array([max(row["probabilities"].values()) for row in rows])
    return top, top == [row["probabilities"][row["label"]] for row in rows]


async def test_runs_shows_the_numbers_of_report_and_sorts_and_filters(
    demo_workspace, open_dashboard, cli_json
):
    reported = cli_json("report")["evaluations"]
    async with open_dashboard() as d:
        for row in reported:
            shown = "{value:.3f} [{low:.3f}, {high:.3f}]".format(**row["metrics"]["accuracy"])
            line = next(x for x in d.text.splitlines()[1:] if f" {row['head']} " in x)
            assert shown in line
            assert f"{row['metrics']['ece']['value']:.3f}" in line
        assert re.search(rf"live +{re.escape(LIVE)} +[01]\.\d", d.text)

        def accuracies(text):
            return [float(x) for x in re.findall(r"(\d\.\d{3}) \[", text)]

        expected = sorted(round(row["metrics"]["accuracy"]["value"], 3) for row in reported)
        assert accuracies(await d.press("s")) == expected[::-1]
        assert accuracies(await d.press("S")) == expected
        # Three seeds of the baseline, and the correction of the first.
        assert "4 of 10 heads" in await d.press("slash", *"positive n=300", "enter")
        text = await d.press("d")
        assert "\u2605 chosen step" in text and "Selection" in text
        assert "learning_rate=0.02" in (await d.press("end")).replace(" ", "")
        assert "10 heads" in await d.press("escape", "escape")


async def test_the_risk_cursor_reads_each_marked_head_and_passes_its_threshold_on(
    demo_workspace, open_dashboard
):
    expected = {head: answers(demo_workspace, head) for head in (LIVE, "start")}
    async with open_dashboard() as d:
        await d.press("space", "home", "space")
        await d.press("2")
        await d.press("shift+right", "left", "left", "left", "left", "left")
        for marker, (head, (top, right)) in zip("\u25cf\u25b2", expected.items(), strict=True):
            best = np.argsort(-top)[:102]
            threshold, coverage, risk = d.line(f"{marker}  {head} ").strip("\u2502 ").split()[-3:]
            assert float(threshold) == pytest.approx(top[best].min(), abs=1e-3)
            assert (coverage, risk) == ("85.0%", f"{1 - right[best].mean():.2%}")
        await d.pilot.click("#curves", offset=(44, 4))
        await d.settle()
        assert "At the cursor, 51%" in d.text
        text = await d.press("enter")
        assert "51.7%" in text and "Marked heads" in text


async def test_thresholds_by_key_and_mouse_with_their_figures_by_hand(
    demo_workspace, open_dashboard
):
    top, right = answers(demo_workspace, "start")
    async with open_dashboard() as d:
        await d.press("home")
        assert "100.0%" in await d.press("3")
        await d.press("shift+right", "shift+right", "shift+right", "shift+right", "shift+right")
        await d.press("right", "right", "left")
        await d.press("c")
        text = await d.press("8", "enter", "2", "enter")
        kept = top >= 0.51
        errors, deferred = (kept & ~right).sum(), (~kept).sum()
        assert 0 < deferred < 120 and errors
        assert "Threshold 0.510 for all options (changed)" in text
        assert d.line(f"{kept.mean():.1%}  ").split() == [
            f"{kept.mean():.1%}",
            f"{errors / kept.sum():.2%}",
            f"{1000 * deferred / 120:.0f}",
            f"{1000 * (8 * errors + 2 * deferred) / 120:,.1f}",
        ]
        assert f"\u2264 {beta.ppf(0.9, errors + 1, kept.sum() - errors):.1%}" in text
        assert f"{deferred} change route" in text

        await d.press("down", "e")
        assert "isn't a number" in await d.press("x", "enter")
        assert "Threshold 1.000 for billing" in await d.press("backspace", "1", "enter")
        assert d.line("\u2502 billing").split()[2:4] == ["1.000", "0%"]
        await d.press("x", "up")
        await d.pilot.click(Slider, offset=(79, 0))
        await d.settle()
        assert "Threshold 1.000 for all" in d.text and "none is taken" in d.text
        assert "No route changes" in await d.press("u")


async def test_a_target_risk_agrees_with_policy_fit_and_is_saved_only_after_confirming(
    demo_workspace, open_dashboard
):
    fitted = demo_workspace.fit_policy(LIVE, max_risk=0.1, split="test")
    versions = len(demo_workspace.list_policies().policies)
    async with open_dashboard() as d:
        await d.press("3")
        await d.press("g")
        assert "No threshold is shown" in await d.press(*"0.01%", "enter")
        await d.press("ctrl+u", *"10", "enter")
        await d.press("s")
        assert "Give a reason" in await d.press("enter", "enter")
        assert "Save this policy?" in await d.press("tab", *"calm", "enter", "enter")
        await d.press("enter")
        assert len(demo_workspace.list_policies().policies) == versions
        await d.press("s")
        await d.press(*"calm", "enter", *"quiet", "enter")
        await d.press("right", "right", "enter")
        await d.until(f"policy {versions + 1}  live")
    saved = demo_workspace.show_policy()
    assert (saved.name, saved.reason, saved.head, saved.guarantee) == ("quiet", "calm", LIVE, None)
    assert saved.threshold == pytest.approx(fitted.threshold, abs=1e-5)


async def test_seeds_agree_with_report_and_one_seed_is_shown_as_one(
    demo_workspace, open_dashboard, cli_json
):
    gap = cli_json("report", "--compare", "auto,n=300", "positive-sft,n=300")["metrics"]
    async with open_dashboard() as d:
        text = await d.press("4")
        own = gap["accuracy"]
        line = d.line("\u2502 auto ")
        assert "{mean:.3f} ({min:.3f}-{max:.3f})".format(**own["first"]) in line
        assert f"{own['value']:+.3f}" in line and own["verdict"] in line
        assert "[{low:+.3f}, {high:+.3f}]".format(**own) in text
        assert "(one seed)" in text and "Against N" in text
        assert "Against the flip rate, at N 60" in await d.press("x")
        assert "{mean:.3f} ({min:.3f}-".format(**gap["ece"]["first"]) in await d.press("m")
        assert "against auto" in await d.press("b")


async def test_calibration_records_log_and_audit_on_a_wide_screen(demo_workspace, open_dashboard):
    top, _ = answers(demo_workspace, LIVE)
    start_top, start_right = answers(demo_workspace, "start")
    stats = demo_workspace.log_stats()
    async with open_dashboard(WIDE) as d:
        text = await d.press("5")
        assert "it needs no correction" in text
        assert f" {(top >= 14 / 15).sum()} " in d.line("93%+")
        while d.app.session.current != "start":  # The untrained head makes errors.
            await d.press("h")
        text = await d.press("6")
        wrong = ~start_right
        await d.until(f"{wrong.sum()} errors in 120 answers of start")
        await d.settle()
        first = d.app.view.data.records.record(d.app.view.data.records.search()[0])
        assert first.confidence == pytest.approx(start_top[wrong].max())
        assert f"{first.confidence:.1%} {first.answer}" in d.text
        assert re.search(r"\d+ times? \w+ got \w+", await d.press("p", "enter"))
        await d.press("escape", "slash", *"test-17", "enter")
        assert "in 1 answer of" in d.text
        text = await d.press("7")
        assert f"{stats.right} right, {stats.wrong} wrong, {stats.pending} pending" in text
        assert f"{stats.options[0].success_rate:.1%}" in d.line(
            f"\u2502 {stats.options[0].option} "
        )
        await d.press("8")
        text = await d.press("slash", *"demo-137", "enter")
        assert demo_workspace.show_decision("demo-137").state in text and "Why: demo-137" in text
        assert "The demo's best head" in text
        assert "min_familiarity = 0." in await d.press("p", "down")


async def test_calibration_compares_a_corrected_head_with_its_original(
    demo_workspace, open_dashboard
):
    demo_workspace.select("demo-positive-sft+temperature", promote=True, force=True)
    async with open_dashboard(WIDE) as d:
        assert "before correction" in await d.press("5")


async def test_estimates_are_marked_everywhere(demo_workspace, open_dashboard, cli_json):
    demo_workspace.evaluate(LIVE, off_policy=True)
    (row,) = cli_json("report")["estimates"]
    async with open_dashboard() as d:
        await d.press("r")
        text = await d.press("end", "enter")
        assert f"~{row['metrics']['accuracy']['value']:.3f}" in text and "not evaluated" in text
        await d.press("2")
        point = next(p for p in row["risk_coverage"] if p["coverage"] >= 0.8)
        assert f"~{point['risk']['value']:.2%}" in d.line("\u25cf  ")
        assert "(estimate)" in await d.press("3")
        assert "~" in d.line("100.0%  ")
        assert "answers of" in await d.press("6")
        await d.press("1")
        await d.press("home")
        assert "decisiontool eval --all" in await d.press("2")


async def test_every_empty_view_names_a_command_and_nothing_is_created(workspace, open_dashboard):
    async with open_dashboard() as d:
        for key in "123456789":
            assert "decisiontool learn FILE" in await d.press(key, "s", "left", "p", "h")
    assert not workspace.path.exists()


async def test_markup_and_control_characters_are_shown_as_plain_text(hostile_texts, open_dashboard):
    async with open_dashboard() as d:
        assert "rows [odd]" in d.text
        assert "[b]cards[/x]" in await d.press("3")
        await d.press("6")
        seen = [await d.press(key) for key in ("down", "down", "down", "down", "home", "p")]
        await d.press("8")
        seen += [await d.press("down"), await d.press("p"), await d.press("down")]
        text = "\n".join(seen)
        for words in (
            "[bold red]pin[/] [/nope]",
            "\\x1b[2J",
            "<script>alert(1)",
            hostile_texts[3][:5],
            "y" * 30,
        ):
            assert words in text
        assert "Why: [/3]" in text and "[/x]<u>why\\x1b[5m" in text and "\x1b" not in text
        assert {strip.cell_length for strip in d.app.screen._compositor.render_strips()} == {80}


async def test_help_palette_theme_and_other_logs(demo_workspace, open_dashboard):
    async with open_dashboard() as d:
        assert "Mark this head" in await d.press("question_mark")
        await d.press("escape", "t")
        assert not d.app.current_theme.dark
        await d.press("ctrl+p")
        await d.press(*"go to log")
        assert "Outcomes over time" in await d.press("enter")
        await d.press("l")
        text = await d.press("down", "enter")
        assert "log tickets-2" in text and "60 interactions" in text


async def test_keys_work_while_the_store_is_locked_and_a_training_is_followed(
    demo_workspace, open_dashboard
):
    reached, go_on = threading.Event(), threading.Event()

    def pause(event):
        if isinstance(event, Progress) and not reached.is_set():
            reached.set()
            go_on.wait(60)

    async with open_dashboard() as d:
        with FileLock(demo_workspace.path / "store.lock"):
            await d.pilot.press("7")
            await d.until("Reading the store")
            await d.pilot.press("1", "s")
            await d.until("accuracy \u25be")
        training = threading.Thread(
            target=lambda: Workspace(demo_workspace.path, on_event=pause).train(name="new")
        )
        training.start()
        try:
            await d.until("new: ")
        finally:
            go_on.set()
        await d.until("11 heads")
        training.join()
        await d.until("not evaluated")
        assert "new: " not in await d.press("s")


async def test_a_poll_that_fires_during_shutdown_reads_no_widget(open_dashboard, monkeypatch):
    intervals = []
    monkeypatch.setattr(Dashboard, "set_interval", lambda _, __, poll: intervals.append(poll))
    async with open_dashboard() as d:
        (poll,) = intervals
    assert not d.app._frame.children  # So any query for a widget would raise.
    poll()
    assert not d.app.workers


async def test_the_bill_shows_the_calls_avoided_and_marks_the_policy(
    workspace, population, add_head, open_dashboard
):
    logits = population.draw_logits(2.5)
    workspace.import_log(population.log(population.gold, 500))
    add_head("head", logits)
    async with open_dashboard() as d:
        assert "--llm-url" in await d.press("0") and "0 Bill" in d.line("1 Runs")
    fit = workspace.fit_policy("head", max_disagreement=0.05)
    decider = workspace.decider(
        "head",
        policy=fit.policy,
        llm=lambda state, options: {"answer": "a", "input_tokens": 10**6},
        llm_price=(1, 0),
    )
    replies = decider.decide({"state": f"case {i}"} for i in range(500, 550))
    avoided = sum(reply["answers"]["answer"]["route"] == "act" for reply in replies)
    async with open_dashboard() as d:
        shown = await d.press("0")
    words = " ".join(shown.split())
    assert f"avoided {avoided} calls" in words and f"saved about ${avoided}.00" in words
    assert "Accuracy against cost" in words and f"\u2605 policy {fit.policy}" in words
