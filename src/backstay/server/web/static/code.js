// Code and diffs. One small lexer serves every language: it knows comments, strings, numbers and common keywords.
import { h } from "./dom.js";
import { visible } from "./format.js";

const MAX_HIGHLIGHTED = 50_000;
const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default defer del do done elif else end enum esac except
  export extends false False fi finally fn for from func function if impl import in interface is lambda let match mut new
  nil None not null or package pass private pub public raise return self static struct switch then this throw trait true
  True try type use var void while with yield`.split(/\s+/),
);
const SQL = new Set(
  `alter and as asc by create delete desc distinct drop from group having in index inner insert into is join left limit not
  null on or order select set table union update values where with`.split(/\s+/),
);
const COMMENTS = [
  [/^(py|python|sh|bash|zsh|shell|console|ya?ml|toml|ini|rb|ruby|r|perl|make|dockerfile)$/, /#.*/],
  [/^(sql|lua|haskell)$/, /--.*/],
  [/^(html|xml|svg)$/, /<!--[^]*?(?:-->|$)/],
  [/./, /\/\/.*|\/\*[^]*?(?:\*\/|$)/],
];
const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<!\w\w)'(?:\\.|[^'\\\n])*'?|`[^`]*`?/;

function highlighted(text, language) {
  if (/^(|text|txt|plain|md|markdown|csv)$/.test(language) || text.length > MAX_HIGHLIGHTED) return text;
  const comment = COMMENTS.find(([names]) => names.test(language))[1];
  const token = new RegExp(`(${comment.source})|(${STRING.source})|(\\d[\\w.]*)|([A-Za-z_]\\w*)|[^]`, "g");
  const parts = [""];
  for (const { 0: found, 1: remark, 2: string, 3: digits, 4: word, index } of text.matchAll(token)) {
    const next = text[index + found.length];
    const keyword = word && (language === "sql" ? SQL.has(word.toLowerCase()) : KEYWORDS.has(word));
    const name = (word && next === "(") || (string && next === ":" && language === "json");
    const kind = remark ? "comment" : keyword ? "keyword" : name ? "name" : string ? "string" : digits && "number";
    if (kind) parts.push(h(`span.t-${kind}`, found), "");
    else parts[parts.length - 1] += found;
  }
  return parts;
}

export function code(text, language = "") {
  language = language.toLowerCase();
  if (language === "diff" || language === "patch") return diff(text);
  return h("pre", { tabindex: 0 }, h("code", highlighted(visible(text), language)));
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
