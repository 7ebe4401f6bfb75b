// Numbers, times and values, as people read them.
import { h } from "./dom.js";

export const number = (value) => (value ?? 0).toLocaleString();
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const tokens = (usage) => (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
export const words = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
export const exactly = (at) => new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** Midnight here, at the start of the day that is `offset` days from today. */
export function startOfDay(offset) {
  const now = new Date();
  return new Date(now.getFullYear(), now.getMonth(), now.getDate() + offset);
}

/** How many decimals an amount of dollars needs, so that a small one does not show as nothing. */
export function centDigits(value) {
  if (!(value > 0) || value >= 0.1) return 2;
  return value < 0.01 ? 4 : 3;
}

export function usd(value) {
  return value === null || value === undefined ? "no price" : dollars(value, centDigits(value));
}

export const dollars = (value, digits) =>
  `$${value.toLocaleString([], { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3600e3 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function relativeTime(at) {
  const seconds = (new Date(at) - Date.now()) / 1000;
  const [unit, size] =
    Object.entries({ day: 86400, hour: 3600, minute: 60 }).find(([, s]) => Math.abs(seconds) >= s) ?? [];
  const near = unit ? new Intl.RelativeTimeFormat("en").format(Math.round(seconds / size), unit) : "just now";
  if (!unit && seconds > 5) return "within a minute";
  return Math.abs(seconds) > 14 * 86400 ? exactly(at) : near;
}

export const when = (at) => h("time.relative", { datetime: at, title: exactly(at) }, relativeTime(at));

// A page may stay open for hours without being drawn again.
setInterval(() => {
  for (const node of document.querySelectorAll("time.relative")) node.textContent = relativeTime(node.dateTime);
}, 30_000);

/** Spells out the characters that would hide or reorder text, so that what a person approves is what they read. */
export const visible = (text) =>
  text.replace(
    /(?![\n\t]|\r\n)[\p{Cc}\p{Cf}\u2028\u2029]/gu,
    (found) => `⟨U+${found.codePointAt(0).toString(16).toUpperCase()}⟩`,
  );

/** `JSON.parse`, but an integer too large for a float keeps its digits when it is shown or sent back. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );

export function pretty(text) {
  try {
    return JSON.stringify(parse(text), null, 2);
  } catch {
    return text; // long arguments are cut in the middle, and a model may write broken JSON
  }
}
