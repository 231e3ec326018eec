"""Structured fields, from files and requests to heads, exports, the audit chain and erasure."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from decisiontool import InputError
from decisiontool_plugins.heads.encoder import EncoderHead
from decisiontool_runtime.heads.support import Support

TICKETS = (
    "id,text,tier,amount,vip,action,propensity,outcome\n"
    'a,stolen wallet,gold,"1,234.50",TRUE,fraud,0.5,right\n'
    "b,stolen wallet,silver,720.0,false,cards,0.5,wrong\n"
    "c,,NA,N/A,,cards,0.5,right\n"
)
FIELDS = [
    {"amount": 1234.5, "tier": "gold", "vip": True},
    {"amount": 720, "tier": "silver", "vip": False},
    {"tier": "NA"},
]


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_column(cells, separator=","):
    rows = [["text", "x", "action"], *([f"t{i}", f'"{c}"', "a"] for i, c in enumerate(cells))]
    return write("column.csv", "\n".join(map(separator.join, rows)))


def as_json(rows):
    """Unlike Python's equality, this tells 720 from 720.0, and true from 1."""
    return json.dumps([row.get("fields") for row in rows])


@pytest.fixture
def imported(cli):
    cli("log", "import", write("tickets.csv", TICKETS), "--fields", "tier,amount,vip")


def test_every_format_gives_the_same_values(cli, exported, imported):
    typed = {
        "text": ["stolen wallet", "stolen wallet", None],
        "Tier": ["gold", "silver", "NA"],
        "amount": [1234.5, 720.0, None],
        "vip": [True, False, None],
        "action": ["fraud", "cards", "cards"],
    }
    pq.write_table(pa.table(typed), "a.parquet")
    pq.write_table(pa.table(typed | {"amount": [Decimal("1234.5"), 720, None]}), "b.parquet")
    write("c.json", json.dumps(pa.table(typed).to_pylist()))
    book = openpyxl.Workbook()
    for row in [
        list(typed),
        *zip(*(typed | {"amount": [1234.5, "720", "N/A"]}).values(), strict=True),
    ]:
        book.active.append(row)
    book.save("d.xlsx")
    assert as_json(exported()) == json.dumps(FIELDS)
    for name in ("a.parquet", "b.parquet", "c.json", "d.xlsx"):
        cli("log", "import", name, "--fields", "tier,amount,vip", "--log", name[0])
        assert as_json(exported("--log", name[0])) == json.dumps(FIELDS)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["720", "720.0", "-0.5", "1e3", "NA"], ",", [720, 720, -0.5, 1000, None]),
        (["1.234", "2.500"], ",", [1.234, 2.5]),
        (["1,234", "1,234,567"], ",", [1234, 1234567]),
        (["1.234", "12,5", "1 234,5", "\u22123"], ";", [1234, 12.5, 1234.5, -3]),
        (["0,125", "1,250"], ";", [0.125, 1.25]),
        (["$1,234.50", "($12.00)", "7%"], ",", [1234.5, -12, 0.07]),
        (["\uff11\uff12", "3.5-", "#DIV/0!"], ",", [12, -3.5, None]),
        (["007", "120", "-"], ",", ["007", "120", None]),
        (["1", "3+", "none"], ",", ["1", "3+", "none"]),
    ],
)
def test_a_columns_cells_decide_its_type(workspace, exported, cells, separator, expected):
    workspace.import_log(write_column(cells, separator), fields="x")
    values = [row.get("fields", {}).get("x") for row in exported()]
    assert json.dumps(values) == json.dumps(expected)


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["1,234", "720"], ",", "'1,234' could be 1234 or 1.234"),
        (["1.234", "720"], ";", "--fields x:decimal-comma"),
        (["1,5", "2.5"], ",", "mixes decimal commas and decimal points"),
        (["$5", "€5"], ",", "several currencies"),
        (["1", "NaN"], ",", "row 3, column 'x': nan isn't a finite number"),
        (["1", "1e31"], ",", "magnitude is above 1e+30"),
        (["a" * 1001], ",", "longer than 1,000 characters"),
    ],
)
def test_a_doubtful_column_is_refused(cli, cells, separator, message):
    refused = cli("log", "import", write_column(cells, separator), "--fields", "x", code=2)
    assert message in " ".join(refused.stderr.split())


