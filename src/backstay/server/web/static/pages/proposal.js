// The review of one proposed change to a skill: why, the diff, and how the two versions did.
import { all, get, path, post } from "../api.js";
import { code, diff } from "../code.js";
import { h } from "../dom.js";
import { count, number, usd, when, words } from "../format.js";
import { liveView } from "../lists.js";
import { badge, button, dialog, facts, field, fold, notice, page, section, stats, toast } from "../ui.js";

export const TRIGGERS = {
  new: "From repeated successes",
  repair: "From a failure",
  correction: "From a correction",
  better: "From a better run",
};

export default function proposal({ id, signal }) {
  const route = path`/proposals/${id}`;
  return liveView(
    ["proposals"],
    signal,
    () => get(route),
    (found) => review(found, route),
  );
}

function review(found, route) {
  const { skill, status, verdict, results, confidence } = found;
  async function decide(verb, body) {
    const decided = await post(`${route}/${verb}`, body);
    const others = await all("/proposals", { status: "waiting" });
    toast(
      `${words(decided.status)}. ${others.length ? `${count(others.length, "proposal")} left to review.` : "Nothing is left to review."}`,
    );
  }
  const reject = () =>
    dialog(
      "Reject this change?",
      field(
        "Reason",
        h("textarea", { name: "reason", rows: 3 }),
        "Optional. The proposer reads it before it suggests another.",
      ),
      {
        confirm: "Reject",
        kind: "danger",
        submit: (data) => decide("reject", { reason: data.get("reason") }),
      },
    );
  const evidence = (each) =>
    fold(
      h("span", each.summary),
      each.detail && code(each.detail),
      facts(...each.runs.map((run, index) => h("a", { href: path`#/runs/${run}` }, `Run ${index + 1}`))),
    );
  return page(
    `A change to ${skill || "the skills"}`,
    facts(
      badge(status),
      TRIGGERS[found.trigger],
      when(found.created_at),
      found.decided_by && `decided by ${found.decided_by}`,
      status === "accepted" && h("a", { href: path`#/skills/${skill}` }, "Open the skill"),
    ),
    status === "waiting" && [button("Reject", reject), button("Accept", () => decide("accept"), "primary", "check")],
    status === "waiting" && found.concerns.length > 0
      ? notice("warn", found.concerns.join(" "))
      : found.reason !== results?.summary && notice("plain", found.reason),
    found.diff && section("The change", diff(found.diff)),
    results && section("Results", h("p", verdict && badge(verdict), " ", results.summary), compared(results)),
    section(
      "Why",
      h(
        ".card",
        h("p.text", found.diagnosis),
        confidence !== null && h("small", `The proposer's confidence: ${Math.round(confidence * 100)}%`),
        found.evidence.map(evidence),
      ),
    ),
  );
}

function compared({ wins, losses, ties, inconclusive, usd: cost, pairs }) {
  const mark = (passed) =>
    h("td", passed === null ? badge("", "Inconclusive") : passed ? badge("done", "Passed") : badge("failed"));
  const head = h(
    "tr",
    ["Case", "Old", "New", ""].map((title) => h(title ? "th" : "td", title)),
  );
  const rows = pairs.map((pair) =>
    h("tr", h("td", pair.case), mark(pair.old), mark(pair.new), h("td.muted", pair.note)),
  );
  return [
    stats({
      "Only new passed": number(wins),
      "Only old passed": number(losses),
      Ties: number(ties),
      Inconclusive: number(inconclusive),
      Cost: usd(cost),
    }),
    pairs.length > 0 &&
      fold(count(pairs.length, "pair"), h(".scrolls", { tabindex: 0 }, h("table", h("thead", head), h("tbody", rows)))),
  ];
}
