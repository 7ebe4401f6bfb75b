// What agents remember about this caller: search it, add a fact, forget an item.
import { all, get, me, path, post, remove } from "../api.js";
import { h } from "../dom.js";
import { when } from "../format.js";
import {
  badge,
  button,
  dialog,
  empty,
  facts,
  field,
  filters,
  iconButton,
  page,
  paged,
  row,
  searchBox,
  select,
} from "../ui.js";

export default async function memory({ query }) {
  const agents = (await all("/agents")).map(({ name }) => name);
  let q = "";
  const forget = (item) =>
    dialog(
      "Forget this?",
      [h("p.text", item.text.slice(0, 500)), h("small", "It stays in the thread where it was said.")],
      {
        confirm: "Forget",
        kind: "danger",
        submit: async () => (await remove(path`/memory/${item.id}`), list.reload()),
      },
    );
  const line = (item) =>
    row(
      h("p.text.clamp", { title: item.text.slice(0, 2000) }, item.text),
      facts(
        item.scope.agent || "shared by your agents",
        item.speaker,
        when(item.at),
        item.run && h("a", { href: path`#/runs/${item.run}` }, "Its run"),
      ),
      badge(item.kind),
      me.can.run && iconButton(`Forget: ${item.text.slice(0, 60)}`, "trash", () => forget(item)),
    );
  const none = () =>
    q
      ? empty("memory", "Nothing matches", "Try other words.")
      : empty("memory", "Nothing is remembered yet", "An agent that has a memory keeps facts and conversations here.");
  const list = paged((cursor) => get("/memory", { q, agent: query.agent, cursor }), line, none);

  function add() {
    const text = h("textarea", { rows: 3, required: true });
    const agent = select({ value: query.agent }, [...agents, ["", "Agents that share one memory"]]);
    dialog("Add a fact", [field("Fact", text), field("For", agent, "Only an agent that has a memory recalls it.")], {
      confirm: "Add",
      submit: async () => (await post("/memory", { text: text.value, agent: agent.value || undefined }), list.reload()),
    });
  }
  const search = searchBox("Search memory", (text) => ((q = text), list.reload()));
  search.classList.add("grow");
  return page(
    "Memory",
    "What your agents remember across threads.",
    me.can.run && button("Add a fact", add, "primary", "plus"),
    h(".stack", h(".actions", search, filters(query, { agent: [["", "Any agent"], ...agents] })), list),
  );
}