def test_a_type_can_be_stated_and_a_stray_word_is_pointed_out(
    workspace, exported, warnings_text, warning_codes
):
    workspace.import_log(write_column(["1,234", "720"]), fields="x:decimal-comma")
    assert [row["fields"]["x"] for row in exported()] == [1.234, 720]
    with pytest.raises(InputError) as refused:
        workspace.import_log(write_column(["5", "6", "soon"]))
    assert "'soon' isn't a number" in str(refused.value)
    workspace.log = "other"
    workspace.import_log(write_column(["5", "6", "soon"]), fields="x")
    assert "field_read_as_category" in warning_codes()
    assert "'soon'" in warnings_text()


def test_numbers_that_json_stores_as_text_stay_categories_with_a_warning(
    workspace, exported, warning_codes
):
    workspace.import_log([{"x": "720", "action": "a"}], fields="x")
    assert exported()[0]["fields"] == {"x": "720"}
    assert "field_read_as_category" in warning_codes()


def test_later_files_are_read_with_the_logs_columns_and_types(
    workspace, exported, warnings_text, warning_codes
):
    workspace.import_log(write_column(["01234"]), fields="x")
    workspace.import_log(write_column(["90210"]))
    assert [row["fields"] for row in exported()] == [{"x": "01234"}, {"x": "90210"}]
    workspace.import_log([{"state": "no fields", "action": "a"}])
    assert "missing_fields" in warning_codes()
    assert "fields x" in warnings_text()


@pytest.mark.parametrize("name", ["action", "outcome", "correction", "absent"])
def test_an_answer_cant_be_a_field(cli, name):
    write("a.csv", "text,action,outcome,correction\nhi,a,right,a\n")
    assert repr(name) in cli("log", "import", "a.csv", "--fields", name, code=2).stderr


def test_a_log_needs_no_text_and_a_field_may_have_any_name(workspace, exported):
    rows = "weight,cost,context,action,outcome\n2.5,9,web,a,right\n,,,b,wrong\n"
    result = workspace.import_log(write("a.csv", rows), fields=["weight", "cost", "context"])
    assert result.mapping["fields"] == ["weight", "cost", "context"]
    assert [(row["state"], row["fields"], row.get("weight")) for row in exported()] == [
        ("", {"context": "web", "cost": 9, "weight": 2.5}, None),
        ("", {}, None),
    ]
    workspace.export_log("out.csv")
    assert workspace.import_log("out.csv").duplicates == 2


def test_a_fields_column_that_holds_no_objects_is_ignored(workspace):
    result = workspace.import_log([{"text": "hi", "action": "a", "fields": [{"id": 1}]}])
    assert result.ignored_columns == ["fields"]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet", "dsjson"])
def test_fields_survive_an_export(cli, exported, imported, suffix):
    cli("log", "export", "--output", f"out.{suffix}")
    cli("log", "import", f"out.{suffix}", "--log", "copy")
    copy = exported("--log", "copy")
    assert as_json(copy) == json.dumps(FIELDS)
    assert [row["state"] for row in copy] == ["stolen wallet", "stolen wallet", ""]


def test_a_state_is_never_mistaken_for_one_with_fields(workspace, exported):
    state = {"state": "hi", "fields": {"x": 1}}
    rows = [
        {"state": state},
        {"state": " " + json.dumps(state)},
        state,
        state | {"fields": {"x": 2}},
    ]
    assert workspace.import_log([row | {"action": "a"} for row in rows]).added == 4
    assert [(row["state"], row.get("fields")) for row in exported()] == [
        (state, None),
        (json.dumps(state), None),
        ("hi", {"x": 1}),
        ("hi", {"x": 2}),
    ]


def test_a_head_that_cant_read_fields_gets_them_as_text(
    workspace, tiny_default_profile, prepared_records
):
    fields = {"vip": True, "amount": np.float32(720), "tier": "gold", "gap": None}
    states = ["stolen wallet", None, {"fields": "mine"}, ["a"]]
    decider = workspace.decider(options="cards,fraud")
    decider.decide([*({"state": s, "fields": fields} for s in states), {"state": "plain"}])
    values = {"amount": 720, "tier": "gold", "vip": True}
    assert [record.state for record in prepared_records] == [
        "amount: 720\ntier: gold\nvip: true\n\nstolen wallet",
        "amount: 720\ntier: gold\nvip: true",
        {"fields_": values, "fields": "mine"},
        [{"fields": values}, "a"],
        "plain",
    ]
    assert not any(record.structured for record in prepared_records)


@pytest.fixture
def reads_fields(monkeypatch, torch_heads):
    support = Support(frozenset({"choice", "noul"}), structured=True)
    monkeypatch.setattr(EncoderHead, "supports", support)


