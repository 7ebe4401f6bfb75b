// The health of the queue, for an admin: what waits, for whom and since when, and how runs have ended.
import { get, me } from "../api.js";
import { h } from "../dom.js";
import { count, number, when, words } from "../format.js";
import { liveView } from "../lists.js";
import { notice, page, section, stats, table } from "../ui.js";

const STUCK_SECONDS = 60;
const AGENT_LABELS = { "(stored)": "Agents made here", "(any)": "Any agent" };
const agentLabel = (name) => (Object.hasOwn(AGENT_LABELS, name) ? AGENT_LABELS[name] : name);

export default async function queue({ signal }) {
  if (!me.can.administer) throw Object.assign(new Error("Only an admin can see the queue."), { status: 403 });
  const view = await liveView(["queue"], signal, () => get("/status"), draw);
  return page("Queue", "What is waiting, and whether workers keep up with it.", [], view);
}

function draw(health) {
  const began = (seconds) => when(new Date(new Date(health.at) - 1000 * seconds).toISOString());
  const stuck = health.queues
    .filter((each) => each.oldest_seconds > STUCK_SECONDS)
    .map((each) => agentLabel(each.agent));
  const waits = [
    ...health.queues.map((each) => [`A worker for: ${agentLabel(each.agent)}`, each.depth, each.oldest_seconds]),
    [h("a", { href: "#/approvals" }, "A person's decision"), health.approvals, health.oldest_approval_seconds],
    ["A result from outside", health.results, health.oldest_result_seconds],
  ].filter(([, amount]) => amount > 0);
  const waitRow = ([what, amount, seconds]) => [what, number(amount), began(seconds)];
  const outcomeRow = (each) => [
    agentLabel(each.agent),
    [words(each.status), each.reason && h("small.about", words(each.reason))],
    runsLink(number(each.count), each),
  ];
  const interruptionRow = (each) => [agentLabel(each.agent), h("code", each.tool), number(each.count)];
  return [
    stuck.length > 0 &&
      notice("warn", `Runs have been ready for over a minute, and no worker has taken them: ${stuck.join(", ")}.`),
    health.held > 0 &&
      notice("warn", `On hold until someone resumes them, or their code is deployed: ${count(health.held, "run")}.`),
    stats({
      Queued: runsLink(number(health.runs.queued), { status: "queued" }),
      Running: runsLink(number(health.runs.running), { status: "running" }),
      Waiting: runsLink(number(health.runs.waiting), { status: "waiting" }),
      "Busy workers": number(health.busy_workers),
    }),
    section(
      "Waiting now",
      waits.length ? table(["For", "Count", "Oldest began"], waits.map(waitRow)) : h("p.muted", "Nothing waits."),
    ),
    health.outcomes.length > 0 &&
      section("How runs have ended", table(["Agent", "Status", "Runs"], health.outcomes.map(outcomeRow))),
    health.interrupted.length > 0 &&
      section("Calls that were cut off", table(["Agent", "Tool", "Calls"], health.interrupted.map(interruptionRow))),
  ];
}

function runsLink(text, { status, agent = "", reason = "" }) {
  const given = Object.entries({ status, reason, agent: Object.hasOwn(AGENT_LABELS, agent) ? "" : agent });
  const query = new URLSearchParams(given.filter(([, value]) => value));
  return h("a", { href: `#/runs?${query}`, "aria-label": `${text} ${status}` }, text);
}
