"""Turns a prompt into PaliGemma's tokens."""

import hashlib
from pathlib import Path

from evenstep_policy.checkpoint import hub
from evenstep_policy.errors import CheckpointError, InvalidInput, NotAllowed

_FILE = "tokenizer.json"


class Tokenizer:
    """Any thread may use it. `source` is a file, its folder, or a Hub id."""

    def __init__(self, source: Path | str, vocabulary: int) -> None:
        import tokenizers

        try:
            path = source if isinstance(source, Path) else hub.download_file(source, _FILE)
            text = (path / _FILE if path.is_dir() else path).read_text(encoding="utf-8-sig")
            self.reader = reader = tokenizers.Tokenizer.from_str(text)
            if (start := reader.token_to_id("<bos>")) is None:
                raise ValueError("it has no <bos>, so it is not PaliGemma's")
            if (size := reader.get_vocab_size(with_added_tokens=False)) > vocabulary:
                raise ValueError(f"it has {size} tokens, and the model only {vocabulary} embeddings")
        except NotAllowed:
            raise
        except Exception as error:  # tokenizers raises bare Exception for a damaged file
            problem = f"cannot use the tokenizer {source}: {' '.join(str(error).split())[:300]}"
            raise CheckpointError(f"{problem}; --tokenizer takes a copy of its {_FILE}") from None
        reader.no_truncation()
        reader.no_padding()
        # Those beyond the model's table, such as <image>, are not always marked as special.
        added = reader.get_added_tokens_decoder()
        controls = {token: each.content for token, each in added.items() if each.special or token >= vocabulary}
        reader.add_special_tokens(list(controls.values()))
        reader.encode_special_tokens = True  # which means: as the letters that they are spelled with
        self._start, self._controls = start, controls.keys()
        self.digest = hashlib.sha256(reader.to_str().encode()).hexdigest()

    def encode(self, text: str) -> tuple[int, ...]:
        tokens = self.reader.encode(text, add_special_tokens=False).ids
        if not self._controls.isdisjoint(tokens):
            raise InvalidInput("prompt", "got text that this tokenizer reads as a control token, need plain text")
        return (self._start, *tokens)
