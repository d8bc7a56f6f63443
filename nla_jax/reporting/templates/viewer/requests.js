// Requests to the server. A response for an outdated transcript is discarded.

const FIRST_BATCH_SIZE = 16;
const NUM_SAMPLES = 4;
const DEBOUNCE_MS = 350; // between typing or selecting and the score request
let turns = [];
let transcriptVersion = 0;
let stopCount = 0;
let scoreTimer;

async function postJson(name, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}`, options).catch(() => {
    throw new Error("The server is not responding. Is nla view still running?");
  });
  const result = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(result.error ?? "The server failed; see its terminal for the error.");
  return result;
}

// Wrap `callback` in an event handler that displays errors and disables `button` while it runs.
function makeHandler(callback, button) {
  return async (event) => {
    event?.preventDefault();
    if (button?.ariaDisabled) return;
    $("error").textContent = "";
    if (button) button.ariaDisabled = true;
    try {
      await callback();
    } catch (error) {
      $("error").textContent = error.message;
      $("error").scrollIntoView({ block: "nearest" });
    } finally {
      if (button) button.ariaDisabled = null;
    }
  };
}

// An activation depends only on the preceding tokens, so the rows of a common prefix stay valid.
function setTranscript({ token_ids, tokens, reply_start }) {
  const firstDifference = token_ids.findIndex((id, position) => id !== state.token_ids?.[position]);
  const rows = state.rows.slice(0, firstDifference < 0 ? tokens.length : firstDifference);
  Object.assign(state, { token_ids, tokens, rows, reply_start, steered: null });
  transcriptVersion += 1;
  stopExplaining();
  selection.focus = Math.max(0, tokens.length - 1);
  renderChips();
  $("chips").scrollTop = $("chips").scrollHeight;
  renderSteering();
}

async function submitInput() {
  const text = $("input").value;
  const requestVersion = transcriptVersion;
  const isChat = $("compose").elements.mode.value === "chat";
  const result = await (isChat ? postJson("chat", { turns: [...turns, text] }) : postJson("tokenize", { text }));
  if (transcriptVersion !== requestVersion) return;
  turns = isChat ? [...turns, text, result.reply] : [];
  if (isChat && $("input").value === text) $("input").value = "";
  setTranscript(result);
}

function renderProgress() {
  $("progress").textContent = pendingPositions.size ? `Explaining: ${pendingPositions.size} remaining.` : "";
  $("stop").hidden = !pendingPositions.size;
}

function stopExplaining() {
  stopCount += 1;
  pendingPositions.clear();
  renderProgress();
}

async function explainPositions(positions) {
  const requestVersion = transcriptVersion;
  const initialStopCount = stopCount;
  const renderPending = () => {
    renderProgress();
    selectToken(selection.focus, true);
  };
  const remaining = positions.filter((position) => !state.rows[position] && !pendingPositions.has(position));
  remaining.forEach((position) => pendingPositions.add(position));
  try {
    let batchSize = FIRST_BATCH_SIZE;
    while (remaining.length && stopCount === initialStopCount) {
      renderPending();
      const { rows } = await postJson("explain", { token_ids: state.token_ids, positions: remaining.slice(0, batchSize) });
      if (transcriptVersion !== requestVersion) return;
      rows.forEach((row) => (state.rows[row.position] ??= row));
      remaining.splice(0, batchSize).forEach((position) => pendingPositions.delete(position));
      batchSize = state.limits.positions;
    }
  } finally {
    if (stopCount === initialStopCount) remaining.forEach((position) => pendingPositions.delete(position));
    if (transcriptVersion === requestVersion) renderPending();
  }
}

async function requestSamples() {
  const position = selection.focus;
  const row = state.rows[position];
  const seed = (row.numDraws ?? 0) + position * 1000;
  const sampling = { positions: Array(NUM_SAMPLES).fill(position), temperature: 1, seed };
  row.samples = (await postJson("explain", { token_ids: state.token_ids, ...sampling })).rows;
  row.numDraws = (row.numDraws ?? 0) + 1;
  if (state.rows[selection.focus] === row) renderDetail();
}

// Lazily request the paragraph scores of the selected explanation, or the score of its edit.
function scheduleScoring(position) {
  clearTimeout(scoreTimer);
  const { token_ids } = state;
  const row = state.rows[position];
  const target = row.edit && !row.edit.isRequested ? row.edit : row;
  if (!state.about.scores || target.isRequested) return;
  scoreTimer = setTimeout(async () => {
    target.isRequested = true;
    try {
      const scores = await postJson("score", { token_ids, position, explanation: target.explanation });
      Object.assign(target, target === row ? { paragraphs: scores.paragraphs } : scores);
    } catch (error) {
      target.isRequested = false; // selecting the token again retries
      $("error").textContent = error.message;
      return;
    }
    if (state.rows[selection.focus] === row) renderDetail();
  }, DEBOUNCE_MS);
}

function exportPage() {
  const page = initialDocument.cloneNode(true);
  const json = JSON.stringify({ ...state, limits: null });
  page.querySelector("#state").textContent = json.replaceAll("<", "\\u003c");
  const blob = new Blob([`<!doctype html>\n${page.outerHTML}`], { type: "text/html" });
  Object.assign(createElement("a", ""), { href: URL.createObjectURL(blob), download: "transcript.html" }).click();
}
