"""Times the letter head's training against a plain transformers and peft loop.

    python benchmarks/letter.py [--profile smollm2] [--data general] [--records 128]

Both sides start from the same adapter, read the same tokens, and take the same optimiser steps on
the same batches, so their losses must agree. The plain loop is what a tutorial would give: one
padded sequence for each question, and logits for every token at every position. It uses our
batches, so it benefits from our length bucketing. Dropout and option shuffling are off on both
sides. Run this on an idle machine.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

from decisiontool import Workspace, profiles
from decisiontool.labels import labelled_data
from decisiontool.learning import inference
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Rows
from decisiontool.learning.trainer import loop, schedule
from decisiontool.learning.trainer.gradient_step import GradientTrainer
from decisiontool.learning.wrappers import by_type
from decisiontool.logs import training_rows
from decisiontool.logs.option_catalog import OptionCatalog, make_gold_labels
from decisiontool.profiles import Profile
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown

TOLERANCE = 1e-3
PUBLISHED = {"labels.batch_size": 32, "labels.micro_batch_size": 8, "labels.learning_rate": 2e-4}
EXACT = {"head.shuffle": False, "head.lora.dropout": 0.0, "head.precision": "float32"}


def train_ours(head: Any, rows: Rows, profile: Profile, steps: int) -> Iterator[float]:
    trainer = GradientTrainer(head, loop.make_learner(profile), rows, profile.config.train)
    return (figures["loss"] for _, figures, _ in trainer.run(0, steps))


def train_plain(head: Any, rows: Rows, profile: Profile, steps: int) -> Iterator[float]:
    """Yield each step's loss. `head` only supplies the prompts and the initial adapter weights."""
    train, device = profile.config.train, inference.get_device()
    adapter = head.settings.lora
    config = LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=adapter.targets)
    model: Any = get_peft_model(head.backbone.load_model("AutoModelForCausalLM"), config).to(device)
    start = get_peft_model_state_dict(head.readout.model, save_embedding_layers=False)
    set_peft_model_state_dict(model, start)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=train.weight_decay)
    prompts, gold = head.prepare(rows.records), iter(rows.feedback.action.tolist())
    examples = [
        [
            (
                p.state + head.prompter.build_branch(f, range(len(f.options))),
                len(f.options),
                next(gold),
            )
            for f in p.fields
        ]
        for p in prompts
    ]
    batches = schedule.iter_batches(
        len(prompts), train.batch_size, train.seed, head.lengths(prompts)
    )

    def backward(records: Any, questions: int) -> float:
        chosen = [example for i in records for example in examples[i]]
        sequences = [torch.tensor(ids) for ids, _, _ in chosen]
        ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(device)
        ends = torch.tensor([len(sequence) for sequence in sequences], device=device)
        mask = torch.arange(ids.shape[1], device=device) < ends[:, None]
        logits = model(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits
        letter_logits = logits[torch.arange(len(ids)), ends - 1][:, head.prompter.letters]
        pairs = zip(letter_logits, chosen, strict=True)
        losses = [-row[:size].log_softmax(dim=0)[answer] for row, (_, size, answer) in pairs]
        loss = torch.stack(losses).sum() / questions
        loss.backward()
        return loss.item()

    def run() -> Iterator[float]:
        model.train()
        for done, batch in enumerate(islice(batches, steps)):
            questions = sum(len(examples[i]) for i in batch)
            pieces = math.ceil(len(batch) / (train.micro_batch_size or len(batch)))
            loss = sum(backward(piece, questions) for piece in np.array_split(batch, pieces))
            torch.nn.utils.clip_grad_norm_(weights, train.gradient_clip)
            factor = schedule.learning_rate_factor(done, steps, schedule.warmup_steps(steps, train))
            optimizer.param_groups[0]["lr"] = train.learning_rate * factor
            optimizer.step()
            optimizer.zero_grad()
            yield loss

    return run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="smollm2")
    parser.add_argument("--data", default="general")
    parser.add_argument("--records", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        profile = profiles.load(arguments.profile, folder, PUBLISHED | EXACT).with_label_settings()
        examples = labelled_data.load_splits(
            Workspace(folder), labelled_data.LabelSource(arguments.data)
        ).splits["train"]
        chosen_ids = list(dict.fromkeys(example.id for example in examples))[: arguments.records]
        grouped = OptionCatalog().group_rows(
            make_gold_labels(e for e in examples if e.id in chosen_ids)
        )
        rows = training_rows.build_labelled_rows(grouped, gold=True)
        head = by_type.create_head(
            "letter", profile.head_settings, profile.origin, Resources(folder)
        )
    steps = arguments.rounds * math.ceil(len(chosen_ids) / profile.config.train.batch_size)
    sides = {
        "plain": train_plain(head, rows, profile, steps),
        "letter": train_ours(head, rows, profile, steps),
    }
    seconds = dict.fromkeys(sides, 0.0)
    losses: dict[str, list[float]] = {side: [] for side in sides}
    # The two loops alternate steps, so that drift in the machine's speed affects both equally.
    for _ in range(steps):
        for side, run in sides.items():
            began = time.perf_counter()
            losses[side].append(next(run))
            seconds[side] += time.perf_counter() - began
    questions = arguments.rounds * len(rows)
    gap = float(np.abs(np.subtract(losses["plain"], losses["letter"])).max())
    table = Table(
        f"{arguments.profile} on {arguments.data}: "
        f"{len(chosen_ids)} records, {len(rows)} questions",
        [label("loop"), *map(Column, ("seconds", "questions a second", "loss at each step"))],
        [
            [
                side,
                f"{elapsed:.1f}",
                f"{questions / elapsed:.2f}",
                ", ".join(f"{x:.4f}" for x in losses[side]),
            ]
            for side, elapsed in seconds.items()
        ],
    )
    ratio = seconds["plain"] / seconds["letter"]
    print(
        markdown.render([table, f"{ratio:.2f} times as fast. Losses differ by {gap:.1e} at most."])
    )
    if gap > TOLERANCE:
        sys.exit("The losses differ, so the two loops didn't do the same work.")


if __name__ == "__main__":
    main()
