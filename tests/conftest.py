import csv
import json
import os
import random
import shutil
import string
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from scipy.special import softmax
from typer.testing import CliRunner

from decisiontool import Caution, Workspace
from decisiontool.cli.main import app
from decisiontool.stats.exploration import Rule
from decisiontool.stats.outcomes import Observed
from decisiontool.stats.replay import Logged

# Tiny models gain nothing from threads, and the test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

PUBLIC_DATA = Path(
    os.environ.get("DECISIONTOOL_DATA") or Path(__file__).parents[2] / "shared" / "data"
).resolve()

# Here, and not in a fixture, since the session's own fixtures are made before any test's.
for name in ("WORKSPACE", "LOG", "CACHE", "DEBUG"):
    os.environ.pop(f"DECISIONTOOL_{name}", None)

TOPICS = {
    "billing": "billing invoice charge receipt payment",
    "cards": "cards pin chip wallet plastic",
    "fraud": "fraud stolen scam thief suspicious",
    "travel": "travel flight abroad hotel visa",
}
FILLERS = "my the please help today again why is now urgent about need not other yes no"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.delenv("DECISIONTOOL_DATA", raising=False)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def public_data(monkeypatch):
    if not (PUBLIC_DATA / "banking77").is_dir():
        pytest.skip("needs DECISIONTOOL_DATA to name a folder with banking77 in it")
    monkeypatch.setenv("DECISIONTOOL_DATA", str(PUBLIC_DATA))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random one-layer BERT. Texts that share words get similar embeddings, which is enough."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(TOPICS.values()).split()]
    vocabulary = {word: i for i, word in enumerate([*words, *FILLERS.split()])}
    BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=32,
    )
    model = BertModel(config)
    with torch.no_grad():
        model.embeddings.word_embeddings.weight *= 5
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_profile(tmp_path_factory, tiny_model):
    path = tmp_path_factory.mktemp("profile") / "tiny.toml"
    path.write_text(
        f'extends = "default"\n[head]\nbackbone = {json.dumps(str(tiny_model))}\n'
        "noul = false\nscore = false\n"
        "[train]\nlearning_rate = 0.02\nepochs = 4\nmin_steps = 40\ncheck_every = 10\n"
    )
    return str(path)


@pytest.fixture(scope="session")
def make_language_model(tmp_path_factory):
    """Saves a random two-layer causal model, with a byte-level tokenizer like the real ones."""

    def make(family="qwen3", letters=string.ascii_uppercase, **config):
        import torch
        from tokenizers import ByteLevelBPETokenizer
        from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

        prompt = "Text: Question: Which option fits the text? Answer:"
        trained = ByteLevelBPETokenizer()
        corpus = [" ".join([prompt, *TOPICS.values(), FILLERS, *letters])]
        trained.train_from_iterator(corpus, 2000, 1, False, special_tokens=["<|endoftext|>"])
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>"
        )
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        if family not in ("gpt2", "bloom"):
            sizes |= {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16}
        sizes |= {"vocab_size": len(tokenizer), "initializer_range": 0.2}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | config))
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_qwen(make_language_model):
    return make_language_model()


@pytest.fixture(scope="session")
def letter_profile(tmp_path_factory, tiny_qwen):
    """The published Qwen3 profile, on a tiny random Qwen3."""
    path = tmp_path_factory.mktemp("profile") / "letter.toml"
    path.write_text(
        f'extends = "qwen3-0.6b"\n[head]\nbackbone = {json.dumps(str(tiny_qwen))}\n'
        "[train]\nlearning_rate = 0.01\nsteps = 4\nwarmup_steps = 2\nbatch_size = 16\n"
    )
    return str(path)


@pytest.fixture(scope="session")
def profile_file(tmp_path_factory):
    def make(name, text, **folders):
        path = tmp_path_factory.mktemp("profile") / f"{name}.toml"
        path.write_text(text.format(**{k: json.dumps(str(v)) for k, v in folders.items()}))
        return str(path)

    return make


@pytest.fixture(scope="session")
def media_profile(tmp_path_factory, profile_file, tiny_model):
    """The media profile, on a tiny random DINOv2 and Whisper."""
    import torch
    import transformers as t

    eye, ear = tmp_path_factory.mktemp("eye"), tmp_path_factory.mktemp("ear")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    t.Dinov2Model(t.Dinov2Config(image_size=28, **sizes)).save_pretrained(eye)
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    about = {"image_processor_type": "BitImageProcessor", **sizes}
    (eye / "preprocessor_config.json").write_text(json.dumps(about))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = t.WhisperConfig(d_model=16, max_source_positions=50, init_std=0.2, **sizes)
    t.WhisperModel(config).save_pretrained(ear)
    t.WhisperFeatureExtractor(chunk_length=1).save_pretrained(ear)
    text = (
        'extends = "media"\n[head]\nbackbone = {own}\nwidth = 16\n[head.images]\nbackbone = {eye}\n'
        "[head.videos]\nbackbone = {eye}\nframes = 2\n[head.audio]\nbackbone = {ear}\n"
        "max_seconds = 3.0\n[train]\nlearning_rate = 0.03\nsteps = 40\n"
    )
    return profile_file("senses", text, own=tiny_model, eye=eye, ear=ear)


