// What was spent, against the limits, as charts. Every bar also has its figure as text.
import { all, get, me } from "../api.js";
import { h } from "../dom.js";
import { count, number, tokens, usd, when } from "../format.js";
import { empty, facts, filters, notice, page, section, stats, WHOSE } from "../ui.js";

const MEASURES = { usd: { of: (usage) => usage.usd ?? 0, text: usd }, tokens: { of: tokens, text: number } };
const WINDOWS = { day: "Today", month: "This month", total: "In all" };
const percent = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;
const isoDay = (date) => new Date(date - date.getTimezoneOffset() * 60e3).toISOString().slice(0, 10);

export default async function spend({ query }) {
  const length = { 7: 7, 90: 90 }[query.period] ?? 30;
  const everyone = me.can.administer && !query.whose;
  const now = new Date();
  const days = Array.from(
    { length },
    (_, n) => new Date(now.getFullYear(), now.getMonth(), now.getDate() - length + 1 + n, 12),
  );
  const tz = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const [usage, limits] = await Promise.all([get("/usage", { since: isoDay(days[0]), tz, everyone }), all("/limits")]);
  const unit = Object.hasOwn(MEASURES, query.unit ?? "") ? query.unit : usage.usd || !tokens(usage) ? "usd" : "tokens";
  const measure = MEASURES[unit];
  const choices = {
    period: [
      ["30", "Last 30 days"],
      ["7", "Last 7 days"],
      ["90", "Last 90 days"],
    ],
    unit: [
      ["usd", "Dollars"],
      ["tokens", "Tokens"],
    ],
    ...(me.can.administer && { whose: WHOSE }),
  };
  const breakdowns = {
    "By agent": usage.by_agent,
    "By model": usage.by_model,
    ...(everyone && { "By caller": usage.by_caller }),
  };
  return page(
    "Spend",
    "Computed from token counts and a price list. It is not the provider's invoice.",
    filters({ ...query, unit }, choices),
    stats({
      Cost: usd(usage.usd),
      Tokens: number(tokens(usage)),
      "Model calls": number(usage.steps),
      "Tool calls": number(usage.tool_calls),
    }),
    usage.unpriced > 0 &&
      notice("warn", `The cost leaves out ${count(usage.unpriced, "call")} of models with no known price.`),
    section(
      "Limits",
      limits.length
        ? h(".columns.halves", limits.flatMap(gauges))
        : h("p.muted", "No spend limit applies to you. The host sets them with SpendLimit."),
    ),
    usage.steps
      ? [
          section("By day", daily(days, usage.by_day, measure)),
          h(
            ".columns.halves",
            Object.entries(breakdowns).map(([title, parts]) => section(title, ranking(parts, measure))),
          ),
        ]
      : empty("spend", "Nothing was spent in this period", "Model calls are counted here as soon as they are made."),
  );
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
    h("span.clip", label),
    h("span", figure),
    h(`.track.${tone}`, meter, h("i", { style: { width: percent(part, whole) } })),
  );
}

const gauges = (limit) =>
  Object.keys(MEASURES)
    .filter((unit) => limit[unit] !== null)
    .map((unit) => {
      const [spent, most, { text }] = [limit[`spent_${unit}`], limit[unit], MEASURES[unit]];
      const label = `${WINDOWS[limit.window]}, for ${limit.per === "all" ? "everyone" : limit.subject || `each ${limit.per}`}`;
      if (spent === null)
        return h(
          ".card",
          h(".bar", h("span", label), text(most)),
          facts("Other tenants count towards it, so its use is not shown."),
        );
      const tone = spent >= most ? "bad" : spent >= 0.8 * most ? "warn" : "accent";
      const left = `${text(Math.max(0, most - spent))} ${unit === "tokens" ? "tokens " : ""}left`;
      return h(
        ".card",
        bar(label, `${text(spent)} of ${text(most)}`, spent, most, tone),
        facts(left, limit.until && ["starts again ", when(limit.until)]),
      );
    });

function ranking(parts, { of, text }) {
  const sorted = Object.entries(parts)
    .map(([name, usage]) => [name, of(usage)])
    .sort((a, b) => b[1] - a[1]);
  const rest = sorted.splice(12);
  if (rest.length) sorted.push([count(rest.length, "other"), rest.reduce((sum, [, value]) => sum + value, 0)]);
  const most = Math.max(...sorted.map(([, value]) => value));
  return h(
    ".card",
    sorted.map(([name, value]) => bar(name, text(value), value, most)),
  );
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
