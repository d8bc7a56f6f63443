// The selected token: its explanation, its paragraph scores, and its samples.

function highlightMatches(text) {
  if (!getQuery()) return [text];
  const pattern = new RegExp(`(${getQuery().replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((segment, index) => (index % 2 ? createElement("mark", "", segment) : segment));
}

function makeParagraphGauges(row) {
  if (!row?.paragraphs?.length) return [];
  const hasFve = row.fve !== null;
  const losses = row.paragraphs.map(({ without }) => (hasFve ? row.fve - without.fve : without.mse - row.mse));
  const gauges = row.paragraphs.map(({ text }, index) =>
    makeGauge(showWhitespace(text), losses[index] / Math.max(1, ...losses), losses[index].toFixed(2)),
  );
  return [createElement("h3", "", `${hasFve ? "FVE lost" : "MSE gained"} without each paragraph`), ...gauges];
}

function makeSampleCards(row) {
  if (!row?.samples) return [];
  const makeCard = (sample) => {
    const scores = createElement("p", "muted", formatScores(sample));
    return createElement("div", "card", scores, createElement("div", "prose", sample.explanation));
  };
  const heading = createElement("h3", "", "Samples at temperature 1");
  return [heading, createElement("div", "columns", ...row.samples.map(makeCard))];
}

function renderDetail() {
  const position = selection.focus;
  const row = state.rows[position];
  const unexplained = isLive ? "Not explained yet: press Enter." : "Not explained.";
  const placeholder = pendingPositions.has(position) ? "Explaining…" : unexplained;
  $("token").textContent = `Token ${position}: ${quoteToken(state.tokens[position])}`;
  $("scores").textContent = row ? formatScores(row) : "";
  $("explanation").replaceChildren(...(row ? highlightMatches(row.explanation) : [placeholder]));
  $("paragraphs").replaceChildren(...makeParagraphGauges(row));
  $("samples").replaceChildren(...makeSampleCards(row));
  $("editing").hidden = !row;
  if (row) renderEdit(row);
  if (row && isLive) scheduleScoring(position);
}
