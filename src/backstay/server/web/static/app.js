// Signs in, and shows the page that the address names: #/page/id?query.
import { get, me, news, post, tell } from "./api.js";
import { fill, h } from "./dom.js";
import agents from "./pages/agents.js";
import approvals from "./pages/approvals.js";
import chat from "./pages/chat.js";
import memory from "./pages/memory.js";
import proposals from "./pages/proposal.js";
import queue from "./pages/queue.js";
import run from "./pages/run.js";
import runs from "./pages/runs.js";
import schedules from "./pages/schedules.js";
import skills from "./pages/skills.js";
import spend from "./pages/spend.js";
import users from "./pages/users.js";
import { shell } from "./shell.js";
import { failure, field, form, loading, notice } from "./ui.js";
import { mayDiscard } from "./unsaved.js";

// A page is an async function that gives its node. It stops its work on `signal`, and `reload` draws it again.
// What it keeps in `place` it gets again when the person goes back to it.
const PAGES = {
  chat,
  approvals,
  runs: (at) => (at.id ? run(at) : runs(at)),
  spend,
  memory,
  skills,
  proposals,
  agents,
  schedules,
  queue,
  users,
};
const root = document.getElementById("app");
const main = h("main", { tabindex: -1 });
const places = new Map(); // by address
let place = {};
let showing = new AbortController();
let isAsking = false;

async function show({ inPlace = false } = {}) {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const [route, query] = location.hash.slice(2).split("?");
  const [name, id = ""] = (route || "chat").split("/");
  const reload = () => signal.aborted || show({ inPlace: true });
  const slow = inPlace || setTimeout(() => signal.aborted || fill(main, loading()), 150);
  let node;
  try {
    if (!Object.hasOwn(PAGES, name) || !isDecodable(id))
      throw Object.assign(new Error("There is no page at this address."), { status: 404 });
    node = await PAGES[name]({
      id: decodeURIComponent(id),
      query: Object.fromEntries(new URLSearchParams(query)),
      signal,
      reload,
      place,
    });
  } catch (error) {
    node = failure(error, reload);
  }
  clearTimeout(slow);
  if (signal.aborted) return;
  fill(main, node);
  if (inPlace) return;
  main.scrollTop = place.scrollTop ?? 0;
  const followed = place.link && main.querySelector(`a[href="${CSS.escape(place.link)}"]`);
  (followed || main.querySelector("[data-focus]") || main).focus({ preventScroll: true });
}

function isDecodable(text) {
  try {
    decodeURIComponent(text);
    return true;
  } catch {
    return false;
  }
}

/** Goes to the page of the new address, unless the person would rather keep what they have not saved. */
async function navigate({ oldURL }) {
  if (isAsking) return;
  isAsking = true;
  const mayLeave = await mayDiscard();
  isAsking = false;
  if (!mayLeave) {
    history.pushState({ visited: true }, "", oldURL);
    return tell("address");
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const link = main.contains(document.activeElement) && document.activeElement.getAttribute("href");
  places.set(oldURL, { ...place, scrollTop: main.scrollTop, link });
  // Only an entry that Back or Forward has led to has a state.
  place = (history.state?.visited && places.get(location.href)) || {};
  history.replaceState({ visited: true }, "");
  tell("address");
  show();
}

function signIn() {
  document.title = "Sign in · Backstay";
  const spent = new URLSearchParams(location.search).get("link") === "spent";
  const token = h("input", {
    type: "password",
    name: "token",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
  });
  const submit = async () => (await post("/session", { token: token.value.trim() }), start());
  const content = [
    h("img", { src: "static/icon.svg", alt: "", width: 40, height: 40 }),
    h("h1", "Sign in to Backstay"),
    spent && notice("warn", "That link was used already, or has expired."),
    field("Token", token, "Open the sign-in link that an admin gave you or that the server printed, or paste a token."),
  ];
  fill(root, h("main.sign-in", form(content, h("button.primary.grow", "Sign in"), submit)));
}

async function start() {
  try {
    Object.assign(me, await get("/me"));
  } catch (error) {
    return error.takesToken ? signIn() : fill(root, failure(error, start));
  }
  history.replaceState({ visited: true }, "", location.pathname + location.hash);
  fill(root, shell(main));
  addEventListener("hashchange", navigate);
  news.addEventListener("signed-out", () => location.reload(), { once: true });
  show();
}

start();
