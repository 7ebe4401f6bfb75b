// The form for a question that has a schema. What is typed is sent as text, which the server reads and checks.
import { h } from "./dom.js";
import { visible } from "./format.js";
import { field, form, select } from "./ui.js";

const YES_OR_NO = [
  ["true", "Yes"],
  ["false", "No"],
];

export function questionForm(schema, submit) {
  const rows = Object.entries(schema.properties).map(([name, spec]) => {
    const required = schema.required.includes(name) && spec.default == null;
    return { name, spec, control: controlFor(spec, required) };
  });
  const fields = rows.map(({ name, spec, control }) =>
    field(visible(spec.title ?? name), control, visible(spec.description ?? "")),
  );
  function send() {
    const filled = rows.filter(({ control }) => control.value !== "");
    return submit(Object.fromEntries(filled.map(({ name, control }) => [name, valueOf(control)])));
  }
  return form(fields, h("button.primary", rows.length ? "Answer" : "Go ahead"), send);
}

const valueOf = (control) => (control.multiple ? [...control.selectedOptions].map(({ value }) => value) : control.value);

function controlFor(spec, required) {
  const value = String(spec.default ?? "");
  const choices = spec.type === "boolean" ? YES_OR_NO : choicesOf(spec.items ?? spec);
  if (!choices.length) return h("input", { required, value });
  if (spec.type !== "array") return select({ required, value }, [["", ""], ...choices]);
  const control = select({ required, multiple: true }, choices);
  for (const option of control.options) option.selected = [spec.default].flat().includes(option.value);
  return control;
}

function choicesOf({ enum: values = [], enumNames: names = [], oneOf = [], anyOf = [] }) {
  const titled = [...oneOf, ...anyOf].filter((each) => "const" in each).map((each) => [each.const, each.title]);
  const pairs = [...values.map((value, index) => [value, names?.[index]]), ...titled];
  return pairs.map(([value, title]) => [String(value), visible(String(title ?? value))]);
}
