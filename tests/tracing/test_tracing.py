"""Spans and metrics as a collector gets them: a real SDK in a real process, and its OTLP export, decoded."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics

from tests.integrations.mcp_peers import UNRULY

SECRET = "hunter2-" + "Zq81xPw0" * 3
APP = '''
import os, signal
from opentelemetry import trace
from backstay import *
from backstay.testing import ScriptedModel, Turn, call

tracer, PRICE = trace.get_tracer("host"), Price(input=2, output=10)

@tool(effect="read", cost=0.25)
def lookup(q: str, password: str = "") -> str:
    """Look something up."""
    with tracer.start_as_current_span("own " + q):
        return "Paris " + os.environ["SHOP_TOKEN"]

@tool(effect="read")
async def broken() -> str:
    """Fail."""
    with tracer.start_as_current_span("own async"):
        pass
    raise KeyError("Lyon")

@tool
def die() -> str:
    """Be killed."""
    trace.get_tracer_provider().force_flush()
    os.kill(os.getpid(), signal.SIGKILL)

@tool(approval=True)
def refund() -> str:
    """Refund."""
    return "Refunded"

def agent(name, *script, tools=(), **how):
    model = ScriptedModel(script, name="anthropic:claude", price=PRICE)
    return Agent(name, model=model, tools=[lookup, broken, die, refund, *tools], **how)

mortal = agent("mortal", call(lookup, q="a"), call(die), "Done")
asker = agent("asker", call(refund), "Refunded it")
boss = agent("boss", call("asker", task="Go"), "Done", tools=[asker])
plain = agent("plain", "Hello")
rt = Runtime("agents.db", agents=[mortal, boss, plain], drive="own")
'''
HOST = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from app import *

provider = TracerProvider(resource=Resource({"service.name": "host"}))
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
"""


def plain(pairs):
    def value(given):
        found = getattr(given, given.WhichOneof("value"))
        return [value(each) for each in found.values] if given.HasField("array_value") else found

    return {pair.key: value(pair.value) for pair in pairs}


@dataclass
class Span:
    raw: object
    service: str

    def __getattr__(self, name):
        return getattr(self.raw, name)

    def __getitem__(self, name):
        return plain(self.raw.attributes).get(name)


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        self.folder, self.spans, self.metrics, self.bytes, self.headers = folder, [], {}, b"", {}
        super().__init__(("127.0.0.1", 0), Handler)

    def python(self, *arguments, code=0, **variables):
        url = f"http://127.0.0.1:{self.server_port}"
        env = {name: value for name, value in os.environ.items() if not re.match("(?i)OTEL_|BACKSTAY_|.*_PROXY", name)}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "SHOP_TOKEN": SECRET, **variables}
        how = {"cwd": self.folder, "env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *arguments], **how)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        self.spans.sort(key=lambda span: span.start_time_unix_nano)
        return done

    def host(self, code, **how):
        return self.python("-c", HOST + textwrap.dedent(code), **how)

    def command(self, *arguments, app="app:rt", **how):
        return self.python("-m", "backstay", "--app", app, "--json", *arguments, **how)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def below(self, parent):
        return [span.name for span in self.spans if span.parent_span_id == parent.span_id]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, kept = self.rfile.read(int(self.headers["content-length"])), self.server
        kept.bytes, kept.headers = kept.bytes + body, self.headers
        if self.path == "/v1/traces":
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = plain(each.resource.attributes)["service.name"]
                kept.spans += [Span(span, service) for scope in each.scope_spans for span in scope.spans]
        else:
            for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                kept.metrics |= {metric.name: metric for scope in each.scope_metrics for metric in scope.metrics}
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def collecting(folder):
    (folder / "app.py").write_text(APP)
    with Collector(folder) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.1,)).start()
        try:
            yield collector
        finally:
            collector.shutdown()


@pytest.fixture
def otlp(tmp_path):
    with collecting(tmp_path) as collector:
        yield collector


