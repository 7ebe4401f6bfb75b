// The tab's one lasting connection. It says which lists have changed, and carries the events of the runs on show.
// A browser allows six connections to a server over HTTP/1.1, so a hidden tab gives up its own, and catches up later.
import { checkSignIn, news, tell, unfinished } from "./api.js";
import { parse } from "./format.js";

const RETRY_MS = 1000;
const watchers = new Set();
const followers = new Map(); // by the run's id: a page shows a run once
const stamps = new Map();
let source;
let timer;

/** Calls `onChange` when a topic has changed, and after this tab has written anything, until `signal` aborts. */
export function watch(topic, signal, onChange) {
  if (signal.aborted) return;
  const watcher = { topic, notify: oneAtATime(onChange, signal) };
  watchers.add(watcher);
  stamps.delete(topic); // It may have changed since the page read it, so its first stamp counts as a change.
  signal.addEventListener("abort", () => {
    watchers.delete(watcher);
    reconnect();
  });
  reconnect();
}

/** Gives each event of a run once, and the run whenever it waits or ends. It outlasts approvals and server restarts. */
export function follow(id, signal, onEvent, onRun) {
  return new Promise((resolve, reject) => {
    if (signal.aborted) return resolve();
    const follower = { after: 0, waiting: false, onEvent, onRun, finish };
    function finish(error) {
      if (followers.get(id) === follower) followers.delete(id);
      if (error) reject(error);
      else resolve();
    }
    followers.set(id, follower);
    signal.addEventListener("abort", () => {
      finish();
      reconnect();
    });
    reconnect();
  });
}

/** Wraps `work` so that calls never overlap. Any that come while it works become one more call afterwards. */
function oneAtATime(work, signal) {
  let working = false;
  let again = false;
  return async () => {
    again = true;
    if (working) return;
    working = true;
    while (again && !signal.aborted) {
      again = false;
      try {
        await work();
      } catch (error) {
        if (error.status === undefined) reportError(error); // A failed request leaves the page as it was.
      }
    }
    working = false;
  };
}

function reconnect(delay = 0) {
  source?.close();
  clearTimeout(timer);
  timer = setTimeout(connect, delay);
}

function connect() {
  const query = new URLSearchParams();
  for (const topic of new Set([...watchers].map((each) => each.topic))) query.append("topic", topic);
  for (const [id, { after }] of followers) query.append("follow", `${after}:${id}`);
  if (document.hidden || query.size === 0) return;
  source = new EventSource(`v1/live?${query}`);
  for (const [name, handle] of Object.entries(FRAMES)) source.addEventListener(name, ({ data }) => handle(parse(data)));
  source.onopen = () => tell("link", true);
  // The browser's own retry would start each run from its old position, and gives up on a proxy's 502.
  source.onerror = () => {
    stamps.clear();
    reconnect(RETRY_MS);
    checkSignIn();
  };
}

const FRAMES = {
  stamp({ topic, stamp }) {
    if (stamps.get(topic) === stamp) return;
    stamps.set(topic, stamp);
    for (const watcher of watchers) if (watcher.topic === topic) watcher.notify();
  },
  event({ run, event }) {
    const follower = followers.get(run);
    follower.after = event.id ?? follower.after;
    follower.waiting = false;
    follower.onEvent(event);
  },
  run({ run, state }) {
    const follower = followers.get(run);
    follower.waiting = true;
    follower.onRun(state);
    if (!unfinished(state)) follower.finish();
  },
  gone({ run }) {
    followers.get(run).finish(Object.assign(new Error("This run has been deleted."), { status: 404 }));
  },
};

document.addEventListener("visibilitychange", () => reconnect());
news.addEventListener("changed", () => {
  for (const watcher of watchers) watcher.notify();
  // The write may be the decision that a run waits for, which the server would notice only at its next look.
  if ([...followers.values()].some((each) => each.waiting)) reconnect();
});
