"""Streams the values of a JSON array or of a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from inspect_mrcr.limits import MAX_ROW_CHARS

_CHUNK_CHARS = 1 << 20
# The first character of a value: anything except whitespace, a comma or a byte order mark.
_VALUE_START = re.compile(r"[^\s,\ufeff]")

# The limit is three times the limit on a row's text, because escapes make JSON longer than its
# text, and because a row in a file of model replies may repeat its prompt.
_MAX_VALUE_CHARS = 3 * MAX_ROW_CHARS


class InvalidJSONError(Exception):
    """A JSON syntax error. The message is the line number and the cause."""


def iter_json_values(file: TextIO) -> Iterator[Any]:
    """Yield each top-level value, or each item of a top-level array, without reading all of them.

    This function uses the standard library's decoder because Python scripts write `NaN` and
    unpaired
    surrogates, which streaming parsers reject.

    Raises:
        InvalidJSONError: If the text is invalid or truncated, or a value is over the size limit.
    """
    decoder = json.JSONDecoder()
    # `buffer` starts on line `first_line` of the file, and has been consumed up to `position`.
    buffer, position, first_line = "", 0, 1
    max_value_length = 0
    is_in_array = is_at_eof = is_value_incomplete = False

    def create_error(offset: int, cause: object) -> InvalidJSONError:
        return InvalidJSONError(f"line {first_line + buffer.count('\n', 0, offset)}: {cause}")

    while True:
        unread_length = len(buffer) - position
        # A value that is only partly in the buffer must be decoded again after the next read. To
        # make that rare, the buffer is kept longer than the longest value so far.
        if not is_at_eof and (is_value_incomplete or unread_length <= max_value_length):
            first_line += buffer.count("\n", 0, position)
            chunk = file.read(max(_CHUNK_CHARS, max_value_length, unread_length))
            buffer, position = buffer[position:] + chunk, 0
            is_at_eof, is_value_incomplete = not chunk, False
        match = _VALUE_START.search(buffer, position)
        position = match.start() if match else len(buffer)
        if not match:
            if is_at_eof:
                break
        elif match[0] == ("]" if is_in_array else "["):
            is_in_array, position = not is_in_array, position + 1
        else:
            try:
                value, end = decoder.raw_decode(buffer, position)
            except json.JSONDecodeError as error:
                # An error in an open string or near the buffer's end may only mean that the rest
                # of the value has not been read yet. 20 characters cover a partial literal or
                # escape.
                is_near_end = error.pos > len(buffer) - 20
                is_value_incomplete = is_near_end or error.msg.startswith("Unterminated")
                if is_at_eof or not is_value_incomplete:
                    raise create_error(error.pos, error.msg.removesuffix(" at")) from None
                if len(buffer) - position > _MAX_VALUE_CHARS:
                    raise create_error(
                        error.pos, f"a row is over {_MAX_VALUE_CHARS:,} characters"
                    ) from None
            except (RecursionError, ValueError) as error:
                raise create_error(position, error) from None
            else:
                max_value_length, position = max(max_value_length, end - position), end
                yield value
    if is_in_array:
        raise create_error(position, "the array is never closed")
