"""Run a Hugging Face chat model with this package's sampler."""

import zlib
from collections.abc import Sequence

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.inference.completion import complete_prompts
from nla_jax.inference.patching import Patch, run_patched
from nla_jax.inference.sampling import SamplingParams, make_row_seeds
from nla_jax.llm.config import LLMConfig, Reply, ReplyCallback
from nla_jax.runtime.config import Runtime


class LocalBackend:
    """A local model, whose weights are loaded on first use.

    Args:
        config: The model and sampling settings.
        runtime: The mesh and dtype.
        model: `config.model`, if it is already open.
    """

    def __init__(self, config: LLMConfig, runtime: Runtime, model: PretrainedModel | None) -> None:
        self.config = config
        self.runtime = runtime
        self.model = model or PretrainedModel(config.model)
        self._encode_prompt("")  # Report a missing chat template before downloading weights.

    def generate_replies(self, prompts: Sequence[str], on_reply: ReplyCallback) -> None:
        """Sample replies. Each is seeded by its prompt, so it does not depend on the batch."""
        config = self.config
        model = self.model
        rows = list(map(self._encode_prompt, prompts))
        max_prompt_length = model.config.max_position_embeddings - config.max_tokens
        indices = [index for index, row in enumerate(rows) if len(row) <= max_prompt_length]
        seeds = [zlib.crc32(prompts[index].encode()) for index in indices]
        completions = complete_prompts(
            model.load(self.runtime),
            [rows[index] for index in indices],
            make_row_seeds(seeds, len(seeds)),
            config.max_tokens,
            model.stop_ids,
            SamplingParams.create(1.0 if config.temperature is None else config.temperature),
        )
        for index, ids in zip(indices, completions, strict=True):
            text = model.tokenizer.decode(ids)
            on_reply(index, Reply("ok" if ids[-1] in model.stop_ids else "cut off", text))
        for index, row in enumerate(rows):
            if len(row) > max_prompt_length:
                reason = f"a prompt of {len(row)} tokens, above the limit of {max_prompt_length}"
                on_reply(index, Reply("failed", reason))

    def choose_options(self, prompts: Sequence[str], options: Sequence[Sequence[str]]) -> list[str]:
        """For each prompt, return the option whose first token has the highest logit."""
        model = self.model
        rows = list(map(self._encode_prompt, prompts))
        model.config.check_length(max(map(len, rows), default=0), "a judge's prompt")
        empty_patches = [[Patch(model.config.num_hidden_layers - 1)]] * len(rows)
        choices = {}
        for result in run_patched(model.load(self.runtime), rows, empty_patches, 1):
            candidates = options[result.prompt]
            first_ids = [ids[0] for ids in model.tokenizer.encode_all(candidates)]
            choices[result.prompt] = candidates[int(result.logits[first_ids].argmax())]
        return [choices[index] for index in range(len(rows))]

    def _encode_prompt(self, prompt: str) -> list[int]:
        if self.config.chat:
            return self.model.tokenizer.encode_chat_prompt(prompt, thinking=False)
        return self.model.tokenizer.encode(prompt, bos=True)
