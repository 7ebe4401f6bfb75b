// What was spent, against the limits, as charts. Every bar also has its figure as text.
import { all, get, me } from "../api.js";
import { h } from "../dom.js";
import { centDigits, count, dollars, number, startOfDay, TIME_ZONE, tokens, usd, when } from "../format.js";
import { filters, liveView, WHOSE } from "../lists.js";
import { empty, facts, notice, page, section, stats, toast } from "../ui.js";

const MEASURES = { usd: { of: (usage) => usage.usd ?? 0, text: usd }, tokens: { of: tokens, text: number } };
const WINDOWS = { day: "per day", month: "per month", total: "in all" };
// The agents that Backstay runs for itself.
const OWN_AGENTS = new Map([
  ["~trial", "Trials of changes"],
  ["backstay-proposer", "Proposals for skills"],
]);
const PERIODS = [
  ["30", "Last 30 days"],
  ["1", "Today"],
  ["7", "Last 7 days"],
  ["90", "Last 90 days"],
];
const UNITS = [
  ["usd", "Dollars"],
  ["tokens", "Tokens"],
];
const MOST_PARTS = 12;
const percent = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;
const isoDay = (date) => new Date(date - date.getTimezoneOffset() * 60e3).toISOString().slice(0, 10);
const sum = (values) => values.reduce((total, value) => total + value, 0);

export default async function spend({ query, signal }) {
  async function load() {
    const length = Number(PERIODS.find(([each]) => each === query.period)?.[0] ?? 30);
    const everyone = me.can.administer && !query.whose;
    const span = { since: isoDay(startOfDay(1 - length)), until: isoDay(startOfDay(1)), tz: TIME_ZONE };
    const [usage, limits] = await Promise.all([get("/usage", { ...span, everyone }), all("/limits", { everyone })]);
    if (!Object.hasOwn(MEASURES, query.unit ?? "")) query.unit = usage.usd || !tokens(usage) ? "usd" : "tokens";
    return { usage, limits, length, everyone, unit: query.unit };
  }
  const view = await liveView(["spend"], signal, load, draw);
  const choices = { period: PERIODS, unit: UNITS, ...(me.can.administer && { whose: WHOSE }) };
  return page(
    "Spend",
    "Computed from token counts and a price list. It is not the provider's invoice.",
    filters(query, choices, () => view.reload().catch((error) => toast(error.message, "bad"))),
    view,
  );
}

function draw({ usage, limits, length, everyone, unit }) {
  const days = Array.from({ length }, (_, index) => startOfDay(index + 1 - length));
  const breakdowns = [
    section("By agent", ranking(usage, withLabels(usage.by_agent), unit, "No agent")),
    section("By model", ranking(usage, usage.by_model, unit, "Tools with a price")),
    everyone && section("By person", ranking(usage, withoutTenant(usage.by_caller), unit, "The host")),
  ];
  const personal = everyone ? limits.filter((each) => each.per === "caller") : [];
  const general = limits.filter((each) => !personal.includes(each));
  return [
    stats({
      Cost: usd(usage.usd),
      ...(length > 1 && { Today: usd((usage.by_day[isoDay(days.at(-1))] ?? { usd: 0 }).usd) }),
      Tokens: number(tokens(usage)),
      "Model calls": number(usage.steps),
      "Tool calls": number(usage.tool_calls),
    }),
    usage.unpriced > 0 &&
      notice("warn", `The cost leaves out ${count(usage.unpriced, "call")} of models with no known price.`),
    usage.unreported_tokens > 0 &&
      notice(
        "plain",
        `Of this, ${usd(usage.unreported_usd)} and ${count(usage.unreported_tokens, "token")} are the most that ` +
          "stopped answers can have used. Their real use was not reported.",
      ),
    limits.length === 0 && section("Limits", h("p.muted", "No spend limit is set for you.")),
    general.length > 0 && section("Limits", h(".columns.halves", general.flatMap(gauges))),
    personal.length > 0 &&
      section(
        "Each person's limit",
        h(".columns.halves", personal.flatMap(gauges)),
        h("small", "Anyone who is not listed has spent nothing under it."),
      ),
    usage.steps || usage.usd || tokens(usage)
      ? [length > 1 && section("By day", daily(days, usage.by_day, MEASURES[unit])), h(".columns.halves", breakdowns)]
      : empty("spend", "Nothing was spent in this period", "Model calls are counted here as soon as they are made."),
  ];
}

const withLabels = (byAgent) =>
  Object.fromEntries(Object.entries(byAgent).map(([name, usage]) => [OWN_AGENTS.get(name) ?? name, usage]));

