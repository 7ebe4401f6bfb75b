import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.components import ROOT
from tests.models.server import chunk, sse

EXAMPLE = str(ROOT / "examples/learning.py")


def has_learned(out):
    return all(each in out for each in ("Before: Summer Party", "accepted:", "After: expense-claims.md"))


def test_the_example_learns_with_no_key(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert has_learned(out := capsys.readouterr().out) and "scripted model" in out


def test_given_a_key_the_example_asks_the_provider(capsys, monkeypatch):
    scripted, keys = runpy.run_path(EXAMPLE)["scripted"], set()

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            keys.add(self.headers["Authorization"])
            said = [SimpleNamespace(text=each["content"]) for each in body["messages"] if each["role"] != "system"]
            system = "".join(each["content"] for each in body["messages"] if each["role"] == "system")
            line = scripted(SimpleNamespace(instructions=system, messages=said))
            if isinstance(line, str) or (isinstance(line, dict) and "tools" not in body):
                reply = chunk("stop", content=line if isinstance(line, str) else json.dumps(line))
            else:
                name, given = (
                    ("submit_answer", json.dumps(line)) if isinstance(line, dict) else (line.name, line.arguments)
                )
                calls = [{"index": 0, "id": "a", "type": "function", "function": {"name": name, "arguments": given}}]
                reply = chunk("tool_calls", tool_calls=calls)
            self.send_response(200)
            self.end_headers()
            usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
            self.wfile.write(sse(reply, usage, "[DONE]").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("BACKSTAY_MODEL", "openai-chat:test")
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
        try:
            runpy.run_path(EXAMPLE, run_name="__main__")
        finally:
            server.shutdown()
    assert has_learned(out := capsys.readouterr().out) and "scripted model" not in out
    assert keys == {"Bearer not-a-real-key"}
