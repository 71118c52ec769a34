"""A loopback relay, for what the local server's own faults and log do not cover.

It shows headers and bodies, acts between a change and its reply, and plays a server that is wrong.
"""

import http.client
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    def matches(self, pattern):
        return re.search(pattern, f"{self.method} {self.path}") is not None


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._upstream = urlsplit(upstream).netloc
        self._rules = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def on(self, pattern, *actions):
        """Give each action one matching request: `action(request, forward)` returns the reply."""
        self._rules += [(pattern, action) for action in actions]

    def always(self, pattern, action):
        self.on(pattern, *[action] * 1000)

    @property
    def is_spent(self):
        return not self._rules

    def seen(self, pattern):
        return [request for request in self.requests if request.matches(pattern)]

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            rule = next((rule for rule in self._rules if request.matches(rule[0])), None)
            if rule:
                self._rules.remove(rule)
        return rule[1](request, self.forward) if rule else self.forward(request)

    def forward(self, request):
        connection = http.client.HTTPConnection(self._upstream)
        try:
            headers = {**request.headers, "Content-Length": str(len(request.body))}
            connection.request(request.method, request.path, request.body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), dict(reply.headers))
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(Request(self.command, self.path, dict(self.headers), body))
        if reply is None:
            self.close_connection = True
            return
        headers = {"Content-Length": str(len(reply.body)), **reply.headers}
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)
        self.close_connection |= int(headers["Content-Length"]) != len(reply.body)

    do_GET = do_PUT = do_POST = do_DELETE = relay


def answers(document, status=200):
    return lambda request, forward: Reply(status, json.dumps(document).encode())


def refuses(status, message="refused"):
    return answers({"error": {"message": message}}, status)


def loses_reply(then=lambda: None):
    def action(request, forward):
        forward(request)
        then()

    return action


def cuts_reply(size, *, admitting=False):
    def action(request, forward):
        reply = forward(request)
        reply.body = reply.body[:size]
        if admitting:
            reply.headers["Content-Length"] = str(size)
        return reply

    return action


def passes(request, forward):
    return forward(request)
