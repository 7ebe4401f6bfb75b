// What surrounds every page: the navigation, the threads and the account.
import { get, me, news, patch, path, remove, tell } from "./api.js";
import { h, icon } from "./dom.js";
import { words } from "./format.js";
import { paged, searchBox } from "./lists.js";
import { watch } from "./live.js";
import { dialog, field, iconButton } from "./ui.js";
import { mayDiscard } from "./unsaved.js";

const PLACES = ["approvals", "runs", "spend", "memory", "skills", "agents", "schedules"];

export function shell(main) {
  let q = "";
  const places = [...PLACES, me.can.administer && "queue", me.can.manage_users && "users"].filter(Boolean);
  const pending = h("span.badge.warn");
  const threads = paged(
    (cursor) => get("/threads", { q, cursor }),
    threadLine,
    () => h("p.hint", q ? "No thread matches." : "Your conversations will be listed here."),
    { list: h("ul.threads") },
  );
  const link = (href, symbol, ...label) => marked(h("a.place", { href }, icon(symbol), label));
  const side = h(
    "aside",
    h(".brand", h("img", { src: "static/icon.svg", alt: "", width: 24, height: 24 }), "Backstay"),
    h(
      "nav",
      { "aria-label": "Pages" },
      link("#/chat", "plus", "New chat"),
      places.map((name) => link(`#/${name}`, name, h("span.grow", words(name)), name === "approvals" && pending)),
    ),
    searchBox("Search threads", (text) => ((q = text), threads.restart())),
    h("nav.history", { "aria-label": "Threads" }, threads),
    h(
      "footer",
      h(".grow", h(".clip", me.id), h("small.clip", [me.tenant, ...me.roles].filter(Boolean).join(" · "))),
      iconButton("Switch between light and dark", "theme", switchTheme),
      me.session && iconButton("Sign out", "out", signOut),
    ),
  );

  const menu = iconButton("Menu", "menu", () => setOpen(menu.ariaExpanded !== "true"));
  const offline = h(
    ".notice.warn.offline",
    { role: "status", hidden: true },
    "The server cannot be reached. Trying again…",
  );
  const node = h(
    ".shell",
    { onkeydown: closeOnEscape },
    h("button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    h(".topbar", menu, h("strong", "Backstay")),
    side,
    h(".scrim", { onclick: () => setOpen(false) }),
    h(".content", offline, main),
  );
  const setOpen = (open) => (menu.ariaExpanded = String(node.classList.toggle("open", open)));
  setOpen(false);

  function closeOnEscape({ key }) {
    if (key !== "Escape" || menu.ariaExpanded !== "true") return;
    setOpen(false);
    menu.focus();
  }
  async function countPending() {
    const found = await get("/approvals", { limit: 20 });
    pending.textContent = found.next ? "20+" : found.items.length || "";
  }
  const { signal: forever } = new AbortController();
  watch("approvals", forever, countPending);
  watch("threads", forever, threads.reload);
  news.addEventListener("link", ({ detail: up }) => (offline.hidden = up));
  side.addEventListener("click", ({ target }) => {
    if (!target.closest("a") || menu.ariaExpanded !== "true") return;
    setOpen(false);
    main.focus(); // The link is now hidden, and may lead to the page that is already on show.
  });
  news.addEventListener("address", () => side.querySelectorAll("a").forEach(marked));
  return node;
}

async function signOut() {
  if (!(await mayDiscard())) return;
  await remove("/session");
  sessionStorage.clear(); // It holds unsent messages.
  document.body.replaceChildren(); // so that the browser does not ask again
  location.reload();
}

function marked(link) {
  const here = (location.hash.split("?")[0] || "#/chat").replace("#/proposals", "#/skills");
  link.ariaCurrent = here === link.hash || (link.hash !== "#/chat" && here.startsWith(`${link.hash}/`)) ? "page" : null;
  return link;
}

function threadLine({ id, title }) {
  const name = title || "Untitled";
  const link = marked(h("a.clip", { href: path`#/chat/${id}`, title: name }, name));
  const rename = () =>
    dialog(
      "Rename thread",
      field("Title", h("input", { name: "title", value: title, required: true, maxlength: 200 })),
      {
        confirm: "Rename",
        async submit(data) {
          const renamed = await patch(path`/threads/${id}`, { title: data.get("title") });
          tell("renamed", renamed);
        },
      },
    );
  const drop = () =>
    dialog(
      "Delete this thread?",
      h(
        "p",
        `“${name}” and what was remembered from it go for good. Its actions stay done, and can no longer be undone.`,
      ),
      {
        confirm: "Delete",
        kind: "danger",
        async submit() {
          await remove(path`/threads/${id}`);
          if (location.hash === link.hash) location.hash = "#/chat";
        },
      },
    );
  return h(
    "li",
    link,
    me.can.run && [iconButton(`Rename ${name}`, "edit", rename), iconButton(`Delete ${name}`, "trash", drop)],
  );
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("backstay-theme", (dataset.theme = other === system ? "" : other));
}
