"""A model's tokenizer and chat template."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import tokenizers

from nla_jax.checkpoints.huggingface.metadata_cache import METADATA_FILES, load_cached_metadata
from nla_jax.errors import InputError, wrap_errors


class Tokenizer:
    """Encodes text as the model's `tokenizer.json` specifies.

    Args:
        directory: The model directory.
        vocab_size: The number of rows in the model's embedding table. Encoding a token whose id
            is outside the table raises an `InputError`.

    Attributes:
        size: The number of ids that both the tokenizer and the embedding table have.
    """

    def __init__(self, directory: Path, vocab_size: int | None = None) -> None:
        self.directory = directory
        metadata = load_cached_metadata("tokenizer", directory, METADATA_FILES, self._read_metadata)
        self._backend = tokenizers.Tokenizer.from_str(metadata["backend"])
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = min(metadata["size"], vocab_size or metadata["size"])
        self._exceeds_embedding_table = self.size < metadata["size"]
        self.eos_id: int | None = metadata["eos_id"]
        self.chat_template: str | None = metadata["chat_template"]
        self.special_ids = frozenset[int](metadata["special_ids"])

    def encode(self, text: str, bos: bool = False) -> list[int]:
        """Encode one text; see `encode_all`."""
        return self.encode_all([text], bos)[0]

    def encode_all(self, texts: Sequence[str], bos: bool = False) -> list[list[int]]:
        """Encode a batch of texts.

        Args:
            texts: The texts. Special tokens that they spell out are encoded as such.
            bos: Whether to prepend BOS, if the model uses one and the text does not start with it.

        Returns:
            The token ids of each text.

        Raises:
            InputError: A text is not valid Unicode, or has a token outside the embedding table.
        """
        with wrap_errors("a text is not valid Unicode", TypeError, UnicodeError):
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=bos)
        rows = [encoding.ids for encoding in encodings]
        if bos and self._bos_ids:
            num_bos = len(self._bos_ids)
            repeated_bos = self._bos_ids * 2
            rows = [row[num_bos:] if row[: 2 * num_bos] == repeated_bos else row for row in rows]
        if self._exceeds_embedding_table:
            self._check_ids(rows)
        return rows

    def get_token_boundaries(self, text: str) -> dict[int, int]:
        """Map each token's end offset in `text` to its position in `encode(text, bos=True)`.

        Tokens that end inside a character are omitted.
        """
        encoding = self._backend_without_post_processor.encode(text)
        num_bos = len(self._bos_ids)
        first_position = 0 if encoding.ids[:num_bos] == self._bos_ids else num_bos
        offsets = encoding.offsets
        next_starts = [start for start, _ in offsets[1:]] + [len(text)]
        return {
            end: first_position + index
            for index, (_, end) in enumerate(offsets)
            if end <= next_starts[index]
        }

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """Decode one row, without its special tokens unless `keep_special` is set."""
        return self.decode_all([ids], keep_special)[0]

    def decode_all(self, rows: Sequence[Sequence[int]], keep_special: bool = False) -> list[str]:
        """Decode each row, without its special tokens unless `keep_special` is set."""
        return self._backend.decode_batch(rows, skip_special_tokens=not keep_special)

    @cached_property
    def token_texts(self) -> list[str]:
        """The decoded text of each id, which is empty for special tokens."""
        return self.decode_all([[token_id] for token_id in range(self.size)])

    def get_bpe_merges(self) -> tuple[dict[str, int], list[tuple[str, str]]]:
        """Return the BPE vocabulary, and the merges in order of priority."""
        model = json.loads(self._backend.to_str())["model"]
        if model["type"] != "BPE":
            raise InputError(f"{self.directory}: a BPE tokenizer is required, got {model['type']}")
        return model["vocab"], [(left, right) for left, right in model["merges"]]

    def encode_chat_prompt(
        self, turns: str | Sequence[str], thinking: bool | None = None
    ) -> list[int]:
        """Apply the chat template, which includes any BOS, and add the generation prompt.

        Args:
            turns: A user message, or alternating user and assistant messages.
            thinking: The template's `enable_thinking` flag. None uses the template's default.

        Returns:
            The prompt's token ids.

        Raises:
            InputError: The model has no chat template.
        """
        turns = [turns] if isinstance(turns, str) else turns
        return self.encode(self._render_chat(turns, thinking, add_generation_prompt=True))

    @cached_property
    def bos_text(self) -> str:
        """The BOS token as text, which is empty if the model uses none."""
        return self.decode(self._bos_ids, keep_special=True)

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The special token with which the chat template ends an assistant message."""
        if not self.chat_template:
            return None
        _, _, suffix = self._render_chat(["?", "REPLY"], None).rpartition("REPLY")
        added_tokens = self._backend.get_added_tokens_decoder()
        return next((id_ for id_ in self.encode(suffix) if id_ in added_tokens), None)

    @cached_property
    def _bos_ids(self) -> list[int]:
        """The ids that the post-processor inserts before a text."""
        encoding = self._backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]

    @cached_property
    def _backend_without_post_processor(self) -> tokenizers.Tokenizer:
        """Some post-processors trim whitespace from offsets."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.post_processor = None
        return backend

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, TokenizersBackend

        # Model-specific classes keep only the vocabulary of tokenizer.json, and replace its
        # normalizer and pre-tokenizer with their own. The generic class uses the entire file.
        loader = (
            TokenizersBackend if (self.directory / "tokenizer.json").exists() else AutoTokenizer
        )
        with wrap_errors(f"{self.directory}: cannot read the tokenizer", Exception):
            return loader.from_pretrained(self.directory, trust_remote_code=False)

    def _read_metadata(self) -> dict[str, Any]:
        tokenizer = self._transformers_tokenizer
        return {
            "backend": tokenizer.backend_tokenizer.to_str(),
            "size": max(tokenizer.get_vocab().values()) + 1,
            "eos_id": tokenizer.eos_token_id,
            "chat_template": tokenizer.chat_template,
            "special_ids": tokenizer.all_special_ids,
        }

    def _check_ids(self, rows: Sequence[Sequence[int]]) -> None:
        max_id = max((max(row) for row in rows if row), default=0)
        if max_id >= self.size:
            raise InputError(
                f"{self.directory}: the token {self._backend.id_to_token(max_id)!r} has id "
                f"{max_id}, outside the embedding table (vocab_size {self.size})"
            )

    def _render_chat(self, turns: Sequence[str], thinking: bool | None, **options: bool) -> str:
        if not self.chat_template:
            raise InputError(
                f"{self.directory} has no chat template; use the instruction-tuned model"
            )
        if thinking is not None:
            options["enable_thinking"] = thinking
        messages = [
            {"role": role, "content": turn}
            for role, turn in zip(cycle(("user", "assistant")), turns)
        ]
        return self._transformers_tokenizer.apply_chat_template(messages, tokenize=False, **options)
