import json
import random
import re
from itertools import count

import pytest

from inspect_mrcr import audit, fresh_mrcr
from tests.support.providers import Reply, ScriptedServer
from tests.support.running import run_cli
from tests.support.synthetic_data import make_passage


def run_pool_command(server, *options):
    """Ask `server` for 96 passages, which the command writes to `pool.jsonl`."""
    return run_cli("pool", *server.get_cli_flags(), "--requests=12", "--per-request=8", *options)


def test_pool_command_rejects_invalid_passages_and_writes_pool_with_styles(tmp_path):
    rng, call_indexes, last_passages = random.Random(1), count(), {}

    def create_reply(call):
        call_index, request = next(call_indexes), call.text.partition(".")[0]
        invalid_replies = {
            0: Reply(""),
            1: Reply("I'm sorry, but I can't write that."),
            2: Reply(make_passage(rng), stop="length"),
        }
        if call_index == 50:
            # This reply is a near-duplicate of the previous passage for the same request.
            return Reply(last_passages[request] + " Truly.")
        last_passages[request] = make_passage(rng, 80)
        return invalid_replies.get(call_index, Reply(f"<think>Hm.</think>{last_passages[request]}"))

    with ScriptedServer(create_reply).serve() as server:
        result = run_pool_command(server)
    assert result.exit_code == 0
    # There is one rejection for each of the four reasons.
    assert re.findall(r"\d+", result.stdout.partition("Rejected")[2]) == ["1"] * 4
    path = tmp_path / "pool.jsonl"
    assert path.read_text().count("\n") == 96
    assert "think" not in path.read_text()
    task = fresh_mrcr(pool=path, needles=4, bins="8k", per_cell=5, dialect="google")
    assert audit(task).faults == []


def test_pool_command_requests_only_missing_passages_after_interruption(tmp_path):
    rng, call_indexes, path = random.Random(2), count(), tmp_path / "pool.jsonl"

    def create_reply(call):
        if next(call_indexes) == 40:
            return Reply(status=400, error={"message": "No."})
        return Reply(make_passage(rng))

    with ScriptedServer(create_reply).serve() as server:
        assert "resume" in run_pool_command(server).stderr
    saved_bytes = path.read_bytes()
    saved_count = saved_bytes.count(b"\n")
    assert saved_count > 0
    # The line ends in the middle of a UTF-8 character, as a killed process may leave it.
    partial_line = '{"format": "poem", "text": "wave 🌊'.encode()[:-1]
    path.write_bytes(saved_bytes + partial_line)
    with ScriptedServer(lambda call: Reply(make_passage(rng))).serve() as server:
        assert run_pool_command(server).exit_code == 0
    assert len(server.calls) == 96 - saved_count
    assert path.read_bytes().startswith(saved_bytes)
    assert len([json.loads(line) for line in path.read_bytes().splitlines()]) == 96


def test_pool_command_exits_1_when_model_repeats_one_passage():
    with ScriptedServer(lambda call: Reply("The same thing again.")).serve() as server:
        result = run_pool_command(server, "--per-request=1")
    assert result.exit_code == 1
    assert "1 of 12" in result.stdout


@pytest.mark.parametrize(
    "text",
    ["my notes", '{"note": 1}', '[{"format": "poem", "topic": "tides", "text": "The sea."}]'],
    ids=["plain text", "other JSON", "JSON array"],
)
def test_pool_command_leaves_existing_file_unchanged_when_file_is_not_a_pool(text, tmp_path):
    (tmp_path / "pool.jsonl").write_text(text)
    assert run_cli("pool", "--model=mrcr/oracle").exit_code == 2
    assert (tmp_path / "pool.jsonl").read_text() == text
