// Undo, redo and rewind. A preview comes first and is kept up to date, and nothing is done that it did not show.
import { ask, gather, get, me, path, post } from "./api.js";
import { diff } from "./code.js";
import { fill, h } from "./dom.js";
import { count, visible, when, words } from "./format.js";
import { part } from "./parts.js";
import { dialog, facts, notice, section, toast } from "./ui.js";

const ABOUT = {
  undo: "These changes are taken back, newest first. Later work by others is kept.",
  redo: "The changes that were undone are made again.",
  rewind: "This run and the later ones of its thread are undone, and leave the conversation.",
};
const OUT_OF_DATE = "Nothing was changed, because the preview was out of date. Check the new one.";
const LOOK_AGAIN_MS = 4000;

/** `route` is that of a run or an action, and `thread` is the run's. */
export async function reverse(verb, route, thread) {
  const preview = new Preview(verb, `${route}/${verb}`, thread);
  await preview.refresh();
  const submit = async () => announce(verb, await preview.carryOut());
  const node = dialog(`${words(verb)}: a preview`, preview.node, { confirm: words(verb), submit, wide: true });
  keepFresh(preview, node);
}

/** No event tells of a file that another program has changed. */
async function keepFresh(preview, node) {
  while (node.open) {
    await new Promise((done) => setTimeout(done, LOOK_AGAIN_MS));
    if (node.open && !document.hidden) await preview.refresh().catch(() => {});
  }
}

class Preview {
  #verb;
  #route;
  #thread;
  #choices = new Map(); // "skip" or "force", by target
  #conflicts = new Map(); // by target, as each was before anything was chosen for it
  #plan; // what the choices would do
  #rewound = [];
  #refreshing = Promise.resolve();
  #status = h("p.notice.warn", { role: "status" });
  #parts = { turns: part(".stack"), conflicts: part(".stack"), outcome: part(".stack") };

