"""A mock of the Anthropic and OpenAI APIs, on loopback.

`server.cue` maps a prompt to a behavior, and defaults to the prompt's first word. A cue is a key of
`STOP_REASONS` or `ERROR_STATUS_CODES`, `say TEXT`, `stop REASON`, `busy` or `malformed`.
"""

import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

DEFAULT_REPLY = "Sure.\n<analysis>\n1. **Pets**: a story\n\n- Final token *cat*\n</analysis>"
# Anthropic's stop reason, then OpenAI's.
STOP_REASONS = {
    "ok": ("end_turn", "stop"),
    "cut": ("max_tokens", "length"),
    "refuse": ("refusal", "stop"),
}
ERROR_STATUS_CODES = {"invalid": 400, "denied": 401, "broken": 500}
NUM_RATE_LIMITED_ATTEMPTS = 2


class MockServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cue = lambda prompt: prompt.split()[0]
        self.lock = threading.Lock()
        self.calls = Counter()
        self.keys = set()
        self.last_request = None
        self.num_active_requests = 0
        self.max_active_requests = 0


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = request["messages"][0]["content"]
        key = self.headers["x-api-key"] or self.headers["authorization"].split()[-1]
        with server.lock:
            server.last_request = request
            server.calls[prompt] += 1
            server.keys.add(key)
            server.num_active_requests += 1
            server.max_active_requests = max(server.max_active_requests, server.num_active_requests)
        time.sleep(0.01)
        cue = server.cue(prompt)
        is_rate_limited = cue == "busy" and server.calls[prompt] <= NUM_RATE_LIMITED_ATTEMPTS
        status_code = 429 if is_rate_limited else ERROR_STATUS_CODES.get(cue, 200)
        body = build_reply(cue) if status_code == 200 else build_error(key)
        with server.lock:
            server.num_active_requests -= 1
        self.send_response(status_code)
        self.send_header("content-type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def build_reply(cue):
    """Build one body that has the fields of both APIs."""
    command, _, argument = cue.partition(" ")
    text = {"say": argument, "malformed": "no tags"}.get(command, DEFAULT_REPLY)
    anthropic_reason, openai_reason = STOP_REASONS.get(cue, STOP_REASONS["ok"])
    if command == "stop":
        anthropic_reason = openai_reason = argument or None
    message = {"content": text, "refusal": "no" if cue == "refuse" else None}
    return {
        "content": [{"type": "text", "text": text}],
        "stop_reason": anthropic_reason,
        "choices": [{"message": message, "finish_reason": openai_reason}],
    }


def build_error(key):
    """Quote the key in full, truncated and masked, as real servers do."""
    quoted_keys = f"'{key}' {key[:10]} {key[:6]}****{key[-4:]}"
    return {"error": {"message": f"The request\nwas rejected for {quoted_keys}"}}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "CUSTOM_KEY"):
        monkeypatch.setenv(name, f"secret-{name}")
    with MockServer() as mock_server:
        threading.Thread(target=mock_server.serve_forever, args=[0.02], daemon=True).start()
        yield mock_server
        mock_server.shutdown()
