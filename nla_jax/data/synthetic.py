"""Model-generated data: a corpus for runs without one, and activations from chat replies."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.data.activations import build_activation_table, conform_schemas
from nla_jax.data.corpus import Document, compute_text_digest
from nla_jax.data.readers import is_missing, read_records
from nla_jax.errors import InputError
from nla_jax.evaluation.contexts import decode_contexts
from nla_jax.inference.activations import extract_activations
from nla_jax.inference.completion import complete_prompts
from nla_jax.inference.sampling import SamplingParams, make_row_seeds
from nla_jax.models.params import Model
from nla_jax.runtime import distributed
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.parquet import write_parquet

MAX_PROMPT_TOKENS = 768
MAX_REPLY_TOKENS = 192
PROMPTS_PER_CHUNK = 64

# These prefixes diversify the genre. Without one, chat models mostly generate tutorials.
DOCUMENT_PREFIXES = (
    *("The", "In", "On", "When", "After", "Although", "I", "We", "She", "He", "They", "It", "My"),
    *("Our", "This", "A", "An", "For", "If you", "Last week", "According to", "Born in"),
    *("The city of", "The company", "Police", "Scientists", "The government", "The film"),
    *("The team", "Located in", "During the", "At the", "Many people", "One of the", "Yesterday"),
    *("Since", "Welcome to", "The album", "The president", "Researchers", "The church", "Critics"),
    *("Sales of", "The river", "Her", "His", "But", "There"),
)


def generate_documents(
    base: PretrainedModel, model: Model, rows: range, max_new_tokens: int, seed: int
) -> list[Document]:
    """Sample documents from the base model at temperature 1.

    Args:
        base: Gives the tokenizer and stop ids.
        model: The loaded weights of `base`.
        rows: Document indices. Each determines its document's prefix and random stream.
        max_new_tokens: The most tokens after the prefix.
        seed: Combined with each index.

    Returns:
        One document for each index.
    """
    prefixes = [DOCUMENT_PREFIXES[row % len(DOCUMENT_PREFIXES)] for row in rows]
    prompts = base.tokenizer.encode_all(prefixes, bos=True)
    seeds = make_row_seeds(seed, len(rows), rows.start)
    sampling = SamplingParams.create(temperature=1.0)
    completions = complete_prompts(model, prompts, seeds, max_new_tokens, base.stop_ids, sampling)
    texts = base.tokenizer.decode_all(
        [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    )
    return [Document(f"written:{compute_text_digest(text)}", text) for text in texts]


def read_prompts(source: str, max_prompts: int) -> list[str]:
    """Read the first distinct prompts of a table with `instruction` and optionally `input`."""
    prompts: dict[str, None] = {}
    for row in read_records(source, "instruction"):
        instruction = row["instruction"].strip()
        input_text = "" if is_missing(row.get("input")) else str(row["input"]).strip()
        if instruction:
            prompts[f"{instruction}\n\nInput:\n{input_text}" if input_text else instruction] = None
        if len(prompts) == max_prompts:
            break
    if not prompts:
        raise InputError(f"{source} has no prompts")
    return list(prompts)


def write_reply_vectors(nla: NLA, prompts: Sequence[str], seed: int, output: Path) -> Path:
    """Extract one activation from the base model's greedy reply to each prompt.

    Args:
        nla: Gives the base model and layer.
        prompts: User messages, each truncated to `MAX_PROMPT_TOKENS`.
        seed: Seeds the position in each reply.
        output: The command's output file, beside which the vectors are written.

    Returns:
        A parquet file. Its name has a digest of the inputs, and an existing file is reused.

    Raises:
        InputError: If a prompt does not fit the model's context or embedding table.
    """
    base = nla.base_model
    tokenizer = base.tokenizer
    job_key = compute_digest(base.fingerprint, nla.layer, nla.runtime.dtype, prompts, seed)
    path = output.with_suffix(f".vectors-{job_key[:8]}.parquet")
    if distributed.run_on_main_process(path.exists):
        return path
    truncated = [token_ids[:MAX_PROMPT_TOKENS] for token_ids in tokenizer.encode_all(prompts)]
    chats = [
        tokenizer.encode_chat_prompt(text, thinking=False)
        for text in tokenizer.decode_all(truncated)
    ]
    for index, chat in enumerate(chats):
        base.config.check_length(len(chat) + MAX_REPLY_TOKENS, f"prompt {index} with its reply")

    def extract_chunk(rows: slice) -> pa.Table:
        batch = chats[rows]
        seeds = make_row_seeds(0, len(batch))
        greedy = SamplingParams.create(temperature=0.0)
        replies = complete_prompts(nla.base, batch, seeds, MAX_REPLY_TOKENS, base.stop_ids, greedy)
        token_rows = []
        for index, (chat, reply) in enumerate(zip(batch, replies, strict=True), rows.start):
            reply_length = len(reply) - 1 if reply[-1] in base.stop_ids else len(reply)
            position = np.random.default_rng([seed, index]).integers(max(1, reply_length))
            token_rows.append(chat + reply[: position + 1])
        last_positions = [[len(token_ids) - 1] for token_ids in token_rows]
        vectors = extract_activations(nla.base, nla.layer, token_rows, last_positions)
        return build_activation_table(
            np.array(vectors, np.float32).reshape(-1, nla.width),
            decode_contexts(tokenizer, token_rows),
            list(map(len, token_rows)),
            [f"prompt:{compute_text_digest(text)}" for text in prompts[rows]],
            nla.layer,
            token_ids=token_rows,
        )

    chunks = ChunkedMap("replies", len(chats), PROMPTS_PER_CHUNK, extract_chunk)
    with chunks.run_resumable(path, job_key, nla.runtime.mesh) as tables:
        distributed.run_on_main_process(lambda: write_parquet(path, conform_schemas(tables)))
    return path
