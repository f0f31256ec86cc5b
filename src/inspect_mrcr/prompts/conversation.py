"""The parts of an MRCR conversation, independent of its dialect (the publisher's prompt format)."""

from typing import Literal, NamedTuple

Role = Literal["system", "user", "assistant"]


class Message(NamedTuple):
    """One message of a prompt, as plain text."""

    role: Role
    text: str


class Request(NamedTuple):
    """What the user asks the assistant to write, such as a poem about tides in formal style.

    Only Google's prompts name a style. In other prompts `style` is None.
    """

    format: str
    topic: str
    style: str | None = None


class Turn(NamedTuple):
    """A user's request and the text of the passage that the assistant replied with."""

    request: Request
    text: str


class Question(NamedTuple):
    """The final instruction: reply with `prefix`, then the `ordinal`-th passage for `request`.

    Ordinals count from 1. A question with hops is a chain of lookups, each of which finds the n-th
    passage for a request. The first lookup uses `request`. Each later lookup uses the request that
    comes right after the passage that the previous lookup found. `hop_ordinals` has the ordinal of
    every lookup except the last, whose ordinal is `ordinal`.
    """

    request: Request
    ordinal: int
    prefix: str
    hop_ordinals: tuple[int, ...] = ()


class LocatedTurn(NamedTuple):
    """A turn with its position in a prompt.

    Attributes:
        message_number: The 1-based number of the passage's message. In a single-message prompt,
            each `User:` and `Assistant:` part after the few-shot examples counts as a message.
        depth: The passage's offset, as a fraction of the text before the question.
        span: In a single-message prompt, three character offsets: the start of the turn, the start
            of its passage, and the end of the turn. In any other prompt, None.
    """

    turn: Turn
    message_number: int
    depth: float
    span: tuple[int, int, int] | None = None
