// The token chips: their colors, the selection, and the search.

const FVE_LEVEL_LABELS = ["below 0", "0 to 0.25", "0.25 to 0.5", "0.5 to 0.75", "above 0.75"];
const selection = { anchor: 0, focus: 0 };
const pendingPositions = new Set();
let chips = [];

const getQuery = () => $("search").value.trim().toLowerCase();
const matchesQuery = (position) => Boolean(state.rows[position]?.explanation.toLowerCase().includes(getQuery()));
const getFveLevel = (row) => (row.fve === null ? "" : Math.max(0, Math.min(4, Math.floor(4 * row.fve) + 1)));

function getSelectedPositions() {
  const [first, last] = [selection.anchor, selection.focus].sort((a, b) => a - b);
  return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
}

function renderChips() {
  const fragment = new DocumentFragment();
  chips = state.tokens.map((token, position) => {
    const chip = createElement("span", "chip", showWhitespace(token).replace(/^ (?=\S)/, "").replaceAll(" ", "·"));
    chip.role = "option";
    chip.dataset.position = position;
    fragment.append(chip, ...(token.endsWith("\n") ? [createElement("br", "")] : []));
    return chip;
  });
  $("chips").replaceChildren(fragment);
  $("transcript").hidden = !chips.length;
  if (chips.length) selectToken(Math.min(selection.focus, chips.length - 1));
}

function updateChips() {
  const selectedPositions = new Set(getSelectedPositions());
  chips.forEach((chip, position) => {
    const row = state.rows[position];
    if (row) chip.dataset.level = getFveLevel(row);
    chip.ariaLabel = chip.title = `${quoteToken(state.tokens[position])} ${row ? formatScores(row) : "not explained"}`;
    chip.ariaSelected = selectedPositions.has(position);
    chip.tabIndex = position === selection.focus ? 0 : -1;
    chip.classList.toggle("pending", pendingPositions.has(position));
    chip.classList.toggle("edited", Boolean(row?.edit));
    chip.classList.toggle("unmatched", Boolean(getQuery()) && !matchesQuery(position));
  });
  const numMatches = chips.filter((_, position) => matchesQuery(position)).length;
  $("matches").textContent = getQuery() ? `${numMatches} found; Enter goes to the next` : "";
}

function selectToken(position, extend = false) {
  selection.focus = position;
  if (!extend) selection.anchor = position;
  updateChips();
  renderDetail();
}

function renderLegend() {
  const makeSwatch = (text, level) => {
    const chip = createElement("span", "chip", text);
    if (level !== undefined) chip.dataset.level = level;
    return chip;
  };
  const hasFve = state.about.scores && state.about.variance;
  const levels = hasFve ? ["FVE", ...FVE_LEVEL_LABELS.map(makeSwatch)] : [makeSwatch("explained", "")];
  $("legend").append(...levels, makeSwatch("not explained"));
}

function findInAdjacentLine(direction) {
  const { offsetTop: top, offsetLeft: left } = chips[selection.focus];
  const candidates = chips.filter((chip) => direction * (chip.offsetTop - top) > 4);
  const line = candidates.filter((chip) => chip.offsetTop === candidates.at(direction > 0 ? 0 : -1).offsetTop);
  line.sort((a, b) => Math.abs(a.offsetLeft - left) - Math.abs(b.offsetLeft - left));
  return Number(line[0]?.dataset.position ?? selection.focus);
}

const NAVIGATION_KEYS = {
  ArrowLeft: () => Math.max(0, selection.focus - 1),
  ArrowRight: () => Math.min(chips.length - 1, selection.focus + 1),
  ArrowUp: () => findInAdjacentLine(-1),
  ArrowDown: () => findInAdjacentLine(1),
  Home: () => 0,
  End: () => chips.length - 1,
};

$("chips").addEventListener("keydown", (event) => {
  if (!Object.hasOwn(NAVIGATION_KEYS, event.key)) return;
  event.preventDefault();
  selectToken(NAVIGATION_KEYS[event.key](), event.shiftKey);
  chips[selection.focus].focus();
});
$("chips").addEventListener("click", (event) => {
  if (event.target.dataset.position) selectToken(Number(event.target.dataset.position), event.shiftKey);
});
$("search").addEventListener("input", () => selectToken(selection.focus, true));
$("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  const positions = [...chips.keys()].filter(matchesQuery);
  if (!positions.length) return;
  selectToken(positions.find((position) => position > selection.focus) ?? positions[0]);
  chips[selection.focus].scrollIntoView({ block: "nearest" });
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("textarea, input[type=search]")) return;
  event.preventDefault();
  $("search").focus();
});
