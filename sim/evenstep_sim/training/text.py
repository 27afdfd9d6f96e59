"""The demo policy's tokenizer, and the sentences that it is trained on."""

import string
from pathlib import Path

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from evenstep_policy.cosmos3.captions import robot_caption
from evenstep_policy.cosmos3.policy import policy_canvas
from evenstep_policy.robots.registry import robot_for
from evenstep_sim.scene import COLOURS, random_sentence
from evenstep_sim.training.design import MODEL, SETTINGS

_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def caption(sentence: str) -> str:
    return robot_caption(sentence, robot_for(SETTINGS).spec.caption, SETTINGS, policy_canvas(SETTINGS))


def write_tokenizer(folder: Path, random: np.random.Generator) -> None:
    """Trains and writes one in which the caption's fixed text is two tokens, since long prompts slow training."""
    fixed = caption("@.").split("@.")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=MODEL.vocab_size - len(fixed),
        special_tokens=_CONTROLS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"user {random_sentence(random, each)}" for each in [*COLOURS] * 300], trainer)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in fixed])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_CONTROLS[0], eos_token=_CONTROLS[2])
    wrapped.chat_template = _TEMPLATE
    wrapped.save_pretrained(folder)


def training_sentence(random: np.random.Generator, colour: str) -> str:
    """Draws a sentence with some words garbled or dropped, so that only the colour can be relied on."""
    words = random_sentence(random, colour).split()
    for index, word in enumerate(words):
        if word != colour and random.random() < 0.1:
            words[index] = "".join(random.choice(list(string.ascii_lowercase), random.integers(2, 7)))
    first = random.integers(words.index(colour) + 1) if random.random() < 0.2 else 0
    return " ".join(words[first:])
