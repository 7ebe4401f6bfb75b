// A thread: its stored turns, then the unfinished ones replayed from their events, so a reload loses nothing.
import { all, gather, get, me, news, path, post, remove, unfinished, upload, url } from "../api.js";
import { approvalCards } from "../approval.js";
import { composer } from "../composer.js";
import { fill, h, icon } from "../dom.js";
import { count, tokens, usd, when, words } from "../format.js";
import { follow } from "../live.js";
import { Turn } from "../turn.js";
import { button, copyButton, dialog, empty, facts, field, iconButton, loading, notice, row, toast } from "../ui.js";
import { resumeButton } from "./run.js";

export default async function chat({ id, query, signal, reload }) {
  const depth = Number(query.pages) || 1;
  const route = path`/threads/${id}`;
  // The runs are read before the messages: one that ends in between is then replayed, and not shown in part.
  const [agents, catalog, thread, { items: runs }] = await Promise.all([
    all("/agents"),
    get("/catalog"),
    id && get(route),
    id ? gather("/runs", { thread: id, everyone: me.can.administer }, depth) : { items: [] },
  ]);
  const messages = id ? await gather(`${route}/messages`, {}, depth) : { items: [] };
  const mine = me.can.run && (!thread || thread.caller.id === me.id);

  const title = h("h1.clip");
  const setTitle = (text) => (document.title = `${(title.textContent = text || "New chat")} · Backstay`);
  setTitle(thread?.title);
  news.addEventListener("renamed", ({ detail }) => detail.id === id && setTitle(detail.title), { signal });

  let files = [];
  let grants = [];
  const belongings = h("span");
  async function findBelongings() {
    const found = await Promise.all([all(`${route}/files`), all(`${route}/grants`)]).catch(() => [files, grants]);
    const same = found[0].length === files.length && found[1].length === grants.length;
    [files, grants] = found;
    if (same) return; // a button that is replaced loses its focus, and a press that has begun
    fill(
      belongings,
      grants.length > 0 &&
        button(`${grants.length} allowed`, () => showGrants(grants, findBelongings), "quiet", "approvals"),
      files.length > 0 && button(count(files.length, "file"), () => showFiles(route, files), "quiet", "file"),
    );
  }
  if (id) findBelongings();

  const log = h(
    ".log",
    messages.next && h("a.button.quiet", { href: path`#/chat/${id}?pages=${depth + 1}` }, "Show earlier messages"),
  );
  const scroller = h(".scroller", log);
  keepAtEnd(scroller, log, depth === 1);

  const active = [];
  const box = composer({
    thread: id,
    agents,
    agent: runs[0]?.agent ?? query.agent,
    catalog,
    mentionable: () => files.map((file) => file.path),
    stop: () => post(path`/runs/${active[0]}/cancel`),
    async send(body, attachments) {
      const run = await post("/runs", { ...body, thread: id || undefined, if_busy: "steer" });
      if (!id) location.hash = path`#/chat/${run.thread}`;
      else if (!active.includes(run.id)) watch(run, new Turn(attachments));
      scroller.scrollTop = scroller.scrollHeight;
    },
  });

  const place = (turn, ...below) => log.appendChild(h("article.turn", turn.node, below));
  const ending = (run, turn) => footer(run, turn, { mine, reload, picked: box.picked });
  let queue = Promise.resolve();
  function watch(run, turn) {
    const [cards, state] = [
      approvalCards(),
      h(
        ".stack",
        active.length > 0 && notice("plain", `Queued: ${run.title}`),
        run.reason?.endsWith("_missing") ? notice("warn", run.message) : loading(),
      ),
    ];
    place(turn, cards, state);
    box.setBusy(active.push(run.id));
    function onEvent(event) {
      turn.addEvent(event);
      if (event.type === "run_started") (cards.show([]), fill(state, loading()));
    }
    function onRun(now) {
      cards.show(now.approvals);
      fill(state, !unfinished(now) && ending(now, turn));
      findBelongings();
    }
    // One stream at a time: a browser has few connections, and a thread's runs go in order anyway.
    queue = queue
      .then(() => follow(run.id, signal, onEvent, onRun))
      .catch((error) => fill(state, notice("bad", error.message)))
      .then(() => (active.shift(), box.setBusy(active.length > 0)));
  }

  const turns = turnsOf(messages.items.reverse(), route);
  const byId = new Map(runs.map((run) => [run.id, run]));
  for (const [key, turn] of turns) {
    const run = byId.get(key);
    if (!run || !unfinished(run)) place(turn, run && ending(run, turn));
  }
  // A run that failed before it read its prompt has no messages, and must not vanish.
  if (runs[0] && !turns.has(runs[0].id) && ["failed", "stopped"].includes(runs[0].status) && !runs[0].usage.steps)
    watch(runs[0], new Turn());
  for (const run of runs.filter(unfinished).reverse()) watch(run, new Turn(turns.get(run.id)?.attachments));

  if (!agents.length && !id)
    return empty(
      "agents",
      "There is no agent yet",
      catalog.models.length
        ? "An admin can make one here, with no code."
        : "Start the server again with --model for the built-in agent, or with --app for your own.",
      catalog.models.length > 0 && h("a.button", { href: "#/agents" }, "Go to agents"),
    );
  if (!id) log.append(welcome(agents, box));
  const locked = notice(
    "plain",
    me.can.run ? "This thread is not yours, so you can only read it." : "Your role lets you read, but not start runs.",
  );
  return h(id ? ".chat" : ".chat.fresh", h("header", title, belongings), scroller, h(".dock", mine ? box : locked));
}

