"""`LLMClient`, with a mock server on loopback and with a tiny local model."""

import hashlib
import json

import pytest

from nla_jax import InputError
from nla_jax.llm.api_backend import APIBackend
from nla_jax.llm.client import LLMClient
from nla_jax.llm.config import LLMConfig, Reply
from tests.helpers.tiny_models import make_runtime

for_each_api = pytest.mark.parametrize("kind", ["anthropic", "openai"])


def make_client(server, kind, **options):
    defaults = {"model": "mock", "base_url": server.url, "concurrency": 3, "retries": 2}
    return LLMClient(LLMConfig(kind=kind, **defaults | options), make_runtime())


@for_each_api
def test_client_classifies_replies_and_retries_errors(server, kind):
    prompts = ["busy", "cut", "refuse", "broken", "ok 0", *(f"ok {index}" for index in range(8))]
    replies = make_client(server, kind).generate_replies(prompts)
    expected = ["ok", "cut off", "refused", "failed", *["ok"] * 9]
    assert [reply.status for reply in replies] == expected
    assert (server.calls["busy"], server.calls["broken"], server.calls["ok 0"]) == (3, 3, 1)
    assert server.max_active_requests <= 3
    assert server.keys == {"none"}


@for_each_api
def test_client_caches_every_reply_except_failures(server, kind):
    prompts = ["ok", "cut", "refuse", "broken"]
    replies = make_client(server, kind).generate_replies(prompts)
    server.calls.clear()
    assert make_client(server, kind).generate_replies(prompts) == replies
    assert set(server.calls) == {"broken"}
    make_client(server, kind, model="another").generate_replies(["cut"])
    assert server.calls["cut"] == 1


@for_each_api
def test_client_treats_unknown_stop_reason_as_uncached_failure(server, kind, tmp_path):
    server.cue = lambda prompt: f"stop {prompt.strip()}"
    reasons = ["abort", "repetition", "model_context_window_exceeded", "pause_turn", " "]
    replies = make_client(server, kind, concurrency=8).generate_replies(reasons)
    assert replies == [
        Reply("failed", f"stop reason {reason.strip() or None!r}") for reason in reasons
    ]
    assert not list(tmp_path.rglob("*.json"))


@for_each_api
def test_cache_key_includes_base_url_from_environment(server, kind, monkeypatch):
    for path in ("first", "second", "first"):
        monkeypatch.setenv(f"{kind.upper()}_BASE_URL", f"{server.url}/{path}")
        make_client(server, kind, base_url=None).generate_replies(["ok"])
    assert server.calls["ok"] == 2


def test_cache_key_without_base_url_is_stable(server, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr(APIBackend, "generate_replies", lambda *_: pytest.fail("a cache miss"))
    key = (
        '[{"kind": "openai", "model": "mock", "max_tokens": 300, "temperature": null, '
        '"base_url": null, "weights": null}, "prompt"]'
    )
    digest = hashlib.sha256(key.encode()).hexdigest()
    (tmp_path / digest[:2]).mkdir()
    entry = json.dumps({"status": "ok", "text": "cached"})
    (tmp_path / digest[:2] / f"{digest}.json").write_text(entry)
    client = make_client(server, "openai", base_url=None, cache=str(tmp_path))
    assert client.generate_replies(["prompt"]) == [Reply("ok", "cached")]


@for_each_api
def test_extra_body_is_sent_and_is_part_of_cache_key(server, kind):
    make_client(server, kind).generate_replies(["ok"])
    extra_body = {"chat_template_kwargs": {"enable_thinking": False}}
    make_client(server, kind, extra_body=extra_body).generate_replies(["ok"])
    assert server.last_request["chat_template_kwargs"] == {"enable_thinking": False}


@for_each_api
def test_client_reports_server_message_without_api_key(server, kind):
    [reply] = make_client(server, kind, api_key_env="CUSTOM_KEY").generate_replies(["invalid"])
    assert server.keys == {"secret-CUSTOM_KEY"}
    assert reply.text == "HTTP 400: The request was rejected for [redacted] [redacted] [redacted]"


@for_each_api
@pytest.mark.parametrize(
    ("cue", "message"), [("denied", "key was not accepted"), ("broken", "over 20%.*HTTP 500")]
)
def test_client_aborts_early_on_persistent_errors(server, kind, cue, message, tmp_path):
    prompts = ["ok", *(f"{cue} {index}" for index in range(99))]
    with pytest.raises(InputError, match=message) as error:
        make_client(server, kind, api_key_env="CUSTOM_KEY").generate_replies(prompts)
    assert len(server.calls) < 40
    assert "secret" not in str(error.value)
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.json"))


def test_client_requires_api_key_variable(server):
    with pytest.raises(InputError, match="requires an API key"):
        make_client(server, "openai", api_key_env="UNSET_KEY")


def test_local_reply_is_independent_of_batch(tiny_model, tmp_path):
    def generate_replies(prompts, cache_name):
        config = LLMConfig(
            kind="local",
            model=str(tiny_model("llama")),
            max_tokens=6,
            cache=str(tmp_path / cache_name),
        )
        return LLMClient(config, make_runtime()).generate_replies(prompts)

    replies = generate_replies(["a cat", "the dog", "cat " * 3000], "first")
    assert [reply.status == "failed" for reply in replies] == [False, False, True]
    assert replies[0] != replies[1] == generate_replies(["the dog", "a mat"], "second")[0]
    assert generate_replies(["a cat"], "first") == replies[:1]
