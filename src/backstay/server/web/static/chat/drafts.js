// What a person has typed or picked, kept in the tab across reloads. Nobody else who signs in there gets it.
import { me } from "../api.js";

const PREFIX = "backstay-chat:";
const OWNER = `${PREFIX}owner`;

/** Removes what anyone else has left. */
function claim() {
  const person = JSON.stringify([me.tenant, me.id]);
  if (sessionStorage.getItem(OWNER) === person) return;
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
  sessionStorage.setItem(OWNER, person);
}

export function recall(name) {
  claim();
  return JSON.parse(sessionStorage.getItem(PREFIX + name));
}

/** Returns whether there was room for the value. Null removes it. */
export function keep(name, value) {
  claim();
  sessionStorage.removeItem(PREFIX + name);
  try {
    if (value !== null) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