@pytest.mark.long
def test_the_commands_export_one_trace_across_a_kill_with_the_conventions_names(otlp):
    otlp.command("run", "Go", "--agent", "mortal", "--run-id", "r", code=-9)
    done = otlp.command("resume", "r", OTEL_SERVICE_NAME="second", OTEL_EXPORTER_OTLP_HEADERS="x-team=shop")
    assert json.loads(done.stdout)["status"] == "completed" and otlp.headers["x-team"] == "shop"
    assert [(span.service, span.name) for span in otlp.spans] == [
        *(("backstay", name) for name in ("chat claude", "execute_tool lookup", "own a", "chat claude")),
        *(("second", name) for name in ("invoke_agent mortal", "execute_tool die", "chat claude")),
    ]
    assert len({span.trace_id for span in otlp.spans}) == 1
    first, lookup, _, _, resumed, died, last = otlp.spans
    assert resumed.parent_span_id == first.parent_span_id and resumed["backstay.run.resumed"]
    assert (died["error.type"], died.status.code) == ("interrupted", died.status.STATUS_CODE_ERROR)
    assert (resumed[names.GEN_AI_OPERATION_NAME], resumed[names.GEN_AI_AGENT_NAME]) == ("invoke_agent", "mortal")
    assert (last[names.GEN_AI_PROVIDER_NAME], last[names.GEN_AI_REQUEST_MODEL]) == ("anthropic", "claude")
    assert last.kind == last.SPAN_KIND_CLIENT and last[names.GEN_AI_RESPONSE_FINISH_REASONS] == ["stop"]
    assert (lookup[names.GEN_AI_TOOL_NAME], lookup[names.GEN_AI_TOOL_CALL_ID]) == ("lookup", "c00000001")
    used = {key for span in otlp.spans for key in plain(span.attributes) if key.startswith("gen_ai.")}
    assert used - {value for value in vars(names).values() if isinstance(value, str)} == {"gen_ai.usage.cost"}

    tokens = otlp.metrics[gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE].histogram.data_points
    assert {plain(point.attributes)[names.GEN_AI_TOKEN_TYPE]: point.sum for point in tokens} == {
        "input": last[names.GEN_AI_USAGE_INPUT_TOKENS],
        "output": last[names.GEN_AI_USAGE_OUTPUT_TOKENS],
    }
    seconds = otlp.metrics[gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION]
    timed = {plain(point.attributes)[names.GEN_AI_OPERATION_NAME] for point in seconds.histogram.data_points}
    assert (seconds.unit, timed) == ("s", {"chat", "invoke_agent"})


BUSY = """
first = Turn("Thinking of Nice", [call(lookup, q="a", password="swordfish"), call(broken), call("missing")])
busy = agent("busy", first, "It is Marseille", instructions="Speak of Toulouse")
busy.model = [ScriptedModel([BadKey("No key for Lille", refused=True)], name="openai-chat:gpt"), busy.model]
with Runtime("agents.db", capture_content=%s) as own, tracer.start_as_current_span("request"):
    usage = own.run(busy, "Ask about Brest", attachments=[Image(b"GIF8 Dijon")]).usage
    print([usage.input_tokens, usage.output_tokens, usage.usd], flush=True)
    os._exit(0)  # the spans are out by the time that the run returns
"""


def test_spans_nest_under_the_hosts_with_usage_cost_and_errors_but_no_content(otlp):
    usage = json.loads(otlp.host(BUSY % False).stdout)
    (run,), (lookup,), (broken,) = map(otlp.named, ("invoke_agent busy", "execute_tool lookup", "execute_tool broken"))
    tools = ["execute_tool broken", "execute_tool lookup", "execute_tool missing"]
    assert run.parent_span_id and sorted(otlp.below(run)) == ["chat claude", "chat claude", "chat gpt", *tools]
    assert (otlp.below(lookup), otlp.below(broken)) == (["own a"], ["own async"])
    assert [run[f"gen_ai.usage.{name}"] for name in ("input_tokens", "output_tokens", "cost")] == pytest.approx(usage)
    assert sum(span["gen_ai.usage.cost"] or 0 for span in otlp.spans if span is not run) == pytest.approx(usage[2])
    assert {span.name: span["error.type"] for span in otlp.spans if span.status.code} == {
        "chat gpt": "bad_key",
        "execute_tool broken": "KeyError",
        "execute_tool missing": "not_started",
    }
    for word in ("Paris", "Lyon", "Nice", "Marseille", "Toulouse", "Lille", "Brest", "Dijon", "swordfish", SECRET):
        assert word.encode() not in otlp.bytes


