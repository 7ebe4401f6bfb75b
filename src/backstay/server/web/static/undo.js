// Undo, redo and rewind: a dry run is shown first, and each conflict is a person's to settle.
import { post } from "./api.js";
import { diff } from "./code.js";
import { h } from "./dom.js";
import { count, words } from "./format.js";
import { dialog, notice, section, toast } from "./ui.js";

const ABOUT = {
  undo: "These changes are taken back, newest first. Later work by others is kept.",
  redo: "The changes that were undone are made again.",
  rewind: "This run and the later ones of its thread are undone, and leave the conversation.",
};

const line = (item, ...more) =>
  h(
    ".change",
    h("div", h("strong", item.target || item.tool), " ", item.target && h("small", item.tool)),
    item.reason && h("p.muted", item.reason),
    item.changed_by && h("p.muted", "Changed since by ", h("code", item.changed_by), "."),
    item.diff ? diff(item.diff) : item.now && h("p", "Now ", h("code", item.now), ". Would be ", h("code", item.would_be), "."),
    more,
  );
const group = (title, items, draw = (item) => line(item)) => items.length > 0 && section(title, items.map(draw));

/** `route` is that of a run or an action. */
export async function reverse(verb, route, onDone) {
  const plan = await post(`${route}/${verb}`, { dry_run: true });
  const places = [...new Map(plan.conflicts.map((item) => [item.target, item])).values()];
  const choice = (n, value, label) =>
    h("label.choice", h("input", { type: "radio", name: n, value, required: true }), label);
  const conflict = (item, n) =>
    line(
      item,
      h(
        "fieldset",
        { "aria-label": `What to do with ${item.target}` },
        choice(n, "skip", "Leave it as it is"),
        choice(n, "force", "Overwrite it. What is overwritten is kept."),
      ),
    );
  const left = [...new Map(plan.skipped.map((item) => [item.target, item])).values()];
  const optional = (item, n) =>
    line(item, h("label.choice", h("input", { type: "checkbox", name: `left-${n}` }), "Take it back all the same"));
  const possible = verb === "rewind" || plan.reverted.length + places.length + left.length > 0;
  const content = [
    h("p.muted", possible ? ABOUT[verb] : `There is nothing to ${verb}.`),
    places.length > 0 &&
      notice("warn", `${count(places.length, "conflict")} to settle. Nothing changes until you choose.`),
    group("Conflicts", places, conflict),
    group("Will change", plan.reverted),
    group("Will stay", left, optional),
    group("Cannot be reversed", plan.irreversible),
  ];

  async function submit(data) {
    const chosen = (way) => places.filter((_, n) => data.get(n) === way).map(({ target }) => target);
    const insisted = left.filter((_, n) => data.has(`left-${n}`)).map(({ target }) => target);
    const report = await post(`${route}/${verb}`, { skip: chosen("skip"), force: [...chosen("force"), ...insisted] });
    const done = `${count(report.reverted.length, "change")} ${verb === "redo" ? "redone" : "undone"}.`;
    if (report.partial)
      dialog(
        `The ${verb} stopped part of the way`,
        [h("p", `${done} Ask again to go on.`), group("In the way", report.conflicts)],
        { wide: true },
      );
    else toast(done);
    onDone();
  }
  dialog(`${words(verb)}: a preview`, content, { confirm: possible && words(verb), submit, wide: true });
}
