"""The `letter` head: a causal language model's logits for the options' letters, with LoRA."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np
import torch
from pydantic import Field as Key

from decisiontool.errors import ModelError
from decisiontool.learning import backbones
from decisiontool.learning.head import Answers, Fit, Head, ParameterGroup, Resources, Support
from decisiontool.learning.inference import get_device
from decisiontool.profiles import Settings
from decisiontool.schema.records import Kind, Record
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads import lora, precision
from decisiontool_plugins.heads.causal_lm.prompts import (
    LETTERS,
    LetterPosition,
    Prompt,
    PromptBuilder,
    QuestionTokens,
)
from decisiontool_plugins.heads.causal_lm.readout import LetterReadout, PromptTree
from decisiontool_plugins.heads.lora import LoraSettings
from decisiontool_plugins.heads.precision import Precision


class LetterSettings(Settings):
    backbone: str
    """A causal language model on the Hub, or a folder."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the one that it was made with."""
    max_tokens: int = Key(default=1024, ge=16)
    """The window for a state and one question, or the model's own if that is less."""
    letters: LetterPosition = "before"
    """Where an option's letter stands, against its text."""
    shuffle: bool | Literal["fixed"] = True
    """Whether training shuffles a choice's options at every pass. `"fixed"` shuffles only those
    that the rows always give in one order."""
    precision: Precision = "auto"
    """`auto` is bfloat16 on CUDA, float16 on a GPU without it, and float32 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Saves memory by computing each layer twice. By default it is on under CUDA."""
    lora: LoraSettings = LoraSettings()
    """[The adapter's table](#headlora)."""


class LetterHead(Head[LetterSettings, list[Prompt]]):
    name = "letter"
    settings_type = LetterSettings

    def __init__(self, settings: LetterSettings, resources: Resources) -> None:
        found = backbones.find_backbone(settings.backbone, settings.revision, resources.on_event)
        pinned = settings.model_copy(update={"backbone": found.name, "revision": found.revision})
        super().__init__(pinned, resources)
        self.backbone = found
        self.prompter = PromptBuilder(found.load_tokenizer(), found.name, settings.letters)
        model = lora.add_adapter(found, settings.lora, "AutoModelForCausalLM")
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.window = min(settings.max_tokens, longest or settings.max_tokens)
        self.readout = LetterReadout(model, self.prompter.letters, self.window)
        if not self.readout.is_causal(self.prompter.letters):
            raise ModelError(
                f"{found.name} isn't a causal language model. Use it with the encoder head."
            )
        checkpointing = settings.gradient_checkpointing
        if checkpointing is None:
            checkpointing = get_device().type == "cuda" and model.supports_gradient_checkpointing
        if checkpointing:
            # transformers renamed it during version 5.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=False, most_options=len(LETTERS))

    @property
    def precision(self) -> torch.dtype:
        return precision.resolve_dtype(self.settings.precision)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return [
            Fit(prompt.total_length) if self._reads(prompt) else Fit(overlong="deferred")
            for prompt in self.prepare(records)
        ]

    def _reads(self, prompt: Prompt) -> bool:
        return prompt.max_length <= self.window

    def prepare(self, records: Sequence[Record]) -> list[Prompt]:
        return self.prompter.build_prompts(records)

    def lengths(self, prepared: list[Prompt]) -> Ints:
        return np.array([prompt.total_length if self._reads(prompt) else 0 for prompt in prepared])

    def forward(self, prepared: list[Prompt], records: Ints) -> Answers:
        prompts = [prepared[i] for i in records]
        sizes = torch.tensor([len(asked.options) for p in prompts for asked in p.fields])
        letter_of = torch.zeros(len(sizes), int(sizes.max()), dtype=torch.long)
        trees, read, first = [], [], 0
        for prompt in prompts:
            if self._reads(prompt):
                trees.append(PromptTree(prompt.state, []))
                for field, asked in enumerate(prompt.fields, first):
                    order = self._order(asked)
                    letter_of[field, order] = torch.arange(len(order))
                    trees[-1].branches.append(self.prompter.build_branch(asked, order))
                    read.append(field)
            first += len(prompt.fields)

        # A record that is too long is never cut. Its options all keep the same logit.
        where = self.readout.output.weight.device
        logits = torch.zeros(len(sizes), len(LETTERS), device=where)
        if trees:
            with precision.autocast(self.precision, where):
                logits[read] = self.readout(trees)
        mask = torch.arange(letter_of.shape[1]) < sizes[:, None]
        return Answers(logits.gather(1, letter_of.to(where)), mask.to(where))

    def _order(self, asked: QuestionTokens) -> list[int]:
        """Shuffled in training, or a log with one fixed order would teach letters, not options."""
        size = len(asked.options)
        wanted = asked.fixed if self.settings.shuffle == "fixed" else self.settings.shuffle
        if self.training and wanted and not asked.ordered:
            return torch.randperm(size).tolist()
        return list(range(size))

    def parameter_groups(self) -> list[ParameterGroup]:
        return lora.group_parameters(self.readout.model)

    def save(self, folder: Path) -> None:
        lora.save(self.readout.model, self.backbone, folder)

    @classmethod
    def load(cls, settings: LetterSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        lora.restore(head.readout.model, folder)
        return head
