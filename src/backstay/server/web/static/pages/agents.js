// The agents. `#/agents/NAME` is one of them with its history, and `#/agents?new=1` a blank one.
import { all, get, me, orMissing, path, put, remove } from "../api.js";
import { code } from "../code.js";
import { h, icon } from "../dom.js";
import { count, when } from "../format.js";
import { liveView } from "../lists.js";
import { badge, button, dialog, empty, facts, fold, notice, page, row, section, toast } from "../ui.js";
import { markSaved, mayDiscard } from "../unsaved.js";
import { agentForm, budgetText, changes, MODES, settingsOf } from "./agent-editor.js";
import { schedulesOf } from "./schedules.js";

const chatLink = ({ name }) =>
  me.can.run &&
  h("a.button", { href: path`#/chat?agent=${name}`, "aria-label": `Chat with ${name}` }, icon("chat"), "Chat");
const link = ({ name }) => h("a", { href: path`#/agents/${name}` }, name);

export default async function agents(at) {
  if (at.id) return oneAgent(at);
  const catalog = me.can.administer && (await get("/catalog"));
  if (at.query.new) return newAgent(catalog);
  const load = () => Promise.all([all("/agents"), me.can.administer ? all("/agents", { removed: true }) : []]);
  const draw = ([found, deleted]) => [
    found.length
      ? h("ul.list", found.map(line))
      : empty("agents", "No agents yet", "An admin can make one here, out of the host's models and tools."),
    deleted.length > 0 &&
      fold(
        "Deleted agents",
        h(
          "ul.list",
          deleted.map((agent) => row(link(agent), h("p.muted", agent.description))),
        ),
      ),
  ];
  return page(
    "Agents",
    "Those that the host defines in code, and those made here.",
    catalog &&
      catalog.models.length > 0 &&
      h("a.button.primary", { href: "#/agents?new=1" }, icon("plus"), "New agent"),
    await liveView(["agents"], at.signal, load, draw),
  );
}

function line(agent) {
  return row(
    [link(agent), " ", badge("", agent.stored ? `Version ${agent.version}` : "In code")],
    [
      agent.description && h("p", agent.description),
      facts(
        agent.model,
        count(agent.tools.length, "tool"),
        agent.skills.length > 0 && count(agent.skills.length, "skill"),
        agent.memory && "has a memory",
      ),
    ],
    chatLink(agent),
  );
}

function newAgent(catalog) {
  if (!catalog) throw Object.assign(new Error("Only an admin can make agents."), { status: 403 });
  const open = ({ name }) => (location.hash = path`#/agents/${name}`);
  return page(
    "New agent",
    "Made of the models, tools and skills that the host offers.",
    [],
    catalog.models.length
      ? agentForm(null, catalog, open)
      : notice("warn", "This server offers no model for agents made here. Ask whoever runs it to add one."),
  );
}

async function oneAgent({ id, signal, reload }) {
  const route = path`/agents/${id}`;
  if (!me.can.administer) return viewer(await get(route));
  // The history comes first, as an agent with none is one that never existed.
  const history = await liveView(
    ["agents"],
    signal,
    () => all(`${route}/versions`),
    (steps) => historyList(steps, reload),
  );
  const [deleted, catalog] = await Promise.all([all("/agents", { removed: true }), get("/catalog")]);
  if (deleted.some(({ name }) => name === id))
    return page(id, "This agent was deleted. Restore a version to bring it back.", [], history);
  const agent = await get(route);
  if (!agent.stored) return viewer(agent);
  return page(
    id,
    `Version ${agent.version}. A run keeps the version that it started with.`,
    [chatLink(agent), button("Delete", () => confirmDelete(agent), "plain", "trash")],
    agentForm(agent, catalog, reload),
    history,
  );
}

function viewer(agent) {
  const chips = (names) => names.map((name) => h("code.chip", name));
  const named = (title, names) => names.length > 0 && section(title, h(".actions", chips(names)));
  const why = agent.stored
    ? "Only an admin can edit this agent."
    : "The host defines this agent in code, so it cannot be edited here.";
  return page(
    agent.name,
    agent.description,
    chatLink(agent),
    notice("plain", why),
    agent.instructions && section("Instructions", code(agent.instructions)),
    named("Model", agent.model ? [agent.model] : []),
    named("Tools", agent.tools),
    named("Skills", agent.skills),
    section("Approval", h("p", MODES[agent.approval])),
    section("Memory", h("p", agent.memory ? "It remembers across threads." : "It remembers nothing across threads.")),
    agent.budget && section("Budget of a run", h("p", budgetText(agent.budget))),
  );
}

function historyList(steps, onRestored) {
  if (!steps.length) return null;
  const current = steps[0].removed ? null : steps[0].agent;
  function entry({ agent, removed, by, at }, index) {
    const about = facts(by && `by ${by}`, at && when(at));
    if (removed) return row("Deleted", about);
    const before = steps[index + 1]?.agent;
    const restore = () => confirmRestore(agent, current, onRestored);
    return row(
      [`Version ${agent.version} `, index === 0 && badge("active", "Current")],
      [about, before && changes(before, agent)],
      index > 0 && button(["Restore", h("span.unseen", ` version ${agent.version}`)], restore, "quiet", "undo"),
    );
  }
  return section("History", h("ul.list.tall", steps.map(entry)));
}

async function confirmRestore(agent, current, onRestored) {
  if (!(await mayDiscard())) return;
  async function submit() {
    const saved = await put(path`/agents/${agent.name}`, { ...settingsOf(agent), replaces: current?.version ?? 0 });
    toast(`Restored version ${agent.version} as version ${saved.version}.`);
    onRestored();
  }
  const content = current ? changes(current, agent) : h("p", `${agent.name} can be started again.`);
  dialog(`Restore version ${agent.version}?`, content, { confirm: "Restore", submit, wide: true });
}

async function confirmDelete({ name }) {
  const content = [
    h("p", "Nobody can start it any more. Its threads and its history are kept."),
    await schedulesOf([name], "These schedules start it, and will pause:"),
  ];
  async function submit() {
    await orMissing(remove(path`/agents/${name}`));
    toast(`Deleted ${name}.`);
    markSaved(document.querySelector("main form")); // There is nothing left to save it to.
    location.hash = "#/agents";
  }
  dialog(`Delete ${name}?`, content, { confirm: "Delete", kind: "danger", submit });
}
