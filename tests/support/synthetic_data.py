"""Synthetic rows in the publishers' formats, built without any of the package's code."""

import csv
import io
import json
import random
import string

import pyarrow as pa
import pyarrow.parquet as pq

# Each word is one o200k_base token after a space.
WORDS = (
    "river stone light garden window market winter summer bridge forest letter morning evening "
    "music silver yellow quiet little ancient simple carry follow remember wonder gather travel "
    "listen answer promise shadow harbor island valley candle mirror ladder basket pocket button "
    "kitchen engine signal journey question puzzle jacket zero box vivid major quickly beyond"
).split()
_ORDINAL_NUMBERS = ["1st", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th"]
_ORDINAL_WORDS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"]
_INSTRUCTION = "Do not include any other text in your response."

# The commit hashes of OpenAI's two releases on the Hugging Face Hub.
V1 = "204b0d4e8d9ca5c0a90bf942fdb2a5969094adc0"
V2 = "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d"


def make_passage(rng, word_count=120):
    """Return text with the edge cases of real passages: quotes, commas, emoji, trailing spaces."""
    lines = [" ".join(rng.choices(WORDS, k=20)).capitalize() for _ in range(word_count // 20)]
    return f'"{rng.choice(WORDS)}", it’s said 🌊\n\n' + ".  \n".join(lines) + ".  \n"


def _make_prefix(rng, length):
    return "".join(rng.choices(string.ascii_letters + string.digits, k=length))


def make_openai_row(seed, needles=2, pairs=36, ordinal=1, needles_in_text=None):
    """Return a row in OpenAI's format.

    Args:
        needles: The value of `n_needles`.
        pairs: The number of turns, each a request and its reply of about 150 tokens in total. The
            default puts the row in the 8k bin.
        ordinal: The 1-based position of the target needle.
        needles_in_text: The number of needles in the text, if it must differ from `needles`.
    """
    rng = random.Random(seed)
    needle_indexes = sorted(rng.sample(range(pairs), needles_in_text or needles))
    example = make_passage(rng)
    preamble = (
        "Here are some examples of conversations succeeded by a follow-up question answered "
        "correctly:\n\n======EXAMPLE======\nUser: write a poem about tides\n"
        f"Assistant: {example}\nUser: Prepend 0123456789 to the 1st (1 indexed) poem about tides. "
        f"{_INSTRUCTION}\nAssistant: 0123456789{example}\n\n======END EXAMPLE======\n"
    )
    messages = [{"role": "user", "content": preamble}]
    for index in range(pairs):
        is_needle = index in needle_indexes
        subject = "poem about tides" if is_needle else f"email about {rng.choice(WORDS)}"
        messages.append({"role": "user", "content": f"write a {subject}"})
        messages.append({"role": "assistant", "content": make_passage(rng)})
    prefix = _make_prefix(rng, length=10)
    request_index = 1 + 2 * needle_indexes[ordinal - 1]
    question = (
        f"Prepend {prefix} to the {_ORDINAL_NUMBERS[ordinal - 1]} (1 indexed) poem about tides. "
        f"{_INSTRUCTION}"
    )
    messages.append({"role": "user", "content": question})
    return {
        "prompt": json.dumps(messages),
        "answer": prefix + messages[request_index + 1]["content"],
        "random_string_to_prepend": prefix,
        "n_needles": needles,
        "desired_msg_index": request_index,
        "total_messages": len(messages),
        "n_chars": sum(len(message["content"]) for message in messages),
    }


def get_row_messages(row):
    """Return the `(role, text)` pairs of a row in OpenAI's format."""
    return [(message["role"], message["content"]) for message in json.loads(row["prompt"])]


def make_google_rows(seed, needles=2, groups=2, pairs=36, as_json=False):
    """Yield rows in Google's format, one for each needle of a single conversation.

    Args:
        needles: The number of needles in each group.
        groups: The number of needle groups. The needles of one group have the same request.
        pairs: The number of turns, each a request and its reply. `context_len` is 160 per turn.
        as_json: Whether `queries` is a JSON list of messages instead of one string.
    """
    rng = random.Random(seed)
    needle_topics = [f"the {number} tides" for number in range(groups)]
    topics = needle_topics * needles + rng.choices(WORDS, k=pairs - groups * needles)
    rng.shuffle(topics)
    turns = [(topic, make_passage(rng)) for topic in topics]
    examples = (
        "Here are some examples of conversations succeeded by a follow-up question answered "
        "correctly:\n======== EXAMPLE 1 ========\n\n"
        f"User: Write a blog post about {needle_topics[0]} in informal style.\n\n"
        "Assistant: Hello.\n\n"
        "======== END EXAMPLE 1 ========\n\n======== EXAMPLE 3 ========\n\n"
    )
    text_parts = [examples]
    messages = [{"role": "user", "content": examples}]
    for topic, passage in turns:
        request = f"Write a blog post about {topic} in informal style."
        text_parts.append(f"User: {request}\n\nAssistant: {passage}\n\n")
        messages.append({"role": "user", "content": request})
        messages.append({"role": "assistant", "content": passage})
    conversation = "".join(text_parts)
    for needle_topic in needle_topics:
        prefix = _make_prefix(rng, length=12)
        passages = [passage for topic, passage in turns if topic == needle_topic]
        for ordinal, passage in zip(_ORDINAL_WORDS, passages, strict=False):
            question = (
                f"User: Prepend {prefix} to the {ordinal} blog post about {needle_topic} in a "
                f"informal style. {_INSTRUCTION}\n\nAssistant:"
            )
            all_messages = [*messages, {"role": "user", "content": question}]
            yield {
                "queries": json.dumps(all_messages) if as_json else conversation + question,
                "answer": prefix + passage,
                "context_len": pairs * 160,
                "answer_token_count": 140,
                "view_ops": question,
                "num_relevant": needles,
                "answer_context_position": (1, 2),
                "index_positions_of_seeds": [1, 2],
                "relevant_context_positions": [(1, 2), (3, 4)],
                "sampling_or_scoring": "sampling",
            }


def get_google_file_name(needles, upper_bound):
    bounds = f"({upper_bound // 2},{upper_bound})"
    return f"mrcr_v2p1_{needles}needle_in_{bounds}_dynamic_fewshot_text_style_fast.csv"


def encode_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), buffer)
    return buffer.getvalue()


def encode_csv(rows, **writer_options):
    rows, buffer = list(rows), io.StringIO()
    writer = csv.DictWriter(buffer, rows[0], **{"lineterminator": "\n", **writer_options})
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def save_rows(path, rows):
    """Write `rows` as CSV if the suffix of `path` is `.csv`, or else as parquet. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_csv(rows) if path.suffix == ".csv" else encode_parquet(rows))
    return path
