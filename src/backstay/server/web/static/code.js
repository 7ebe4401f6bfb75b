// Code and diffs. Code is shown at once, and takes its colours when the server has highlighted it.
import { fill, h } from "./dom.js";
import { visible } from "./format.js";
import { highlights, parsed } from "./markup.js";

export const isDiff = (language) => ["diff", "patch"].includes(language.toLowerCase());

export function code(text, language = "") {
  if (isDiff(language)) return diff(text);
  const content = h("code", visible(text));
  if (language) parsed(text, language).then((blocks) => blocks && fill(content, highlights(blocks[0])));
  return h("pre", { tabindex: 0 }, content);
}

export function diff(text) {
  let inHunk = !/^@@/m.test(text);
  const lines = visible(text).replace(/\n$/, "").split(/\r?\n/);
  const rows = lines.map((line, n) => {
    if (line.startsWith("--- ") && lines[n + 1]?.startsWith("+++ ") && lines[n + 2]?.startsWith("@@")) inHunk = false;
    inHunk ||= line.startsWith("@@");
    const tag = !inHunk || line.startsWith("@@") ? "span.t-comment" : { "+": "ins", "-": "del" }[line[0]];
    return h(tag ?? "span", line || " ");
  });
  return h("pre.diff", { tabindex: 0 }, h("code", rows));
}

/** Text that may be a unified diff, such as a tool's preview. */
export const preview = (text) => (/^@@ /m.test(text) ? diff(text) : code(text));
