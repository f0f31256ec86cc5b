"""Synthetic rows and replies in the formats of other harnesses, APIs and users' scripts."""

import json

from inspect_mrcr.samples import read_task_samples


def encode_jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jsonl(rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def select_columns(row, *columns):
    return {column: row[column] for column in columns}


def to_nemo_gym_row(row):
    """Convert a row in OpenAI's format to the layout of NVIDIA's NeMo Gym."""
    return {
        "responses_create_params": {"input": json.loads(row["prompt"])},
        "expected_answer": row["answer"],
        **select_columns(row, "random_string_to_prepend", "n_needles"),
    }


def get_task_content(task):
    """Return everything that determines scores: each sample's id, answer, metadata and prompt."""
    return [
        (sample.id, sample.target, sample.metadata | {"source": None, "origin": None}, spec.load())
        for sample, spec in zip(task.dataset, read_task_samples(task).specs, strict=True)
    ]


def make_chat_completion(text, finish_reason="stop", usage=None, **message):
    """Return a response of OpenAI's Chat Completions API. `message` adds message fields."""
    choice = {"message": {"role": "assistant", "content": text, **message}}
    return {"choices": [{**choice, "index": 0, "finish_reason": finish_reason}], "usage": usage}


def make_batch_line(sample_id, body, status=200, error=None):
    """Return an output line of OpenAI's batch API, or of `vllm run-batch`.

    If `status` is None, the line has no response.
    """
    response = status and {"status_code": status, "request_id": "req_1", "body": body}
    return {"id": "batch_req_1", "custom_id": sample_id, "response": response, "error": error}


def make_responses_object(text, status="completed", before=(), **fields):
    """Return a response of OpenAI's Responses API.

    `before` lists the output items, such as tool calls, that precede the final message.
    """
    message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
    return {"status": status, "error": None, "output": [*before, message], **fields}
