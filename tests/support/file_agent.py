"""A scripted model that answers by running code on the conversation file, given only its prompt."""

import re

from tests.support.providers import Reply

_ORDINALS = "first second third fourth fifth sixth seventh eighth".split()
_QUESTION = re.compile(r"Prepend (\w+) to the (\w+) (?:\(1 indexed\) )?(.+?)\. Do not")

_JSON_FILE_CODE = """import json
texts = [message["content"] for message in json.load(open("conversation.json"))]
needles = [reply for request, reply in zip(texts, texts[1:]) if request == {request!r}]
print({prefix!r} + needles[{index}], end="")"""

_TEXT_FILE_CODE = """text = open("conversation.txt").read()
turns = text.split("EXAMPLE 3")[1].split("\\n\\nUser: ")
needles = [turn.split("Assistant: ", 1)[1] for turn in turns if turn.startswith({request!r})]
print({prefix!r} + needles[{index}], end="")"""


def generate_answer_code(call):
    """Return Python code that prints the answer to the question in `call`."""
    prefix, ordinal, subject = _QUESTION.search(call.text).groups()
    if "conversation.json" in call.text:
        # This is OpenAI's wording, whose ordinal is a number with a suffix, such as "2nd".
        request = f"write a {subject}"
        return _JSON_FILE_CODE.format(request=request, prefix=prefix, index=int(ordinal[:-2]) - 1)
    # In Google's wording, the question has "in a formal style" and the request "in formal style".
    request = "Write a " + re.sub(r" in a (\w+ style)$", r" in \1", subject) + "."
    return _TEXT_FILE_CODE.format(request=request, prefix=prefix, index=_ORDINALS.index(ordinal))


def answer_from_file(call):
    """Return a `python` tool call that prints the answer, or that call's output once it has run."""
    prefix = re.search(r"Prepend (\w+)", call.text)[1]
    role, text = call.messages[-1]
    if role == "tool" and text.startswith(prefix):
        return Reply(text)
    return Reply(tool=("python", {"code": generate_answer_code(call)}))