@pytest.fixture(scope="session")
def tickets(tmp_path_factory):
    """A labelled data set: 500 training and 120 test texts, all distinct, over four topics."""
    folder = tmp_path_factory.mktemp("data") / "tickets"
    folder.mkdir()
    draw, rows = random.Random(0), {}
    while len(rows) < 620:
        label = draw.choice(sorted(TOPICS))
        words = draw.sample(TOPICS[label].split(), 2) + draw.sample(FILLERS.split(), 3)
        draw.shuffle(words)
        rows[" ".join(words)] = label
    for split, part in (("train", list(rows.items())[:500]), ("test", list(rows.items())[500:])):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    return folder


@pytest.fixture(scope="session")
def record():
    """Makes a record from a state and its questions by name."""
    from decisiontool.schema.questions import choice_of
    from decisiontool.schema.records import Record, fields_of

    def make(state, **questions):
        questions = questions or {"answer": choice_of(["billing", "cards", "fraud"])}
        fields = [
            field
            for name, q in questions.items()
            for field in fields_of(name, q.type, q.instructions, q.options())
        ]
        return Record("id", state, tuple(fields))

    return make


@pytest.fixture
def received(monkeypatch):
    """The records that the encoder head has been asked to prepare."""
    from decisiontool_plugins.heads.encoder import EncoderHead

    records, prepare = [], EncoderHead.prepare

    def spy(head, given):
        records.extend(given)
        return prepare(head, given)

    monkeypatch.setattr(EncoderHead, "prepare", spy)
    return records


@pytest.fixture
def events():
    return []


@pytest.fixture
def cautions(events):
    return lambda: " ".join(event.text for event in events if isinstance(event, Caution))


@pytest.fixture
def empty(tmp_path, events):
    """The default workspace of the test's folder, with nothing in it."""
    return Workspace(tmp_path / ".decisiontool", on_event=events.append)


@pytest.fixture(scope="session")
def _simulated(tmp_path_factory, tickets, tiny_profile):
    workspace = Workspace(tmp_path_factory.mktemp("logged") / "workspace")
    workspace.simulate(tickets, n=400, profile=tiny_profile)
    return workspace.path


@pytest.fixture
def logged(empty, _simulated):
    """That workspace with a simulated log of 400 interactions, named tickets."""
    shutil.copytree(_simulated, empty.path)
    return empty


@pytest.fixture
def tiny_default(empty, tiny_profile):
    """Makes the tiny profile the workspace's default, for logs that name none."""
    (empty.path / "profiles").mkdir(parents=True, exist_ok=True)
    shutil.copy(tiny_profile, empty.path / "profiles/default.toml")


@pytest.fixture
def exported(cli):
    return lambda *flags: [json.loads(x) for x in cli("log", "export", *flags).stdout.splitlines()]


@pytest.fixture
def cli():
    def run(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(app, [str(a) for a in arguments], input=stdin)
        assert result.exit_code == code, result.stderr or result.exception
        return result

    return run


@pytest.fixture
def cli_json(cli):
    return lambda *arguments: json.loads(cli(*arguments, "--json").stdout)


@pytest.fixture
def process():
    """Runs the real program, for what only a new process shows."""

    def run(*arguments, python=(), **environment):
        command = [sys.executable, *python, "-m", "decisiontool", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment, timeout=280
        )

    return run


@pytest.fixture
def sql(empty):
    from decisiontool_store.connection import transaction

    def run(query, *parameters):
        with transaction(empty.path, write=True) as db:
            return db.execute(query, parameters).fetchall()

    return run


@pytest.fixture
def add_log(empty):
    """Makes a log of real interactions from (state, action, outcome, other columns) rows."""
    from decisiontool.schema.records import encoded
    from decisiontool.workflows.catalogue import stored_choice
    from decisiontool_store import addressing, interactions, logs, outcomes
    from decisiontool_store.connection import transaction

    def add(name, rows):
        asked, events = [], []
        for i, (state, action, outcome, *more) in enumerate(rows):
            extra = {"id": f"r{i}", "question": "answer", "label": ""}
            extra |= {"asked": stored_choice(TOPICS)} | (more[0] if more else {})
            correction = extra.pop("correction", None)
            row = interactions.NewInteraction(state=encoded(state), action=action, **extra)
            asked.append(row)
            events.append(outcomes.Outcome(row.id, row.question, row.label, outcome, correction))
        with transaction(empty.path, write=True) as db:
            log = logs.create(db, name, simulated=False, settings={})
            interactions.append(db, log.log_id, asked)
            outcomes.append(db, log.log_id, events, dated_on_receipt=False)
            addressing.settle(db, log.log_id)

    return add


@pytest.fixture(scope="session")
def labelled(tickets):
    """The training split as (text, label) pairs."""
    with (tickets / "train.csv").open() as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


@pytest.fixture(scope="session")
def world():
    """Draws a log, with the logits of its logger and of a better head. Both are calibrated."""

    def draw(seed, n=2000, k=6, flip=(0.0, 0.0), rule="epsilon", epsilon=0.2):
        random = np.random.default_rng(seed)
        gold = random.integers(k, size=n)
        logger, head = (s * (s * np.eye(k)[gold] + random.normal(size=(n, k))) for s in (2.0, 3.0))
        action, propensity = Rule(rule, epsilon).draw(
            softmax(logger, axis=1), np.full(n, k), random.random(n)
        )
        right = action == gold
        outcome = right ^ (random.random(n) < np.where(right, flip[1], flip[0]))
        observed = Observed(action, outcome.astype(float), np.ones(n))
        logged = Logged(observed, propensity, np.full(n, -1), np.arange(n))
        return SimpleNamespace(gold=gold, logger=logger, head=head, logged=logged, right=right)

    return draw