  constructor(verb, route, thread) {
    this.#verb = verb;
    this.#route = route;
    this.#thread = thread;
    this.node = h(".stack", { tabindex: -1 }, h("p.muted", ABOUT[verb]), this.#status, Object.values(this.#parts));
  }

  refresh() {
    this.#refreshing = this.#refreshing.catch(() => {}).then(() => this.#refresh());
    return this.#refreshing;
  }

  async carryOut() {
    const chosen = this.#chosen();
    await this.#refreshing.catch(() => this.refresh()); // The preview of the last choice may still be on its way.
    if (!isSame(chosen, this.#chosen())) throw new Error(OUT_OF_DATE);
    const { digest } = this.#plan;
    try {
      return await post(this.#route, { ...chosen, expect: digest });
    } catch (error) {
      await this.refresh();
      throw this.#plan.digest === digest ? error : new Error(OUT_OF_DATE);
    }
  }

  #chosen() {
    const targets = (way) => [...this.#choices].filter(([, each]) => each === way).map(([target]) => target);
    return { skip: targets("skip"), force: targets("force") };
  }

  async #refresh() {
    const unchosen = await ask(this.#route, { dry_run: true });
    const conflicts = byTarget(unchosen.conflicts);
    const optional = byTarget(unchosen.skipped);
    const changed = [...this.#conflicts].filter(([target, old]) => !old.follows && !isSame(old, conflicts.get(target)));
    for (const [target] of changed) this.#choices.delete(target);
    const plan = this.#choices.size ? await ask(this.#route, { dry_run: true, ...this.#chosen() }) : unchosen;
    // A choice can put another place in conflict, which stays listed once it has a choice of its own.
    for (const [target, old] of this.#conflicts)
      if (old.follows && this.#choices.has(target)) conflicts.set(target, old);
    for (const [target, item] of byTarget(plan.conflicts))
      if (!conflicts.has(target)) conflicts.set(target, { ...item, follows: true });
    const turns = await this.#turns(plan.rewound);
    const titles = await titlesOf([...conflicts.values()]);

    this.#plan = plan;
    this.#rewound = turns;
    this.#conflicts = conflicts;
    const open = [...conflicts.keys()].filter((target) => !this.#choices.has(target));
    if (changed.length > 0) fill(this.#status, `${changed[0][0]} has changed again. This is the new preview.`);
    else if (open.length === 0) fill(this.#status);
    else if (!this.#status.textContent) fill(this.#status, "Nothing changes until you have settled each conflict.");
    this.#parts.turns.show(turns, () => group("Turns that leave the conversation", turns, turnLine));
    this.#parts.conflicts.show([...conflicts], () =>
      group("Conflicts", [...conflicts.values()], (item) => this.#conflict(item, titles)),
    );
    this.#parts.outcome.show([plan.reverted, plan.skipped, plan.irreversible], () => [
      group("Will change", plan.reverted, line),
      group("Will stay", [...byTarget(plan.skipped).values()], line),
      [...optional.values()].map((item) => this.#optional(item)),
      group("Cannot be reversed", plan.irreversible, line),
    ]);
  }

  async #turns(ids) {
    if (ids.length === 0 || isSame(ids, this.#plan?.rewound)) return this.#rewound;
    const pages = Math.ceil(ids.length / 200) + 1;
    const { items } = await gather("/runs", { thread: this.#thread, everyone: me.can.administer }, pages);
    return items.filter(({ id }) => ids.includes(id)).reverse();
  }

  #choose(target, way) {
    if (way) this.#choices.set(target, way);
    else this.#choices.delete(target);
    this.refresh().catch((error) => fill(this.#status, error.message));
  }

  #conflict(item, titles) {
    const { target } = item;
    const choice = (way, label) =>
      h(
        "label.choice",
        h("input", {
          type: "radio",
          name: `choice ${target}`,
          required: true,
          checked: this.#choices.get(target) === way,
          onchange: () => this.#choose(target, way),
        }),
        label,
      );
    return h(
      ".card.change",
      heading(item),
      h("p", author(item, titles)),
      h("p.muted", item.reason),
      item.diff
        ? [
            h("small", "− is there now, and stays if you leave it. + is what overwriting would put there."),
            diff(item.diff),
          ]
        : [side("There now", item.now), item.forceable && side("After overwriting", item.would_be)],
      h(
        "fieldset",
        { "aria-label": `What to do with ${target}` },
        choice("skip", "Leave it as it is"),
        item.forceable && choice("force", "Overwrite it. What is overwritten is kept."),
      ),
    );
  }

  #optional({ target }) {
    const onchange = (event) => this.#choose(target, event.target.checked && "force");
    const box = h("input", { type: "checkbox", checked: this.#choices.has(target), onchange });
    return h("label.choice", box, `Take ${target} back all the same`);
  }
}

const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

/** The first item of each target. It is the one that meets the place as it is now. */
function byTarget(items) {
  const found = new Map();
  for (const item of items) if (!found.has(item.target)) found.set(item.target, item);
  return found;
}

async function titlesOf(conflicts) {
  const ids = [...new Set(conflicts.map((item) => item.changed_by).filter(Boolean))];
  const runs = await Promise.all(ids.map((id) => get(path`/runs/${id}`)));
  return new Map(runs.map((run) => [run.id, run.title]));
}

function author({ author: who, changed_by: run, now, diff: lines }, titles) {
  const link = run && h("a", { href: path`#/runs/${run}`, target: "_blank" }, titles.get(run) || "a run");
  if (who) return [`Changed since by an agent working for ${who}`, link && [", in ", link], "."];
  if (link) return ["Changed since in ", link, "."];
  return (now || lines) && "No later run is known to have changed it. It may have been a person, or another program.";
}

const side = (label, text) => text && [h("small", label), h("pre", { tabindex: 0 }, h("code", visible(text)))];
const heading = ({ target, tool }) => h("div", h("strong", visible(target || tool)), " ", target && h("small", tool));
const line = (item) =>
  h(".change", heading(item), item.reason && h("p.muted", item.reason), item.diff && diff(item.diff));
const turnLine = (run) =>
  h("div", h("p.text", run.title || "A message with no text"), facts(run.agent, when(run.created_at)));
const group = (title, items, draw) => items.length > 0 && section(title, items.map(draw));

function announce(verb, report) {
  const targets = [...byTarget(report.reverted).keys()];
  const places = targets.length > 3 ? count(targets.length, "place") : targets.join(", ");
  const changes = targets.length > 0 ? `${verb === "redo" ? "Redone" : "Undone"}: ${places}.` : "No place was changed.";
  if (!report.partial)
    return toast(report.rewound.length > 0 ? `${count(report.rewound.length, "turn")} removed. ${changes}` : changes);
  const content = [notice("warn", `${changes} Ask again to go on.`), group("In the way", report.conflicts, line)];
  dialog(`The ${verb} stopped part of the way`, content, { wide: true });
}
