// The inbox: what waits for a person, oldest first. It keeps itself up to date.
import { gather } from "../api.js";
import { approvalCards } from "../approval.js";
import { words } from "../format.js";
import { watch } from "../live.js";
import { empty, notice, page, toast } from "../ui.js";

export default async function approvals({ signal }) {
  const cards = approvalCards((decided) => toast(`${words(decided.status)}: ${decided.tool}`));
  const none = empty(
    "approvals",
    "Nothing waits for you",
    "When an agent wants to do something that needs a person, it appears here.",
  );
  const more = notice("plain", "These are the oldest 200. More appear as you decide them.");
  async function look() {
    const { items, next } = await gather("/approvals", {}, 1);
    [none.hidden, more.hidden] = [items.length > 0, !next];
    await cards.show(items);
  }
  await look();
  watch("approvals", signal, look);
  return page("Approvals", "What you approve is exactly the call that is shown.", [], none, cards, more);
}
