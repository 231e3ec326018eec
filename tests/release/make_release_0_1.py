"""Write release_0_1.tar.xz, which test_release_0_1.py opens. Only release 0.1 may run this.

    git worktree add OLD e0353f5
    PYTHONPATH=OLD:OLD/plugins:OLD/store python tests/release/make_release_0_1.py

The archive holds a workspace, an exported head, a policy file, a Hugging Face cache with three tiny
random models, and expected.json, which lists commands with the output that the release gave.
Never make the archive again to get a failing test to pass: users can't remake their workspaces.
"""

import csv
import json
import lzma
import os
import random
import re
import shlex
import shutil
import tarfile
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

RELEASE = "e0353f5"
ARCHIVE = Path(__file__).resolve().with_name("release_0_1.tar.xz")
TOPICS = {
    "billing": "billing invoice charge receipt payment",
    "cards": "cards pin chip wallet plastic",
    "fraud": "fraud stolen scam thief suspicious",
    "travel": "travel flight abroad hotel visa",
}
FILLERS = "my the please help today again why is now urgent about need not other yes no query"
URGENT = {"type": "noul", "instructions": "is urgent"}
PAIR = 'type = "pair"\nbackbone = "tiny/nli"\nmax_tokens = 32\nfrozen = true\n'
TRAIN = "[train]\nlearning_rate = 0.02\nsteps = 20\nwarmup_steps = 2\ncheck_every = 10\n"
PROFILES = {
    "default": '[head]\ntype = "encoder"\nbackbone = "tiny/mean"\nnoise = 0.5\nlabel_cosine = 0.2\n'
    f"[head.noul]\n{PAIR}[head.score]\n{PAIR}{TRAIN}",
    "sentence": f'[head]\ntype = "encoder"\nbackbone = "tiny/sentence"\n{TRAIN}',
    "prefixed": 'extends = "sentence"\n[head]\npooling = "cls"\nprefix = "query about "\n',
    "neighbours": 'extends = "sentence"\n[head]\ncompanions = [{ backbone = "tiny/mean" }]\n'
    'projection_rate = 0.0\n[train]\nlearner = "caps-neighbours"\nfolds = 2\nflip_rate = "auto"\n'
    "[learner]\nneighbours = 5\n",
    "lora": 'extends = "sentence"\n[head.lora]\nrank = 2\n',
    "attention": f'[head]\ntype = "candidate"\nbackbone = "tiny/sentence"\nwidth = 8\n{TRAIN}',
}
TRAINED = {
    "plain": "",
    "folds": "--folds 2",
    "neighbours": "--profile neighbours",
    "lora": "--profile lora",
    "several": "--several-right",
    "sentence": "--profile sentence",
    "prefixed": "--profile prefixed",
    "attention": "--profile attention",
}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def make_models(sample):
    import torch
    import transformers as t
    from safetensors.torch import save_file

    common = Counter(re.findall("[a-z]+", sample.read_text().lower())).most_common(150)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(TOPICS.values()).split()]
    words = dict.fromkeys([*words, *FILLERS.split(), *dict(common)])
    tokenizer = t.BertTokenizer(vocab={w: i for i, w in enumerate(words)}, model_max_length=32)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 32, "initializer_range": 0.2}
    folders = {}
    for seed, name in enumerate(["mean", "sentence", "nli"], 1):
        repository, commit = Path("hub", f"models--tiny--{name}"), str(seed) * 40
        folders[name] = repository / "snapshots" / commit
        torch.manual_seed(seed)
        config = t.BertConfig(vocab_size=len(words), **sizes)
        if name == "nli":
            config.id2label = {0: "contradiction", 1: "entailment", 2: "neutral"}
        model = (t.BertForSequenceClassification if name == "nli" else t.BertModel)(config)
        model.get_input_embeddings().weight.data *= 5
        model.save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

    # Release 0.1 ignores all of these files, and its heads must go on ignoring them.
    folder = folders["sentence"]
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    prompts = {"prompts": {"query": "query "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True}
    write_json(folder / "1_Pooling/config.json", pooling | {"pooling_mode_mean_tokens": False})
    write_json(folder / "2_Dense/config.json", {"in_features": 16, "out_features": 8, "bias": True})
    weights = {"linear.weight": torch.randn(8, 16), "linear.bias": torch.randn(8)}
    save_file(weights, folder / "2_Dense/model.safetensors")


def make_inputs():
    """Write the log to import and the labels, and return the requests that every head answers."""
    draw, texts = random.Random(0), {}
    while len(texts) < 460:
        label = draw.choice(sorted(TOPICS))
        words = draw.sample(TOPICS[label].split(), 2) + draw.sample(FILLERS.split(), 3)
        texts[" ".join(draw.sample(words, 5))] = label
    rows, labelled = [], list(texts.items())
    for i, (text, label) in enumerate(labelled[:400]):
        time = datetime(2025, 3, 1, tzinfo=UTC) + timedelta(hours=i)
        row = {"id": f"t{i}", "state": text, "time": time.isoformat(), "subject": f"customer-{i}"}
        if i % 8 == 7:
            action = draw.random() < 0.5
            row |= {"question": URGENT, "question_name": "urgent", "action": action}
            rows.append(row | {"propensity": 0.5, "outcome": action == ("urgent" in text)})
            continue
        action = label if draw.random() < 0.6 else draw.choice(sorted(TOPICS))
        row |= {"options": list(TOPICS), "action": action}
        row["propensity"] = 0.7 if action == label else 0.1
        if i % 20:
            row["outcome"] = action == label
            row["outcome_time"] = (time + timedelta(minutes=30)).isoformat()
            row["correction"] = label if action != label and i % 3 == 0 else None
        rows.append(row)
    Path("tickets.jsonl").write_text(json_lines(rows))
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *labelled[400:]])
    questions = {"urgent": URGENT, "harm": {"type": "score", "criteria": ["no", "charge", "scam"]}}
    questions["tags"] = {"type": "independent", "criteria": {"travel": None, "fraud": "scam"}}
    longer_than_the_window = "please help today " * 12 + "stolen visa abroad " * 9
    states = [*(text for text, _ in labelled[400:406]), longer_than_the_window]
    requests = [{"state": state, "options": list(TOPICS)} for state in states]
    requests.append({"state": {"note": "urgent stolen wallet"}, "questions": questions})
    return [{"id": f"probe-{i}"} | request for i, request in enumerate(requests)]


