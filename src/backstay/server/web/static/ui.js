// The controls and states that the pages share.
import { fill, h, icon } from "./dom.js";
import { focusMark, returnFocus } from "./focus.js";
import { words } from "./format.js";
import { hasUnsaved, markSaved, mayDiscard } from "./unsaved.js";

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

/** A reason not to save a form. The focus goes to its `control`, and its `details` are shown below it. */
export class FormError extends Error {
  constructor(message, { control, details } = {}) {
    super(message);
    this.control = control;
    this.details = details;
  }
}

/** A form that keeps what was typed when `submit(data)` fails, and shows the reason above its `buttons`. */
export function form(content, buttons, submit) {
  const problem = h("p.notice.bad", { role: "alert" });
  const details = h(".stack");
  async function send() {
    fill(problem);
    fill(details);
    node.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
    await submit(new FormData(node));
    markSaved(node);
  }
  function explain(error) {
    fill(problem, error.message);
    fill(details, error.details);
    if (error.control) {
      error.control.ariaInvalid = "true";
      error.control.closest(".field").after(problem);
      error.control.focus();
    } else details.before(problem);
    problem.scrollIntoView({ block: "nearest" });
  }
  const node = h("form.stack", { onsubmit: guarded(send, explain) }, content, problem, details, h(".actions", buttons));
  markSaved(node);
  return node;
}

/** A modal dialog. With `confirm` it is a form, which closes once `submit` has succeeded. */
export function dialog(title, content, { confirm, submit, kind = "primary", wide = false } = {}) {
  const opener = focusMark();
  async function dismiss() {
    if (await mayDiscard(node)) node.close();
  }
  // A browser lets a page refuse only every other "cancel", so Escape is caught before it becomes one.
  function askFirst(event) {
    if (!hasUnsaved(node)) return;
    event.preventDefault();
    dismiss();
  }
  async function submitAndClose(data) {
    await submit(data);
    node.close();
  }
  const buttons = [button(confirm ? "Cancel" : "Close", dismiss), confirm && h(`button.${kind}`, confirm)];
  const body = form(content, buttons, submitAndClose);
  const node = h(
    wide ? "dialog.wide" : "dialog",
    {
      "aria-label": title,
      oncancel: askFirst,
      onkeydown: (event) => event.key === "Escape" && askFirst(event),
      onclose() {
        node.remove();
        if (document.activeElement === document.body) returnFocus(opener);
      },
    },
    h("h2", title),
    body,
  );
  document.body.append(node);
  markSaved(body); // again, since less counts as a change in a dialog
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

/** A table with these column titles. Each row is a list of cells. */
export function table(titles, rows) {
  const line = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  const body = h(
    "tbody",
    rows.map((cells) => line("td", cells)),
  );
  return h(".scrolls.table", { tabindex: 0 }, h("table", h("thead", line("th", titles)), body));
}
