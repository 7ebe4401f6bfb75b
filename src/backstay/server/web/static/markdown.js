// Markdown to nodes. HTML in it is shown as text, links go only to the web or to mail, and an image becomes a link.
import { code } from "./code.js";
import { h } from "./dom.js";
import { copyButton } from "./ui.js";

const MAX_DEPTH = 12;
const MAX_PARAGRAPH = 20_000;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *([\w+#-]*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const TABLE_RULE = /^ *\|? *:?-+:? *(?:\| *:?-+:? *)*\|?$/;
// Each span is bounded, so that unclosed marks cost linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<literal>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!)?\[(?<label>(?:[^[\]]|\[[^[\]]{0,200}\]){0,500})\]\((?<url>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: +"[^"]{0,200}")?\)/,
    /<(?<angled>https?:\/\/[^\s<>]{1,2000})>|(?<bare>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)\]'"*_])/,
    /\*\*(?<strong>\S(?:[^]{0,1000}?\S)??)\*\*(?!\*)|(?<!\w)__(?<strong2>\S[^]{0,1000}?)__(?!\w)/,
    /\*(?<em>[^\s*](?:[^*]|\*\*[^*]{1,200}\*\*){0,1000}?)(?<!\s)\*(?!\*)|(?<!\w)_(?<em2>[^\s_][^_]{0,1000})_(?!\w)/,
    /~~(?<struck>\S[^]{0,1000}?)~~|(?<newline>\n)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

export const markdown = (text) => h(".prose", blocks(text.split(/\r\n?|\n/), 0));

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return h("p", lines.join("\n"));
  const nodes = [];
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () =>
    lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1].trim());
  const isProse = (line) =>
    line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) && !startsTable();

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) at++;
    else if ((found = FENCE.exec(line))) {
      const [, indent, fence, language] = found;
      const closing = new RegExp(`^ *${fence[0]}{${fence.length},} *$`);
      at++;
      const text = take((each) => !closing.test(each))
        .map((each) => outdented(each, indent.length))
        .join("\n");
      at++;
      nodes.push(
        h(".snippet", h("header", h("span", language || "text"), copyButton("Copy code", text)), code(text, language)),
      );
    } else if ((found = HEADING.exec(line))) {
      nodes.push(h(`h${Math.min(found[1].length + 1, 6)}`, inline(found[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(h("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      nodes.push(
        h(
          "blockquote",
          blocks(
            take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, "")),
            depth + 1,
          ),
        ),
      );
    } else if ((found = ITEM.exec(line))) {
      const [, indent, start] = found;
      const list = h(start ? "ol" : "ul", { start });
      while ((found = ITEM.exec(lines[at] ?? "")) && !found[2] === !start) {
        const width = found[0].length;
        const first = lines[at++].slice(width).replace(/^\[([ xX])\] /, (_, mark) => (mark === " " ? "☐ " : "☑ "));
        const rest = take((each) => !each.trim() || each.search(/\S/) > indent.length + 1 || each[0] === "\t");
        list.append(h("li", blocks([first, ...rest.map((each) => outdented(each, width))], depth + 1)));
      }
      nodes.push(list);
    } else if (startsTable()) {
      const head = cells(line);
      const sides = cells(lines[at + 1]).map((rule) =>
        !rule.endsWith(":") ? "left" : rule[0] === ":" ? "center" : "right",
      );
      const row = (tag, texts) =>
        h(
          "tr",
          texts.map((text, n) => h(tag, { style: { textAlign: sides[n] } }, inline(text))),
        );
      at += 2;
      const body = take((each) => each.includes("|")).map((each) => row("td", cells(each)));
      nodes.push(h(".scrolls", { tabindex: 0 }, h("table", h("thead", row("th", head)), h("tbody", body))));
    } else nodes.push(h("p", inline(take(isProse).join("\n").trim())));
  }
  return nodes;
}

const outdented = (line, width) =>
  line[0] === "\t" && width ? line.slice(1) : line.slice(Math.min(width, line.search(/[^ ]|$/)));
const cells = (line) =>
  line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim().replaceAll("\\|", "|"));

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH || text.length > MAX_PARAGRAPH) return text;
  const nodes = [];
  let at = 0;
  for (const { 0: whole, index, groups: g } of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, index));
    at = index + whole.length;
    const inner = (tag, content) => content && h(tag, inline(content, depth + 1));
    if (g.url) nodes.push(link(g.url, g.image ? `Image: ${g.label || g.url}` : inline(g.label || g.url, depth + 1)));
    else if (g.bare || g.angled) nodes.push(link(g.bare ?? g.angled, g.bare ?? g.angled));
    else if (g.literal) nodes.push(h("code", g.literal));
    else
      nodes.push(
        g.escaped ??
          inner("strong", g.strong ?? g.strong2) ??
          inner("em", g.em ?? g.em2) ??
          inner("s", g.struck) ??
          h("br"),
      );
  }
  return [...nodes, text.slice(at)];
}

function link(url, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(url)) return label;
  return h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer nofollow" }, label);
}
