import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest

from decisiontool import InputError, Workspace
from decisiontool.experiments import study_spec
from decisiontool.experiments.table_plan import TablePlan
from decisiontool.learning.trainer import loop

GRID = '[grid]\nlearner = ["start", "positive-sft", "caps-brier"]\nn = 100\nseed = 0\n'
SHORT = "settings.train.steps = 2\n" + GRID
FULL_STUDY = """
labels = "DATA"
labels_n = 12
data = "DATA"
interactions = 200
settings.labels.steps = 1
settings.train.steps = 10
settings.train.check_every = 5

[grid]
learner = ["start", "positive-sft", "caps-brier"]
flip = [0, 0.2]
profile = "PROFILE"

[[table]]
title = "[b]Mine"
columns = [
    "accuracy",
    { metric = "nll", against = { learner = "positive-sft" } },
    { metric = "accuracy", against = [{ flip = 0 }, { learner = "positive-sft" }] },
    "criterion_growth",
    "channel_line",
]

[[table]]
where = { learner = "caps-brier", flip = 0.2 }
columns = [
    { metric = "nll", head = "last" },
    { metric = "nll", head = "temperature" },
    { metric = "nll", on = ["labels:test", "labels:validation"], against = { learner = "start" } },
]

[[table]]
where = { learner = "start", flip = 0 }
rewards_on = "test"
"""


@pytest.fixture
def study(tickets, tiny_default_profile):
    def write(text=SHORT, data=tickets):
        Path("mine.toml").write_text(f'data = "{data}"\n{text}')
        return "mine.toml"

    return write


@pytest.fixture(scope="session")
def swept_template(tmp_path_factory, tickets, tiny_profile):
    folder = tmp_path_factory.mktemp("swept")
    text = FULL_STUDY.replace("DATA", str(tickets)).replace("PROFILE", tiny_profile)
    (folder / "whole.toml").write_text(text)
    return folder, Workspace(folder / "workspace").sweep(folder / "whole.toml")


