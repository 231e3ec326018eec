from decisiontool_plugins.heads.encoder import EncoderHead
from decisiontool_plugins.heads.nli.pair import PairHead
from decisiontool_runtime.heads.support import Support


def test_each_question_types_head_gets_fields_in_the_form_that_it_reads(
    workspace, by_type_profile, prepared_records, torch_heads, monkeypatch
):
    monkeypatch.setattr(EncoderHead, "supports", Support(frozenset({"choice"}), structured=True))
    states, prepare = set(), PairHead.prepare

    def spy(head, records):
        states.update(record.state for record in records)
        return prepare(head, records)

    monkeypatch.setattr(PairHead, "prepare", spy)
    questions = {
        "crew": {"type": "choice", "criteria": {"cards": None, "fraud": None}},
        "urgent": {"type": "noul", "instructions": "now"},
    }
    workspace.decide("pin", fields={"tier": "gold"}, questions=questions, profile=by_type_profile)
    assert [(r.state, r.structured) for r in prepared_records] == [("pin", {"tier": "gold"})]
    assert states == {"tier: gold\n\npin"}
