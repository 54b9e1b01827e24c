"""A conversation in the OpenAI SDK's own TypedDicts can be an argument or a result."""

from collections.abc import Iterable

import pytest
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from graphfold.eventlog.payloads import decode_value, encode_value

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = {"type": "output_text", "text": "Hi", "annotations": []}
REPLY = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Iterable[int], [1, 2]),
        (list[ChatCompletionMessageParam], [{"role": "assistant", "tool_calls": [CALL]}]),
        (list[ResponseInputItemParam], [{**REPLY, "content": [TEXT]}]),
    ],
)
def test_an_iterable_is_read_as_a_list(kind, value):
    assert decode_value(encode_value(value, "it", kind), kind) == value