def test_content_is_recorded_when_asked_for_and_is_redacted(otlp):
    otlp.host(BUSY % True)
    (run,), (lookup,), (_, last) = map(otlp.named, ("invoke_agent busy", "execute_tool lookup", "chat claude"))
    user, assistant, result, *_ = json.loads(last[names.GEN_AI_INPUT_MESSAGES])
    assert (user["role"], user["parts"][0]) == ("user", {"type": "text", "content": "Ask about Brest"})
    hidden = {"q": "a", "password": "[redacted]"}
    assert assistant["parts"][1] == {"type": "tool_call", "id": "c00000001", "name": "lookup", "arguments": hidden}
    assert result["parts"] == [{"type": "tool_call_response", "id": "c00000001", "response": "Paris [redacted]"}]
    assert json.loads(last[names.GEN_AI_SYSTEM_INSTRUCTIONS]) == [{"type": "text", "content": "Speak of Toulouse"}]
    answer = {"role": "assistant", "parts": [{"type": "text", "content": "It is Marseille"}], "finish_reason": "stop"}
    assert json.loads(last[names.GEN_AI_OUTPUT_MESSAGES]) == json.loads(run[names.GEN_AI_OUTPUT_MESSAGES]) == [answer]
    assert json.loads(lookup[names.GEN_AI_TOOL_CALL_ARGUMENTS]) == hidden
    assert lookup[names.GEN_AI_TOOL_CALL_RESULT] == "Paris [redacted]"
    assert "Lyon" in otlp.named("execute_tool broken")[0].status.message
    assert not any(word.encode() in otlp.bytes for word in (SECRET, "swordfish", "Dijon"))


@pytest.mark.long
def test_a_run_keeps_its_submitters_trace_in_other_processes_with_its_subagent_nested(otlp):
    otlp.host("""
        with Runtime("agents.db", drive="none") as front, tracer.start_as_current_span("request"):
            front.start(boss, "Go", run_id="r")
        rt.resume("r")
    """)
    otlp.host("""
        with tracer.start_as_current_span("approval"):
            rt.approve(rt.get("r").approvals[0].id, by="ops")
            assert rt.wait("r").output == "Done"
    """)
    (request,), (approval,), stretches = map(otlp.named, ("request", "approval", "invoke_agent boss"))
    assert {span.trace_id for span in otlp.spans if span is not approval} == {request.trace_id}
    assert otlp.below(request) == ["invoke_agent boss"] * 2
    assert [span["backstay.run.status"] for span in stretches] == ["waiting", "completed"]
    assert [link.span_id for link in stretches[1].links] == [approval.span_id]
    assert [otlp.below(span) for span in otlp.named("execute_tool asker")] == [["invoke_agent asker"]] * 2
    asked, approved = otlp.named("invoke_agent asker")
    assert [event.name for event in asked.events] == ["backstay.approval_asked"]
    assert otlp.below(approved) == ["execute_tool refund", "chat claude"]


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """One host does all this, since a process is costly."""
    with collecting(tmp_path_factory.mktemp("day")) as otlp:
        otlp.done = otlp.host(f"""
            from backstay.integrations.mcp import McpServer

            rt.map(agent("each", Turn(calls=[call(lookup, q="a")], delay=0.05), "Done"), "a b c".split())
            rt.run(plain, "Hi", budget=Budget(usd=0.000001))
            rt.run(agent("a", call("s__refuse"), "Done", tools=[McpServer("s", command={UNRULY})]), "Go")

            brief = Agent("brief", model=ScriptedModel(lambda _: "Hello " * 500, summary="They greeted."))
            for _ in range(3):
                rt.run(brief, "Hi", thread="t")
            rt.compact("t")
            rt.run(brief, "Again", thread="t")

            provider.sampler.should_sample = lambda *_, **__: 1 / 0
            print(rt.run(agent("sturdy", call(lookup, q="a"), "Done"), "Go").output)
        """)
    return otlp


