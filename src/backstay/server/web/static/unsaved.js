// Knows which forms hold something that was not saved, and asks before it is dropped.
import { h } from "./dom.js";
import { focusMark, returnFocus } from "./focus.js";

const savedContents = new WeakMap();

/** What a form holds. In a dialog only text counts, since a choice or two are quickly made again. */
function contents(form) {
  const isChoice = (control) => control.matches("select, [type=checkbox], [type=radio]");
  const controls = [...form.querySelectorAll("input, select, textarea")];
  const counted = form.closest("dialog") ? controls.filter((each) => !isChoice(each)) : controls;
  return JSON.stringify(counted.map((each) => (each.checked ? "checked" : each.value)).filter(Boolean));
}

export const markSaved = (form) => savedContents.set(form, contents(form));

/** Whether a form in `node` has changed since `markSaved`. One that is being sent does not count. */
export const hasUnsaved = (node = document) =>
  [...node.querySelectorAll("form")].some(
    (form) => savedContents.has(form) && !form.ariaBusy && savedContents.get(form) !== contents(form),
  );

/** Resolves to true if nothing in `node` is unsaved, or if the person agrees to lose it. */
export async function mayDiscard(node = document) {
  if (!hasUnsaved(node)) return true;
  const opener = focusMark();
  const title = "Discard your changes?";
  const question = h(
    "dialog",
    { role: "alertdialog", "aria-label": title },
    h("h2", title),
    h(
      ".stack",
      h("p", "What you have entered here has not been saved."),
      h(
        ".actions",
        h("button", { autofocus: true, onclick: () => question.close() }, "Keep editing"),
        h("button.danger", { onclick: () => question.close("discard") }, "Discard"),
      ),
    ),
  );
  document.body.append(question);
  question.showModal();
  await new Promise((resolve) => question.addEventListener("close", resolve));
  question.remove();
  returnFocus(opener);
  return question.returnValue === "discard";
}

addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});
