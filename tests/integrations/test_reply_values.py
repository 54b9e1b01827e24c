"""The replies of the OpenAI SDK and of pydantic-ai are stored whole, with or without a type."""

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ParsedChatCompletion
from openai.types.responses import Response
from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunResult, BinaryContent
from pydantic_ai.messages import FilePart, ModelMessage, ModelResponse, TextPart
from pydantic_ai.models.test import TestModel
from pydantic_ai.usage import RequestUsage, RunUsage

from graphfold.eventlog import GraphError
from graphfold.eventlog.payloads import convert_value, decode_value, encode_value

CALL = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
MESSAGE = {"role": "assistant", "content": '{"city":"Oslo"}'}
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
COMPLETION = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [
        {"index": 0, "finish_reason": "tool_calls", "message": MESSAGE | {"tool_calls": [CALL]}}
    ],
    "usage": USAGE | {"cost": 0.5},
}
# Other servers leave out what the SDK's types require, and have their own words.
LOOSE_COMPLETION = {"choices": [{"finish_reason": "eos", "message": MESSAGE}], "created": 1.5}
TEXT = {"type": "output_text", "text": "Hi", "annotations": []}
RESPONSE = {
    "id": "r",
    "created_at": 1,
    "output": [
        {"type": "reasoning", "id": "a", "summary": []},
        {"type": "message", "id": "b", "role": "assistant", "content": [TEXT]},
        {"type": "function_call", "call_id": "c", "name": "look_up", "arguments": "{}"},
    ],
}


class Place(BaseModel):
    city: str


def client_that_replies(body):
    def reply(request):
        return httpx.Response(200, json=body, headers={"x-request-id": "request-7"})

    http = httpx.Client(transport=httpx.MockTransport(reply))
    return openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:1/v1", http_client=http)


@pytest.fixture(params=["typed", "untyped"])
def stored_and_read(request):
    def through(value, kind):
        if request.param == "typed":
            return decode_value(encode_value(value, "it", kind), kind)
        return convert_value(decode_value(encode_value(value, "it")), kind)

    return through


@pytest.mark.parametrize("body", [COMPLETION, LOOSE_COMPLETION], ids=["openai", "another server"])
def test_a_chat_completion(stored_and_read, body):
    reply = client_that_replies(body).chat.completions.create(model="m", messages=[])
    back = stored_and_read(reply, ChatCompletion)
    assert (back, back._request_id) == (reply, "request-7")
    assert back.to_dict(warnings=False) == body


def test_a_parsed_completion(stored_and_read):
    body = COMPLETION | {"choices": [{"index": 0, "finish_reason": "stop", "message": MESSAGE}]}
    completions = client_that_replies(body).chat.completions
    reply = completions.parse(model="m", messages=[], response_format=Place)
    back = stored_and_read(reply, ParsedChatCompletion[Place])
    assert back.choices[0].message.parsed == Place(city="Oslo")
    assert back.to_dict() == reply.to_dict(warnings=False)


def test_a_response(stored_and_read):
    reply = client_that_replies(RESPONSE).responses.create(model="m", input="Hi")
    back = stored_and_read(reply, Response)
    assert (back, back.output_text) == (reply, "Hi")
    assert [type(item) for item in back.output] == [type(item) for item in reply.output]
    assert back.to_dict(warnings=False) == RESPONSE


@pytest.fixture(scope="module")
def result():
    def weather(city: str) -> dict[str, int]:
        return {"degrees": 3}

    agent = Agent(TestModel(), output_type=Place, tools=[weather], instructions="Be brief.")
    return agent.run_sync("Where?")


def test_the_messages_and_usage_of_an_agent_run(stored_and_read, result):
    messages = result.all_messages()
    assert stored_and_read(messages, list[ModelMessage]) == messages
    assert stored_and_read(result.response, ModelResponse) == result.response
    assert stored_and_read(result.usage, RunUsage) == result.usage


def test_a_whole_result_is_refused_for_its_live_state(stored_and_read, result):
    with pytest.raises(GraphError, match="_state"):
        stored_and_read(result, AgentRunResult[Place])


def test_usage_with_a_providers_own_count(stored_and_read):
    reply = ModelResponse([TextPart("Hi")], usage=RequestUsage(input_tokens=1, searches=2))
    assert stored_and_read(reply, ModelResponse).usage.searches == 2


def test_a_reply_with_a_file():
    reply = ModelResponse([FilePart(BinaryContent(b"\x89PNG\xff", media_type="image/png"))])
    assert decode_value(encode_value(reply, "it", ModelResponse), ModelResponse) == reply
