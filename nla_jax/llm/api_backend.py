"""Call Anthropic and OpenAI-compatible servers through their SDKs, which handle retries."""

import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from nla_jax.errors import InputError, wrap_errors
from nla_jax.llm.config import LLMConfig, Reply, ReplyCallback, Status
from nla_jax.runtime import distributed

FATAL_STATUS_CODES = {
    401: "the key was not accepted",
    403: "access was denied",
    404: "no such model or URL",
}
MAX_ERROR_LENGTH = 300
# Any other stop reason is a failure, so the reply is neither used nor cached.
_STOP_REASONS: dict[str | None, Status] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "stop", "eos", "eos_token"), "ok"),
    **dict.fromkeys(("max_tokens", "length"), "cut off"),
    **dict.fromkeys(("refusal", "content_filter"), "refused"),
}
# Servers also quote keys in part, so an error loses every word that shares this much with the key.
_KEY_FRAGMENT_LENGTH = 8
_MASKED_KEY = re.compile(r"\*{3,}|[\w-]\.{3}\w")


class APIBackend:
    """A hosted model. The constructor reads the API key and sends no request."""

    def __init__(self, config: LLMConfig) -> None:
        self.config = config
        with wrap_errors("pip install '.[apis]' in the checkout to use a server", ImportError):
            self._sdk: Any = import_module(config.kind)
        self._api_key = _read_api_key(config)
        self.base_url = config.base_url or os.environ.get(f"{config.kind.upper()}_BASE_URL") or None
        client_class = self._sdk.Anthropic if config.kind == "anthropic" else self._sdk.OpenAI
        self._client = client_class(
            api_key=self._api_key or "none",
            base_url=self.base_url,
            max_retries=config.retries,
            timeout=config.timeout_seconds,
        )

    def generate_replies(self, prompts: Sequence[str], on_reply: ReplyCallback) -> None:
        """Send requests concurrently. After an error, those in flight finish and no more start."""
        aborted = threading.Event()

        def process_prompt(index: int) -> None:
            try:
                if not aborted.is_set():
                    distributed.stop_if_terminated()
                    on_reply(index, self._request_reply(prompts[index]))
            except BaseException:
                aborted.set()
                raise

        with ThreadPoolExecutor(self.config.concurrency) as executor:
            list(executor.map(process_prompt, range(len(prompts))))

    def _request_reply(self, prompt: str) -> Reply:
        config = self.config
        sampling = {} if config.temperature is None else {"temperature": config.temperature}
        request = {
            "model": config.model,
            "messages": [{"role": "user", "content": prompt}],
            "extra_body": sampling | (config.extra_body or {}),
        }
        send = self._call_anthropic if config.kind == "anthropic" else self._call_openai
        try:
            stop_reason, text = send(request)
            status = _STOP_REASONS.get(stop_reason)
        except self._sdk.APIStatusError as error:
            reason = f"HTTP {error.status_code}: {self._sanitize(_get_server_message(error))}"
            if error.status_code in FATAL_STATUS_CODES:
                cause = FATAL_STATUS_CODES[error.status_code]
                # The original exception may contain the key.
                raise InputError(f"{config.model}: {cause} ({reason})") from None
            return Reply("failed", reason)
        except (self._sdk.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
            return Reply("failed", self._sanitize(f"{type(error).__name__}: {error}"))
        if status is None:
            return Reply("failed", self._sanitize(f"stop reason {stop_reason!r}"))
        return Reply(status, text)

    def _call_anthropic(self, request: dict[str, Any]) -> tuple[str | None, str]:
        message = self._client.messages.create(**request, max_tokens=self.config.max_tokens)
        text = "".join(block.text for block in message.content if block.type == "text")
        return message.stop_reason, text

    def _call_openai(self, request: dict[str, Any]) -> tuple[str | None, str]:
        # OpenAI's newer models accept only the new name, and many other servers only the old one.
        limit_name = "max_tokens" if self.config.base_url else "max_completion_tokens"
        limit = {limit_name: self.config.max_tokens}
        choice = self._client.chat.completions.create(**request, **limit).choices[0]
        stop_reason = "refusal" if choice.message.refusal else choice.finish_reason
        return stop_reason, choice.message.content or ""

    def _sanitize(self, message: str) -> str:
        """Return one printable line of bounded length, without any part of the API key."""
        key = self._api_key or ""
        length = min(_KEY_FRAGMENT_LENGTH, len(key))
        fragments = {key[start : start + length] for start in range(len(key) - length + 1)} - {""}

        def may_contain_key(word: str) -> bool:
            return bool(_MASKED_KEY.search(word)) or any(part in word for part in fragments)

        words = ("[redacted]" if may_contain_key(word) else word for word in message.split())
        return "".join(filter(str.isprintable, " ".join(words)))[:MAX_ERROR_LENGTH]


def _read_api_key(config: LLMConfig) -> str | None:
    if config.base_url and not config.api_key_env:
        return None
    variable = config.api_key_env or f"{config.kind.upper()}_API_KEY"
    if not os.environ.get(variable):
        # A user may have pasted the key itself into `api_key_env`, so do not print its value.
        location = "the variable that api_key_env names" if config.api_key_env else variable
        raise InputError(f"{config.model} requires an API key in {location}")
    return os.environ[variable]


def _get_server_message(error: Any) -> str:
    """Extract the message from either provider's error body, or return the entire body."""
    body = error.body
    for key in ("error", "message"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return str(body or error.response.reason_phrase)
