// A part of a page that is drawn again while a person uses it.
import { fill, h } from "./dom.js";

/** A node whose `show(state, draw)` draws only when the state has changed, so that a press is not cut short. */
export function part(selector = "div") {
  const node = h(selector);
  let drawn;
  node.show = (state, draw) => {
    const key = JSON.stringify(state) ?? "";
    if (key !== drawn) fill(node, draw(state));
    drawn = key;
    return node;
  };
  return node;
}
