"""The `letter` head lists the options under letters, and reads a language model's letter logits.

The causal language model is trained with LoRA.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np
import torch
from pydantic import Field as Key

from decisiontool.errors import ModelError
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.batching import padding_mask
from decisiontool.learning.encoders.settings import (
    LoraSettings,
    Precision,
    PretrainedSettings,
    pin_backbone,
)
from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.inference import get_device
from decisiontool.learning.resources import Resources
from decisiontool_plugins.heads import lora
from decisiontool_plugins.heads.causal_lm.prompts import (
    LETTERS,
    LetterPosition,
    Prompt,
    PromptBuilder,
    QuestionTokens,
)
from decisiontool_plugins.heads.causal_lm.readout import LetterReadout, PromptTree
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.records import Kind, Record


class LetterSettings(PretrainedSettings):
    backbone: str
    """A causal language model on the Hub, or a folder."""
    max_tokens: int = Key(default=1024, ge=16)
    """The window for a state and one question, in tokens. It is capped at the model's own."""
    letters: LetterPosition = "before"
    """Whether an option's letter comes before or after its text."""
    shuffle: bool | Literal["fixed"] = True
    """Whether training shuffles a choice's options at every pass. `"fixed"` shuffles only the
    choices whose options the rows always list in the same order."""
    precision: Precision = "auto"
    """The type that the model computes in. `auto` is bfloat16 on CUDA (float16 if the GPU lacks
    bfloat16), and float32 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Whether to save memory by computing each layer twice. By default it is on under CUDA."""
    lora: LoraSettings = LoraSettings()
    """The settings of [the LoRA adapter](#headlora)."""


class LetterHead(Head[LetterSettings, list[Prompt]]):
    name = "letter"
    settings_type = LetterSettings

    def __init__(self, settings: LetterSettings, resources: Resources) -> None:
        pinned, backbone = pin_backbone(settings, resources.on_event)
        super().__init__(pinned, resources)
        self.backbone = backbone
        self.prompter = PromptBuilder(backbone.load_tokenizer(), backbone.name, settings.letters)
        model = lora.add_adapter(backbone, settings.lora, "AutoModelForCausalLM")
        max_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.window = min(settings.max_tokens, max_length or settings.max_tokens)
        self.readout = LetterReadout(model, self.prompter.letters, self.window)
        if not self.readout.is_causal(self.prompter.letters):
            raise ModelError(
                f"{backbone.name} isn't a causal language model. Use it with the encoder head."
            )
        checkpointing = settings.gradient_checkpointing
        if checkpointing is None:
            checkpointing = get_device().type == "cuda" and model.supports_gradient_checkpointing
        if checkpointing:
            # transformers renamed this method during version 5.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=False, most_options=len(LETTERS))

    @property
    def precision(self) -> torch.dtype:
        return precision.resolve_dtype(self.settings.precision)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        lengths = self.lengths(self.prepare(records)).tolist()
        return [Fit(length, None if length else "deferred") for length in lengths]

    def prepare(self, records: Sequence[Record]) -> list[Prompt]:
        return self.prompter.build_prompts(records)

    def lengths(self, prepared: list[Prompt]) -> Ints:
        """Return each prompt's token count, or 0 for an overlong prompt, which is not run."""
        return np.array([p.total_length if p.max_length <= self.window else 0 for p in prepared])

    def forward(self, prepared: list[Prompt], records: Ints) -> Answers:
        prompts = [prepared[i] for i in records]
        sizes = [len(question.options) for prompt in prompts for question in prompt.fields]
        letter_of = torch.zeros(len(sizes), max(sizes), dtype=torch.long)
        trees, answered, first = [], [], 0
        for prompt in prompts:
            if prompt.max_length <= self.window:
                trees.append(PromptTree(prompt.state, []))
                for field, question in enumerate(prompt.fields, first):
                    order = self._draw_order(question)
                    letter_of[field, order] = torch.arange(len(order))
                    trees[-1].branches.append(self.prompter.build_branch(question, order))
                    answered.append(field)
            first += len(prompt.fields)

        # An overlong record is never truncated. Its options all keep a logit of zero.
        device = self.readout.output.weight.device
        logits = torch.zeros(len(sizes), len(LETTERS), device=device)
        if trees:
            with precision.autocast(self.precision, device):
                logits[answered] = self.readout(trees)
        return Answers(logits.gather(1, letter_of.to(device)), padding_mask(sizes, device))

    def _draw_order(self, question: QuestionTokens) -> list[int]:
        """Return the order in which to list the options.

        Training shuffles them, because a log with one fixed order would teach letters, not options.
        """
        size = len(question.options)
        shuffle = question.fixed if self.settings.shuffle == "fixed" else self.settings.shuffle
        if self.training and shuffle and not question.ordered:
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
