// Builds nodes. Nothing in the app turns a string into HTML, so text from anywhere stays text.

/** `h("a.quiet.small", {href, onclick}, ...children)`. The attributes are optional, and empty children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  if (classes.length) node.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  fill(node, children);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style")
      Object.assign(node.style, value); // the policy forbids the attribute
    else if (name === "value") node.value = value;
    else node.setAttribute(name, value === true ? "" : value);
  }
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const ICONS = {
  agents: "M5 9h14v11H5zM12 9V5M10 4h4M9 14v1M15 14v1M2 13v3M22 13v3",
  approvals: "M4 13l2.5-8h11l2.5 8v6H4zM4 13h5l1 2.5h4l1-2.5h5",
  attach: "M19 11l-7.5 7.5a4.5 4.5 0 0 1-6.4-6.4L13 4.3a3 3 0 0 1 4.3 4.3L9.6 16.2a1.4 1.4 0 0 1-2-2L14 8",
  chat: "M4 5h16v11h-9l-4 4v-4H4z",
  check: "M5 12.5l4.5 4.5L19 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  down: "M4 14h4V4H4zM8 14l4 7c2 0 2.5-1.5 2-4l-.5-2H20l-2-11H8",
  edit: "M4 20l1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  fork: "M7 4v16M17 4v4c0 4-10 3-10 8",
  memory: "M6 3h12v18l-6-4.5L6 21z",
  menu: "M4 7h16M4 12h16M4 17h16",
  out: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  plus: "M12 5v14M5 12h14",
  queue: "M4 6h16M4 12h11M4 18h6M17 15l3 3-3 3",
  redo: "M15 5l5 5-5 5M20 10H9a5 5 0 0 0 0 10h3",
  rewind: "M12 6l-8 6 8 6zM20 6l-8 6 8 6z",
  runs: "M3 12h4l3-7 4 14 3-7h4",
  schedules: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M12 7v5l3 2",
  send: "M12 19V5M6 11l6-6 6 6",
  skills: "M12 6C10 4.5 7 4 3 4.5v14c4-.5 7 0 9 1.5 2-1.5 5-2 9-1.5v-14c-4-.5-7 0-9 1.5zM12 6v14",
  spend: "M5 20v-8M12 20V4M19 20V9",
  stop: "M7 7h10v10H7z",
  theme: "M20 14A8 8 0 1 1 10 4a6.5 6.5 0 0 0 10 10z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  undo: "M9 5l-5 5 5 5M4 10h11a5 5 0 0 1 0 10h-3",
  up: "M4 10h4v10H4zM8 10l4-7c2 0 2.5 1.5 2 4l-.5 2H20l-2 11H8",
  users: "M9 4a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7M3 20c0-4 2.5-6 6-6s6 2 6 6M16 4.5a3.5 3.5 0 0 1 0 6M18 14.5c2 1 3 2.5 3 5.5",
  warning: "M12 4l9 16H3zM12 10v4M12 17v.1",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  return fill(svg, path);
}