class TestFullStudy:
    @pytest.fixture
    def swept(self, swept_template, workspace):
        shutil.copytree(swept_template[0] / "workspace", workspace.path)
        return swept_template[1]

    def test_cells_share_one_general_head_and_one_log_per_flip_rate(self, swept, sql):
        assert (swept.done, swept.failed, len(swept.cells)) == (14, 0, 14)
        assert len({cell.log for cell in swept.cells}) == 2
        ((general,),) = sql("SELECT run_id FROM runs WHERE kind = 'labels'")
        assert sql("SELECT DISTINCT run_id FROM interactions") == [(general,)]
        assert sql("SELECT parent_id, count(*) FROM runs WHERE kind = 'train' GROUP BY 1") == [
            (general, 12)
        ]

    def test_figures_match_compare_eval_and_diagnose(self, swept, workspace):
        first, second, third = workspace.report_studies("whole")[0].tables
        rows = {(row.arm.flip, row.arm.learner): row.figures for row in first.rows}
        cells = [c for c in swept.cells if (c.flip, c.learner) == (0.2, "caps-brier")]
        noisy = Workspace(workspace.path, log=cells[0].log)
        names = (f"{k},n=200,from={swept.cells[0].run}" for k in ("caps-brier", "positive-sft"))
        gaps = noisy.compare(*names).metrics
        accuracy, lead, double_difference, growth, line = rows[0.2, "caps-brier"]
        assert (accuracy.value, accuracy.min, accuracy.max) == pytest.approx(
            tuple(vars(gaps["accuracy"].first).values())
        )
        nll = gaps["nll"]
        assert (lead.value, lead.low, lead.high) == pytest.approx((nll.value, nll.low, nll.high))
        assert lead.verdict == nll.verdict
        losses = [
            rows[0.2, k][0].value - rows[0, k][0].value for k in ("caps-brier", "positive-sft")
        ]
        assert double_difference.value == pytest.approx(losses[0] - losses[1])
        assert line.value == pytest.approx(0.2 + 0.6 * accuracy.value)
        assert rows[0, "caps-brier"][2] is rows[0, "positive-sft"][1] is rows[0, "start"][3] is None

        def mean(figure):
            return pytest.approx(sum(figure(cell.run) for cell in cells) / 3)

        def nll_of(head, **options):
            return noisy.evaluate(head, **options).metrics["nll"].value

        last, corrected, forgetting = second.rows[0].figures
        assert growth.value == mean(lambda run: noisy.diagnose(run).training.criterion_growth)
        assert last.value == mean(lambda run: nll_of(run, last=True))
        assert corrected.value == mean(lambda run: nll_of(run + "+temperature"))
        earlier = ["test", "validation"]
        assert forgetting.value == mean(
            lambda run: sum(
                change.metrics["nll"].value / 2
                for change in noisy.diagnose(run, earlier=earlier).forgetting
            )
        )
        assert [moved.n for moved in third.rows[0].rewards] == [120] * 4

    def test_the_report_needs_no_weights_and_no_torch(self, swept, workspace, cli, run_program):
        before = cli("report", "--study", "whole").stdout
        shutil.rmtree(workspace.path / "runs")
        after = run_program("report", "--study", "all", python=("-X", "importtime"))
        assert "[b]Mine" in before
        assert after.stdout == before
        assert " torch\n" not in after.stderr

    def test_every_format_has_every_figure(self, swept, cli, cli_json, monkeypatch):
        value = cli_json("report", "--study", "whole")["studies"][0]["tables"][1]["rows"][0]
        value = value["figures"][1]["value"]
        rows = csv.DictReader(
            io.StringIO(cli("report", "--study", "whole", "--format", "csv").stdout)
        )
        assert [float(r["value"]) for r in rows if r["figure"] == "NLL with T"] == [value]
        assert f"| {value:.3f} " in cli("report", "--study", "whole", "--format", "markdown").stdout
        wide = cli("report", "--study", "whole").stdout.split()
        monkeypatch.setenv("COLUMNS", "90")
        narrow = cli("report", "--study", "whole").stdout
        assert set(narrow.split()) >= {word for word in wide if "─" not in word}
        assert "report --study whole" in cli("report").stderr

    def test_only_what_was_removed_is_made_again(self, swept, swept_template, workspace):
        gone = swept.cells[1]
        Workspace(workspace.path, log=gone.log).remove_runs(gone.run)
        (report,) = workspace.report_studies()
        assert (report.unfinished, report.tables[0].rows[1].seeds) == (1, [1, 2])
        again = workspace.sweep(swept_template[0] / "whole.toml")
        assert (again.done, again.skipped, again.cells[1].run) == (1, 13, gone.run)


def test_a_dry_run_lists_the_cells_and_changes_nothing(study, cli, workspace):
    listed = cli("sweep", study(), "--dry-run", "--seed", 3, "--seed", 4).stdout
    assert "5 cells: 0 finished, 5 to run" in listed
    assert [path.name for path in workspace.path.iterdir()] == ["profiles"]


def test_studies_share_cells_and_a_changed_setting_makes_new_ones(simulated_workspace, study):
    first = simulated_workspace.sweep(study())
    wider = simulated_workspace.sweep(
        study(SHORT.replace("seed = 0", "seed = [0, 1]")), name="wider"
    )
    assert (first.done, wider.done, wider.skipped) == (3, 2, 3)
    changed = simulated_workspace.sweep(study(), settings={"train.steps": 3}, dry_run=True)
    assert [cell.status for cell in changed.cells] == ["skipped", "pending", "pending"]
    assert [log.name for log in simulated_workspace.list_logs() if log.current] == ["tickets"]
    assert simulated_workspace.report().studies == ["mine", "wider"]


