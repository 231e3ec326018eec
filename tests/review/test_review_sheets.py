import csv
import io
from pathlib import Path

import openpyxl
import pytest

from decisiontool.errors import InputError


def read(path="review.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(rows, path="review.csv", encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def fill(rows, truth):
    return [row | {"label": truth[row["id"]]} for row in rows]


@pytest.fixture
def export(workspace):
    def run(path="review.csv", **keywords):
        workspace.export_review(path, **keywords)
        return read(path)

    return run


def test_a_sheet_may_be_sorted_cut_extended_and_saved_by_excel(
    make_review_log, export, cli, cli_json, read_corrections
):
    truth = make_review_log()
    rows = export(n=10)
    assert list(rows[0]) == ["id", "state", "label"]
    kept = [rows[i] for i in (5, 0, 3, 1)]
    write(
        [{"Notes": "é", "Label ": f" {truth[r['id']].upper()}", "ID": r["id"]} for r in kept],
        encoding="utf-8-sig",
        delimiter=";",
    )
    result = cli_json("review", "import", "review.csv")
    assert [result[key] for key in ("labelled", "skipped", "waiting")] == [4, 2, 4]
    assert read_corrections() == {row["id"]: truth[row["id"]] for row in kept}
    cli("audit", "verify")


def test_importing_again_records_only_what_changed(
    workspace, make_review_log, export, cli, sql, read_corrections
):
    truth = make_review_log()
    rows = export(n=6)
    for labels, added, events in [
        (["cards", "", "cards"], 2, 2),
        (["cards", "", "cards"], 0, 2),
        (["fraud", "cards", "", "?", "billing"], 3, 5),
        (["cards"], 1, 6),
    ]:
        write([row | {"label": label} for row, label in zip(rows, labels, strict=False)])
        assert workspace.import_review("review.csv").added == added
        assert sql("SELECT count(*) FROM outcomes WHERE review = 1") == [(events,)]
    labels = [read_corrections().get(row["id"]) for row in rows]
    assert labels == ["cards", "cards", "cards", None, "billing", None]
    cli("audit", "verify")

    write(fill(rows, dict.fromkeys(truth, "fraud"))[:1])
    with pytest.raises(InputError, match="aren't in the log yet"):
        export()
    workspace.import_review("review.csv")
    assert rows[0]["id"] not in [row["id"] for row in export()]


@pytest.mark.parametrize("lost_ids", [False, True])
def test_ids_and_labels_that_a_spreadsheet_read_as_numbers(
    workspace, make_review_log, export, read_corrections, lost_ids
):
    saved = {"007": "7", "7": "7", "1e5": "1.00E+05", "'=1+1": "=1+1", "'-5": "-5"}
    saved |= {"1-2": "02-Jan", "1234567890123456789": "1.23457E+18"}
    names = {"010": "10", "2e3": "2.00E+03", "-1": "'-1", "n/a": "n/a", "1.5": "1,5"}
    make_review_log(teams=list(names), ids=[row_id.lstrip("'") for row_id in saved])
    rows, expected = export(), {}
    for row, name in zip(rows, [*names, *names], strict=False):
        expected[row["id"].lstrip("'")] = name
        row.update(id="" if lost_ids else saved[row["id"]], label=names[name])
    write(rows)
    workspace.import_review("review.csv")
    assert read_corrections() == expected


def test_an_ambiguous_id_with_no_state_is_refused(workspace, make_review_log, export):
    make_review_log(ids=["007", "7"])
    export()
    write([{"id": "7", "label": "cards"}])
    with pytest.raises(InputError, match="could be"):
        workspace.import_review("review.csv")


def test_a_workbook_keeps_text_as_text(workspace, make_review_log, read_corrections):
    truth = make_review_log(teams=["007", "=cards", "1e5"], ids=["=1+1", "007", "-x", "a\x07b"])
    workspace.export_review("review.xlsx")
    book = openpyxl.load_workbook("review.xlsx")
    assert {c.data_type for sheet in book for row in sheet for c in row if c.value} == {"s"}
    assert [cell.value for cell in book["options"]["A"]] == ["007", "1e5", "=cards"]
    for row_id, _, label in book.active.iter_rows(min_row=2):
        label.value, label.data_type = truth[row_id.value.replace("\\x07", "\x07")], "s"
    book.save("review.xlsx")
    workspace.import_review("review.xlsx")
    assert read_corrections() == truth


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda rows: rows[1].update(label="crads"), "row 3, column 'label': 'crads' isn't one"),
        (lambda rows: rows[1].update(id="zz", state="new"), "doesn't list 'zz'"),
        (lambda rows: rows[1].update(id=rows[2]["id"]), "Sort all the columns together"),
        (lambda rows: rows.append(rows[0] | {"label": "fraud"}), "another label"),
        (lambda rows: [row.update(label="") for row in rows], "has no label yet"),
        (lambda rows: [row.pop("label") for row in rows], "Rename one to label"),
    ],
)
def test_a_bad_sheet_records_nothing(make_review_log, export, cli, sql, edit, words):
    truth = make_review_log(8)
    rows = fill(export(), dict.fromkeys(truth, "cards"))
    edit(rows)
    write(rows)
    error = cli("review", "import", "review.csv", code=2).stderr
    assert words in error
    assert error.count("Error") == 1
    assert sql("FROM review_rows WHERE status <> 'waiting'") == sql("FROM outcomes") == []


