// Puts the API's refusals into words for a person at a page. The API writes for programmers: its first sentence gives
// the cause and may quote an id, and a later one may name a command or a Python argument.

const QUOTED = /(?<!\w)(?:'[^']*'|"[^"]*")/g;
const FOR_PROGRAMMERS = /`|\w\(|\w=|\/v1\b|\bif_busy\b|\b(?:the|its) (?:id|store)\b/i;
const NOUNS = "run|thread|approval|proposal|schedule|upload|action|item";
const GENERATED_ID =
  /['"]?(?:[^\s~'"]+~)?\b(run|thread|approval|proposal|schedule|upload|mem)_[0-9a-f]{8,}(?:[~:/][\w~:+-]+)?['"]?/g;
const NAMED_ID = new RegExp(`\\b(${NOUNS}) ${GENERATED_ID.source}`, "gi");
const MISSING = new RegExp(`^(?:There is|Memory has) no (${NOUNS}) ['"]`);
const BY_ERROR = {
  MethodNotAllowed: "That cannot be done here. Reload the page, and try again.",
  TooLarge: "That is more than the server accepts at once. Make it shorter.",
  InternalError: "Something went wrong on the server. Try again, and tell whoever runs it if it goes on.",
};

/** Returns the message to show for a response that is not OK. `answer` is its JSON, if it has any. */
export function refusalMessage(status, answer) {
  if (!answer?.message) return `The server could not answer (error ${status}). Try again in a moment.`;
  const { error, message } = answer;
  if (Object.hasOwn(BY_ERROR, error)) return BY_ERROR[error];
  if (message.startsWith("Not Found.")) return "There is nothing at this address.";
  const missing = MISSING.exec(message);
  if (missing) return `This ${missing[1]} does not exist. It may have been deleted, or belong to someone else.`;
  const invalid = /^The request does not fit\. [\w.]*?([a-z_]+)(?:\.\d+)?: ([^;]*?)(?:;|\.$)/.exec(message);
  if (invalid)
    return `Check the ${invalid[1].replaceAll("_", " ")}. ${invalid[2].replace(/^(Input|String|Tuple)/, "It")}.`;
  const [cause, ...rest] = message.split(/(?<=[.?]) (?=[A-Z`]|[a-z]+\.[a-z]+\()/);
  const remedies = rest.filter((sentence) => !FOR_PROGRAMMERS.test(sentence.replace(QUOTED, "")));
  return [cause, ...remedies].map(withoutIds).join(" ");
}

function withoutIds(sentence) {
  const plain = sentence
    .replace(NAMED_ID, (_, noun, __, at) => `${at === 0 ? "This" : "a"} ${noun.toLowerCase()}`)
    .replace(GENERATED_ID, (_, noun, at) => `${at === 0 ? "This" : "this"} ${noun === "mem" ? "item" : noun}`);
  return plain.replace(/(?<!\w)'([^']*)'(?!\w)/g, "“$1”");
}
