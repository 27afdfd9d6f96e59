"""Turns a caption into tokens with the checkpoint's own chat template."""

import hashlib
import re
import weakref
import zlib
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.errors import CheckpointError, InvalidInput
from evenstep_policy.settings import MAX_PROMPT_TOKENS

Tokens = tuple[int, ...]

_MARKER = "\ue000"  # a private-use character, which no template holds
_MEDIA_START = "<|vision_start|>"


class Tokenizer(Protocol):
    """Any thread may use it."""

    digest: str

    def encode(self, caption: str, system: str | None = None) -> Tokens: ...


def load_tokenizer(checkpoint: Cosmos3Checkpoint) -> Tokenizer:
    if checkpoint.folder is None:
        return HashingTokenizer(checkpoint.config.vocab_size)
    folder = checkpoint.part("text_tokenizer")
    try:
        return ChatTokenizer(folder, checkpoint.config.vocab_size)
    except Exception as error:  # tokenizers raises bare Exception for a damaged file
        raise CheckpointError(f"cannot use the tokenizer in {folder}: {' '.join(str(error).split())[:300]}") from None


class ChatTokenizer:
    def __init__(self, folder: Path, vocabulary_size: int) -> None:
        import tokenizers
        import transformers

        # AutoTokenizer takes a second longer to import, and is needed only to convert the older file formats.
        loader = "PreTrainedTokenizerFast" if (folder / "tokenizer.json").exists() else "AutoTokenizer"
        self._chat = getattr(transformers, loader).from_pretrained(folder, local_files_only=True)
        if isinstance(self._chat.chat_template, str):  # a byte order mark would become tokens of every prompt
            self._chat.chat_template = self._chat.chat_template.removeprefix("\ufeff")
        if _MARKER not in self._render(_MARKER):
            raise ValueError("its chat template leaves the prompt out; it may be empty or a Git LFS pointer")
        self._exact = self._chat.backend_tokenizer
        self._exact.no_truncation()
        self._exact.no_padding()
        self._ending = tuple(self._exact.token_to_id(token) for token in (self._chat.eos_token, _MEDIA_START))
        if None in self._ending:
            raise ValueError(f"it has no {_MEDIA_START} or no end-of-sequence token")
        if (highest := max(self._exact.get_vocab().values())) >= vocabulary_size:
            raise ValueError(f"it has token {highest}, and the model only {vocabulary_size} embeddings")

        # Some tokenizers do not mark control tokens such as <think> as special.
        added = self._exact.get_added_tokens_decoder().values()
        controls = [token.content for token in added if token.special or re.fullmatch("<.*>", token.content)]
        self._control = re.compile("|".join(map(re.escape, controls)))
        definition = self._exact.to_str()
        self._literal = tokenizers.Tokenizer.from_str(definition)
        self._literal.add_special_tokens(controls)
        self._literal.encode_special_tokens = True

        self.digest = hashlib.sha256(f"{definition}{self._render(_MARKER)}{self._ending}".encode()).hexdigest()
        # A robot repeats its prompt for a whole episode. A bound method would make a cycle, in which the vocabularies
        # of replaced policies would pile up: the collector does not see their size.
        self._cached = lru_cache(maxsize=32)(partial(ChatTokenizer._encode, weakref.proxy(self)))

    def encode(self, caption: str, system: str | None = None) -> Tokens:
        return self._cached(caption, system)

    def _encode(self, caption: str, system: str | None) -> Tokens:
        text = self._render(caption, system)
        pieces = self._isolate_caption(text, system) if self._control.search(caption) else [(self._exact, text)]
        if system and self._control.search(system):
            pieces[:1] = self._isolate_system(pieces[0][1], system)
        ids = [token for reader, piece in pieces for token in reader.encode(piece, add_special_tokens=False).ids]
        return _within_limit((*ids, *self._ending))

    def _render(self, caption: str, system: str | None = None) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": caption})
        return str(self._chat.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _isolate_caption(self, text: str, system: str | None) -> list[tuple[Any, str]]:
        """Cuts at the template's control tokens nearest the caption, so that those typed in it are read as letters."""
        before, _, after = self._render(_MARKER, system).rpartition(_MARKER)
        head = before[: max((match.end() for match in self._control.finditer(before)), default=0)]
        tail = after[min((match.start() for match in self._control.finditer(after)), default=len(after)) :]
        if not (text.startswith(head) and text.endswith(tail)):
            raise InvalidInput("prompt", "got a control token that this chat template acts on, need plain text")
        return [(self._exact, head), (self._literal, text[len(head) : len(text) - len(tail)]), (self._exact, tail)]

    def _isolate_system(self, text: str, system: str) -> list[tuple[Any, str]]:
        """The same for the system prompt, which `text` holds."""
        before, _, after = self._render("", _MARKER).partition(_MARKER)
        start = max((match.end() for match in self._control.finditer(before)), default=0)
        whole = before + system + self._control.split(after)[0]
        if not text.startswith(whole):
            raise InvalidInput("system_text", "got a control token that this chat template acts on, need plain text")
        return [(self._exact, whole[:start]), (self._literal, whole[start:]), (self._exact, text[len(whole) :])]


class HashingTokenizer:
    """For random weights, which come with no tokenizer. Its counts are close to those of Edge's on a JSON caption."""

    digest = "hashing"
    _TEMPLATE_TOKENS = 19

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size

    def encode(self, caption: str, system: str | None = None) -> Tokens:
        words = re.findall(r"[^\W\d]{1,7}|\d|[^\w\s]{1,2}", (system or "") + caption)
        ids = [zlib.crc32(word.encode()) % self._vocabulary_size for word in words]
        return _within_limit((*range(self._TEMPLATE_TOKENS), *ids))


def _within_limit(tokens: Tokens) -> Tokens:
    if len(tokens) > MAX_PROMPT_TOKENS:
        raise InvalidInput("prompt", f"got {len(tokens)} tokens with its caption, need at most {MAX_PROMPT_TOKENS}")
    return tokens