def test_runs_side_by_side_keep_apart_and_a_stopped_one_says_why(day):
    runs = day.named("invoke_agent each")
    assert len({run.trace_id for run in runs}) == 3 and not any(run.parent_span_id for run in runs)
    assert [day.below(run) for run in runs] == [["chat claude", "execute_tool lookup", "chat claude"]] * 3
    assert day.named("invoke_agent plain")[0]["error.type"] == "usd"


def test_the_mcp_librarys_own_spans_hold_no_words_of_an_error(day):
    assert "MCP send tools/call refuse" in day.below(day.named("execute_tool s__refuse")[0])
    assert b"Sundays" not in day.bytes


def test_a_summary_is_a_chat_of_its_own(day):
    summary, reply = day.named("chat scripted")[-2:]
    assert summary["backstay.errand"] and summary["gen_ai.usage.input_tokens"] and not reply["backstay.errand"]
    assert summary.parent_span_id == reply.parent_span_id


def test_a_sampler_that_raises_costs_the_run_nothing(day):
    assert day.done.stdout == "Done\n" and "ZeroDivisionError" in day.done.stderr


@pytest.mark.long
def test_the_commands_leave_an_apps_own_sdk_in_place(otlp):
    (otlp.folder / "own.py").write_text(HOST)
    done = otlp.command("run", "Hi", "--agent", "plain", app="own:rt")
    assert [span.service for span in otlp.spans] == ["host", "host"] and "Overriding" not in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "console"}, "invoke_agent plain"),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "use otlp, console or none"),
    ],
)
def test_the_variables_can_send_spans_elsewhere_or_nowhere_and_never_spoil_the_output(otlp, variables, said):
    done = otlp.command("run", "Hi", "--agent", "plain", **variables)
    assert json.loads(done.stdout)["output"] == "Hello" and said in done.stderr and not otlp.spans


def test_without_the_extra_a_command_names_it_and_goes_on(otlp):
    (otlp.folder / "bare.py").write_text("import sys\nsys.modules['opentelemetry.sdk'] = None\nfrom app import rt")
    done = otlp.command("run", "Hi", "--agent", "plain", app="bare:rt")
    assert json.loads(done.stdout)["output"] == "Hello" and "backstay[otel]" in done.stderr


def test_a_deferred_call_has_a_span_for_its_start_and_one_for_its_result(tmp_path):
    with collecting(tmp_path) as collector:
        collector.host("""
            claim = tool(lambda: Deferred("claim-7"), name="claim", description="Claim.")
            run = rt.run(agent("clerk", call(claim), "Done", tools=[claim]), "Go")
            rt.resolve("claim-7", "Paid")
            rt.wait(run)
        """)
    began, ended = collector.named("execute_tool claim")
    assert (began["backstay.tool.outcome"], began["backstay.wait.key"]) == ("deferred", "claim-7")
    assert (ended["backstay.tool.outcome"], ended.trace_id) == ("ok", began.trace_id)


def test_an_overtaking_run_and_its_withdrawal_are_traced(otlp):
    otlp.host("""
        desk = agent("desk", call(refund), call("withdraw_pending_call", call="c00000001"), "Dropped")
        rt.run(desk, "Refund me", thread="t")
        rt.run(desk, "Never mind", thread="t", if_busy="overtake")
    """)
    _, second = otlp.named("invoke_agent desk")
    assert second["backstay.run.overtakes"] is True
    assert otlp.below(second) == ["chat claude", "execute_tool withdraw_pending_call", "chat claude"]


def test_each_agent_of_a_handoff_has_its_own_span_in_one_trace(otlp):
    otlp.host("""
        rt.run(agent("triage", call("transfer_to_billing"), handoffs=[agent("billing", "", "Done")]), "Go")
        rt.close()
    """)
    (triage,), (billing,) = otlp.named("invoke_agent triage"), otlp.named("invoke_agent billing")
    assert (triage["backstay.run.status"], triage["backstay.handoff.agent"]) == ("handed_off", "billing")
    assert (billing["backstay.run.status"], billing.trace_id) == ("completed", triage.trace_id)
    assert otlp.below(billing) == ["chat claude"] and "execute_tool transfer_to_billing" in otlp.below(triage)
