"""Markdown tables of the samples, and the verdict on Backstay's targets.

`results[section][contender]` is a list of samples, with None for one that failed.
"""

import operator
from statistics import median

CONTENDERS = {
    "backstay": "Backstay",
    "backstay-limit": "With money limits",
    "backstay-all": "Everything on",
    "langgraph": "LangGraph",
    "pydantic-ai-dbos": "Pydantic AI with DBOS",
    "pydantic-ai": "Pydantic AI",
    "openai-agents": "Agents SDK",
    "agno": "Agno",
    "floor": "Floor",
}
STEP_COLUMNS = {
    "cpu_ms": "CPU ms a step",
    "wall_ms": "wall ms a step",
    "peak_mb": "peak MB",
    "store_mb": "store MB",
    "store_ratio": "store / transcript",
}
TABLES = {
    "steps": ("One run of 200 steps", STEP_COLUMNS),
    "long": ("One run of 1,000 steps", STEP_COLUMNS),
    "many": ("200 concurrent runs of 10 steps", {"cpu_s": "CPU s", "wall_s": "wall s", "peak_mb": "peak MB"}),
    "stream": (
        "10 followed replies of 300 tokens",
        {"cpu_us": "CPU µs a token", "pieces_per_token": "pieces shown a token", "wall_s": "wall s"},
    ),
    "cold": ("Cold start to the first answer", {"launch_s": "wall s", "cpu_s": "CPU s", "peak_mb": "peak MB"}),
    "fsyncs": ("Disk syncs", {"fsyncs": "fsyncs a step"}),
    "kill": ("kill -9 inside a tool", {"trials": "trials", "repeated": "repeated effects", "lost": "lost runs"}),
}
SUMMARY = [
    ("CPU ms per step, 200 steps", "steps", "cpu_ms"),
    ("CPU ms per step, 1,000 steps", "long", "cpu_ms"),
    ("CPU s, 200 concurrent runs of 10 steps", "many", "cpu_s"),
    ("CPU µs per streamed and followed token", "stream", "cpu_us"),
    ("Cold start to the first answer, s", "cold", "launch_s"),
    ("Peak MB, 200 steps", "steps", "peak_mb"),
    ("Peak MB, 200 concurrent runs", "many", "peak_mb"),
    ("Disk syncs per step", "fsyncs", "fsyncs"),
    ("Store size ÷ transcript size, 200 steps", "steps", "store_ratio"),
    ("Store size ÷ transcript size, 1,000 steps", "long", "store_ratio"),
]
COMPARISONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "under": operator.lt,
    "exactly": operator.eq,
    "within 0.25 of": lambda value, bound: abs(value - bound) <= 0.25,  # a WAL checkpoint adds a few syncs
}
# Whose figure one of ours is set against, and how. None takes it as it is.
TIMES_LOWER = ("langgraph", lambda ours, theirs: theirs / ours)
SHARE = ("langgraph", operator.truediv)
OVER_FLOOR = ("floor", operator.truediv)
# A pair of bounds is for Backstay as it comes or with money limits, and for Backstay with everything on.
TARGETS = [
    ("CPU a step at 200 steps, times lower than LangGraph", "steps", "cpu_ms", TIMES_LOWER, "at least", 10),
    ("CPU a step at 1,000 steps, times lower", "long", "cpu_ms", TIMES_LOWER, "at least", 15),
    ("CPU of 200 concurrent runs, times lower", "many", "cpu_s", TIMES_LOWER, "at least", 7),
    ("Cold start, times quicker", "cold", "launch_s", TIMES_LOWER, "at least", 3),
    ("Peak memory at 200 steps, over LangGraph's", "steps", "peak_mb", SHARE, "under", 0.6),
    ("Peak memory of 200 concurrent runs, over LangGraph's", "many", "peak_mb", SHARE, "under", 0.6),
    ("CPU a step at 200 steps, over the floor's", "steps", "cpu_ms", OVER_FLOOR, "at most", (1.5, 1.8)),
    ("CPU of 200 concurrent runs, over the floor's", "many", "cpu_s", OVER_FLOOR, "at most", (2.5, 3.2)),
    ("CPU a followed token, over the floor's", "stream", "cpu_us", OVER_FLOOR, "at most", (1.5, 1.7)),
    ("CPU of a cold start, over the floor's", "cold", "cpu_s", OVER_FLOOR, "at most", (1.7, 2.0)),
    ("fsyncs a step", "fsyncs", "fsyncs", None, "within 0.25 of", 2),
    ("Store over transcript at 200 steps", "steps", "store_ratio", None, "at most", 2),
    ("Store over transcript at 1,000 steps", "long", "store_ratio", None, "at most", 2),
    ("Effects repeated after a kill", "kill", "repeated", None, "exactly", 0),
    ("Runs lost after a kill", "kill", "lost", None, "exactly", 0),
]


def figure(results, section, contender, key):
    """The median of a measurement or the total of a count; None if it was not taken or a sample failed."""
    samples = results.get(section, {}).get(contender)
    if not samples or None in samples:
        return None
    return (sum if section == "kill" else median)([sample[key] for sample in samples])


def number(value):
    if value is None:
        return "failed"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.2f}"


def print_table(title, header, rows):
    print(f"## {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def print_section(results, section):
    title, columns = TABLES[section]
    rows = [
        [name, str(len(samples)), *(number(figure(results, section, name, key)) for key in columns)]
        for name, samples in results[section].items()
    ]
    print_table(title, ["contender", "samples", *columns.values()], rows)


def print_summary(results, contenders):
    """Print the main figures side by side, as the manual has them."""
    rows = [
        [title, *(number(figure(results, section, name, key)) for name in contenders)]
        for title, section, key in SUMMARY
        if section in results
    ]
    print_table("Summary", ["Measure", *(CONTENDERS[name] for name in contenders)], rows)


def print_verdict(results, contenders):
    """Print how each of `contenders` stands against each target. Return whether none was missed."""
    rows, missed = [], False
    for title, section, key, ratio, comparison, bounds in TARGETS:
        if section not in results:
            continue
        usual, with_everything = bounds if isinstance(bounds, tuple) else (bounds, bounds)
        baseline, relate = ratio or (None, None)
        cells = []
        for contender in contenders:
            value, theirs = (figure(results, section, name, key) for name in (contender, baseline))
            if value is None or (ratio and theirs is None):
                cells.append("not measured")
                continue
            value = relate(value, theirs) if ratio else value
            met = COMPARISONS[comparison](value, with_everything if contender == "backstay-all" else usual)
            cells.append(f"{number(value)} {'met' if met else '**missed**'}")
            missed |= not met
        also = "" if with_everything == usual else f", or {with_everything} with everything on"
        rows.append([title, f"{comparison} {usual}{also}", *cells])
    print_table("Verdict", ["Figure", "Target", *(CONTENDERS[name] for name in contenders)], rows)
    return not missed
