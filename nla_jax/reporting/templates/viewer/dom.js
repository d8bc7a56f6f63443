// The scripts in this directory are concatenated into one module. Text enters the page only as text nodes.

const initialDocument = document.documentElement.cloneNode(true); // the template of an exported page
const $ = (id) => document.getElementById(id);
const state = JSON.parse($("state").textContent);
const isLive = Boolean(state.limits);

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function makeGauge(label, fraction, valueText) {
  const bar = createElement("i", "");
  bar.style.width = `${100 * Math.min(1, Math.max(0, fraction))}%`;
  return createElement("div", "gauge", createElement("span", "", label), bar, createElement("span", "", valueText));
}

function showWhitespace(token) {
  return token.replaceAll("\n", "↵").replaceAll("\r", "␍").replaceAll("\t", "⇥");
}

function quoteToken(token) {
  return `“${showWhitespace(token)}”`;
}

function formatScores(row) {
  const metrics = ["fve", "mse"].filter((key) => row[key] !== null);
  const parts = metrics.map((key) => `${key.toUpperCase()} ${row[key].toFixed(2)}`);
  return [...parts, ...(row.closed === false ? ["tags not closed"] : [])].join(" · ");
}
