"""Measurement of the wall time and peak memory of a subprocess."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# A child process's peak memory starts at that of its parent. So the command is started by this
# small launcher process, and the benchmark's own memory is not counted.
_LAUNCHER_SCRIPT = """
import json, resource, subprocess, sys
process = subprocess.run(sys.argv[1:], capture_output=True, text=True)
max_rss = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([process.returncode, max_rss, process.stdout, process.stderr]))
"""
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Row(NamedTuple):
    """One row of the table of benchmark results."""

    description: str
    result: str


class ProcessMeasurement(NamedTuple):
    """A process's wall time, peak memory and standard output."""

    seconds: float
    gigabytes: float
    output: str


def run_program(program: str, *arguments: object) -> ProcessMeasurement:
    """Run and measure `program`, an executable of this Python environment.

    Raises:
        RuntimeError: If its exit code is not 0.
    """
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    start_time = time.perf_counter()
    launcher_output = subprocess.check_output([sys.executable, "-c", _LAUNCHER_SCRIPT, *command])
    seconds = time.perf_counter() - start_time
    exit_code, max_rss, stdout, stderr = json.loads(launcher_output)
    if exit_code:
        raise RuntimeError(f"{' '.join(command)} exited with code {exit_code}:\n{stderr[-2000:]}")
    return ProcessMeasurement(seconds, max_rss * _BYTES_PER_RSS_UNIT / 1e9, stdout)


def time_statement(setup: str, statement: str) -> ProcessMeasurement:
    """Measure `statement` in a new interpreter. The time excludes `setup`."""
    script = f"import time\n{setup}\nstart = time.time()\n{statement}\nprint(time.time() - start)"
    measurement = run_program("python", "-c", script)
    return measurement._replace(seconds=float(measurement.output))


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
