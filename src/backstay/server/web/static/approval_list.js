// A list of approval cards in which a press never lands on another card than the one that it was aimed at.
// A card that is decided, by anyone, stays where it is. One that has moved or changed takes no press for a moment.
import { get, path } from "./api.js";
import { ApprovalCard } from "./approval.js";
import { h } from "./dom.js";

const HOLD_MS = 800;
const places = new WeakMap();
const timers = new WeakMap();

function holdMovedCards() {
  for (const controls of document.querySelectorAll(".approval:not(.decided) .decision")) {
    const { top } = controls.getBoundingClientRect();
    if (Math.abs(top - (places.get(controls) ?? top)) > 4) hold(controls);
    places.set(controls, top);
  }
}

function hold(controls) {
  const setHeld = (isHeld) => controls.querySelectorAll("button").forEach((each) => (each.ariaDisabled = isHeld));
  setHeld("true");
  clearTimeout(timers.get(controls));
  timers.set(
    controls,
    setTimeout(() => setHeld(null), HOLD_MS),
  );
}

/** Holds the cards on show whenever a change in the size of `node` moves them. */
export function holdWhenResized(node, signal) {
  const observer = new ResizeObserver(holdMovedCards);
  observer.observe(node);
  signal.addEventListener("abort", () => observer.disconnect());
}

function refuseWhileHeld(event) {
  if (!event.target.closest("button[aria-disabled]")) return;
  event.preventDefault();
  event.stopPropagation();
}

export class ApprovalList {
  node = h(".stack");
  #cards = new Map();
  #onDecided;
  #showing = Promise.resolve();

  constructor(signal, onDecided = () => {}) {
    this.#onDecided = onDecided;
    this.node.addEventListener("click", refuseWhileHeld, { capture: true });
    holdWhenResized(this.node, signal);
  }

  get decidedCount() {
    return [...this.#cards.values()].filter((card) => !card.isPending).length;
  }

  /** `pending` comes from `/approvals`, or is a run's `approvals`, which say less. */
  show(pending) {
    this.#showing = this.#showing.then(() => this.#show(pending));
    return this.#showing;
  }

  clearDecided() {
    for (const [id, card] of this.#cards) {
      if (card.isPending) continue;
      card.node.remove();
      this.#cards.delete(id);
    }
  }

  async #show(pending) {
    const ids = new Set(pending.map(({ id }) => id));
    const gone = [...this.#cards].filter(([id, card]) => card.isPending && !ids.has(id));
    const now = await Promise.all([
      ...gone.map(([id]) => fetched(id)),
      ...pending.map((each) => ("may_approve" in each ? each : fetched(each.id))),
    ]);
    for (const approval of now.filter(Boolean)) {
      if (this.#cards.has(approval.id)) this.#cards.get(approval.id).update(approval);
      else if (approval.status === "pending") this.#add(approval);
    }
  }

  #add(approval) {
    const card = new ApprovalCard(approval, this.#onDecided);
    this.#cards.set(approval.id, card);
    this.node.append(card.node);
  }
}

/** After any failure but a missing approval, the card is left as it is until the next look. */
const fetched = (id) =>
  get(path`/approvals/${id}`).catch((error) => error.status === 404 && { id, status: "withdrawn" });