def test_a_failed_cell_stops_no_other_and_is_tried_again(study, cli, workspace, monkeypatch):
    def fit(rows, settings, *args, fit=loop.fit, **kwargs):
        if settings.profile.config.train.learner == "positive-sft":
            raise RuntimeError("CUDA out of memory")
        return fit(rows, settings, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "fit", fit)
        cells = json.loads(cli("sweep", study(), "--json", code=1).stdout)["cells"]
    assert [cell["status"] for cell in cells] == ["done", "failed", "done"]
    assert cells[1]["error"] == "RuntimeError: CUDA out of memory."
    assert cells[1]["error"] in cli("report", "--study", "mine").stdout
    retried = workspace.sweep(study())
    assert [cell.status for cell in retried.cells] == ["skipped", "done", "skipped"]
    assert workspace.report_studies()[0].failures == []


def test_a_failed_general_head_is_tried_once_and_fails_only_its_own_cells(
    workspace, tickets, tiny_default_profile, monkeypatch
):
    tried = []

    def fit(rows, settings, *args, fit=loop.fit, **kwargs):
        tried.append(settings.profile.config.train.seed)
        if tried[-1] == 0:
            raise RuntimeError("CUDA out of memory")
        return fit(rows, settings, *args, **kwargs)

    monkeypatch.setattr(loop, "fit", fit)
    grid = '[grid]\nlearner = ["start", "full-sft"]\nseed = [0, 1]'
    Path("arms.toml").write_text(f'labels = "{tickets}"\nlabels_n = 16\n{grid}')
    cells = workspace.sweep("arms.toml", settings={"train.steps": 1, "labels.steps": 1}).cells
    assert [cell.status for cell in cells] == ["failed", "done"] * 2
    assert tried == [0, 1, 1]
    assert cells[0].error == cells[2].error == "RuntimeError: CUDA out of memory."


def test_a_general_head_that_has_seen_the_test_texts_fails_the_gate(study, workspace, tickets):
    swept = workspace.sweep(study(f'labels = "{tickets / "test.csv"}"\n{GRID}'))
    assert [gate.passed for gate in swept.gates] == [True, True, False]
    assert swept.gates[2].duplicates[0].shared == 120
    assert swept.done == 0


def test_texts_that_the_general_head_shares_can_be_dropped(study, workspace, tickets, sql):
    few = (tickets / "test.csv").read_text().splitlines()[1:31]
    Path("labels.csv").write_text((tickets / "train.csv").read_text() + "\n".join(few).upper())
    head = 'labels = "labels.csv"\ndrop_duplicates = true\ninteractions = 20\n'
    swept = workspace.sweep(study(head + '[grid]\nlearner = "start"'), settings={"labels.steps": 1})
    ((stored_states,),) = sql("SELECT count(*) FROM labelled_states")
    assert (swept.passed, swept.done) == (True, 1)
    assert stored_states == 2 * 500  # Each text is stored as it is, and in normalised form.


def test_head_settings_reach_the_logger_and_long_states_are_counted(study, workspace, sql, tickets):
    shutil.copytree(tickets, "long")
    with Path("long/test.csv").open("a") as file:
        file.write("pin " * 50 + ",cards\n")
    path = study('interactions = 20\n[grid]\nlearner = "start"', "long")
    workspace.sweep(path, settings={"head.scale": 1e-6, "head.overlong": "defer"})
    assert sql("SELECT DISTINCT round(propensity, 3) FROM interactions") == [(0.25,)]
    assert workspace.report_studies()[0].left_out == {"test": 1}


def test_an_interrupted_cell_goes_on_from_its_checkpoint(study, workspace):
    steps, path = [], study('[grid]\nlearner = "positive-sft"\nn = 100\nseed = 0')

    def interrupt(event):
        if getattr(event, "task", "") == "Training":
            steps.append(event.done)
            if len(steps) == 25:
                raise KeyboardInterrupt

    workspace.on_event = interrupt
    with pytest.raises(KeyboardInterrupt):
        workspace.sweep(path)
    assert workspace.sweep(path).done == 1
    assert steps[25] == 21


