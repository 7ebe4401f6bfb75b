// The list of names that is offered while a mention is typed.
import { fill, h } from "../dom.js";

const MAX_OFFERED = 8;

/** `names()` gives what may be mentioned in the textarea `text`, and `onChange()` follows an insertion. */
export function mentions(text, names, onChange) {
  const node = h("ul.offers", { id: "offers", role: "listbox", "aria-label": "Mentions" });
  const typed = () => /(?<=^|\s)@([^\s"]*)$/.exec(text.value.slice(0, text.selectionStart).slice(-300));

  function offer() {
    const start = typed()?.[1].toLowerCase();
    const found = start === undefined ? [] : names().filter((name) => name.toLowerCase().includes(start));
    fill(node, found.slice(0, MAX_OFFERED).map(option));
    highlight(node.firstChild);
  }
  function option(name, n) {
    const onmousedown = (event) => {
      event.preventDefault(); // The textarea keeps the focus.
      insert(name);
    };
    return h("li.clip", { id: `offer-${n}`, role: "option", onmousedown }, name);
  }
  function highlight(chosen) {
    for (const each of node.children) each.ariaSelected = String(each === chosen);
    text.ariaActiveDescendantElement = chosen;
  }
  function insert(name) {
    const end = text.selectionStart;
    text.setRangeText(/\s/.test(name) ? `@"${name}" ` : `@${name} `, end - typed()[0].length, end, "end");
    offer();
    onChange();
  }
  function close() {
    fill(node);
    highlight(null);
  }
  /** What a key does while the list is open, if anything. */
  function actionOf(key) {
    const current = node.querySelector("[aria-selected=true]");
    const actions = {
      ArrowDown: () => highlight(current.nextSibling ?? node.firstChild),
      ArrowUp: () => highlight(current.previousSibling ?? node.lastChild),
      Escape: close,
      Enter: () => insert(current.textContent),
      Tab: () => insert(current.textContent),
    };
    return current && actions[key];
  }

  text.setAttribute("aria-controls", node.id);
  text.addEventListener("input", offer);
  text.addEventListener("blur", close);
  return { node, actionOf };
}