def test_every_type_of_question(workspace, decided_questions, export, read_corrections, cli):
    rows = {row["question"]: row for row in export()}
    assert rows["loss"]["options"] == "none | one shelf | all the stock"
    assert "Under two years old" in rows["tags/warranty"]["instructions"]
    assert "north" in rows["crew"]["state"]
    labels = {"urgent": "TRUE", "crew": "Power", "loss": "One shelf", "tags/warranty": "no"}
    write([rows[name] | {"label": label} for name, label in (labels | {"stars": "0"}).items()])
    assert "'0' isn't one" in cli("review", "import", "review.csv", code=2).stderr
    write([{"id": "m", "label": "yes"}])
    assert "several questions" in cli("review", "import", "review.csv", code=2).stderr
    write([rows[name] | {"label": label} for name, label in (labels | {"stars": "1"}).items()])
    workspace.import_review("review.csv")
    assert read_corrections(by_field=True) == {
        ("m", "urgent", ""): "true",
        ("m", "crew", ""): "power",
        ("m", "loss", ""): "1",
        ("m", "stars", ""): "0",
        ("m", "tags", "warranty"): "false",
    }
    cli("audit", "verify")


def test_the_log_may_change_while_a_sheet_is_open(
    workspace, make_review_log, export, cli, sql, read_corrections
):
    make_review_log()
    rows = export(n=5)
    workspace.erase(rows[0]["id"])
    workspace.rename_option("cards", "plastic")
    workspace.merge_option("fraud", "billing")
    workspace.add_option("loans")
    labels = ["cards", "cards", "plastic", "billing", "loans"]
    write([row | {"label": label} for row, label in zip(rows, labels, strict=True)])
    assert "Left out 1 row" in cli("review", "import", "review.csv").stderr
    corrected = [label for (label,) in sql("SELECT correction FROM outcomes ORDER BY arrival")]
    assert corrected == ["cards", "cards", "billing", "loans"]
    assert workspace.export_review("review.csv").options == ["billing", "loans", "plastic"]
    assert workspace.evaluate("start", off_policy=True).metrics["accuracy"].low >= 0
    cli("audit", "verify")


def test_two_open_sheets_each_go_to_their_own_review(workspace, make_review_log, export, cli):
    truth = make_review_log()
    sheets = {"a.csv": export("a.csv", n=8), "b.csv": export("b.csv", n=5)}
    for number, (path, rows) in enumerate(sheets.items(), 1):
        write([*fill(rows[:2], truth), *rows[2:]], path)
        result = workspace.import_review(path)
        assert (result.review, result.waiting) == (number, len(rows) - 2)
    cli("audit", "verify")


def test_the_commands(workspace, make_review_log, cli, sql):
    truth = make_review_log(200, pending=0)
    for words in ([], ["--n", "50"], ["live"]):
        assert "review export" in cli("review", *words, code=2).stderr
    assert "--for" in cli("review", "--help").stdout
    assert "can be read but not written" in cli("review", "export", "-o", "a.ods", code=2).stderr
    assert sql("FROM reviews") == []

    workspace.fit_policy("start", max_risk=0.4)
    rows = list(csv.DictReader(io.StringIO(cli("review", "export", "-o", "-", "--n", 3).stdout)))
    write(fill(rows, truth))
    done = cli("review", "import", "-", stdin=Path("review.csv").read_text())
    assert "Recorded 3 labels" in done.stdout
    assert "learn --max-risk 0.4" in done.stderr


def test_erasing_a_reviews_rows_doesnt_leave_the_head_to_vouch_for_itself(
    workspace, population, add_head, read_corrections
):
    rows = population.log(population.draw_logits(2).argmax(axis=1), 400)
    workspace.import_log(row | {"outcome": None} for row in rows)
    overconfident = 10 * population.draw_logits(1)
    add_head("weak", overconfident)
    population.review(workspace, 60, "weak")
    workspace.erase(ids=list(read_corrections()))
    accuracy = workspace.evaluate("weak", off_policy=True).metrics["accuracy"]
    assert accuracy.low < population.accuracy(overconfident)
    assert workspace.select("weak", promote=True).refused
