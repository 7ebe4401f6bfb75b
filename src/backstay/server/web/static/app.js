// Signs in, and shows the page that the address names: #/page/id?query.
import { get, me, news, post } from "./api.js";
import { fill, h } from "./dom.js";
import agents from "./pages/agents.js";
import approvals from "./pages/approvals.js";
import chat from "./pages/chat.js";
import memory from "./pages/memory.js";
import proposals from "./pages/proposal.js";
import run from "./pages/run.js";
import runs from "./pages/runs.js";
import schedules from "./pages/schedules.js";
import skills from "./pages/skills.js";
import spend from "./pages/spend.js";
import { shell } from "./shell.js";
import { failure, field, form, loading, notice } from "./ui.js";

// A page is an async function that gives its node. It stops its work on `signal`, and `reload` draws it again.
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
};
const root = document.getElementById("app");
const main = h("main", { tabindex: -1 });
let showing = new AbortController();

async function show({ inPlace = false } = {}) {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const [route, query] = location.hash.slice(2).split("?");
  const [name, id = ""] = (route || "chat").split("/");
  const reload = () => signal.aborted || show({ inPlace: true });
  const slow = inPlace || setTimeout(() => signal.aborted || fill(main, loading()), 150);
  let node;
  try {
    if (!Object.hasOwn(PAGES, name))
      throw Object.assign(new Error("There is no page at this address."), { status: 404 });
    node = await PAGES[name]({
      id: decodeURIComponent(id),
      query: Object.fromEntries(new URLSearchParams(query)),
      signal,
      reload,
    });
  } catch (error) {
    node = failure(error, reload);
  }
  clearTimeout(slow);
  if (signal.aborted) return;
  fill(main, node);
  if (inPlace) return;
  main.scrollTop = 0;
  (main.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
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
    field("Token", token, [
      "Open the link that the server printed, or paste a token from ",
      h("code", "backstay users add"),
      ".",
    ]),
  ];
  fill(root, h("main.sign-in", form(content, h("button.primary.grow", "Sign in"), submit)));
}

async function start() {
  try {
    Object.assign(me, await get("/me"));
  } catch (error) {
    return error.takesToken ? signIn() : fill(root, failure(error, start));
  }
  history.replaceState(null, "", location.pathname + location.hash);
  fill(root, shell(main));
  addEventListener("hashchange", () => (document.querySelectorAll("dialog").forEach((each) => each.close()), show()));
  news.addEventListener("signed-out", () => location.reload(), { once: true });
  show();
}

start();
