"""An LLM client with a reply cache on disk, so that no request is paid for twice."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jax

from nla_jax.checkpoints.huggingface.model import PretrainedModel
from nla_jax.errors import InputError
from nla_jax.llm.api_backend import APIBackend
from nla_jax.llm.config import LLMConfig, Reply
from nla_jax.llm.local_backend import LocalBackend
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.environment import get_cache_directory
from nla_jax.storage.files import read_json, write_text
from nla_jax.storage.paths import make_path

MAX_FAILED_FRACTION = 0.2


class LLMClient:
    """Generates replies with a local or hosted model. The constructor sends no request.

    Args:
        config: The model and its settings.
        runtime: The mesh and dtype of a local model.
        model: The local model, if it is already open, so that its weights are shared.
        timeout_seconds: The time limit of one `generate_replies` call to a server.

    Raises:
        InputError: The API key is missing, or the local model is invalid.
    """

    def __init__(
        self,
        config: LLMConfig,
        runtime: Runtime,
        model: PretrainedModel | None = None,
        timeout_seconds: float = math.inf,
    ) -> None:
        self.config = config
        self._timeout_seconds = timeout_seconds
        self._cache_directory = (
            make_path(config.cache) if config.cache else get_cache_directory() / "replies"
        )
        # The names and order of these fields are stored data: they determine cache file names.
        self._cache_key = config.model_dump(
            include={"kind", "model", "base_url", "max_tokens", "temperature"}
        )
        self._generator: LocalBackend | APIBackend
        if config.kind == "local":
            self._generator = LocalBackend(config, runtime, model)
            fingerprint = self._generator.model.fingerprint
            self._cache_key["weights"] = (fingerprint, runtime.dtype, config.chat)
        else:
            self._generator = APIBackend(config)
            self._cache_key |= {"base_url": self._generator.base_url, "weights": None}
        if config.extra_body:
            self._cache_key["extra_body"] = json.dumps(config.extra_body, sort_keys=True)

    def release(self) -> None:
        """Free a local model's weights until its next use."""
        if isinstance(self._generator, LocalBackend):
            self._generator.model.release()

    def generate_replies(self, prompts: Sequence[str]) -> list[Reply]:
        """Return a reply to each prompt. Every reply except a failed one is cached.

        Raises:
            InputError: Too many requests failed, or the time limit passed.
        """
        config = self.config
        replies = {prompt: self._read_cached_reply(prompt) for prompt in prompts}
        uncached_prompts = [prompt for prompt, reply in replies.items() if reply is None]
        failures: list[Reply] = []
        max_failures = max(MAX_FAILED_FRACTION * len(replies), config.concurrency)
        deadline = time.monotonic() + self._timeout_seconds

        def record_reply(index: int, reply: Reply) -> None:
            prompt = uncached_prompts[index]
            replies[prompt] = reply
            if reply.status == "failed":
                failures.append(reply)
            else:
                write_text(self._get_cache_path(prompt), json.dumps(vars(reply)))
            if config.kind != "local" and time.monotonic() > deadline:
                raise InputError(f"{config.model} timed out after {self._timeout_seconds:g} s")
            if len(failures) > max_failures:
                raise InputError(
                    f"{config.model}: over {MAX_FAILED_FRACTION:.0%} of the calls failed, "
                    f"the last with {failures[-1].text}"
                )

        if uncached_prompts or jax.process_count() > 1:
            self._generator.generate_replies(uncached_prompts, record_reply)
        return [reply for prompt in prompts if (reply := replies[prompt])]

    def generate_all_replies(self, prompts: Sequence[str]) -> list[Reply]:
        """Like `generate_replies`, but raise an `InputError` if any request fails."""
        replies = self.generate_replies(prompts)
        if reasons := [reply.text for reply in replies if reply.status == "failed"]:
            raise InputError(
                f"{self.config.model}: {len(reasons)} calls failed ({reasons[0]}); "
                "repeat the command to retry them"
            )
        return replies

    def choose_options(
        self, prompts: Sequence[str], options: Sequence[Sequence[str]]
    ) -> list[str | None]:
        """Answer multiple-choice questions.

        Args:
            prompts: The questions.
            options: The possible answers to each.

        Returns:
            A local model's most likely option. For a server, the option that equals its reply, or
            None if there is none.

        Raises:
            InputError: A request failed.
        """
        if isinstance(self._generator, LocalBackend):
            return list(self._generator.choose_options(prompts, options))
        replies = self.generate_all_replies(prompts)
        return [
            reply.match_option(candidates)
            for reply, candidates in zip(replies, options, strict=True)
        ]

    def _get_cache_path(self, prompt: str) -> Path:
        digest = hashlib.sha256(json.dumps([self._cache_key, prompt]).encode()).hexdigest()
        return self._cache_directory / digest[:2] / f"{digest}.json"

    def _read_cached_reply(self, prompt: str) -> Reply | None:
        # Processes that share a local model must run the same batches, and their caches may differ.
        if self.config.kind == "local" and jax.process_count() > 1:
            return None
        path = self._get_cache_path(prompt)
        return Reply(**read_json(path)) if path.exists() else None


def check_outcomes(outcomes: Counter[str], subject: str) -> str | None:
    """Check the fraction of usable replies.

    Args:
        outcomes: The number of replies with each outcome. Only `ok` is usable.
        subject: The prefix of the summary.

    Returns:
        A summary of the unusable replies, or None if there are none.

    Raises:
        InputError: Their fraction exceeds `MAX_FAILED_FRACTION`.
    """
    unusable = {outcome: count for outcome, count in outcomes.items() if outcome != "ok"}
    details = ", ".join(f"{count} {outcome}" for outcome, count in sorted(unusable.items()))
    summary = f"{subject}: of {outcomes.total()} replies, {details}"
    if sum(unusable.values()) > MAX_FAILED_FRACTION * outcomes.total():
        raise InputError(f"{summary}; that is over {MAX_FAILED_FRACTION:.0%}")
    return summary if unusable else None
