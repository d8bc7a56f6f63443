// Editing explanations, and the continuations with the edits patched in.

const CONDITION_TITLES = { before: "Before", round_trip: "Unedited round trip", after: "After the edit" };
const getEditedPositions = () => [...state.rows.keys()].filter((position) => state.rows[position]?.edit);

function renderEdit(row) {
  const text = (row.edit ?? row).explanation;
  if (normalizeNewlines($("edit").value) !== normalizeNewlines(text)) $("edit").value = text;
  $("edit-score").textContent = row.edit ? (row.edit.mse === undefined ? "scoring…" : formatScores(row.edit)) : "";
  $("undo").disabled = !row.edit;
}

// A text area turns every line ending into \n.
const normalizeNewlines = (text) => text.replace(/\r\n?/g, "\n");

function setEdit(position, text) {
  const row = state.rows[position];
  row.edit = normalizeNewlines(text) === normalizeNewlines(row.explanation) ? undefined : { explanation: text };
  selectToken(selection.focus, true);
  renderSteering();
}

// The prompt length for each option of the "Continue after" menu.
function getPromptLengths() {
  const editedEnd = getEditedPositions().at(-1) + 1;
  const toReply = editedEnd <= state.reply_start ? { "the last question": state.reply_start } : {};
  const toEnd = { "the whole text": state.tokens.length };
  const toEdit = { "the last edited token": editedEnd };
  return state.reply_start ? { ...toReply, ...toEdit, ...toEnd } : { ...toEnd, ...toEdit };
}

async function requestSteering() {
  const requestVersion = transcriptVersion;
  const edits = getEditedPositions().map((position) => {
    const { explanation, edit } = state.rows[position];
    return { position, explanation, edited: edit.explanation };
  });
  const length = getPromptLengths()[$("steer-from").value];
  const result = await postJson("steer", { token_ids: state.token_ids.slice(0, length), edits });
  if (transcriptVersion !== requestVersion) return;
  state.steered = { ...result, length };
  renderSteering();
}

function makeConditionCard([name, title]) {
  const { text, likeliest } = state.steered[name];
  const gauges = likeliest.map(([token, probability]) =>
    makeGauge(quoteToken(token), probability, `${(100 * probability).toFixed(1)}%`),
  );
  return createElement("div", "card", createElement("h3", "", title), ...gauges, createElement("p", "prose", text));
}

function makeSiteDetails({ position, token, edited, fve, fve_edited }) {
  const scores = fve === null ? "" : `, FVE ${fve.toFixed(2)} → ${fve_edited.toFixed(2)}`;
  const title = createElement("summary", "muted", `Patched token ${position} ${quoteToken(token)}${scores}`);
  return createElement("details", "", title, createElement("div", "card prose", edited));
}

function renderSteering() {
  const hasEdits = getEditedPositions().length > 0;
  $("steering").hidden = !state.steered && !(isLive && hasEdits);
  $("steer").hidden = !hasEdits;
  const choices = Object.keys(getPromptLengths());
  if (`${choices}` !== `${[...$("steer-from").options].map((option) => option.value)}`) {
    $("steer-from").replaceChildren(...choices.map((name) => new Option(name)));
  }
  $("steering-result").replaceChildren();
  if (!state.steered) return;
  const { length, sites } = state.steered;
  const prompt = state.tokens.slice(Math.max(0, length - 8), length).join("");
  $("steering-result").append(
    createElement("p", "muted", `The next token and the continuation after ${quoteToken(prompt)}`),
    createElement("div", "columns", ...Object.entries(CONDITION_TITLES).map(makeConditionCard)),
    ...sites.map(makeSiteDetails),
  );
}
