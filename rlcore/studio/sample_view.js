// Draws the cards of sample_cards.py. A run's text goes only into text nodes.

// Characters that a browser hides, or that reorder the text around them. Tabs and line feeds show by themselves.
const HIDDEN = /([\0-\x08\x0b-\x1f\x7f-\x9f\xad\u200b\u2028-\u202e\u2066-\u2069\ufeff\p{Surrogate}]+)/u;
// A block ends at a line feed if it can, and else at a space or anywhere.
const BLOCK = /.{1,4000}$|.{0,3999}\n|.{0,3999} |.{4000}/gsu;

export default function ({ data, parentElement }) {
  const root = parentElement.querySelector(".cards");
  if (root.dataset.identity !== data.identity) {
    root.dataset.identity = data.identity;
    root.replaceChildren(...data.cards.map(cardOf));
  }
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function button(label, className, onclick) {
  return Object.assign(element("button", className, label), { onclick });
}

function cardOf({ kind, title, facts, rows }) {
  const body = element("div", "body", ...rows.map(rowOf));
  const text = () => rows.map((row) => (row.kind === "branch" ? `\n${row.label} ${row.text}\n` : row.text)).join("");
  const header = element(
    "header",
    "",
    element("strong", "title", title),
    element("span", "facts", facts.join(" · ")),
    button("Go to start", "if-long", () => body.scrollTo(0, 0)),
    button("Go to end", "if-long", () => goToEnd(body)),
    button("Copy", "", () => navigator.clipboard.writeText(text())),
  );
  const card = element("article", kind, header, body);
  // Asking for the height here would lay out every card at once, also those that are out of sight.
  new ResizeObserver(() => card.classList.toggle("long", body.scrollHeight > body.clientHeight)).observe(body);
  return card;
}

// Blocks get their true height a frame or two after they come into sight, which moves the end.
function goToEnd(body, calmFrames = 0) {
  const height = body.scrollHeight;
  body.scrollTo(0, height);
  if (calmFrames < 4) requestAnimationFrame(() => goToEnd(body, body.scrollHeight === height ? calmFrames + 1 : 0));
}

function rowOf({ kind, label, text }) {
  const content = kind === "branch" ? element("div", "origin", text) : element("pre", "", ...blocksOf(text));
  return element("div", `row ${kind}`, element("div", "label", label), content);
}

// Laying out 500,000 characters at once can take a minute. So a block waits until the reader scrolls to it.
function blocksOf(text) {
  return (text.match(BLOCK) ?? [""]).map((part, index) => {
    if (!index) return element("div", "", exactText(part));
    const block = element("div", "waiting", element("span", "text", part));
    block.style.containIntrinsicHeight = `auto ${part.split("\n").length + part.length / 200}lh`;
    if (HIDDEN.test(part)) {
      block.addEventListener("contentvisibilityautostatechange", ({ skipped }) => {
        if (!skipped && !block.querySelector(".escaped")) block.replaceChildren(exactText(part));
      });
    }
    return block;
  });
}

function exactText(text) {
  return element("span", "text", ...text.split(HIDDEN).map((part, index) => (index % 2 ? escaped(part) : part)));
}

function escaped(characters) {
  const node = element("span", "escaped", characters);
  node.dataset.escape = characters.replace(/./gsu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return character === "\r" ? "\\r" : code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
  return node;
}
