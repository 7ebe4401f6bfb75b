// What is said of a run wherever it is listed: what it used, and whether it was undone or retried.
import { count, tokens, usd, when } from "./format.js";
import { badge } from "./ui.js";

const PAST = { undo: "Undone", redo: "Redone", rewind: "Rewound" };

/** What is known to have been used. A reservation that was charged for want of a report is left out. */
export const reported = (usage) => ({
  tokens: tokens(usage) - usage.unreported_tokens,
  usd: usage.usd === null ? null : Math.max(0, usage.usd - usage.unreported_usd),
});

/** The facts about a run's use. */
export function usageFacts(usage) {
  const known = reported(usage);
  const most = usage.unreported_usd ? usd(usage.unreported_usd) : count(usage.unreported_tokens, "token");
  if (!usage.unreported_tokens) return [count(known.tokens, "token"), usd(known.usd)];
  const unknown = `up to ${most} not reported`;
  return known.tokens ? [count(known.tokens, "token"), usd(known.usd), unknown] : [unknown];
}

/** The badges of a run that was fetched with its `details`. */
export function runMarks({ id, details }) {
  if (!details) return [];
  const version = details.versions.findIndex(({ run }) => run === id) + 1;
  return [
    version > 0 && badge("version", `Version ${version} of ${details.versions.length}`),
    details.undo_status && badge(details.undo_status),
  ];
}

export const undoTitle = ({ kind, by }) => PAST[kind] + (by?.id ? ` by ${by.id}` : "");

export const undoSentence = (undo) => [
  `${undoTitle(undo)} `,
  when(undo.at),
  undo.targets.length > 0 && `: ${listed(undo.targets)}`,
  ".",
];

const listed = (names) =>
  names.length > 5 ? `${names.slice(0, 4).join(", ")} and ${names.length - 4} more` : names.join(", ");