def test_a_failed_gate_stops_the_study(study, cli, workspace, tickets):
    shutil.copytree(tickets, "leaky")
    with Path("leaky/train.csv").open("a") as file:
        file.write((tickets / "test.csv").read_text().splitlines()[1].upper() + "\n")
    stopped = json.loads(cli("sweep", study(data="leaky"), "--json", code=3).stdout)
    assert (stopped["passed"], stopped["pending"]) == (False, 3)
    assert workspace.list_logs() == []
    assert workspace.sweep(study("drop_duplicates = true\n" + GRID, "leaky"), dry_run=True).passed


def test_a_study_of_labels_gives_each_seed_its_own_start(tickets, workspace, letter_profile, sql):
    Path("arms.toml").write_text(
        f'labels = "{tickets}"\nlabels_n = 16\nsample = 10\n'
        '[grid]\nlearner = ["start", "reinforce-brier"]\nn = 16\nseed = [0, 1]'
    )
    swept = workspace.sweep("arms.toml", profile=letter_profile, settings={"train.steps": 1})
    assert (swept.study, swept.done) == ("arms-letter", 4)
    pairs = "SELECT a.seed, b.seed FROM runs a JOIN runs b ON a.parent_id = b.run_id ORDER BY 1"
    assert sql(pairs) == [(0, 0), (1, 1)]
    assert sql("SELECT DISTINCT split FROM evaluations") == [("tickets:test[10]",)]
    assert workspace.import_log([{"state": "hi", "action": "a"}]).log != swept.cells[0].log


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GRID + "sead = 1", "Did you mean 'grid.0.seed'?"),
        (GRID + "flip = 2", "flip.0 is 2"),
        (GRID.replace("caps-brier", "caps-brer"), "Did you mean 'caps-brier'?"),
        (GRID + "profile = 'nope'", "Unknown profile"),
        (GRID + "settings.learner.clip = 2.0", "Unknown key 'learner.clip'"),
        (GRID + "[table]\ncolumns = ['acuracy']", "Did you mean 'accuracy'?"),
        (GRID + "[table]\nwhere = { lerner = 'start' }", "Did you mean 'learner'?"),
        (GRID + "[table]\nwhere = { learner = 'caps-log' }", "matches no cell"),
        (GRID + "[table]\ncolumns = [{metric = 'ece', on = 'dev'}]", "Unknown split 'dev'"),
        (GRID + "[table]\ncolumns = [{metric = 'ece', against = {n = 7}}]", "n = 7"),
        ("interactions = 50\n" + GRID, "has 50 `interactions`"),
        (f"[{GRID}[{GRID}settings.train.steps = 2".replace("d]", "d]]"), "Give one a `variant`"),
        (GRID.replace("100", "501"), "has 500 records"),
        ("", "grid is missing"),
    ],
)
def test_a_mistake_in_a_study_is_named_before_anything_runs(study, workspace, text, words):
    with pytest.raises(InputError) as refusal:
        workspace.sweep(study(text))
    assert words in str(refusal.value)
    assert not workspace.list_logs()


def test_the_manuals_study_loads_and_every_key_is_explained():
    manual = (Path(__file__).parents[2] / "docs/research/studies.md").read_text()
    Path("mine.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.S)[1])
    assert len(TablePlan(study_spec.load_study(Path("mine.toml"))).list_required_evaluations()) == 8
    tables = (
        study_spec.StudySpec,
        study_spec.GridSpec,
        study_spec.StudyTableSpec,
        study_spec.StudyColumnSpec,
    )
    assert [key for t in tables for key in t.model_fields if f"`{key}`" not in manual] == []


def test_every_arm_and_column_of_the_bundled_studies_is_used(workspace):
    names = [study.name for study in workspace.list_studies()]
    assert names == [
        *("collapse", "emotion", "full-labels", "n-curve", "noise", "off-policy", "scale"),
        *("seeds", "smollm2"),
    ]
    for path in study_spec.list_bundled_studies().values():
        plan = TablePlan(study_spec.load_study(path))
        assert all(plan.list_required_evaluations().values())
        for table in plan.study.tables:
            for column in table.columns:
                assert any(plan.list_terms(arm, column) for arm in plan.list_rows(table)), column
