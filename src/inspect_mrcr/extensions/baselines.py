"""The `mrcr/` baseline models, which answer from the prompt alone and need no server."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, ModelUsage
from inspect_ai.tool import ToolChoice, ToolInfo
from inspect_ai.util import sandbox

from inspect_mrcr.errors import ParameterError
from inspect_mrcr.options import Tokens, parse_choice, parse_tokens
from inspect_mrcr.prompts.conversation import LocatedTurn, Message
from inspect_mrcr.prompts.messages import get_message_text, to_plain_messages
from inspect_mrcr.prompts.parser import ParsedPrompt, Prompt
from inspect_mrcr.stable_random import StableRandom
from inspect_mrcr.tokens import estimate_tokens
lazy from inspect_mrcr.extensions.agents.conversation_file import (
    ANSWER_FILE,
    JSON_FILE,
    TEXT_FILE,
    ConversationFile,
)
lazy from inspect_mrcr.prompts.plain_text import parse_completion_prompt

BASELINES = ("oracle", "random-needle", "random-passage")

# This script names its encodings because it runs in the sandbox, whose Python may not default to
# UTF-8.
_COPY_SCRIPT = """import json
text = open({conversation_file!r}, encoding="utf-8", newline="").read()
answer = {prefix!r} + {passage_expression}
open({answer_file!r}, "wb").write(answer.encode())
print(answer, end="")"""


class Baseline(ModelAPI):
    """A model that replies with the target needle, a random needle or a random passage.

    Under `delivery=file` the model reads the file directly to find the passage, and calls a tool
    only to copy that passage. So it tests the sandbox, but uses fewer tokens than a real agent.

    Args:
        model_name: One of `BASELINES`.
        window: The number of tokens at the end of the prompt that the model sees. The model
            counts needles from the start of that range. The default is the whole prompt.

    Raises:
        ParameterError: If `model_name` or a model argument is not valid.
    """

    def __init__(
        self,
        model_name: str,
        base_url: str | None,
        api_key: str | None,
        config: GenerateConfig,
        window: Tokens | None = None,
        **unknown_args: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, config=config)
        if unknown_args:
            raise ParameterError(
                f"mrcr/{model_name} has no model argument {', '.join(unknown_args)}. "
                "It accepts only window, as in -M window=32k."
            )
        self._baseline = parse_choice("the mrcr model", model_name, BASELINES)
        self._context_window = None if window is None else parse_tokens("window", window)

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        """Reply with a passage, or call the tool that copies or submits it."""
        messages = to_plain_messages(input)
        tool_names = {tool.name for tool in tools}
        input_tokens = estimate_tokens("\n".join(map(get_message_text, input)))
        file = _find_conversation_file(messages) if tools else None
        tool_name, argument_name = "submit", "answer"
        if file and input[-1].role == "tool":
            text = input[-1].text
        elif file and tool_names & {"python", "bash"}:
            text = await self._write_copy_script(file, config.seed)
            tool_name, argument_name = "python", "code"
            if tool_name not in tool_names:
                text = shlex.join(["python3", "-c", text])
                tool_name, argument_name = "bash", "command"
        else:
            text = self._write_reply(messages, input_tokens, config)
        if tool_name in tool_names:
            output = ModelOutput.for_tool_call(self.model_name, tool_name, {argument_name: text})
        else:
            output = ModelOutput.from_content(self.model_name, text)
        output_tokens = estimate_tokens(text)
        output.usage = ModelUsage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            total_tokens=input_tokens + output_tokens,
        )
        return output

    def _write_reply(
        self, messages: Sequence[Message], input_tokens: int, config: GenerateConfig
    ) -> str:
        """Return the reply to a prompt of `input_tokens` tokens that contains the conversation."""
        is_completion = len(messages) == 1 and config.stop_seqs
        chat = parse_completion_prompt(messages[0].text) if is_completion else messages
        if (parsed := Prompt(chat).parsed) is None:
            return "I cannot find an MRCR question in this prompt."
        min_depth = 1 - self._context_window / input_tokens if self._context_window else 0
        visible_turns = [turn for turn in parsed.turns if turn.depth >= min_depth]
        selected_turn = self._select_turn(replace(parsed, turns=visible_turns), config.seed)
        # Under mode=complete the prompt already ends in the prefix.
        prefix = "" if is_completion else parsed.question.prefix
        return parsed.dialect.write_answer(prefix, selected_turn.turn.text if selected_turn else "")

    async def _write_copy_script(self, file: ConversationFile, seed: int | None) -> str:
        """Return Python code that copies the selected passage from `file` to the answer file."""
        text = await sandbox().read_file(file.name)
        items: Any = json.loads(text) if file == JSON_FILE else [{"role": "user", "content": text}]
        parsed = Prompt(Message(item["role"], item["content"]) for item in items).parsed
        if not (parsed and (selected_turn := self._select_turn(parsed, seed))):
            return "print('I cannot find the passage.')"
        expression = f"json.loads(text)[{selected_turn.message_number - 1}]['content']"
        if selected_turn.span:
            _, passage_start, _ = selected_turn.span
            expression = f"text[{passage_start}:{passage_start + len(selected_turn.turn.text)}]"
        return _COPY_SCRIPT.format(
            conversation_file=file.name,
            prefix=parsed.dialect.write_answer(parsed.question.prefix, ""),
            passage_expression=expression,
            answer_file=ANSWER_FILE,
        )

    def _select_turn(self, parsed: ParsedPrompt, seed: int | None) -> LocatedTurn | None:
        """Return the turn whose passage this baseline copies, or None if there is no candidate."""
        if self._baseline == "oracle":
            # If `window` hides some needles, the ordinal can exceed the number that are visible.
            # The oracle then copies the last needle.
            return parsed.target_needle or (parsed.needles[-1] if parsed.needles else None)
        turns = parsed.candidate_turns if self._baseline == "random-needle" else parsed.turns
        # The first 3 fields of a question are its request, its ordinal and its prefix.
        return StableRandom(seed, *parsed.question[:3]).choice(turns) if turns else None


def _find_conversation_file(messages: Sequence[Message]) -> ConversationFile | None:
    """Return the file that the first user message refers to under `delivery=file`, if any."""
    user_text = next((text for role, text in messages if role == "user"), "")
    return next((file for file in (JSON_FILE, TEXT_FILE) if file.instruction in user_text), None)
