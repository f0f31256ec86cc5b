import json
import os
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from inspect_mrcr import openai_mrcr_v2
from inspect_mrcr.data.cache import get_or_create_bytes
from inspect_mrcr.errors import OutputError
from tests.data.helpers import (
    GOOGLE_CSV,
    GOOGLE_ROWS,
    GOOGLE_URL_PATH,
    encode_csv_with_second_row,
    expect_error,
    get_provenance,
    get_sorted_prompts,
    get_specs,
    load_google_task,
    publish_openai_v2,
    write_file,
)
from tests.support.file_layouts import get_task_content
from tests.support.running import get_metrics, run_cli, run_eval


@pytest.fixture
def csv_path(tmp_path):
    return write_file(tmp_path / "rows.csv", GOOGLE_CSV)


def run_python(script, *arguments):
    """Run `script` in a new process, and return its standard output parsed as JSON."""
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_indexed_conversation_loads_in_new_process_from_moved_cache(
    csv_path, tmp_path, monkeypatch
):
    sample = load_google_task(csv_path).dataset[0]
    csv_path.unlink()
    monkeypatch.setenv("INSPECT_MRCR_CACHE", str((tmp_path / "cache").rename(tmp_path / "moved")))
    script = (
        "import json, sys\n"
        "from inspect_mrcr.samples import ConversationSource\n"
        "print(json.dumps(ConversationSource.deserialize(json.loads(sys.argv[1])).load(sys.argv[2])))"
    )
    serialized_source = json.dumps(sample.metadata["source"])
    (row,) = [row for row in GOOGLE_ROWS if row["answer"] == sample.target]
    assert run_python(script, serialized_source, sample.input) == [["user", row["queries"]]]
    # The source is stored in every sample's metadata, so it must stay small.
    assert len(serialized_source) < 250


@pytest.mark.parametrize("is_local", [False, True])
def test_cached_index_loads_without_importing_file_readers(is_local, file_server, rows, data):
    publish_openai_v2(file_server, rows)
    location = str(data) if is_local else "None"
    openai_mrcr_v2(needles=2, data=location)
    script = (
        "import json, sys\n"
        "from inspect_mrcr.data.openai import V2, OpenAIPublisher\n"
        "from inspect_mrcr.data.selection import Selection\n"
        "initial_modules = set(sys.modules)\n"
        "OpenAIPublisher(V2).select_samples(Selection(needles=(2,)), sys.argv[1]).specs[0].load()\n"
        "print(json.dumps(sorted(sys.modules.keys() - initial_modules)))"
    )
    imported_modules = run_python(script, location)
    assert {"pyarrow", "filelock", "huggingface_hub", "tiktoken"}.isdisjoint(imported_modules)
    assert "inspect_mrcr.data.indexing" not in imported_modules


def test_fetched_cache_runs_offline_from_another_directory(
    file_server, rows, tmp_path, monkeypatch
):
    publish_openai_v2(file_server, rows)
    file_server.files[GOOGLE_URL_PATH] = GOOGLE_CSV
    for task_name in ("openai_mrcr_v2", "google_mrcr_v2"):
        assert run_cli("fetch", task_name, "-T", "needles=2", "-T", "bins=8k").exit_code == 0
    file_server.files.clear()
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setenv("INSPECT_MRCR_CACHE", str((tmp_path / "cache").rename(tmp_path / "moved")))
    # Any use of the tokenizer, which would need a download, now fails.
    monkeypatch.setattr("tiktoken.get_encoding", None)
    for task in (openai_mrcr_v2(needles=2), load_google_task()):
        assert get_metrics(run_eval(task))["mean"] == 1


def test_index_without_column_names_is_reused(csv_path, tmp_path):
    expected = get_task_content(load_google_task(csv_path))
    (index_path,) = tmp_path.glob("cache/*/indexes/*")
    # Release 0.3 wrote no archive comment.
    with ZipFile(index_path, "a") as archive:
        archive.comment = b""
    index_content = index_path.read_bytes()
    assert get_task_content(load_google_task(csv_path)) == expected
    assert index_path.read_bytes() == index_content


def test_modified_file_is_indexed_again_when_size_and_mtime_are_unchanged(csv_path):
    old_revision = get_provenance(load_google_task(csv_path))["revision"]
    stat = csv_path.stat()
    csv_path.write_bytes(GOOGLE_CSV.replace(b"Hello.", b"Howdy."))
    os.utime(csv_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    task = load_google_task(csv_path)
    assert all("Howdy." in spec.load()[0].text for spec in get_specs(task))
    assert get_provenance(task)["revision"] != old_revision


@pytest.mark.parametrize("directory", ["indexes", "pointers"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_file_is_rebuilt(directory, kept_fraction, csv_path, tmp_path):
    expected = get_task_content(load_google_task(csv_path))
    (cache_path,) = tmp_path.glob(f"cache/*/{directory}/*")
    os.truncate(cache_path, int(cache_path.stat().st_size * kept_fraction))
    assert get_task_content(load_google_task(csv_path)) == expected


def test_corrupt_conversation_raises_once_and_is_then_rebuilt(csv_path, tmp_path):
    expected = get_sorted_prompts(load_google_task(csv_path))
    (index_path,) = tmp_path.glob("cache/*/indexes/*")
    content = bytearray(index_path.read_bytes())
    # Byte 500 is inside the compressed conversation, which is the first file in the archive.
    content[500] ^= 1
    index_path.write_bytes(content)
    with expect_error(index_path.name):
        get_sorted_prompts(load_google_task(csv_path))
    assert get_sorted_prompts(load_google_task(csv_path)) == expected


def test_unwritable_cache_serves_existing_index_and_rejects_new_index(csv_path, tmp_path):
    expected = get_task_content(load_google_task(csv_path))
    # File permissions do not apply to root, so the cache is made unwritable by replacing its lock
    # directory with a file.
    (lock_directory,) = tmp_path.glob("cache/*/locks")
    shutil.rmtree(lock_directory)
    lock_directory.touch()
    assert get_task_content(load_google_task(csv_path)) == expected
    other_path = write_file(tmp_path / "other.csv", encode_csv_with_second_row(context_len=5000))
    with expect_error(tmp_path / "cache", "INSPECT_MRCR_CACHE", error_type=OutputError):
        load_google_task(other_path)


def test_get_or_create_bytes_returns_cached_content():
    assert get_or_create_bytes("name", lambda: b"first") == b"first"
    assert get_or_create_bytes("name", lambda: b"second") == b"first"


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda _: b"", lambda content: content[:-2], lambda content: content.replace(b"f", b"g")],
    ids=["empty", "truncated", "modified"],
)
def test_get_or_create_bytes_recreates_corrupt_file(corrupt_content, tmp_path):
    get_or_create_bytes("name", lambda: b"first")
    (path,) = tmp_path.glob("cache/*/derived/name")
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert get_or_create_bytes("name", lambda: b"second") == b"second"