def test_a_head_that_reads_fields_gets_them_apart(
    workspace, tiny_default_profile, prepared_records, reads_fields
):
    workspace.decide(fields={"amount": 720.0, "zip": "720"}, options="cards,fraud")
    assert [(r.state, r.structured) for r in prepared_records] == [
        ("", {"amount": 720, "zip": "720"})
    ]


def test_labelled_files_use_the_logs_columns(
    cli, tiny_default_profile, imported, prepared_records, reads_fields
):
    write("plain.csv", "text,tier,amount,vip,label\npin,7,720.0,true,cards\nscam,,,,fraud\n")
    cell = '"{""tier"": ""7"", ""amount"": 720, ""vip"": true}"'
    write("nested.csv", f"text,fields,label\npin,{cell},cards\nscam,,fraud\n")
    for name in ("plain.csv", "nested.csv"):
        prepared_records.clear()
        cli("eval", "start", "--data", name)
        assert [(r.state, r.structured) for r in prepared_records] == [
            ("pin", {"amount": 720, "tier": "7", "vip": True}),
            ("scam", {}),
        ]


def test_fields_alone_are_learned_from_simulated_and_fitted_on(
    workspace, tiny_default_profile, exported
):
    topics = {"cards": "pin", "fraud": "scam"}
    rows = [f"{word},{i},{topic}" for i in range(60) for topic, word in topics.items()]
    write("labels.csv", "\n".join(["kind,n,label", *rows]))
    write("log.csv", "\n".join(["kind,n,action,outcome", *(row + ",right" for row in rows)]))
    workspace.import_log("log.csv", fields="kind,n")
    workspace.train(labels="labels.csv")
    assert workspace.evaluate(data="labels.csv", full=True).metrics["accuracy"].value > 0.9
    assert workspace.fit_policy(max_risk=0.5, data="labels.csv")
    assert workspace.train().n == 120
    simulated = workspace.simulate("labels.csv")
    assert (simulated.interactions, simulated.splits) == (96, {"test": 24})
    assert all(row["fields"].keys() == {"kind", "n"} for row in exported("--log", simulated.log))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": [1]}, "fields: 'a': it is nested"),
        ({"a": {"b": 1}}, "fields: 'a': it is nested"),
        ({"a": float("inf")}, "isn't a finite number"),
        ({"a": 10**400}, "magnitude"),
        ({"": 1}, "its name is empty"),
        (["a"], "it must be an object"),
        (dict.fromkeys(map(str, range(1001)), 1), "more than 1,000 fields"),
    ],
)
def test_a_request_with_bad_fields_is_refused(workspace, tiny_default_profile, fields, message):
    with pytest.raises(InputError, match=message):
        workspace.decide("hi", fields=fields, options="a,b")


def test_a_retry_may_reorder_its_fields_but_not_change_them(workspace, tiny_default_profile):
    tries = [{"a": 1, "b": "x"}, {"b": "x", "a": 1.0, "c": None}, {"a": 2, "b": "x"}]
    decider = workspace.decider(options="cards,fraud")
    _, again, other = (decider.decide([{"id": "t", "fields": fields}])[0] for fields in tries)
    assert again["repeated"]
    assert "already used" in other["error"]


def test_the_audit_chain_covers_fields(workspace, cli, cli_json, tiny_default_profile, sql):
    workspace.decide("pin", id="t", fields={"tier": "gold"}, options="cards,fraud")
    shown = cli_json("audit", "show", "t")
    assert (shown["state"], shown["structured"]) == ("pin", {"tier": "gold"})
    assert '{"tier": "gold"}' in cli("audit", "show", "t").stdout
    sql("UPDATE states SET content = replace(content, 'gold', 'lead')")
    assert workspace.verify_audit().problem == "has a state that was altered"


def test_an_erasure_takes_the_fields_and_their_cached_features(workspace, tiny_default_profile):
    workspace.decide("pin", id="t", fields={"tier": "zirconium"}, options="cards,fraud")
    row = {"text": "pin", "fields": {"tier": "zirconium"}, "label": "cards"}
    workspace.evaluate("start", data=write("a.jsonl", json.dumps(row)))
    assert workspace.erase("t").cached_features == 1
    assert workspace.show_decision("t").structured == {}
    assert workspace.verify_audit().passed
    files = (path for path in workspace.path.rglob("*") if path.is_file())
    assert not any(b"zirconium" in path.read_bytes() for path in files)
