"""Real inference servers on loopback, for the model file in `INSPECT_MRCR_TEST_GGUF`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

_MODEL_PATH = os.environ.get("INSPECT_MRCR_TEST_GGUF")


class Server:
    """A running server, with its log and the `eval()` options that select it."""

    def __init__(self, log_path, **options):
        self.options, self._log = options, log_path.open(errors="replace")

    def read_new_log_text(self):
        """Return the text that the server has logged since the previous call."""
        time.sleep(0.2)  # Give the server time to flush its log.
        return self._log.read()


@contextmanager
def _start_process(command, directory, port, health_path, environment=None):
    """Start `command`, wait until `health_path` responds, and yield the path of its log."""
    if not (_MODEL_PATH and shutil.which(command[0])):
        pytest.skip(f"needs INSPECT_MRCR_TEST_GGUF, and {command[0]} on the PATH")
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            # Poll for up to 60 seconds.
            for _ in range(300):
                assert process.poll() is None, log_path.read_text()
                try:
                    httpx.get(f"http://127.0.0.1:{port}{health_path}").raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(0.2)
            yield log_path
        finally:
            process.terminate()


def _find_free_port():
    """Return an unused TCP port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_llama_server(directory, context_window, *flags):
    """Start llama-server with `context_window` tokens of context, and yield a `Server`."""
    port = _find_free_port()
    command = ["llama-server", "-m", _MODEL_PATH, "-c", str(context_window), *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with _start_process(command, directory, port, "/health") as log_path:
        url = f"http://127.0.0.1:{port}/v1"
        yield Server(log_path, model="openai-api/local/model", model_base_url=url)


@contextmanager
def start_ollama(directory, context_window):
    """Start Ollama with `context_window` tokens of context, and yield a `Server`."""
    port = _find_free_port()
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_DEBUG": "1"}
    environment = {**os.environ, **settings, "HOME": str(directory)}
    with _start_process(["ollama", "serve"], directory, port, "/", environment) as log_path:
        (directory / "Modelfile").write_text(
            f"FROM {_MODEL_PATH}\nPARAMETER num_ctx {context_window}\n"
        )
        create_command = ["ollama", "create", "model"]
        subprocess.run(
            create_command, cwd=directory, env=environment, check=True, capture_output=True
        )
        yield Server(log_path, model="ollama/model", model_base_url=f"http://127.0.0.1:{port}/v1")
