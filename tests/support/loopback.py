"""HTTP servers on the loopback interface: the shared base, and a file server."""

import hashlib
import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    """Base class of the test servers' handlers.

    `self.server.owner` is the object that holds the server's state, such as a `FileServer`.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        """Suppress the access log."""

    def send(self, status, body=b"", headers=None, length=None):
        """Send a response. `length` overrides the Content-Length header."""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    """A threaded server that accepts hundreds of simultaneous connections."""

    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Print a handler's exception, except the `OSError` that a killed client causes."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


@contextmanager
def serve_on_loopback(handler, owner):
    """Run `handler` on a free port, set `owner.url` to the address, and yield `owner`."""
    with _Server(("127.0.0.1", 0), handler) as server:
        server.owner = owner
        owner.url = f"http://127.0.0.1:{server.server_port}"
        # The short poll interval makes `shutdown` return quickly.
        options = {"poll_interval": 0.01}
        threading.Thread(target=server.serve_forever, kwargs=options, daemon=True).start()
        try:
            yield owner
        finally:
            server.shutdown()


class FileServer:
    """A file server with the URL layouts of the Hugging Face Hub and of a storage bucket.

    Attributes:
        files: The content of each file, by URL path.
        failures: A queue of failures, one for each download: an HTTP status, or "disconnect" to
            close the connection after half of the body.
        downloads: The file name and start offset of each download.
        validator: How the server handles the ETag, which HTTP calls a validator. "honoured" resumes
            a download only if If-Range matches the ETag. "ignored" sends an ETag but ignores
            If-Range. "absent" sends no ETag.
    """

    def __init__(self):
        self.files, self.failures, self.downloads = {}, [], []
        self.validator = "honoured"

    def serve(self):
        """Return a context manager that runs the server and yields this object."""
        return serve_on_loopback(_FileHandler, self)

    def add_to_hub(self, revision, name, data, repository="openai/mrcr"):
        """Add the file `name` to the commit `revision` of a dataset repository."""
        self.files[f"/datasets/{repository}/resolve/{revision}/{name}"] = data


class _FileHandler(Handler):
    """The HTTP handler of a `FileServer`."""

    def do_GET(self):
        owner, path = self.server.owner, unquote(self.path)
        if path.startswith("/api/datasets/"):
            return self._send_repository_listing(path.partition("?")[0])
        data = owner.files.get(path)
        if data is None:
            return self.send(404, headers={"X-Error-Code": "EntryNotFound"})
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        headers = {"ETag": etag, "X-Repo-Commit": path.partition("/resolve/")[2][:40]}
        if self.command == "HEAD":
            return self.send(200, data, headers)
        start = 0
        if owner.validator == "absent":
            del headers["ETag"]
        may_resume = owner.validator != "honoured" or self.headers.get("If-Range", etag) == etag
        if "Range" in self.headers and may_resume:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        owner.downloads.append((path.rpartition("/")[2], start))
        failure = owner.failures.pop(0) if owner.failures else None
        if isinstance(failure, int) or start >= len(data):
            return self.send(failure or 416)  # 416 is Range Not Satisfiable.
        remainder = data[start:]
        self.close_connection = is_truncated = failure == "disconnect"
        body = remainder[: len(remainder) // 2] if is_truncated else remainder
        return self.send(206 if start else 200, body, headers, length=len(remainder))

    do_HEAD = do_GET

    def _send_repository_listing(self, path):
        """Send the Hub's repository info or file tree. `main` is the commit added last."""
        _, _, _, namespace, repository, *route = path.split("/")
        files = self.server.owner.files
        prefix = f"/datasets/{namespace}/{repository}/resolve/"
        # Each entry is a commit hash of 40 characters, a slash and a file name.
        entries = [url.removeprefix(prefix) for url in files if url.startswith(prefix)]
        if not entries:
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = route[1] if route[1:] and route[1] != "main" else entries[-1][:40]
        names = [entry[41:] for entry in entries if entry.startswith(commit)]
        if route[:1] == ["tree"]:
            body = [_make_tree_entry(name, files[f"{prefix}{commit}/{name}"]) for name in names]
        else:
            siblings = [{"rfilename": name} for name in names]
            body = {"id": f"{namespace}/{repository}", "sha": commit, "siblings": siblings}
        return self.send(200, json.dumps(body).encode(), {"Content-Type": "application/json"})


def _make_tree_entry(name, data):
    """Return one file's entry in the Hub's file tree."""
    return {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
