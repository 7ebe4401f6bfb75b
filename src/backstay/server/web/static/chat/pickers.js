// The agent, model and skill of the next message. A thread keeps its own, and one that is gone is never replaced unasked.
import { fill, h } from "../dom.js";
import { keep, recall } from "./drafts.js";

export class Pickers {
  node = h(".pickers");
  /** Says what must be picked again. */
  warning = h("p.notice.warn", { role: "status" });
  #agents;
  #models;
  #selects = { agent: picker("Agent"), keeper: picker("Answered by"), model: picker("Model"), skill: picker("Skill") };
  #handoff = null;

  /** `choices` are the thread's. Without an agent in them, those of the person's last new chat are used. */
  constructor(agents, models, choices) {
    this.#agents = agents;
    this.#models = models;
    const { agent, model, skill } = choices.agent ? choices : this.#lastUsed();
    fill(this.node, Object.values(this.#selects));
    offer(
      this.#selects.agent,
      agents.map(({ name }) => name),
      agent,
    );
    offer(this.#selects.model, models, model, "Default model");
    this.#offerSkills(skill);
    this.#selects.agent.addEventListener("change", () => this.#offerSkills(null));
    this.node.addEventListener("change", () => {
      if (!choices.agent) keep("picked", { agent: this.#selects.agent.value, model: this.#selects.model.value });
      this.#draw();
    });
    this.#draw();
  }

  get agent() {
    return this.#agents.find(({ name }) => name === this.#selects.agent.value);
  }

  /** The fields of a new run. */
  get picked() {
    if (this.warning.textContent) throw new Error("The message was not sent. Pick again first.");
    const { agent, keeper, model, skill } = this.#selects;
    const restart = !keeper.hidden && keeper.value === agent.value;
    const used = (select) => (!select.hidden && select.value) || undefined;
    return { agent: agent.value, model: used(model), skill: used(skill), restart };
  }

  /** A handoff has left the thread of the agent `entry` with `keeper`, unless they are the same. */
  setKeeper(entry, keeper) {
    const handoff = entry && keeper && entry !== keeper ? { entry, keeper } : null;
    if (JSON.stringify(handoff) === JSON.stringify(this.#handoff)) return;
    this.#handoff = handoff;
    fill(
      this.#selects.keeper,
      handoff && [
        h("option", { value: keeper }, `Now with ${keeper}`),
        h("option", { value: entry }, `Back to ${entry}`),
      ],
    );
    if (handoff) this.#selects.skill.value = ""; // A skill would take the thread back to its first agent.
    this.#draw();
  }

  #lastUsed() {
    const last = recall("picked");
    const agent = this.#agents.find(({ name }) => name === last?.agent) ?? this.#agents[0];
    return { agent: agent?.name, model: this.#models.find((name) => name === last?.model) };
  }

  #offerSkills(skill) {
    offer(this.#selects.skill, this.agent?.skills ?? [], skill, "No skill");
  }

  #draw() {
    const { agent, keeper, model, skill } = this.#selects;
    keeper.hidden = this.#handoff?.entry !== agent.value;
    for (const each of [model, skill]) each.hidden = each.options.length === 1 || Boolean(this.agent?.is_workflow);
    const gone = [agent, model, skill].find((each) => !each.hidden && each.selectedOptions[0]?.disabled);
    const kind = gone?.ariaLabel.toLowerCase();
    fill(this.warning, gone && `The ${kind} ${gone.value} is no longer available. To go on, pick another.`);
  }
}

const picker = (label) => h("select", { "aria-label": label, title: label });

/** A `value` that is not among the `names` is shown, and cannot be picked again. `none` labels the empty choice. */
function offer(select, names, value, none) {
  fill(
    select,
    none && h("option", { value: "" }, none),
    value && !names.includes(value) && h("option", { value, disabled: true }, `${value} (unavailable)`),
    names.map((name) => h("option", { value: name }, name)),
  );
  select.value = value ?? "";
}
