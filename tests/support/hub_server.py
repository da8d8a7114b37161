"""A mock Hugging Face hub on the loopback interface, whose repositories are local directories."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import transformers.utils.hub
from huggingface_hub import constants

ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|tree|revision)/[^/]+/?(.*)")


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(f"{self.command} {path}")
        if self.server.is_offline:
            return None
        match = ROUTE.fullmatch(path)
        if not match or match[1] not in self.server.repositories:
            return self.send_reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        model, endpoint, file_name = match.groups()
        directory = Path(self.server.repositories[model])
        commit = compute_sha1(f"{model}{self.server.push_count}".encode())
        if endpoint == "revision":
            return self.send_reply(200, json.dumps({"id": model, "sha": commit}).encode(), {})
        if endpoint == "tree" and not file_name:
            return self.send_reply(200, json.dumps(list_repository(directory)).encode(), {})
        if not (directory / file_name).is_file():
            return self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (directory / file_name).read_bytes()
        return self.send_reply(200, content, {"ETag": f'"{compute_sha1(content)}"', "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET

    def send_reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def list_repository(directory):
    return [
        {
            "type": "file",
            "path": path.relative_to(directory).as_posix(),
            "size": path.stat().st_size,
            "oid": compute_sha1(path.read_bytes()),
        }
        for path in directory.rglob("*")
        if path.is_file()
    ]


class HubServer(ThreadingHTTPServer):
    """A server that this process uses as its hub, with an empty download cache in ``cache_directory``.

    Attributes:
        repositories: The directory of each repository by name.
        requests: The method and path of each request.
        push_count: Increment this to give every repository a new commit.
        is_offline: Whether to close each connection without a response.
    """

    def __init__(self, monkeypatch, cache_directory):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.cache_directory = cache_directory
        self.repositories = {}
        self.requests = []
        self.push_count = 0
        self.is_offline = False
        url = f"http://127.0.0.1:{self.server_port}"
        # huggingface_hub reads its environment variables at import time.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def stop_responding(self):
        """Stop responding, and clear ``requests``."""
        self.is_offline = True
        self.requests = []

    def pop_downloaded_files(self):
        """Return the names of the files that were downloaded, and clear ``requests``."""
        requests, self.requests = self.requests, []
        downloads = (request for request in requests if request.startswith("GET") and "/resolve/" in request)
        return [request.rpartition("/")[2] for request in downloads]
