// Lists and other parts of a page that are drawn again as their data changes, and the controls that narrow them.
import { fill, h } from "./dom.js";
import { words } from "./format.js";
import { watch } from "./live.js";
import { button, failure, loading, select } from "./ui.js";

/** Resolves to a node that shows `draw(await load())`, and keeps up with the topics. `.reload()` loads it again. */
export async function liveView(topics, signal, load, draw) {
  const node = h(".parts");
  let latest = 0;
  let drawn;
  node.reload = async () => {
    const turn = ++latest;
    const data = await load();
    if (turn !== latest || JSON.stringify(data) === drawn) return;
    drawn = JSON.stringify(data);
    fill(node, draw(data));
  };
  async function refresh() {
    try {
      await node.reload();
    } catch (error) {
      if (error.status !== 404) throw error;
      drawn = undefined;
      fill(node, failure(error, refresh));
    }
  }
  await node.reload();
  for (const topic of topics) watch(topic, signal, refresh);
  return node;
}

/**
 * A list that fetches a page at a time: `load(cursor)` gives `{items, next}`.
 * `.reload()` fetches the pages on show again, and `.restart()` only the first. `place.pages` counts them.
 */
export function paged(load, render, whenEmpty, { list = h("ul.list"), place = {} } = {}) {
  const node = h(".stack", loading());
  const more = button("Show more", () => show((place.pages ?? 1) + 1), "quiet");
  let rows = new Map();
  let latest = 0;

  async function fetchPages(count) {
    const found = { items: [], next: undefined };
    for (let fetched = 0; fetched < count && found.next !== null; fetched++) {
      const page = await load(found.next);
      found.items.push(...page.items);
      found.next = page.next;
    }
    return found;
  }

  // A row that is replaced loses a press that has begun, so those that have not changed stay in the document.
  function draw(items) {
    const keyedRow = (item) => {
      const row = render(item);
      row.dataset.key = item.id ?? item.name;
      return row;
    };
    rows = new Map(items.map((item) => [JSON.stringify(item), rows.get(JSON.stringify(item)) ?? keyedRow(item)]));
    setChildren(list, [...rows.values()]);
  }

  async function show(pages, { keepOnError = false } = {}) {
    const turn = ++latest;
    place.pages = pages;
    try {
      const { items, next } = await fetchPages(pages);
      if (turn !== latest) return;
      draw(items);
      setChildren(node, [items.length ? list : whenEmpty(), next && more].filter(Boolean));
    } catch (error) {
      if (turn !== latest || (keepOnError && list.isConnected)) return;
      fill(node, failure(error, node.reload));
    }
  }
  node.reload = () => show(place.pages ?? 1, { keepOnError: true });
  node.restart = () => show(1);
  node.loaded = node.reload();
  return node;
}

function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export function searchBox(label, search, value = "") {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && search(target.value.trim()), 200);
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 200, value, oninput });
}

export const WHOSE = [
  ["", "Everyone's"],
  ["mine", "Mine"],
];

/**
 * Selects for `choices`, after a search box for `q` if there is a `search` label. They keep their values in `query`
 * and in the address, so a filtered page can be reloaded, shared and returned to.
 */
export function filters(query, choices, onChange, { search } = {}) {
  const address = location.hash.split("?")[0];
  function set(name, value) {
    if (location.hash.split("?")[0] !== address) return; // The person has left while a search was pending.
    query[name] = value;
    const given = new URLSearchParams(Object.entries(query).filter(([, each]) => each));
    history.replaceState(history.state, "", given.size ? `${address}?${given}` : address);
    onChange();
  }
  const menu = ([name, options]) =>
    select(
      { "aria-label": words(name), value: query[name], onchange: ({ target }) => set(name, target.value) },
      options,
    );
  return h(
    ".actions.filters",
    search && searchBox(search, (text) => set("q", text), query.q),
    Object.entries(choices).map(menu),
  );
}
