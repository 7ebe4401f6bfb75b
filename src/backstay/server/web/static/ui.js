// The controls and states that the pages share.
import { fill, h, icon } from "./dom.js";
import { words } from "./format.js";

const TONES = {
  good: "completed done approved accepted answered active",
  warn: "waiting pending stopped interrupted unproven partly_undone expired",
  bad: "failed denied rejected not_started",
  busy: "running queued",
};

export function badge(status, label = words(status)) {
  const tone = Object.keys(TONES).find((name) => TONES[name].split(" ").includes(status));
  return h(`span.badge.${tone ?? "plain"}`, label);
}

export function toast(text, tone = "plain") {
  const node = h(`.toast.${tone}`, { onclick: () => node.remove() }, text);
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), tone === "bad" ? 10_000 : 4000);
}

/** A handler that ignores a second press while it works, and shows what goes wrong. */
export function guarded(action, onError = (error) => toast(error.message, "bad")) {
  return async (event) => {
    const control = event.currentTarget;
    event.preventDefault();
    // The second half of a double click could land on the next approval, which has moved up into this one's place.
    if (control.ariaBusy || event.detail > 1) return;
    control.ariaBusy = "true";
    try {
      await action(event);
    } catch (error) {
      onError(error);
    } finally {
      control.ariaBusy = null;
    }
  };
}

export const button = (label, action, kind = "plain", symbol = "") =>
  h(`button.${kind}`, { type: "button", onclick: guarded(action) }, symbol && icon(symbol), label);

export const iconButton = (label, symbol, action) =>
  h("button.icon", { type: "button", "aria-label": label, title: label, onclick: guarded(action) }, icon(symbol));

export const copyButton = (label, text) =>
  iconButton(label, "copy", async () => {
    if (!navigator.clipboard) throw new Error("The browser lets a page copy only over HTTPS. Select the text instead.");
    await navigator.clipboard.writeText(text);
    toast("Copied.");
  });

let fields = 0;
export function field(label, control, hint = "") {
  control.id = `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    ".field",
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

/** `choices` are values, or pairs of a value and its label. */
export function select(attributes, choices) {
  const pairs = choices.map((each) => (Array.isArray(each) ? each : [each, each]));
  const value = pairs.some(([each]) => each === attributes.value) ? attributes.value : undefined;
  return h(
    "select",
    { ...attributes, value },
    pairs.map(([each, label]) => h("option", { value: each }, label)),
  );
}

export function searchBox(label, search) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => search(target.value.trim()), 200);
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
}

/** A form that keeps what was typed when `submit(data)` fails, and shows the reason above its `buttons`. */
export function form(content, buttons, submit) {
  const problem = h("p.notice.bad", { role: "alert" });
  const send = ({ target }) => (fill(problem), submit(new FormData(target)));
  return h(
    "form.stack",
    { onsubmit: guarded(send, (error) => fill(problem, error.message)) },
    content,
    problem,
    h(".actions", buttons),
  );
}

/** A modal dialog. With `confirm` it is a form, which closes once `submit` has succeeded. */
export function dialog(title, content, { confirm, submit, kind = "primary", wide = false } = {}) {
  const close = () => node.close();
  const buttons = [button(confirm ? "Cancel" : "Close", close), confirm && h(`button.${kind}`, confirm)];
  const body = form(content, buttons, async (data) => (await submit(data), close()));
  const node = h(
    wide ? "dialog.wide" : "dialog",
    { "aria-label": title, onclose: () => node.remove() },
    h("h2", title),
    body,
  );
  document.body.append(node);
  node.showModal();
  return node;
}

export function page(title, about, actions, ...content) {
  document.title = `${title} · Backstay`;
  return h(
    ".page",
    h("header", h("div", h("h1", title), about && h("p.muted", about)), h(".actions", actions)),
    content,
  );
}

export const section = (title, ...content) => h("section.stack", { "aria-label": title }, h("h2", title), content);
export const fold = (summary, ...content) => h("details", h("summary", summary), h(".stack", content));
export const notice = (tone, ...content) => h(`.notice.${tone}`, content);
export const facts = (...parts) =>
  h(
    "span.facts",
    parts.filter(Boolean).map((part) => h("span", part)),
  );
export const stats = (values) =>
  h(
    "dl.stats",
    Object.entries(values).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
export const empty = (symbol, title, text, action) => h(".empty", icon(symbol), h("h2", title), h("p", text), action);
export const loading = () => h(".loading", { role: "progressbar", "aria-label": "Loading" }, h("i"), h("i"), h("i"));

export function failure(error, retry) {
  const titles = { 401: "You are not signed in", 403: "Your role does not allow this", 404: "Not found" };
  const title = titles[error.status] ?? "This did not load";
  return h("div", { role: "alert" }, empty("warning", title, error.message, button("Try again", retry)));
}

/** A line of a list: what it is, a line of facts about it, and what goes at its end. */
export const row = (title, about, ...end) => h("li.row", h(".grow", h(".title", title), about), h(".actions", end));

/** A list that fetches a page at a time. `load(cursor)` gives `{items, next}`, and `.reload()` starts again. */
export function paged(load, render, whenEmpty, list = h("ul.list")) {
  const node = h(".stack", loading());
  let [latest, drawn] = [0, ""];
  async function show(cursor) {
    const turn = ++latest;
    try {
      const { items, next } = await load(cursor);
      const key = JSON.stringify([cursor, items, next]);
      // A row that is replaced loses its focus, and a press that has begun.
      if (turn !== latest || (items.length && key === drawn)) return;
      drawn = key;
      fill(list, cursor ? [...list.children] : [], items.map(render));
      fill(node, list.children.length ? list : whenEmpty(), next && button("Show more", () => show(next), "quiet"));
    } catch (error) {
      if (turn !== latest) return;
      drawn = "";
      fill(
        node,
        cursor && list,
        failure(error, () => show(cursor)),
      );
    }
  }
  node.reload = () => show();
  show();
  return node;
}

export const WHOSE = [
  ["", "Everyone's"],
  ["mine", "Mine"],
];

/** Selects that keep their values in the address, so a filtered page can be reloaded and shared. */
export const filters = (query, choices) =>
  Object.entries(choices).map(([name, options]) => {
    const onchange = ({ target }) =>
      (location.hash = `${location.hash.split("?")[0]}?${new URLSearchParams({ ...query, [name]: target.value, by: name })}`);
    return select(
      { "aria-label": words(name), "data-focus": query.by === name, value: query[name], onchange },
      options,
    );
  });
