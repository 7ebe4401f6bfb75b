"""The README's chart: bars of the figures that were taken, as SVG."""

from .report import figure

PANELS = [
    ("CPU ms a step, 200 steps", "steps", "cpu_ms"),
    ("CPU s, 200 concurrent runs", "many", "cpu_s"),
    ("CPU µs a followed token", "stream", "cpu_us"),
    ("Cold start, s", "cold", "launch_s"),
]
NAMES = {
    "backstay": "Backstay",
    "backstay-all": "Backstay, everything on",
    "agno": "Agno",
    "pydantic-ai": "Pydantic AI, not durable",
    "openai-agents": "OpenAI Agents SDK",
    "langgraph": "LangGraph",
    "pydantic-ai-dbos": "Pydantic AI with DBOS",
}
LABELS, PANEL, BAR, ROW, TOP = 180, 210, 155, 26, 44


def label(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def svg(results):
    names = [name for name in NAMES if any(figure(results, section, name, key) for _, section, key in PANELS)]
    width, height = LABELS + PANEL * len(PANELS), TOP + ROW * len(names) + 28
    parts = [f'<text x="12" y="{TOP + ROW * row + 13}">{NAMES[name]}</text>' for row, name in enumerate(names)]
    for column, (title, section, key) in enumerate(PANELS):
        left, values = LABELS + PANEL * column, [figure(results, section, name, key) or 0 for name in names]
        parts.append(f'<text x="{left}" y="26" font-weight="600">{title}</text>')
        for row, (name, value) in enumerate(zip(names, values, strict=True)):
            if value:
                top, length = TOP + ROW * row, round(BAR * value / max(values))
                colour = "#1f6feb" if name.startswith("backstay") else "#9aa4b1"
                parts.append(f'<rect x="{left}" y="{top}" width="{length}" height="17" rx="2" fill="{colour}"/>')
                parts.append(f'<text x="{left + length + 6}" y="{top + 13}">{label(value)}</text>')
    parts.append(f'<text x="12" y="{height - 10}" fill="#59636e">Shorter is better.</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    back = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([f'{head} font-size="13" fill="#1f2328">', back, *parts, "</svg>", ""])
