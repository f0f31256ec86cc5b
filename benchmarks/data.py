"""Synthetic data with the sizes, file layouts and passage repetition of the published datasets."""

import csv
import json
import math
import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import tiktoken

from inspect_mrcr.generation.builtin.builtin_pool import BuiltinPool
from inspect_mrcr.stable_random import StableRandom
from tests.support import synthetic_data

# The bins in each of OpenAI's two files for a needle count, in file order.
OPENAI_FILE_BINS = ((262144, 32768, 524288, 65536), (8192, 1048576, 131072, 16384))
# The number of distinct turns in OpenAI's 2-needle files, and their mean length.
OPENAI_DISTINCT_TURNS = 43_791
_MEAN_TURN_TOKENS = 377
# The approximate length of a turn from `synthetic_data`.
_SYNTHETIC_TURN_TOKENS = 160


class Distractor(NamedTuple):
    """A turn that is not a needle, and only adds length to a conversation.

    Attributes:
        subject: What the request asks for, as "FORMAT about TOPIC".
        text: The passage.
        tokens: The token count of the request and the passage together.
    """

    subject: str
    text: str
    tokens: int


def make_distractors(count: int) -> list[Distractor]:
    """Return `count` distinct turns, with the published data's 4.9 characters per token."""
    pool, rng = BuiltinPool(), StableRandom("benchmark")
    requests = pool.list_requests(has_styles=False, min_passages=1, max_tokens=2000)
    # The built-in passages have shorter words than the published ones, so long words are appended.
    long_words = [word for word in synthetic_data.WORDS if len(word) > 6]
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    distractors = []
    for _ in range(count):
        request = rng.choice(requests)
        # The passage's length is uniform from 60 tokens up. Its mean is `_MEAN_TURN_TOKENS` less
        # the 7 tokens of the request. About 80% of the tokens are prose, and 20% are long words.
        target_tokens = 60 + rng.draw_index(2 * (_MEAN_TURN_TOKENS - 67))
        prose, prose_length = "", int(target_tokens * 3.4)
        while len(prose) < prose_length:
            prose += next(pool.iter_passages(rng.choice(requests), rng, 2000)).text + "\n\n"
        appended_words = [rng.choice(long_words) for _ in range(target_tokens // 5)]
        text = " ".join([prose[:prose_length], *appended_words])
        subject = f"{request.format} about {request.topic}"
        # The request adds about 7 tokens.
        distractors.append(Distractor(subject, text, len(encode(text)) + 7))
    return distractors


def make_openai_row(
    rng: random.Random, distractors: Sequence[Distractor], needles: int, upper_bound: int
) -> dict:
    """Return a row from `synthetic_data`, padded with `distractors` to a random length in a bin."""
    row = synthetic_data.make_openai_row(
        rng.random(), needles, pairs=needles, ordinal=rng.randint(1, needles)
    )
    preamble, *needle_messages, question = json.loads(row["prompt"])
    # A bin spans 0.5 to 1 times its upper bound. The length keeps a margin from both ends.
    target_tokens = rng.uniform(upper_bound * 0.53, upper_bound * 0.97)
    # The few-shot example, the question and the answer have about 500 tokens.
    remaining_tokens = target_tokens - _SYNTHETIC_TURN_TOKENS * needles - 500
    # None marks a needle's position, so that the shuffle does not change the needles' order.
    turns: list[list[dict] | None] = [None] * needles
    while remaining_tokens > 0:
        subject, text, tokens = rng.choice(distractors)
        remaining_tokens -= tokens
        # The last turn is omitted if it would exceed `target_tokens` by 100 tokens or more.
        if remaining_tokens > -100:
            # The needles' topic is "tides", which no distractor may have.
            request = {"role": "user", "content": f"write a {subject}".replace("tides", "waves")}
            turns.append([request, {"role": "assistant", "content": text}])
    rng.shuffle(turns)
    needle_iterator = iter(needle_messages)
    messages = [message for turn in turns for message in turn or islice(needle_iterator, 2)]
    return {**row, "prompt": json.dumps([preamble, *messages, question])}


def write_openai(
    directory: Path,
    distractors: Sequence[Distractor],
    needles: int,
    per_cell: int,
    file_bins: Sequence[Sequence[int]] = OPENAI_FILE_BINS,
) -> None:
    """Write a needle count's parquet files. Each file has one row group, pyarrow's default."""
    directory.mkdir(parents=True, exist_ok=True)
    for file_index, bins in enumerate(file_bins):
        rng = random.Random(f"{needles}/{file_index}/{per_cell}")
        rows = [
            make_openai_row(rng, distractors, needles, upper_bound)
            for upper_bound in bins
            for _ in range(per_cell)
        ]
        path = directory / f"{needles}needle_{file_index}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path)


def write_google(
    directory: Path, distractors: Sequence[Distractor], upper_bound: int, questions: int
) -> Path:
    """Write a CSV file of `questions` rows about one conversation that nearly fills its bin."""
    rng = random.Random(upper_bound)
    group_count = math.ceil(questions / 8)
    all_rows = synthetic_data.make_google_rows(
        seed=upper_bound, needles=8, groups=group_count, pairs=8 * group_count
    )
    rows = list(islice(all_rows, questions))
    padding_turns, total_tokens = [], _SYNTHETIC_TURN_TOKENS * 8 * group_count
    while total_tokens < upper_bound * 0.95:
        subject, text, tokens = rng.choice(distractors)
        padding_turns.append(f"User: Write a {subject} in formal style.\n\nAssistant: {text}\n\n")
        total_tokens += tokens + 8  # Google's role labels and style add about 8 tokens.
    padding = "".join(padding_turns)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / synthetic_data.get_google_file_name(8, upper_bound)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            question = row["view_ops"]
            prompt = row["queries"].removesuffix(question) + padding + question
            writer.writerow({**row, "queries": prompt, "context_len": total_tokens})
    return path
