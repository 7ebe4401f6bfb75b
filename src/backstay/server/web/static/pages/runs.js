// The list of runs.
import { all, get, me, path } from "../api.js";
import { h } from "../dom.js";
import { startOfDay, when, words } from "../format.js";
import { filters, paged, WHOSE } from "../lists.js";
import { watch } from "../live.js";
import { runMarks, usageFacts } from "../marks.js";
import { badge, empty, facts, page, row } from "../ui.js";

const STATUSES = ["queued", "running", "waiting", "completed", "stopped", "failed", "cancelled"];
const PERIODS = [
  ["", "Any time"],
  ["1", "Today"],
  ["7", "Last 7 days"],
  ["30", "Last 30 days"],
];

export default async function runs({ query, signal, place }) {
  const agents = new Set([...(await all("/agents")).map(({ name }) => name), query.agent].filter(Boolean));
  const choices = {
    status: [["", "Any status"], ...STATUSES.map((each) => [each, words(each)])],
    agent: [["", "Any agent"], ...agents],
    period: PERIODS,
    ...(query.reason && {
      reason: [
        ["", "Any reason"],
        [query.reason, words(query.reason)],
      ],
    }),
    ...(me.can.administer && { whose: WHOSE }),
  };

  function load(cursor) {
    const { q, status, agent, reason, period, whose } = query;
    const isPeriod = period && PERIODS.some(([each]) => each === period);
    const since = isPeriod && startOfDay(1 - Number(period)).toISOString();
    return get("/runs", {
      q,
      status,
      agent,
      reason,
      since,
      everyone: me.can.administer && !whose,
      details: true,
      cursor,
    });
  }
  function none() {
    if (["q", "status", "agent", "reason", "period"].some((name) => query[name]))
      return empty("runs", "No run matches", "Try other words, or fewer filters.");
    return empty(
      "runs",
      "No runs yet",
      "Each message to an agent starts a run, which you can inspect and undo here.",
      me.can.run && h("a.button", { href: "#/chat" }, "Start a chat"),
    );
  }
  const list = paged(load, line, none, { place });
  await list.loaded;
  watch("runs", signal, list.reload);
  return page(
    "Runs",
    "Everything that agents were asked to do, newest first.",
    [],
    h(".stack", filters(query, choices, list.restart, { search: "Search runs" }), list),
  );
}

function line(run) {
  return row(
    h("a", { href: path`#/runs/${run.id}` }, run.title || "Untitled"),
    facts(run.agent, me.can.administer && run.caller.id, when(run.created_at), ...usageFacts(run.usage)),
    runMarks(run),
    badge(run.status),
  );
}
