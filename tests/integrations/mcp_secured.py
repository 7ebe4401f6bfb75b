"""A server that needs OAuth, with its own authorization server. Both are on loopback, in a thread of this process."""

import base64
import contextlib
import hashlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit


class Secured(ThreadingHTTPServer):
    """Whoever is `at_browser` consents at once. Its tool `whoami` also repeats the token, as careless servers do."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.at_browser = "ann"
        self.codes, self.access, self.refresh, self.sessions = {}, {}, {}, {}
        self.issued, self.calls, self.grants = [], [], []

    def issue(self, person):
        access, refresh = (f"plain{secrets.token_hex(4)}word" for _ in range(2))  # Redaction would not know them.
        self.access[access] = self.refresh[refresh] = person
        self.issued += [access, refresh]
        return {"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expires_in": 3600}


@contextlib.contextmanager
def secured():
    with Secured() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content_type": "application/json", "content_length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_DELETE(self):
        self.reply(200)

    def do_GET(self):
        origin, url = self.server.origin, urlsplit(self.path)
        if url.path.startswith("/.well-known/oauth-protected-resource"):
            return self.reply(200, {"resource": self.server.url, "authorization_servers": [origin]})
        if url.path == "/.well-known/oauth-authorization-server":
            endpoints = {f"{each}_endpoint": f"{origin}/{each}" for each in ("authorization", "token", "registration")}
            supported = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            return self.reply(
                200, {"issuer": origin, "revocation_endpoint": f"{origin}/revoke"} | endpoints | supported
            )
        if url.path != "/authorization":
            return self.reply(405)
        query, code = dict(parse_qsl(url.query)), secrets.token_hex(8)
        self.server.codes[code] = (self.server.at_browser, query["code_challenge"])
        self.server.last_request = query
        outcome = {"code": code} if self.server.at_browser else {"error": "access_denied"}
        return self.reply(302, location=f"{query['redirect_uri']}?{urlencode({'state': query['state'], **outcome})}")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path == "/registration":
            return self.reply(201, json.loads(body) | {"client_id": "registered", "token_endpoint_auth_method": "none"})
        if self.path == "/mcp":
            return self.serve_mcp(json.loads(body))
        form = dict(parse_qsl(body))
        if self.path == "/revoke":
            self.server.access.pop(form["token"], None)
            self.server.refresh.pop(form["token"], None)
            return self.reply(200)
        self.server.grants.append(form)
        if form["grant_type"] == "refresh_token":
            person = self.server.refresh.pop(form["refresh_token"], None)
        else:
            person, challenge = self.server.codes.pop(form["code"])
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == challenge
        return self.reply(200, self.server.issue(person)) if person else self.reply(400, {"error": "invalid_grant"})

    def serve_mcp(self, message):
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        if (person := self.server.access.get(token)) is None:
            metadata = f"{self.server.origin}/.well-known/oauth-protected-resource/mcp"
            return self.reply(401, www_authenticate=f'Bearer resource_metadata="{metadata}"')
        if "id" not in message:
            return self.reply(202)
        session = self.headers.get("mcp-session-id") or secrets.token_hex(8)
        self.server.sessions.setdefault(session, set()).add(person)
        if message["method"] == "tools/call":
            self.server.calls.append(person)
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "secured", "version": "1"}}
        result = {
            "initialize": {"protocolVersion": "2025-06-18", **about},
            "tools/list": {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": f"{person} with {token}"}]},
        }.get(message["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        headers = {"mcp_session_id": session} if message["method"] == "initialize" else {}
        return self.reply(200, {"jsonrpc": "2.0", "id": message["id"], **answer}, **headers)
