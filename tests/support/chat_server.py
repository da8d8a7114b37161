"""A mock OpenAI-compatible chat completions server on the loopback interface."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULT_DELAY_SECONDS = 0.04


class ChatRequestHandler(BaseHTTPRequestHandler):
    server: "ChatServer"

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][-1]["content"]
        with server.lock:
            server.requests.append(request | {"authorization": self.headers["Authorization"]})
            overrides = server.script[text].pop(0) if server.script.get(text) else {}
            overrides = server.get_overrides(request) or overrides
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
        time.sleep(overrides.get("delay", DEFAULT_DELAY_SECONDS))
        with server.lock:
            server.active_count -= 1
        with suppress(ConnectionError):  # The client disconnects after a timeout.
            self.send_response(overrides.get("status", 200))
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "10")
            self.end_headers()
            self.wfile.write(json.dumps(self.build_body(text, overrides)).encode())

    def build_body(self, text, overrides):
        if "body" in overrides:
            return overrides["body"]
        if "status" in overrides:
            # Real servers echo an invalid key in their error message.
            message = overrides.get("error_message", f"Rejected {self.headers['Authorization']}")
            return {"error": {"message": message, "code": overrides.get("code")}}
        content = overrides.get("content", text.upper())
        message = {"role": "assistant", "content": content, "refusal": overrides.get("refusal")}
        choice = {"index": 0, "message": message, "finish_reason": overrides.get("finish", "stop")}
        return {"choices": [choice], "usage": overrides.get("usage")}

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    """A server that replies with the user message in uppercase, unless the response is overridden.

    An override is a dict with any of the keys delay, status, code, error_message, body, content, refusal, finish and
    usage.

    Attributes:
        script: The overrides for the successive requests with each user message.
        get_overrides: A function from a request to an override or None. It takes precedence over ``script``.
        requests: The received request bodies, each with its authorization header.
        max_active_count: The maximum number of concurrent requests.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChatRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = {}
        self.get_overrides = lambda request: None
        self.requests = []
        self.active_count = self.max_active_count = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def pop_request_texts(self):
        """Return the user messages received since the last call."""
        requests, self.requests = self.requests, []
        return [request["messages"][-1]["content"] for request in requests]
