"""`nla view`: its JSON API over loopback, and its page in a browser."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

from nla_jax import NLA, InputError, Transcript, evaluate, make_mesh, score, steer
from nla_jax.viewer import handlers
from nla_jax.viewer.schemas import LIMITS
from nla_jax.viewer.server import listen, make_app
from tests.helpers import tiny_models
from tests.helpers.cli import run_cli

TEXT = "the old cat sat"
MARKUP_TEXT = '</script><img src=x onerror="document.title=1"><!-- $& {{ x }}'


@pytest.fixture(scope="module")
def nla(run):
    return NLA.load(run, mesh=make_mesh(1, 1))


@pytest.fixture(scope="module")
def port(nla):
    with listen(0) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setattr(handlers, "BATCH_SIZES", (LIMITS["positions"],))  # compile only one size
        server = uvicorn.Server(uvicorn.Config(make_app(nla), log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def send_request(port, name, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {"Content-Type": "application/json"} | {
        key.replace("_", "-"): value for key, value in headers.items()
    }
    payload = None if body is None else json.dumps(body)
    connection.request("GET" if body is None else "POST", f"/api/{name}", payload, headers)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_api_matches_python_api_under_concurrent_requests(port, nla):
    _, tokenized = send_request(port, "tokenize", {"text": TEXT})
    assert tokenized == {"token_ids": nla.token_ids(TEXT), "tokens": nla.tokens(TEXT)}
    ids = {"token_ids": tokenized["token_ids"]}
    with ThreadPoolExecutor(5) as pool:
        responses = list(
            pool.map(
                lambda position: send_request(port, "explain", ids | {"positions": [position]}),
                range(5),
            )
        )
    rows = [body["rows"][0] for _, body in responses]
    vectors = nla.activations(TEXT)
    texts = [explanation.text for explanation in nla.explain([*vectors] * 6 + [*vectors[:2]])[:5]]
    assert [row["explanation"] for row in rows] == texts
    assert [row["fve"] for row in rows] == pytest.approx(
        [row["fve"] for row in score(nla, vectors, texts)], abs=1e-4
    )

    _, scored = send_request(
        port, "score", ids | {"position": 3, "explanation": "a dog\n\nred mat"}
    )
    without = [paragraph["without"]["mse"] for paragraph in scored["paragraphs"]]
    assert without == pytest.approx(
        [row["mse"] for row in score(nla, vectors[[3, 3]], ["red mat", "a dog"])], abs=1e-4
    )
    edits = [
        {"position": position, "explanation": texts[position], "edited": "a dog"}
        for position in (2, 3)
    ]
    expected = steer(nla, TEXT, ["a dog"] * 2, [2, 3], explanations=texts[2:4])
    assert send_request(port, "steer", ids | {"edits": edits})[1] == json.loads(
        json.dumps(expected.as_json())
    )


@pytest.mark.parametrize(
    ("name", "body", "headers", "status", "message"),
    [
        ("about", None, {"Host": "example.test"}, 403, "Host header must be 127.0.0.1"),
        ("tokenize", {"text": "a"}, {"Origin": "http://127.0.0.1:1"}, 403, "Origin header"),
        ("tokenize", {"text": "a"}, {"Origin": "null"}, 403, "Origin header"),
        ("tokenize", {"text": "a"}, {"Content_Type": "text/plain"}, 415, "send JSON"),
        ("tokenize", {}, {"Content_Length": str(2**30)}, 413, "at most 1048576 bytes"),
        ("tokenize", {"text": "a" * 40_001}, {}, 400, "at most 40000 characters"),
        ("tokenize", {"text": " a" * 3000}, {}, 400, "the model takes at most 2048"),
        ("tokenize", {"text": "\ud800"}, {}, 400, "text"),
        ("chat", {"turns": ["a", "b"]}, {}, 400, "end with the user's"),
        ("explain", {"token_ids": [1], "positions": [0] * 33}, {}, 400, "at most 32 items"),
        ("explain", {"token_ids": [1], "positions": [1]}, {}, 400, "no position 1"),
        ("explain", {"token_ids": [10**6], "positions": [0]}, {}, 400, "token ids from 0 to"),
    ],
)
def test_api_rejects_invalid_request(port, name, body, headers, status, message):
    actual_status, response = send_request(port, name, body, **headers)
    assert actual_status == status and message in response["error"]


def test_view_rejects_port_in_use(port, run):
    with pytest.raises(InputError, match=f"cannot listen on port {port}"):
        run_cli("view", run, "--port", port)


def test_page_explains_steers_and_exports_by_keyboard(port, page, tmp_path):
    requested_urls = []
    chips = page.locator("#chips .chip")
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"http://127.0.0.1:{port}/")
    page.fill("#input", TEXT)
    page.keyboard.press("Control+Enter")
    chips.last.focus()
    for key in ("Shift+ArrowLeft", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("#paragraphs .gauge")
    is_explained = [chip.get_attribute("data-level") is not None for chip in chips.all()]
    assert is_explained == [False, False, False, True, True]

    for position in (3, 4):
        chips.nth(position).click()
        page.fill("#edit", MARKUP_TEXT)
        page.wait_for_selector("#edit-score:has-text('FVE')")
    page.keyboard.press("Control+Enter")
    page.wait_for_selector("#steering-result .card")
    assert (
        page.locator("#steering-result .gauge").count() == 15
        and page.locator("#steering-result details").count() == 2
    )
    page.press("#sample", "Enter")
    page.press("#explain-all", "Enter")
    page.wait_for_selector("#samples .card")
    page.wait_for_selector(".chip.pending", state="detached")
    assert (
        page.locator("#samples .card").count() == 4
        and page.locator("#chips [data-level]").count() == 5
    )
    assert all(url.startswith(f"http://127.0.0.1:{port}/") for url in requested_urls)

    explanation = page.inner_text("#explanation")
    with page.expect_download() as download:
        page.press("#export", "Enter")
    download.value.save_as(tmp_path / "export.html")
    page.context.set_offline(True)
    page.goto((tmp_path / "export.html").as_uri())
    assert page.inner_text("#explanation") == explanation and not page.is_visible("#compose")
    assert (
        page.locator("#steering-result .prose").last.text_content() == MARKUP_TEXT
        and not page.locator("img").count()
    )


def test_page_keeps_chat_explanations_and_shows_errors(port, nla, page):
    page.goto(f"http://127.0.0.1:{port}/")
    page.check("[value=chat]")
    page.fill("#input", "the cat")
    page.click("#send")
    page.locator("#chips .chip").nth(2).click()
    page.wait_for_selector("#chips [data-level]")
    num_tokens = page.locator("#chips .chip").count()
    assert num_tokens == len(nla.chat("the cat").token_ids)
    page.fill("#input", "a dog")
    page.click("#send")
    page.locator("#chips .chip").nth(num_tokens).wait_for()
    assert page.locator("#chips [data-level]").count() == 1
    page.fill("#input", "a " * 3000)
    page.click("#send")
    page.wait_for_selector("#error:has-text('at most 2048')")


def test_markup_is_escaped_in_page_and_notebook(nla, page, tmp_path):
    rows = [
        {"explanation": text, "fve": 0.6, "mse": 0.2} for text in ("plain", MARKUP_TEXT, "plain")
    ]
    transcript = Transcript(Transcript.from_nla(nla).about, [MARKUP_TEXT] * 3, rows)
    transcript.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    page.keyboard.press("/")
    page.keyboard.type("$& {")
    page.keyboard.press("Enter")
    assert page.inner_text("#explanation") == MARKUP_TEXT and page.inner_text("mark") == "$& {"
    assert page.locator(".unmatched").count() == 2 and page.title() == "NLA viewer"

    steered = steer(nla, TEXT, [MARKUP_TEXT], explanations=["a"])
    cells = transcript, steered, evaluate(nla, tiny_models.make_vectors(32))
    page.goto("about:blank")
    page.set_content("".join(cell._repr_html_() for cell in cells))
    chip = page.frame_locator("iframe").locator("#chips .chip").first
    assert chip.inner_text() == MARKUP_TEXT.replace(" ", "·")
    assert MARKUP_TEXT in page.locator("pre").all_inner_texts() and not page.locator("img").count()
    assert "fve_shuffled" in page.inner_text("body")
