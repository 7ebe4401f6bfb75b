// The dialog that shows what the model saw at a step.
import { get, path } from "../api.js";
import { code } from "../code.js";
import { h } from "../dom.js";
import { count, number, pretty, words } from "../format.js";
import { dialog, facts, fold } from "../ui.js";

export async function showPrompt(run, step) {
  const prompt = await get(path`/runs/${run}/prompt`, { step });
  const message = (each) =>
    h(
      ".change",
      h("strong", each.role === "tool" ? `Result of ${each.tool}` : words(each.role)),
      each.text && code(each.text),
      each.calls.map((call) => code(`${call.name}(${pretty(call.arguments)})`, "json")),
      each.attachments.map(({ name, size }) => h("small", `With ${name}, ${number(size)} bytes`)),
    );
  const content = [
    facts(
      prompt.model,
      Object.entries(prompt.estimate)
        .map(([kind, size]) => `${kind} ≈ ${number(size)}`)
        .join(", ") + " tokens",
    ),
    prompt.instructions && h(".change", h("strong", "Instructions"), code(prompt.instructions)),
    fold(count(prompt.tools.length, "tool"), code(JSON.stringify(prompt.tools, null, 2), "json")),
    prompt.output_schema && fold("Output schema", code(JSON.stringify(prompt.output_schema, null, 2), "json")),
    prompt.messages.map(message),
  ];
  dialog(`What the model saw at step ${prompt.step} of ${prompt.steps}`, content, { wide: true });
}