/** The usage of each person by their name alone. What the host spent for nobody is left out. */
function withoutTenant(byCaller) {
  const named = Object.entries(byCaller).map(([key, usage]) => [key.slice(key.indexOf("~") + 1), usage]);
  return Object.fromEntries(named.filter(([name]) => name));
}

function bar(label, figure, part, whole, tone = "accent") {
  const meter = {
    role: "meter",
    "aria-label": label,
    "aria-valuenow": part,
    "aria-valuemax": whole,
    "aria-valuetext": figure,
  };
  return h(
    ".bar",
    h("span", label),
    h("span", figure),
    h(`.track.${tone}`, meter, h("i", { style: { width: percent(part, whole) } })),
  );
}

/** A card for each measure that a limit has. */
function gauges(limit) {
  const units = Object.keys(MEASURES).filter((unit) => limit[unit] !== null);
  return units.map((unit) => gauge(limit, unit));
}

function gauge(limit, unit) {
  const most = limit[unit];
  const spent = limit[`spent_${unit}`];
  const digits = unit === "usd" ? Math.max(centDigits(most), centDigits(spent)) : 0;
  const text = (value) => (unit === "usd" ? dollars(value, digits) : number(value));
  const unnamed = { all: "Everyone", caller: "The host" }[limit.per] ?? `Each ${limit.per}`;
  const label = `${limit.subject || unnamed}, ${WINDOWS[limit.window]}`;
  if (spent === null)
    return h(
      ".card",
      h(".bar", h("span", label), text(most)),
      facts("Other tenants count towards it, so its use is not shown."),
    );
  const [used, rest] = roundedToAddUp([spent, Math.max(0, most - spent)], Math.max(spent, most), digits);
  const nearly = spent >= 0.8 * most ? "warn" : "accent";
  return h(
    ".card",
    bar(label, `${text(used)} of ${text(most)}`, spent, most, spent >= most ? "bad" : nearly),
    facts(
      `${text(rest)} ${unit === "tokens" ? "tokens " : ""}left`,
      limit.until && ["starts again ", when(limit.until)],
    ),
  );
}

/** Bars for the parts of a total, which add up to it as they are shown. What no part covers gets `restLabel`. */
function ranking(usage, parts, unit, restLabel) {
  const { of } = MEASURES[unit];
  const total = of(usage);
  const rows = Object.entries(parts)
    .map(([name, part]) => [name, of(part)])
    .sort((a, b) => b[1] - a[1]);
  const amounts = (some) => some.map(([, value]) => value);
  const others = rows.splice(MOST_PARTS);
  if (others.length) rows.push([count(others.length, "other"), sum(amounts(others))]);
  const rest = total - sum(amounts(rows));
  if (rest > 1e-9) rows.push([restLabel, rest]);

  const digits = unit === "usd" ? centDigits(total) : 0;
  const text = (value) => (unit === "usd" ? dollars(value, digits) : number(value));
  const shown = roundedToAddUp(amounts(rows), total, digits);
  const most = Math.max(...amounts(rows));
  return h(
    ".card",
    rows.map(([name, value], index) => bar(name, text(shown[index]), value, most)),
    h(".bar.total", h("strong", "Total"), h("strong", text(sum(shown)))),
  );
}

/** Rounds each value down or up, so that their sum is the rounded total. The largest remainders go up. */
function roundedToAddUp(values, total, digits) {
  const scale = 10 ** digits;
  const units = values.map((value) => Math.floor(value * scale));
  const remainder = (index) => values[index] * scale - units[index];
  const order = [...units.keys()].sort((a, b) => remainder(b) - remainder(a));
  const wanted = Number(total.toLocaleString("en", { maximumFractionDigits: digits, useGrouping: false }));
  for (const index of order.slice(0, Math.round(wanted * scale) - sum(units))) units[index] += 1;
  return units.map((each) => each / scale);
}

function daily(days, byDay, { of, text }) {
  const values = days.map((day) => of(byDay[isoDay(day)] ?? {}));
  const most = Math.max(...values) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top = magnitude * [1, 2, 4, 6, 8, 10].find((step) => step * magnitude >= most);
  const name = (day) => day.toLocaleDateString([], { month: "short", day: "numeric" });
  const column = (day, n) => {
    const label = `${name(day)}: ${text(values[n])}`;
    return h("li", { title: label, "aria-label": label }, h("i", { style: { height: percent(values[n], top) } }));
  };
  return h(
    ".card.chart",
    h(
      ".scale",
      [top, top / 2, 0].map((value) => h("small", text(value))),
    ),
    h("ol", days.map(column)),
    h(
      ".dates",
      [0, days.length >> 1, days.length - 1].map((n) => h("small", name(days[n]))),
    ),
  );
}
