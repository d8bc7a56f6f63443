const form = document.querySelector("form");
const sections = [...form.querySelectorAll("section")];
const [backButton, nextButton] = form.querySelectorAll("button");
const digest = form.dataset.digest;
const getRadioGroup = (index) => form.elements[`trial${index}`];
const getAnswers = () => sections.map((_, index) => getRadioGroup(index).value);
let currentIndex = 0;

function showTrial(index) {
  currentIndex = index;
  sections.forEach((section, sectionIndex) => (section.hidden = sectionIndex !== index));
  backButton.disabled = index === 0;
  nextButton.disabled = !getRadioGroup(index).value;
  nextButton.textContent = index + 1 < sections.length ? "Next" : "Save the answers";
}

function saveAnswers() {
  const blob = new Blob([JSON.stringify({ test: digest, picks: getAnswers() })], { type: "application/json" });
  const attributes = { href: URL.createObjectURL(blob), download: "answers.json" };
  Object.assign(document.createElement("a"), attributes).click();
  form.querySelector("[role=status]").textContent = "Saved as answers.json. Thank you.";
  localStorage.removeItem(digest); // so that the next reader starts with an empty form
}

form.addEventListener("change", () => {
  showTrial(currentIndex);
  localStorage.setItem(digest, JSON.stringify(getAnswers()));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (currentIndex + 1 === sections.length) return saveAnswers();
  showTrial(currentIndex + 1);
  getRadioGroup(currentIndex)[0].focus();
});
backButton.addEventListener("click", () => showTrial(currentIndex - 1));

showTrial(0);
JSON.parse(localStorage.getItem(digest) ?? "[]").forEach((answer, index) => (getRadioGroup(index).value = answer));
const firstUnanswered = getAnswers().indexOf("");
showTrial(firstUnanswered < 0 ? sections.length - 1 : firstUnanswered);
