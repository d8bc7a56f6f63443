// The initial rendering, and the controls that need a server.

function bindControls() {
  const addListener = (id, type, handler) => $(id).addEventListener(type, handler);
  const explainSelected = makeHandler(() => explainPositions(getSelectedPositions()));
  $("limit").textContent = `Up to ${state.limits.tokens.toLocaleString("en")} tokens`;
  $("edit").maxLength = state.limits.explanation;

  addListener("compose", "submit", makeHandler(submitInput, $("send")));
  addListener("compose", "change", () => {
    const isChat = $("compose").elements.mode.value === "chat";
    $("send").textContent = isChat ? "Send" : "Read";
    $("new-chat").hidden = !isChat;
  });
  addListener("new-chat", "click", () => {
    turns = [];
    setTranscript({ token_ids: [], tokens: [] });
  });
  for (const [textareaId, formId] of [["input", "compose"], ["edit", "steer"]]) {
    addListener(textareaId, "keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !$(formId).hidden) $(formId).requestSubmit();
    });
  }
  addListener("chips", "click", (event) => event.target.dataset.position && !event.shiftKey && explainSelected());
  addListener("chips", "keydown", (event) => ["Enter", " "].includes(event.key) && explainSelected(event));
  addListener("explain-selected", "click", explainSelected);
  addListener("explain-all", "click", makeHandler(() => explainPositions([...chips.keys()])));
  addListener("stop", "click", () => {
    stopExplaining();
    selectToken(selection.focus, true);
  });
  addListener("export", "click", exportPage);
  addListener("sample", "click", makeHandler(requestSamples, $("sample")));
  addListener("edit", "input", () => setEdit(selection.focus, $("edit").value));
  addListener("undo", "click", () => setEdit(selection.focus, state.rows[selection.focus].explanation));
  addListener("undo-all", "click", () => {
    getEditedPositions().forEach((position) => setEdit(position, state.rows[position].explanation));
  });
  addListener("steer", "submit", makeHandler(requestSteering, $("steer").querySelector("button")));
}

const { model, layer, variance, approximate } = state.about;
const details = [model, `layer ${layer}`, variance && `variance ${variance.toPrecision(3)}`];
$("about").textContent = [...details, approximate && `approximate: ${approximate}`].filter(Boolean).join(" · ");
document.body.classList.toggle("is-live", isLive);
document.body.classList.toggle("has-scores", state.about.scores);
selection.focus = Math.max(0, state.rows.findLastIndex(Boolean));
renderLegend();
renderChips();
renderSteering();
if (isLive) bindControls();
