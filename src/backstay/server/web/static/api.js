// The /v1 API. URLs are relative to the page, so the app works under any prefix.
import { parse } from "./format.js";
import { refusalMessage } from "./refusals.js";

/** "changed" follows each write, "link" says if the server answers; also "address", "signed-out" and "renamed". */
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

async function request(method, address, body, isWrite = method !== "GET") {
  const json = body?.constructor === Object;
  const headers = { "X-Backstay-CSRF": "1", ...(json && { "Content-Type": "application/json" }) };
  let response, text;
  try {
    response = await fetch(address, { method, headers, body: json ? JSON.stringify(body) : body });
    text = await response.text();
  } catch {
    tell("link", false);
    const message = "The server cannot be reached. Check that it is running, then try again.";
    throw Object.assign(new Error(message), { status: 0 });
  }
  const { ok, status } = response;
  const answer = text && response.headers.get("Content-Type")?.includes("json") ? parse(text) : null;
  tell("link", true);
  if (status === 401 && me.id !== undefined) tell("signed-out");
  const takesToken = response.headers.has("WWW-Authenticate");
  if (!ok) throw Object.assign(new Error(refusalMessage(status, answer)), { status, takesToken, answer });
  if (isWrite) tell("changed");
  return answer;
}

export const get = (route, query) => request("GET", url(route, query));
export const post = (route, body = {}) => request("POST", url(route), body);
/** A POST that changes nothing, such as a dry run. */
export const ask = (route, body) => request("POST", url(route), body, false);
export const put = (route, body) => request("PUT", url(route), body);
export const patch = (route, body) => request("PATCH", url(route), body);
export const remove = (route) => request("DELETE", url(route));

/** The answer to a request, or null if what it asks about does not exist. */
export const orMissing = (answer) =>
  answer.catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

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

/** Asks who is signed in. If that is no longer the person whose pages are on show, the app starts again. */
export async function checkSignIn() {
  const now = await get("/me").catch(() => null); // `request` tells of a lost server, and of an ended session
  const identity = ({ id, tenant, roles }) => JSON.stringify([id, tenant, roles]);
  if (now && identity(now) !== identity(me)) tell("signed-out");
}
