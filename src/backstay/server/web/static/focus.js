// Keeps the keyboard's place. When the focused control is redrawn or removed, a browser drops the focus to the top of
// the document. It goes instead to the control's successor, or to what surrounded it.

const CONTROLS = "a[href], button, input, select, textarea, summary";
const ITEMS = "li, .card";
let last = null;

const controlsIn = (node) => [...node.querySelectorAll(CONTROLS)];

/** What tells a control from the others. It includes its item, so that one item's button never passes for another's. */
function signature(control) {
  const item = control.closest(ITEMS);
  const name = control.ariaLabel ?? control.labels?.[0]?.textContent ?? control.textContent;
  const place = item?.dataset.key ? [item.dataset.key, controlsIn(item).indexOf(control)] : [item?.textContent, name];
  return JSON.stringify([control.tagName, control.getAttribute("href"), place]);
}

/** Notes where the focus is. */
export function focusMark(control = document.activeElement) {
  const ancestors = [];
  for (let node = control.parentElement; node && node !== document.body; node = node.parentElement)
    ancestors.push(node);
  return { control, ancestors, signature: control.matches(CONTROLS) ? signature(control) : null };
}

/** Puts the focus back at a mark, or as near to it as the page now allows. */
export function returnFocus(mark) {
  const around = mark.ancestors.find((node) => node.isConnected && node.checkVisibility());
  const area = around ?? document.querySelector("main");
  const successor = area && controlsIn(area).find((each) => signature(each) === mark.signature);
  for (const candidate of [mark.control, successor, area]) {
    if (!candidate?.isConnected || candidate === document.body) continue;
    if (candidate === area && !area.hasAttribute("tabindex")) area.tabIndex = -1;
    candidate.focus({ preventScroll: true });
    if (document.activeElement === candidate) return;
  }
}

document.addEventListener("focusin", ({ target }) => (last = focusMark(target)));
// A click beside every control moves the focus away on purpose.
document.addEventListener("pointerdown", ({ target }) => {
  if (!last?.control.contains(target)) last = null;
});
new MutationObserver(() => {
  if (last && document.activeElement === document.body) returnFocus(last);
}).observe(document.body, { childList: true, subtree: true });
