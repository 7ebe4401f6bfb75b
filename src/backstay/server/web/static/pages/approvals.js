// The inbox: what waits for a person, oldest first. It keeps itself up to date.
import { gather } from "../api.js";
import { ApprovalList } from "../approval_list.js";
import { h } from "../dom.js";
import { watch } from "../live.js";
import { button, empty, notice, page } from "../ui.js";

export default async function approvals({ signal }) {
  const cards = new ApprovalList(signal, offerClearing);
  const none = empty(
    "approvals",
    "Nothing waits for you",
    "When an agent wants to do something that needs a person, it appears here.",
  );
  const more = notice("plain", "These are the oldest 200. More appear as you decide them.");
  const clear = button("Clear the decided ones", () => {
    clear.closest("[tabindex]").focus({ preventScroll: true });
    cards.clearDecided();
    offerClearing();
  });
  function offerClearing() {
    clear.hidden = cards.decidedCount === 0;
  }
  async function look() {
    const { items, next } = await gather("/approvals", {}, 1);
    await cards.show(items);
    none.hidden = items.length > 0;
    more.hidden = !next;
    offerClearing();
  }
  await look();
  watch("approvals", signal, look);
  watch("runs", signal, look); // A caller may have said more.
  // All that comes and goes is below the cards, where it cannot move them.
  const about = "What you approve is exactly the call that is shown.";
  return page("Approvals", about, [], cards.node, h(".actions", clear), none, more);
}
