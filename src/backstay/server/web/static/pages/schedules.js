// Schedules: start an agent on a cron expression, or once.
import { all, get, me, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { exactly, when } from "../format.js";
import { badge, button, dialog, empty, facts, field, iconButton, page, paged, row, select } from "../ui.js";

const MISSED = [
  ["once", "Run once for them all"],
  ["skip", "Skip them"],
  ["all", "Run each of them"],
];

export default async function schedules() {
  function line(schedule) {
    const { id, prompt, cron, paused, next_at: next, last_run: last } = schedule;
    const route = path`/schedules/${id}`;
    const toggle = async () => (await post(`${route}/${paused ? "resume" : "pause"}`), list.reload());
    const drop = () =>
      dialog("Delete this schedule?", h("p", "It starts no more runs. Those that it has started are kept."), {
        confirm: "Delete",
        kind: "danger",
        submit: async () => (await remove(route), list.reload()),
      });
    return row(
      h("p.clamp", prompt),
      [
        facts(
          schedule.agent,
          cron ? [h("code", cron), ` in ${schedule.tz}`] : `once, ${exactly(schedule.at)}`,
          next && !paused && ["next ", when(next)],
          last && h("a", { href: path`#/runs/${last}` }, "Last run"),
        ),
        schedule.message && h("p.notice.warn", schedule.message),
      ],
      badge(paused ? "paused" : next ? "active" : "finished"),
      me.can.run && [
        (paused || next) && button(paused ? "Resume" : "Pause", toggle),
        iconButton(`Delete: ${prompt.slice(0, 60)}`, "trash", drop),
      ],
    );
  }
  const none = () =>
    empty(
      "schedules",
      "No schedules yet",
      "Have an agent start by itself: every morning, every hour, or once at a set time.",
    );
  const list = paged((cursor) => get("/schedules", { cursor }), line, none);
  const create = me.can.run && button("New schedule", () => add(list.reload), "primary", "plus");
  return page("Schedules", "Each run acts for the person who made its schedule.", create, list);
}

async function add(onAdded) {
  const agents = (await all("/agents")).map(({ name }) => name);
  const here = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const repeating = h(
    "fieldset.columns",
    field(
      "Cron expression",
      h("input.mono", { name: "cron", required: true, value: "0 9 * * 1-5" }),
      "Minute, hour, day, month, weekday.",
    ),
    field(
      "Time zone",
      select({ name: "tz", value: here }, [...new Set([here, "UTC", ...Intl.supportedValuesOf("timeZone")])]),
    ),
  );
  const once = h(
    "fieldset",
    { hidden: true, disabled: true },
    field("Time", h("input", { type: "datetime-local", name: "at", required: true }), `In ${here}.`),
  );
  const swap = () => [repeating, once].forEach((each) => (each.hidden = each.disabled = !each.disabled));
  const content = [
    field("Agent", select({ name: "agent", required: true }, agents)),
    field("Prompt", h("textarea", { name: "prompt", rows: 3, required: true })),
    field("When", select({ onchange: swap }, ["Repeatedly", "Once"])),
    repeating,
    once,
    field(
      "If ticks are missed",
      select({ name: "missed" }, MISSED),
      "They are missed while no server or worker is running.",
    ),
  ];
  async function submit(data) {
    const { at, ...rest } = Object.fromEntries(data);
    await post("/schedules", { ...rest, at: at && new Date(at).toISOString() });
    onAdded();
  }
  dialog("New schedule", content, { confirm: "Create", submit });
}
