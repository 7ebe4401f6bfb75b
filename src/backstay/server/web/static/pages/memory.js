// What agents remember about this caller: search it, add or edit a fact, forget an item.
import { all, get, me, orMissing, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { when } from "../format.js";
import { filters, paged } from "../lists.js";
import { watch } from "../live.js";
import {
  badge,
  button,
  dialog,
  empty,
  facts,
  field,
  FormError,
  iconButton,
  notice,
  page,
  row,
  select,
  toast,
} from "../ui.js";

export default async function memory({ query, signal, place }) {
  const agents = await all("/agents");
  const scopes = factScopes(agents);
  const load = (cursor) => get("/memory", { q: query.q, agent: query.agent, cursor });
  const none = () =>
    query.q || query.agent
      ? empty("memory", "Nothing matches", "Try other words, or another agent.")
      : empty("memory", "Nothing is remembered yet", "An agent that has a memory keeps facts and conversations here.");
  const list = paged(load, (item) => line(item, scopes), none, { place });
  await list.loaded;
  watch("memory", signal, list.reload);
  const owners = new Set([
    ...agents.filter((each) => each.memory).map(({ name }) => name),
    ...scopes.keys(),
    query.agent,
  ]);
  const choices = { agent: [["", "Any agent"], ...[...owners].filter(Boolean)] };
  return page(
    "Memory",
    "What your agents remember across threads.",
    me.can.run && scopes.size > 0 && button("Add a fact", () => addFact(scopes, query.agent), "primary", "plus"),
    scopes.size === 0 &&
      notice(
        "plain",
        "No agent here recalls facts, so none can be added. An admin can give an agent a memory under Agents.",
      ),
    h(".stack", filters(query, choices, list.restart, { search: "Search memory" }), list),
  );
}

/** The label of each place from which an agent recalls facts, by the `agent` of its scope. */
function factScopes(agents) {
  const sharing = agents.filter((each) => each.fact_scopes.includes("")).map(({ name }) => name);
  const scopes = agents.flatMap((each) => each.fact_scopes);
  return new Map(scopes.map((scope) => [scope, scope || `The shared memory of ${sharing.join(", ")}`]));
}

function line(item, scopes) {
  const gist = item.text.slice(0, 60);
  const mayEdit = item.kind === "fact" && scopes.has(item.scope.agent);
  return row(
    h("p.text.clamp", { title: item.text.slice(0, 2000) }, item.text),
    facts(
      item.scope.agent || "shared by your agents",
      item.speaker,
      when(item.at),
      item.run && h("a", { href: path`#/runs/${item.run}` }, "Its run"),
    ),
    badge(item.kind),
    me.can.run && [
      mayEdit && iconButton(`Edit: ${gist}`, "edit", () => editFact(item)),
      iconButton(`Forget: ${gist}`, "trash", () => confirmForget(item)),
    ],
  );
}

function factText(control) {
  if (!control.value.trim()) throw new FormError("The fact is empty. Write what the agent should know.", { control });
  return control.value;
}

function addFact(scopes, chosen) {
  const text = h("textarea", { rows: 3, required: true });
  const agent = select({ value: chosen }, [...scopes]);
  async function submit() {
    await post("/memory", { text: factText(text), agent: agent.value });
    toast("Added the fact.");
  }
  const content = [field("Fact", text), field("For", agent, "These are the agents that have a memory.")];
  dialog("Add a fact", content, { confirm: "Add", submit });
}

function editFact(item) {
  const text = h("textarea", { rows: 3, required: true, value: item.text });
  let replaces = item.id;
  async function submit() {
    try {
      await post("/memory", { text: factText(text), agent: item.scope.agent, replaces });
    } catch (error) {
      if (error.status !== 409) throw error;
      replaces = undefined;
      throw new FormError(`${error.message} Save again to add yours as a new fact.`);
    }
    toast("Saved the fact.");
  }
  dialog("Edit the fact", field("Fact", text), { confirm: "Save", submit });
}

function confirmForget(item) {
  const content = [
    h("p.text", item.text.slice(0, 500)),
    item.run && h("small", "It stays in the thread where it was said."),
  ];
  const submit = () => orMissing(remove(path`/memory/${item.id}`));
  dialog("Forget this?", content, { confirm: "Forget", kind: "danger", submit });
}
