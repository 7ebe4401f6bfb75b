// Numbers, times and values, as people read them.
import { h } from "./dom.js";

export const number = (value) => (value ?? 0).toLocaleString();
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const tokens = (usage) => (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
export const words = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
export const exactly = (at) => new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function usd(value) {
  if (value === null || value === undefined) return "no price";
  const digits = value > 0 && value < 0.01 ? 4 : value > 0 && value < 0.1 ? 3 : 2;
  return `$${value.toLocaleString([], { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 3600e3 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

export function when(at) {
  const seconds = (new Date(at) - Date.now()) / 1000;
  const [unit, size] =
    Object.entries({ day: 86400, hour: 3600, minute: 60 }).find(([, s]) => Math.abs(seconds) >= s) ?? [];
  const near = unit ? new Intl.RelativeTimeFormat("en").format(Math.round(seconds / size), unit) : "just now";
  const text = !unit && seconds > 5 ? "within a minute" : Math.abs(seconds) > 14 * 86400 ? exactly(at) : near;
  return h("time", { datetime: at, title: exactly(at) }, text);
}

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