def run(command, stdin=None):
    from typer.testing import CliRunner

    from decisiontool.cli.main import app

    result = CliRunner().invoke(app, shlex.split(command), input=stdin)
    assert result.exit_code == 0, (command, result.stderr, result.exception)
    return result.stdout


def make_workspace(requests):
    Path(".decisiontool/profiles").mkdir(parents=True)
    for name, text in PROFILES.items():
        Path(f".decisiontool/profiles/{name}.toml").write_text(text)
    run("log simulate support_sample --n 120 --options 4 --profile sentence --log simulated")
    run("train --name on-simulated")
    for name in ("start", "on-simulated"):
        run(f"eval {name} --sample 40")
    run("log import tickets.jsonl --log tickets")
    run("log use tickets")
    for name, flags in TRAINED.items():
        run(f"train --name {name} {flags}")
    run("correct plain --name corrected --flip-rate 0")
    for name in ("start", "plain", "corrected"):
        run(f"eval {name} --off-policy")
    run("select plain --promote --force --reason first")
    run("policy fit --costs wrong=3,defer=1 --activate --name fitted")
    Path("policy.toml").write_text(run("policy show"))
    run("decide", json_lines(r | {"id": f"early-{i}"} for i, r in enumerate(requests)))
    run("log outcome early-0 --correction fraud")
    run("log erase t5 early-1 --yes")
    run("runs prune")
    chain = json.loads(run("audit verify --json"))
    run("decide", json_lines(r | {"id": f"inbox-{i}"} for i, r in enumerate(requests[2:5])))
    shutil.rmtree(".decisiontool/cache", ignore_errors=True)
    return chain


def record_output(requests):
    """Run on a copy, since every command drains the inbox and `runs export` stores a path."""
    shutil.copytree(".decisiontool", "copy")
    os.environ["DECISIONTOOL_WORKSPACE"] = "copy"
    stored = ["log list", "policy list", "audit show early-0", "audit show early-1"]
    for log in ("tickets", "simulated"):
        stored += [f"{verb} --log {log}" for verb in ("log stats", "runs list", "report")]
    stored += ["policy replay", "audit verify"]
    heads = [*TRAINED, "corrected", "start"]
    evaluations = [f"eval {head} --data labels.csv" for head in heads]
    evaluations += ["eval plain --off-policy"]
    evaluations += [f"eval {h} --log simulated --sample 60" for h in ("on-simulated", "start")]
    answers = ["decide --no-log", *(f"decide --no-log --head {head}" for head in heads)]
    answers += [f"decide --no-log --log simulated --head {h}" for h in ("on-simulated", "start")]
    # The fitted policy is tied to the live head, so the others answer under the first policy.
    answers[1:] = [f"{command} --policy 1" for command in answers[1:]]

    def lines(command, stdin=None):
        return [json.loads(line) for line in run(command, stdin).splitlines()]

    expected = {"stored": {command: json.loads(run(f"{command} --json")) for command in stored}}
    expected["rows"] = lines("log export")
    expected["answers"] = {command: lines(command, json_lines(requests)) for command in answers}
    expected["evaluations"] = {c: json.loads(run(f"{c} --json")) for c in evaluations}
    run("runs export neighbours exported")
    return expected


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    os.environ |= {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1", "LOGNAME": "someone"}
    for name in ("WORKSPACE", "LOG", "CACHE", "DATA"):
        os.environ.pop(f"DECISIONTOOL_{name}", None)

    import platform
    import sys

    import decisiontool_plugins
    from decisiontool import provenance

    assert provenance.describe_environment("")["commit"].startswith(RELEASE), (
        "This isn't release 0.1."
    )
    platform.platform, sys.argv = platform.system, ["decisiontool"]
    plugins = Path(decisiontool_plugins.__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_models(plugins / "sources/support_sample/train.tsv")
        requests = make_inputs()
        expected = {"requests": requests, "chain": make_workspace(requests)}
        write_json(Path("expected.json"), expected | record_output(requests))
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            names = [".decisiontool", "hub", "exported", "policy.toml", "labels.csv"]
            for name in [*names, "tickets.jsonl", "expected.json"]:
                archive.add(name, filter=anonymous)
    packed = lzma.decompress(ARCHIVE.read_bytes())
    for path in (scratch, plugins.parent, Path.home(), sys.prefix):
        assert f"{path}/".encode() not in packed, f"The archive names the folder {path}."


if __name__ == "__main__":
    main()
