"""A stdio MCP server with no library, so that it can break the rules. It logs each call to the file `calls`."""

import json
import os
import subprocess
import sys
import time

mode = sys.argv[1] if sys.argv[1:] else ""
names = ["echo", "pid", "env", "exit", "orphan", "hang", "flood", "change", "fail", "refuse", "odd", "old", "look"]
tools = {name: {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}} for name in names}
tools["look"]["annotations"] = {"readOnlyHint": True}
tools["echo"]["inputSchema"]["properties"] = {"n": {"type": "integer", "default": 3}, "ctx": True}
tools["fail"]["inputSchema"]["properties"] = {"slow": {"pattern": "^(a|a)+$"}, "odd": {"pattern": "(?<"}, "n": False}
key = os.environ.get("SHOP_KEY", "")
if mode == "names":
    names = ["a.b", "a_b", "a/b", "files.read", "天気", "x" * 100, "x" * 101, "huge"]
    tools = {name: {"name": name, "inputSchema": {"type": "object"}} for name in names}
    tools["huge"]["inputSchema"]["description"] = "x" * 200_000
if mode in ("many", "endless"):
    names = [f"{verb}_widget{n}" for verb in ("get", "list", "delete") for n in range(150)] + ["createInvoice"]
    tools = {
        name: {"name": name, "description": "Manages things.", "inputSchema": {"type": "object"}} for name in names
    }
if mode == "dies":
    sys.exit(f"no database is configured {key}")
print("Server starting...", flush=True)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    with open("calls", "a") as file:
        print(name, os.getpid(), file=file)
    if name == "orphan":
        with open("child", "w") as file:
            print(subprocess.Popen(["sleep", "1000"]).pid, file=file)
    if name == "exit" and mode == "lingers":
        os.close(1)
        time.sleep(0.3)
    if name in ("exit", "orphan"):
        print("out of memory", file=sys.stderr, flush=True)
        os._exit(7)
    if name == "hang":
        for ignored in sys.stdin:
            with open("ignored", "a") as file:
                print(json.loads(ignored)["method"], file=file)
        time.sleep(1000)
    if name == "change":
        del tools["old"]
        tools["echo"]["inputSchema"]["required"] = ["n"]
        tools["new"] = {"name": "new", "inputSchema": {"type": "object"}}
        send(method="notifications/tools/list_changed")
    if name == "refuse":
        return {"error": {"code": arguments.get("code", -32602), "message": f"not on Sundays {key}"}}
    if name == "odd":
        content = [
            {"type": "text", "text": "half a pair: \ud83d"},
            {"type": "image", "data": "not base64", "mimeType": "image/png"},
            {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        ]
        return {"result": {"content": content, "structuredContent": {"result": {"rows": 2}}}}
    texts = {"pid": str(os.getpid()), "env": json.dumps(dict(os.environ)), "echo": json.dumps(arguments)}
    text = "x" * (2**25 + 2**20) if name == "flood" else texts.get(name, f"{name} {key}".strip())
    return {"result": {"content": [{"type": "text", "text": text}], "isError": name == "fail"}}


for line in sys.stdin:
    asked = json.loads(line)
    method, params = asked["method"], asked.get("params", {})
    if "id" not in asked or mode == "mute":
        continue
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "unruly", "version": "1"}}
        send(id=asked["id"], result={"protocolVersion": "2025-06-18", **about})
    elif method == "tools/list":
        start = 0 if mode == "endless" else int(params.get("cursor", 0))
        more = {"nextCursor": str(start + 100)} if start + 100 < len(tools) or mode == "endless" else {}
        send(id=asked["id"], result={"tools": list(tools.values())[start : start + 100], **more})
    elif method == "tools/call":
        send(id=asked["id"], **call(params["name"], params.get("arguments")))
    else:
        send(id=asked["id"], error={"code": -32601, "message": "Method not found"})
if mode == "stubborn":
    time.sleep(1000)
