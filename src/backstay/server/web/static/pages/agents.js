// The agents, and the editor of stored ones. `#/agents/NAME` is one of them, and `#/agents?new=1` a blank one.
import { all, get, me, path, put, remove } from "../api.js";
import { code } from "../code.js";
import { h, icon } from "../dom.js";
import { count } from "../format.js";
import { badge, button, dialog, empty, facts, field, form, notice, page, row, section, select, toast } from "../ui.js";

const MODES = [
  ["declared", "When a tool asks for it"],
  ["writes", "For every call but reads"],
  ["always", "For every call"],
  ["read-only", "Read only: refuse every write"],
];
const BUDGET = { usd: "Dollars", tokens: "Tokens", steps: "Model calls", tool_calls: "Tool calls", seconds: "Seconds" };
const chatLink = ({ name }) =>
  me.can.run &&
  h("a.button", { href: path`#/chat?agent=${name}`, "aria-label": `Chat with ${name}` }, icon("chat"), "Chat");

export default async function agents({ id, query, reload }) {
  if (id || query.new) {
    const [agent, catalog] = await Promise.all([id && get(path`/agents/${id}`), get("/catalog")]);
    return me.can.administer && (!agent || agent.stored) ? editor(agent || null, catalog, reload) : viewer(agent);
  }
  const line = (agent) =>
    row(
      [
        h("a", { href: path`#/agents/${agent.name}` }, agent.name),
        " ",
        badge("", agent.stored ? `Version ${agent.version}` : "In code"),
      ],
      [
        agent.description && h("p", agent.description),
        facts(
          agent.model,
          count(agent.tools.length, "tool"),
          agent.skills.length > 0 && count(agent.skills.length, "skill"),
        ),
      ],
      chatLink(agent),
    );
  const found = await all("/agents");
  return page(
    "Agents",
    "Those that the host defines in code, and those made here.",
    me.can.administer && h("a.button.primary", { href: "#/agents?new=1" }, icon("plus"), "New agent"),
    found.length
      ? h("ul.list", found.map(line))
      : empty("agents", "No agents yet", "An admin can make one here, out of the host's models and tools."),
  );
}

function viewer(agent) {
  if (!agent) throw Object.assign(new Error("Only an admin can make agents."), { status: 403 });
  const names = (title, list) =>
    list.length > 0 &&
    section(
      title,
      h(
        ".actions",
        list.map((name) => h("code.chip", name)),
      ),
    );
  const budget = Object.entries(agent.budget ?? {}).filter(([, value]) => value !== null);
  return page(
    agent.name,
    agent.description,
    chatLink(agent),
    notice(
      "plain",
      agent.stored
        ? "Only an admin can edit this agent."
        : "The host defines this agent in code, so it cannot be edited here.",
    ),
    agent.instructions && section("Instructions", code(agent.instructions)),
    names("Model", agent.model ? [agent.model] : []),
    names("Tools", agent.tools),
    names("Skills", agent.skills),
    section("Approval", h("p", Object.fromEntries(MODES)[agent.approval])),
    budget.length > 0 &&
      section("Budget of a run", h("p", budget.map(([name, value]) => `${BUDGET[name]}: ${value}`).join(", "))),
  );
}

function editor(agent, catalog, reload) {
  const checks = (legend, name, offered) => {
    const chosen = agent?.[name] ?? [];
    const gone = chosen
      .filter((each) => !offered.some((other) => other.name === each))
      .map((each) => ({ name: each, description: "No longer offered." }));
    const check = (each) =>
      h(
        "label.choice",
        h("input", { type: "checkbox", name, value: each.name, checked: chosen.includes(each.name) }),
        h(
          ".grow",
          h("code", each.name),
          " ",
          each.effect && each.effect !== "read" && badge("", "Writes"),
          h("small.about.clip", { title: each.description }, each.description),
        ),
      );
    const boxes = [...offered, ...gone].map(check);
    return h(
      "fieldset",
      h("legend", legend),
      boxes.length ? h(".columns.halves", boxes) : h("small", `There are no ${name} to choose from.`),
    );
  };
  const amount = ([name, label]) =>
    field(
      label,
      h("input", {
        type: "number",
        name,
        min: 0,
        step: name === "usd" || name === "seconds" ? "any" : 1,
        value: agent?.budget?.[name],
        placeholder: name === "steps" ? "50" : "No limit",
      }),
    );
  const content = [
    !catalog.models.length &&
      notice("warn", "The host offers no model for stored agents. It lists them in the runtime's Catalog."),
    h(
      ".card",
      !agent && field("Name", h("input", { name: "name", required: true, autocomplete: "off", "data-focus": true })),
      field("Description", h("input", { name: "description", value: agent?.description })),
      field("Instructions", h("textarea", { name: "instructions", rows: 7, value: agent?.instructions })),
      h(
        ".columns",
        field(
          "Model",
          select({ name: "model", required: true, value: agent?.model }, [
            ...new Set([...catalog.models, ...(agent ? [agent.model] : [])]),
          ]),
        ),
        field("Ask for approval", select({ name: "approval", value: agent?.approval }, MODES)),
      ),
    ),
    h(".card", checks("Tools", "tools", catalog.tools)),
    h(".card", checks("Skills", "skills", catalog.skills)),
    h(".card", h("fieldset", h("legend", "Budget of a run"), h(".columns.narrow", Object.entries(BUDGET).map(amount)))),
  ];

  async function save(data) {
    const name = agent?.name ?? data.get("name").trim();
    if (!agent && (await all("/agents")).some((each) => each.name === name))
      throw new Error(`There is an agent named ${name} already. Choose another name.`);
    const amounts = Object.keys(BUDGET)
      .filter((each) => data.get(each) !== "")
      .map((each) => [each, Number(data.get(each))]);
    const texts = ["description", "instructions", "model", "approval"].map((each) => [each, data.get(each)]);
    const budget = amounts.length ? Object.fromEntries(amounts) : null;
    const saved = await put(path`/agents/${name}`, {
      ...Object.fromEntries(texts),
      tools: data.getAll("tools"),
      skills: data.getAll("skills"),
      budget,
    });
    toast(`Saved version ${saved.version} of ${name}.`);
    if (agent) reload();
    else location.hash = path`#/agents/${name}`;
  }
  const drop = () =>
    dialog(`Delete ${agent.name}?`, h("p", "Nobody can start it any more. Its threads are kept."), {
      confirm: "Delete",
      kind: "danger",
      submit: async () => (await remove(path`/agents/${agent.name}`), (location.hash = "#/agents")),
    });
  return page(
    agent?.name ?? "New agent",
    agent
      ? `Version ${agent.version}. A run keeps the version that it started with.`
      : "Made of the models, tools and skills that the host offers.",
    agent && [chatLink(agent), button("Delete", drop, "plain", "trash")],
    form(content, h("button.primary", "Save"), save),
  );
}
