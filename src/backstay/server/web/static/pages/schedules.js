// Schedules: start an agent on a cron expression, or once.
import { all, get, me, orMissing, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { exactly, TIME_ZONE, when } from "../format.js";
import { paged } from "../lists.js";
import { watch } from "../live.js";
import { badge, button, dialog, empty, facts, field, FormError, iconButton, page, row, select, toast } from "../ui.js";

const MISSED = [
  ["once", "Run once for them all"],
  ["skip", "Skip them"],
  ["all", "Run each of them"],
];
const isMine = (schedule) => schedule.caller.id === me.id;
const ownerOf = (schedule) => (isMine(schedule) ? "you" : schedule.caller.id || "the host");
const timing = ({ cron, tz, at }) => (cron ? [h("code", cron), ` in ${tz}`] : `once, ${exactly(at)}`);

export default async function schedules({ signal, place }) {
  const none = () =>
    empty(
      "schedules",
      "No schedules yet",
      "Have an agent start by itself: every morning, every hour, or once at a set time.",
    );
  const list = paged((cursor) => get("/schedules", { cursor }), line, none, { place });
  const [agents] = await Promise.all([all("/agents"), list.loaded]);
  watch("schedules", signal, list.reload);
  const create = me.can.run && agents.length > 0 && button("New schedule", () => edit(null), "primary", "plus");
  return page("Schedules", "Each run acts for the person who owns its schedule.", create, list);
}

/** The schedules that will still start one of these agents, under a sentence that introduces them. */
export async function schedulesOf(agents, introduction) {
  const isDue = (each) => each.next_at || each.paused;
  const found = (await all("/schedules")).filter((each) => agents.includes(each.agent) && isDue(each));
  const item = (each) =>
    h("li", h("p.clamp", each.prompt), facts(each.agent, `owned by ${ownerOf(each)}`, timing(each)));
  return found.length ? [h("p", introduction), h("ul.changes", found.map(item))] : h("p", "No schedule is affected.");
}

function line(schedule) {
  const { id, prompt, paused, next_at: next, last_run: last } = schedule;
  const gist = prompt.slice(0, 60);
  const toggle = () => post(path`/schedules/${id}/${paused ? "resume" : "pause"}`);
  return row(
    h("p.clamp", prompt),
    [
      facts(
        schedule.agent,
        `owned by ${ownerOf(schedule)}`,
        timing(schedule),
        next && ["next ", when(next)],
        last && h("a", { href: path`#/runs/${last}` }, "Last run"),
      ),
      schedule.message && h("p.notice.warn", schedule.message),
    ],
    badge(paused ? "paused" : next ? "active" : "finished"),
    me.can.run && [
      (paused || next) && button(paused ? "Resume" : "Pause", toggle),
      isMine(schedule) && iconButton(`Edit: ${gist}`, "edit", () => edit(schedule)),
      iconButton(`Delete: ${gist}`, "trash", () => confirmDelete(schedule)),
    ],
  );
}

function confirmDelete(schedule) {
  const content = [
    h("p.text.clamp", schedule.prompt),
    facts(schedule.agent, `owned by ${ownerOf(schedule)}`, timing(schedule)),
    h("p", "It starts no more runs. Those that it has started are kept."),
  ];
  const submit = () => orMissing(remove(path`/schedules/${schedule.id}`));
  dialog("Delete this schedule?", content, { confirm: "Delete", kind: "danger", submit });
}

async function edit(schedule) {
  const agents = (await all("/agents")).map(({ name }) => name);
  const prompt = h("textarea", { name: "prompt", rows: 3, required: true, value: schedule?.prompt });
  // With a blank choice, a schedule whose agent is gone is never given to another one unnoticed.
  const choices = !schedule || agents.includes(schedule.agent) ? agents : [["", "Choose an agent"], ...agents];
  const content = [
    field("Agent", select({ name: "agent", required: true, value: schedule?.agent }, choices)),
    field("Prompt", prompt),
    timingFields(schedule),
    field(
      "If runs are missed",
      select({ name: "missed", value: schedule?.missed }, MISSED),
      "They are missed while no server or worker is running.",
    ),
  ];
  let base = schedule;

  async function submit(data) {
    if (!prompt.value.trim())
      throw new FormError("The prompt is empty. Write what the agent should do.", { control: prompt });
    const kept = base && { id: base.id, thread: base.thread, replaces: base.digest };
    try {
      await post("/schedules", { ...Object.fromEntries(data), prompt: prompt.value, ...kept });
    } catch (error) {
      throw base && error.status === 409 ? await showNewest() : error;
    }
    toast("Saved the schedule.");
  }

  /** Returns the error that shows what the schedule has become. Having seen that, the person may save over it. */
  async function showNewest() {
    base = await orMissing(get(path`/schedules/${schedule.id}`));
    if (!base) return new FormError("This schedule was deleted while you were editing. Save again to make it anew.");
    const message =
      "This schedule was changed while you were editing, so yours was not saved. Saving again replaces this:";
    const missed = `missed runs: ${Object.fromEntries(MISSED)[base.missed].toLowerCase()}`;
    return new FormError(message, { details: [h("p.text", base.prompt), facts(base.agent, timing(base), missed)] });
  }
  dialog(schedule ? "Edit the schedule" : "New schedule", content, { confirm: schedule ? "Save" : "Create", submit });
}

function timingFields(schedule) {
  const tz = schedule?.tz ?? TIME_ZONE;
  const zones = new Set([tz, TIME_ZONE, "UTC", ...Intl.supportedValuesOf("timeZone")]);
  const cron = h("input.mono", { name: "cron", required: true, value: schedule?.cron ?? "0 9 * * 1-5" });
  // The API gives the time as it is in the schedule's zone, and reads it back in the zone that is chosen here.
  const at = h("input", {
    type: "datetime-local",
    name: "at",
    required: true,
    max: "9000-01-01T00:00",
    value: schedule?.at?.slice(0, 16),
  });
  const fields = {
    Repeatedly: field("Cron expression", cron, "Minute, hour, day, month, weekday."),
    Once: field("Time", at),
  };
  const kind = select({ value: schedule?.at ? "Once" : "Repeatedly", onchange: showChosen }, Object.keys(fields));
  function showChosen() {
    for (const [name, node] of Object.entries(fields))
      node.hidden = node.querySelector("input").disabled = name !== kind.value;
  }
  showChosen();
  return [
    field("When", kind),
    h(".columns", Object.values(fields), field("Time zone", select({ name: "tz", value: tz }, [...zones]))),
  ];
}
