"""`tools=code` and `delivery=file`: the conversation as a file in a sandbox, with code tools."""

import json
from typing import NamedTuple

from inspect_ai.model import ChatMessageUser
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolDef, bash, python
from inspect_ai.util import (
    ComposeConfig,
    ComposeService,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    sandbox,
)

from inspect_mrcr.limits import MAX_PASSAGE_CHARS
from inspect_mrcr.prompts.parser import Prompt
from inspect_mrcr.runtime.run import get_live_run
from inspect_mrcr.validation.calls import get_model_calls, get_solver_events
from inspect_mrcr.validation.sample_result import GradableReply, SampleError

# The default limit on the model calls of a sample that has tools. Each call sends the whole prompt
# again, so a model that never stopped calling tools would be costly.
TURN_LIMIT = 30

ANSWER_FILE = "answer.txt"

_TOOL_TIMEOUT_SECONDS = 120


class ConversationFile(NamedTuple):
    """The name of the file that holds a conversation, and a description of its format."""

    name: str
    format_description: str

    @property
    def instruction(self) -> str:
        """The sentence that precedes the question under `delivery=file`."""
        return (
            f"The conversation is in the file {self.name} in the working directory, as "
            f"{self.format_description}; answer the question below in your reply, or in the file "
            f"{ANSWER_FILE}."
        )


TEXT_FILE = ConversationFile("conversation.txt", "plain text")
JSON_FILE = ConversationFile("conversation.json", "a JSON list of objects with role and content")


def create_default_sandbox() -> SandboxEnvironmentSpec:
    """Return the specification of a Docker container with Python and no network."""
    service = ComposeService(
        image="python:3.12.8-slim-bookworm",
        command="tail -f /dev/null",
        init=True,
        working_dir="/root",
        network_mode="none",
    )
    return SandboxEnvironmentSpec("docker", ComposeConfig(services={"default": service}))


@solver
def write_conversation_file() -> Solver:
    """Write the loaded conversation to the sandbox, and give the model tools to read it.

    Under `delivery=file`, the prompt becomes a sentence that names the file, and the question.
    """

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        run = get_live_run()
        sample = run.samples[state.uuid]
        file = TEXT_FILE if len(sample.prompt) == 1 else JSON_FILE
        if not sample.metadata.variant.sends_conversation:
            state.messages = [ChatMessageUser(content=f"{file.instruction}\n\n{sample.question}")]
            run.collect_reply = _read_answer_file
        # Saved replies were generated elsewhere, so replaying them needs no file and no tools.
        if run.is_replay:
            return state
        await sandbox().write_file(file.name, _format_conversation(sample.prompt))
        # The tools' descriptions name the file, so that `tools=code` need not change the prompt.
        note = (
            f"This whole conversation is in the file {file.name} in the working directory, as "
            f"{file.format_description}."
        )
        state.tools = [
            ToolDef(tool, description=f"{ToolDef(tool).description}\n\n{note}").as_tool()
            for tool in (python(timeout=_TOOL_TIMEOUT_SECONDS), bash(timeout=_TOOL_TIMEOUT_SECONDS))
        ]
        return state

    return solve


def _format_conversation(prompt: Prompt) -> str:
    """Return a single message as its text, and several messages as JSON."""
    if len(prompt) == 1:
        return prompt[0].text
    messages = [{"role": role, "content": text} for role, text in prompt]
    return json.dumps(messages, ensure_ascii=False, indent=1)


async def _read_answer_file(reply: GradableReply) -> GradableReply | SampleError:
    """Return the text of `ANSWER_FILE` as the reply, or `reply` if that file is missing or empty.

    Return a `SampleError` if the sandbox or the agent's tools failed.
    """
    if error := _find_tool_error():
        return error
    try:
        text = (await sandbox().read_file(ANSWER_FILE, text=False)).decode(errors="replace")
    except FileNotFoundError, IsADirectoryError:
        return reply
    except OutputLimitExceededError:
        return GradableReply(cut_off=True, text="")
    except Exception as exception:  # Each sandbox type has its own exceptions.
        return SampleError(
            message=f"the sandbox failed while {ANSWER_FILE} was read: {exception!r}"
        )
    # An empty file is ignored, because a script that fails after opening the file leaves it empty.
    if not text:
        return reply
    return GradableReply(cut_off=len(text) > MAX_PASSAGE_CHARS, text=text[:MAX_PASSAGE_CHARS])


def _find_tool_error() -> SampleError | None:
    """Return an error if a tool timed out, the sandbox failed, or no tool could read the file."""
    events = get_solver_events()
    for error in (event.error for event in events if event.event == "tool"):
        # A timeout is an error and not a wrong answer, because its cause may be a busy machine.
        if error and error.type in ("timeout", "sandbox_unavailable"):
            return SampleError(message=f"a tool failed in the sandbox: {error.message}")
    tool_names = {tool.name for call in get_model_calls() for tool in call.tools}
    actions = [event.action for event in events if event.event == "sandbox"]
    # A model without tools is not an error if its solver used the sandbox to read the file for it.
    was_only_written = actions[-1:] == ["write_file"] and "read_file" not in actions
    if was_only_written and tool_names <= {"submit"}:
        return SampleError(
            message="the agent had no tool with which to read the conversation's file. react() "
            "does not use the task's tools, so pass them: react(tools=[python(), bash()])"
        )
    return None
