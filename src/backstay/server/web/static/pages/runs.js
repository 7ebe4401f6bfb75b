// The list of runs.
import { all, get, me, path } from "../api.js";
import { h } from "../dom.js";
import { count, tokens, usd, when, words } from "../format.js";
import { badge, empty, facts, filters, page, paged, row, WHOSE } from "../ui.js";

const STATUSES = ["queued", "running", "waiting", "completed", "stopped", "failed", "cancelled"];

export default async function runs({ query }) {
  const everyone = me.can.administer && !query.whose;
  const choices = {
    status: [["", "Any status"], ...STATUSES.map((each) => [each, words(each)])],
    agent: [["", "Any agent"], ...(await all("/agents")).map(({ name }) => name)],
    ...(me.can.administer && { whose: WHOSE }),
  };
  const line = (run) =>
    row(
      h("a", { href: path`#/runs/${run.id}` }, run.title || run.id),
      facts(
        run.agent,
        everyone && run.caller.id,
        when(run.created_at),
        count(tokens(run.usage), "token"),
        usd(run.usage.usd),
      ),
      badge(run.status),
    );
  const none = () =>
    query.status || query.agent
      ? empty("runs", "No run matches", "Try another status or agent.")
      : empty(
          "runs",
          "No runs yet",
          "Each message to an agent starts a run, which you can inspect and undo here.",
          h("a.button", { href: "#/chat" }, "Start a chat"),
        );
  const { status, agent } = query;
  const list = paged((cursor) => get("/runs", { status, agent, everyone, cursor }), line, none);
  return page("Runs", "Everything that agents were asked to do, newest first.", filters(query, choices), list);
}
