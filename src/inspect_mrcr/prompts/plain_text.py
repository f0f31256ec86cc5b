"""Converting a conversation to and from the plain text that a base model continues."""

import re
from collections.abc import Sequence

from inspect_mrcr.prompts.conversation import Message
from inspect_mrcr.prompts.dialects import OPENAI, Dialect


def build_completion_prompt(messages: Sequence[Message], dialect: Dialect, prefix: str) -> str:
    """Return the conversation as one text that ends in the assistant's label and `prefix`."""
    lines = [f"{role.title()}: {text}\n" for role, text in messages]
    # In a single-message dialect, the last message already contains the speaker labels.
    ending = messages[-1].text if dialect.is_single_message else f"{lines[-1]}Assistant:"
    return "".join([*lines[:-1], ending, " ", prefix])


def get_stop_sequences(dialect: Dialect) -> list[str]:
    """Return the texts that can follow an answer: a new turn, or a few-shot example's `======`."""
    example_boundary = dialect.example_footer + dialect.example_header
    # The second stop sequence ends after the boundary's first six `=` characters.
    return [f"{dialect.turn_separator}User:", example_boundary[: example_boundary.index("=") + 6]]


def trim_continuation(continuation: str, dialect: Dialect) -> str:
    """Return `continuation` up to its first stop sequence, which some servers do not remove."""
    stop_pattern = "|".join(map(re.escape, get_stop_sequences(dialect)))
    return re.split(stop_pattern, continuation)[0]


def parse_completion_prompt(text: str) -> list[Message]:
    """Invert `build_completion_prompt`. A prompt not in OpenAI's format becomes one message."""
    examples, footer, conversation = text.rpartition(OPENAI.example_footer)
    if not (footer and text.startswith("User: ")):
        return [Message("user", text)]
    labels_and_texts = re.split(r"\n(User|Assistant): ", conversation)[1:]
    messages = [
        Message("user" if label == "User" else "assistant", message_text)
        for label, message_text in zip(labels_and_texts[::2], labels_and_texts[1::2], strict=True)
    ]
    return [Message("user", examples + footer), *messages]
