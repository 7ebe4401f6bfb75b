// Markdown as nodes. HTML in it is shown as text, links go only to the web or to mail, and an image becomes a link.
import { diff, isDiff } from "./code.js";
import { h } from "./dom.js";
import { highlights, MAX_CHARACTERS, parsed } from "./markup.js";
import { copyButton } from "./ui.js";

const PAUSE_MS = 60;
// An open block longer than this is parsed again only when it has grown by a share, which keeps the total cost linear.
const SHORT_BLOCK = 1500;
const GROWTH = 1.2;
const PLAIN_TAGS = new Set("p blockquote ul li hr br em strong s code thead tbody tr".split(" "));

export function markdown(text) {
  const prose = new Prose();
  prose.set(text);
  return prose.node;
}

/** Markdown that may come in pieces. Blocks that are complete are settled, and only the text after them is parsed. */
export class Prose {
  node = h(".prose");
  #blocks = []; // each has its `node`, and a `key` that says what that was drawn from
  #settled = 0; // the number of blocks before the tail
  #tail = "";
  #parsedLength = 0; // how much of the tail the blocks show
  #unparsed = h("span.text");
  #isWhole = false;
  #isParsing = false;
  #version = 0;

  append(piece) {
    this.#tail += piece;
    this.#isWhole = false;
    if (this.#parsedLength > SHORT_BLOCK) this.#unparsed.append(piece);
    this.#catchUp();
  }

  /** Shows the whole text. Blocks that are the same as before keep their nodes. */
  set(text) {
    this.#version++;
    this.#tail = text;
    this.#isWhole = true;
    this.#settled = this.#parsedLength = 0;
    if (!text.trim()) this.#draw([], true);
    this.#catchUp();
  }

  get #isDue() {
    if (this.#parsedLength > SHORT_BLOCK && !this.#isWhole) return this.#tail.length > this.#parsedLength * GROWTH;
    return this.#tail.trimEnd().length > this.#parsedLength;
  }

  async #catchUp() {
    if (this.#isParsing) return;
    this.#isParsing = true;
    while (this.#isDue) {
      await this.#parseTail();
      if (!this.#isWhole) await new Promise((done) => setTimeout(done, PAUSE_MS));
    }
    this.#isParsing = false;
  }

  async #parseTail() {
    const version = this.#version;
    const isAll = this.#tail.trimEnd().length <= MAX_CHARACTERS;
    const text = isAll ? this.#tail.trimEnd() : this.#tail.slice(0, MAX_CHARACTERS);
    let blocks = (await parsed(text)) ?? [plain(text)];
    if (version !== this.#version) return;
    let { count, length } = settledPart(text, blocks);
    if (!isAll && count === 0) [blocks, count, length] = [[plain(text)], 1, text.length]; // One block is too long.
    this.#draw(blocks, isAll);
    this.#settled += count;
    this.#tail = this.#tail.slice(length);
    this.#parsedLength = isAll ? text.length - length : 0;
    if (this.#parsedLength > SHORT_BLOCK) {
      this.#unparsed.textContent = this.#tail.slice(this.#parsedLength);
      endOf(this.node).append(this.#unparsed);
    }
  }

  #draw(blocks, isAll) {
    this.#unparsed.remove();
    blocks.forEach((block, n) => {
      const key = JSON.stringify({ ...block, attributes: { ...block.attributes, line: 0 } });
      const old = this.#blocks[this.#settled + n];
      if (old?.key === key) return;
      const node = element(block);
      if (old) old.node.replaceWith(node);
      else this.node.append(node);
      this.#blocks[this.#settled + n] = { key, node };
    });
    if (isAll) for (const { node } of this.#blocks.splice(this.#settled + blocks.length)) node.remove();
  }
}

const plain = (text) => ({ tag: "text", children: [text], attributes: { line: 0 } });

/** The blocks before the last one whose first line is whole. What follows cannot change them. */
function settledPart(text, blocks) {
  const lineStarts = [0, ...Array.from(text.matchAll(/\r\n?|\n/g), (found) => found.index + found[0].length)];
  const count = blocks.findLastIndex(({ attributes }) => attributes.line < lineStarts.length - 1);
  return count > 0 ? { count, length: lineStarts[blocks[count].attributes.line] } : { count: 0, length: 0 };
}

/** The element in which the text ends. */
function endOf(node) {
  const last = node.lastChild;
  return last?.matches?.("p, ul, ol, li, blockquote, .snippet, pre, pre > code") ? endOf(last) : node;
}

const textOf = (part) => (typeof part === "string" ? part : part.children.map(textOf).join(""));

function element(part) {
  if (typeof part === "string") return part;
  const { tag, attributes } = part;
  if (tag === "pre") return snippet(part);
  const children = part.children.map(element);
  if (PLAIN_TAGS.has(tag)) return h(tag, children);
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 1, 6)}`, children);
  switch (tag) {
    case "ol":
      return h("ol", { start: attributes.start }, children);
    case "table":
      return h(".scrolls", { tabindex: 0 }, h("table", children));
    case "th":
    case "td":
      return h(tag, { style: { textAlign: attributes.align ?? "left" } }, children);
    case "a":
      return link(attributes.href, children);
    case "img":
      return link(attributes.href, `Image: ${textOf(part) || attributes.href}`);
    default:
      return h("p.text", children);
  }
}

function snippet(block) {
  const text = textOf(block);
  const { language } = block.attributes;
  return h(
    ".snippet",
    h("header", h("span.clip", language || "text"), copyButton("Copy code", text)),
    isDiff(language) ? diff(text) : h("pre", { tabindex: 0 }, h("code", highlights(block))),
  );
}

function link(url, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(url)) return h("span", label);
  return h("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer nofollow" }, label);
}
