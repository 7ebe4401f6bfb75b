// Has the server parse Markdown and highlight code, and builds nodes from the trees that come back.
import { ask } from "./api.js";
import { h } from "./dom.js";
import { visible } from "./format.js";

/** What one request may hold. */
export const MAX_CHARACTERS = 100_000;
const MAX_TEXTS = 200;

const queue = [];
let sending = null;

/** Gives the blocks of Markdown, or of code in `language`. It gives null if the server cannot be asked. */
export function parsed(text, language) {
  if (text.length > MAX_CHARACTERS) return Promise.resolve(null);
  return new Promise((resolve) => {
    queue.push({ source: { text: text.toWellFormed(), language }, resolve });
    sending ??= Promise.resolve().then(sendAll);
  });
}

/** Resolves once all that has been asked for is drawn. A page waits for it, so that it does not jump as it opens. */
export async function allParsed() {
  while (sending) await sending;
}

async function sendAll() {
  while (queue.length > 0) {
    const batch = takeBatch();
    const answers = await ask("/markup", { texts: batch.map((each) => each.source) }).catch(() => []);
    batch.forEach((each, n) => each.resolve(answers[n] ?? null));
    await Promise.resolve(); // Those who asked may have more to ask.
  }
  sending = null;
}

function takeBatch() {
  let size = 0;
  const over = queue.findIndex(({ source }, n) => (size += source.text.length) > MAX_CHARACTERS || n === MAX_TEXTS);
  return queue.splice(0, over < 0 ? queue.length : over);
}

/** The nodes within a highlighted `pre`. */
export const highlights = ({ children }) =>
  children.map((part) =>
    typeof part === "string" ? visible(part) : h(`span.t-${part.attributes.kind}`, visible(part.children[0])),
  );
