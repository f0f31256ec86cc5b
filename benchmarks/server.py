"""A loopback chat server in a separate process, so that it does not share the benchmark's GIL."""

import json
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import SimpleNamespace

from tests.support.loopback import Handler, serve_on_loopback
from tests.support.providers import ScriptedServer

# The text after the prefix in every reply. Its length is typical, so grading takes a typical time.
REPLY_PASSAGE = " A reply of ordinary words, like No passage in the Conversation." * 30


class _ChatHandler(Handler):
    def do_POST(self) -> None:
        """Reply with the question's prefix and `REPLY_PASSAGE`, without parsing the request."""
        request_bytes = int(self.headers["Content-Length"])
        # The question, "Prepend PREFIX to ...", is in the last 400 bytes.
        request_end = self.rfile.read(request_bytes)[-400:].decode(errors="ignore")
        time.sleep(self.server.owner.delay)  # type: ignore[attr-defined]
        word_after_prepend = request_end.rpartition("Prepend ")[2].partition(" ")[0]
        prefix = "".join(filter(str.isalnum, word_after_prepend))
        message = {"role": "assistant", "content": prefix + REPLY_PASSAGE}
        response = {
            "id": "1",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {
                "prompt_tokens": request_bytes // 5,  # A token is about 5 bytes.
                "completion_tokens": 400,
                "total_tokens": 0,
            },
        }
        self.send(200, json.dumps(response).encode(), {"Content-Type": "application/json"})


def _serve_requests(delay: float, connection: Connection) -> None:
    """Start the server, send its URL on `connection`, and block until the process is terminated."""
    with serve_on_loopback(_ChatHandler, SimpleNamespace(delay=delay)) as server:
        connection.send(server.url)
        connection.recv()


@contextmanager
def run_chat_server(delay: float = 0) -> Iterator[tuple[list[str], str]]:
    """Run a server that replies after `delay` seconds. Yield its `inspect eval` flags and URL."""
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=_serve_requests, args=(delay, child_connection))
    process.start()
    try:
        # This object only formats the flags. It serves nothing.
        endpoint = ScriptedServer(script=None)
        endpoint.url = url = parent_connection.recv()  # type: ignore[attr-defined]
        yield endpoint.get_cli_flags(), url
    finally:
        process.terminate()
