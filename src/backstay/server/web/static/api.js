// The /v1 API. URLs are relative to the page, so the app works under any prefix.
import { parse } from "./format.js";

/** "changed" follows each write, "link" says if the server answers; also "signed-out", "waiting" and "renamed". */
export const news = new EventTarget();
export const tell = (type, detail) => news.dispatchEvent(new CustomEvent(type, { detail }));

/** Who is signed in, and what they may do. The server enforces it; the pages only leave out what would be refused. */
export const me = {};

/** A template tag for paths, which escapes the ids in them. */
export const path = (parts, ...ids) => String.raw({ raw: parts }, ...ids.map(encodeURIComponent));

export function url(route, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0));
  return `v1${route}${given.size ? `?${given}` : ""}`;
}

async function request(method, address, body) {
  const json = body?.constructor === Object;
  const headers = { "X-Backstay-CSRF": "1", ...(json && { "Content-Type": "application/json" }) };
  let response, text;
  try {
    response = await fetch(address, { method, headers, body: json ? JSON.stringify(body) : body });
    text = await response.text();
  } catch {
    tell("link", false);
    throw new Error("The server cannot be reached. Check that it is running, then try again.");
  }
  const { ok, status } = response;
  const answer = text && response.headers.get("Content-Type")?.includes("json") ? parse(text) : null;
  tell("link", true);
  if (status === 401 && me.id !== undefined) tell("signed-out");
  const takesToken = response.headers.has("WWW-Authenticate");
  if (!ok) throw Object.assign(new Error(answer?.message ?? `The server answered ${status}.`), { status, takesToken });
  if (method !== "GET") tell("changed");
  return answer;
}

export const get = (route, query) => request("GET", url(route, query));
export const post = (route, body = {}) => request("POST", url(route), body);
export const put = (route, body) => request("PUT", url(route), body);
export const patch = (route, body) => request("PATCH", url(route), body);
export const remove = (route) => request("DELETE", url(route));

export function upload(name, blob) {
  const most = me.limits.upload;
  if (blob.size > most)
    throw new Error(`${name} is over the limit of ${+(most / 2 ** 20).toFixed(2)} MiB. Attach a smaller file.`);
  return request("POST", url("/uploads", { name }), blob);
}

/** A list's pages joined: all of them, or the first `pages`. */
export async function gather(route, query = {}, pages = Infinity) {
  const items = [];
  let next;
  do {
    const page = await get(route, { ...query, limit: 200, cursor: next });
    items.push(...page.items);
    next = page.next;
  } while (next && --pages > 0);
  return { items, next };
}
export const all = async (route, query) => (await gather(route, query)).items;

export const unfinished = (run) => ["queued", "running", "waiting"].includes(run.status);

/** Waits a while, or until this page has written something. */
export const pause = (ms) =>
  new Promise((done) => {
    const wake = () => (clearTimeout(timer), news.removeEventListener("changed", wake), done());
    const timer = setTimeout(wake, ms);
    news.addEventListener("changed", wake);
  });

/** Gives each event of a run once, and the run whenever it waits or ends. It outlasts approvals and server restarts. */
export async function follow(id, signal, onEvent, onRun) {
  let [after, ended] = [0, false];
  const stream = () =>
    new Promise((done) => {
      const source = new EventSource(url(path`/runs/${id}/events`, { after }));
      const close = (whole) => (source.close(), signal.removeEventListener("abort", drop), done(whole));
      const drop = () => close(false);
      source.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        after = event.id ?? after;
        if (event.type === "run_ended" || event.type === "run_started") ended = event.type === "run_ended";
        onEvent(event);
      };
      source.onerror = drop; // the browser's own retry gives up on a proxy's 502
      source.addEventListener("end", () => close(true));
      signal.addEventListener("abort", drop);
    });
  while (!signal.aborted) {
    const whole = await stream();
    const run = await get(path`/runs/${id}`).catch((error) => {
      if (error.status < 429) throw error;
    });
    if (signal.aborted) return;
    if (whole && run && ended && !unfinished(run)) return onRun(run);
    if (whole && run?.status === "waiting") onRun(run);
    if (!whole || !run || run.status === "waiting") await pause(whole ? 2500 : 1000);
  }
}
