"""A straightforward implementation of MRCR in Inspect, as the baseline for comparison.

It tokenises every row to find its bin, and makes the whole conversation the sample's input.
"""

import json
from difflib import SequenceMatcher
from pathlib import Path

import pyarrow.parquet as pq
import tiktoken
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from inspect_ai.scorer import Score, grouped, mean, scorer

_MESSAGE_TYPES = {"user": ChatMessageUser, "assistant": ChatMessageAssistant}


@scorer(metrics=[grouped(mean(), "bin")])
def match_ratio():
    """Return a scorer that applies OpenAI's grading rule."""

    async def score_reply(state, target):
        reply, prefix = state.output.completion, state.metadata["prefix"]
        if not reply.startswith(prefix):
            return Score(value=0.0)
        texts = (text.removeprefix(prefix) for text in (reply, target.text))
        return Score(value=SequenceMatcher(None, *texts).ratio())

    return score_reply


@task
def plain(data):
    """Return the task for the parquet files in the directory `data`."""
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    samples = []
    for path in sorted(Path(data).glob("*.parquet")):
        for row in pq.read_table(path).to_pylist():
            messages = [
                _MESSAGE_TYPES[item["role"]](content=item["content"])
                for item in json.loads(row["prompt"])
            ]
            prompt_tokens = sum(len(encode(message.content)) for message in messages)
            tokens = prompt_tokens + len(encode(row["answer"]))
            metadata = {
                # The bin is the smallest power of two that is at least `tokens`.
                "bin": str(1 << (tokens - 1).bit_length()),
                "prefix": row["random_string_to_prepend"],
            }
            samples.append(Sample(input=messages, target=row["answer"], metadata=metadata))
    return Task(dataset=samples, scorer=match_ratio())