/** By run id. What a fork inherits belongs to no run, and is kept under null. */
function turnsOf(messages, route) {
  const turns = new Map();
  for (const message of messages) {
    if (!turns.has(message.run)) turns.set(message.run, new Turn());
    const attachments = message.attachments.map((each, n) => ({
      ...each,
      href: url(`${route}/messages/${message.index}/attachments/${n}`),
    }));
    turns.get(message.run).addMessage({ ...message, attachments });
  }
  return turns;
}

function welcome(agents, box) {
  const about = h("p.muted");
  const describe = () =>
    fill(
      about,
      agents.find(({ name }) => name === box.picked().agent).description ||
        "Every step is journalled, so you can inspect it and undo it.",
    );
  box.addEventListener("change", describe);
  describe();
  return h(
    ".welcome",
    h("img", { src: "static/icon.svg", alt: "", width: 44, height: 44 }),
    h("h2", "What needs doing?"),
    about,
  );
}

function keepAtEnd(scroller, log, atEnd) {
  let top = 0;
  scroller.addEventListener("scroll", () => {
    const near = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    atEnd = near || (atEnd && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  });
  log.addEventListener("click", ({ target }) => target.closest("summary") && (atEnd = false));
  new ResizeObserver(() => atEnd && (scroller.scrollTop = scroller.scrollHeight)).observe(log);
}

function showFiles(route, files) {
  const download = (file) =>
    h(
      "a.button",
      {
        href: url(`${route}/file`, { path: file.path }),
        download: file.path.split("/").pop(),
        "aria-label": `Download ${file.path}`,
      },
      "Download",
    );
  dialog(
    "Files of this thread",
    h(
      "ul.list",
      files.map((file) => row(file.path, facts(when(file.at)), download(file))),
    ),
  );
}

function showGrants(grants, onRevoked) {
  const line = ({ id, tool, prefix, by, at }) =>
    row(
      h("code", tool, prefix && ` ${prefix}`),
      facts(`allowed by ${by.id}`, when(at)),
      me.can.run && button("Ask again", async () => (await remove(path`/grants/${id}`), node.close(), onRevoked())),
    );
  const node = dialog("Calls that need no approval in this thread", h("ul.list", grants.map(line)));
}

function footer(run, turn, { mine, reload, picked }) {
  const route = path`/runs/${run.id}`;
  const thumbs = [
    [1, "Good answer", "up"],
    [0, "Bad answer", "down"],
  ].map(([score, label, symbol]) => {
    const rate = async (correction) => mark(await post(`${route}/feedback`, { score, correction }));
    const correct = async () => {
      const text = h("textarea", { rows: 4, value: (await get(`${route}/feedback`)).correction });
      dialog(
        "What should it have done?",
        field("Correction", text, "Optional. It is evidence for improving the agent's skills."),
        {
          confirm: "Send feedback",
          submit: () => rate(text.value.trim() || undefined),
        },
      );
    };
    return iconButton(label, symbol, score ? () => rate() : correct);
  });
  const mark = ({ score }) =>
    thumbs.forEach((thumb, n) => (thumb.ariaPressed = String(score !== null && score >= 0.5 === (n === 0))));

  async function retry(prompt) {
    const uploads = [];
    for (const each of turn.attachments)
      uploads.push(each.id ?? (await upload(each.name, await (await fetch(each.href)).blob())).id);
    const fork = await post(`${route}/fork`);
    await post("/runs", { agent: run.agent, model: picked().model, prompt, uploads, thread: fork.id });
    location.hash = path`#/chat/${fork.id}`;
    toast("This is a new thread. The earlier one is kept.");
  }
  const edit = () =>
    dialog(
      "Edit and retry",
      field(
        "Message",
        h("textarea", { name: "prompt", rows: 5, required: true, value: turn.prompt }),
        "It runs in a copy of the thread up to this turn. What the turn changed is not undone.",
      ),
      {
        confirm: "Retry",
        submit: (data) => retry(data.get("prompt")),
      },
    );

  const resume = mine && resumeButton(run, reload);
  const node = h(
    "footer",
    turn.answer && copyButton("Copy answer", turn.answer),
    mine && [thumbs, turn.prompt !== null && iconButton("Edit and retry", "edit", edit)],
    h("a.button.quiet", { href: `#${route}` }, icon("runs"), "Timeline"),
    facts(run.agent, count(tokens(run.usage), "token"), usd(run.usage.usd)),
  );
  // A long thread would otherwise ask for every turn's feedback at once.
  const seen = new IntersectionObserver((entries) => {
    if (entries.some((each) => each.isIntersecting)) (seen.disconnect(), get(`${route}/feedback`).then(mark, () => {}));
  });
  if (mine) seen.observe(node);
  const tone = { failed: "bad", stopped: "warn", cancelled: "plain" }[run.status];
  const structured =
    run.status === "completed" &&
    !turn.answer &&
    run.output &&
    h("pre", h("code", JSON.stringify(run.output, null, 2)));
  return [
    structured,
    tone && notice(tone, h("span.grow", h("strong", `${words(run.status)}. `), run.message), resume),
    node,
  ];
}
