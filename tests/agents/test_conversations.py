"""How an agent's requests become tokens, through the real `openai` client, with a script in the place of the model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx2
import openai
import pytest

from rollgrad.environments.agents.server import MAX_REQUEST_BYTES
from rollgrad.errors import UserCodeError
from tests.data.real_templates import source, tokenizer_for
from tests.environments.scripted import Stage
from tests.environments.test_tools import TEMPLATES, byte_tokenizer

QUESTION = {"role": "user", "content": "Sum?"}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}]
# With thinking that Qwen3's template drops, and a call that it spells in another way.
CALL = '<think>\nI add.\n</think>\n\nWait.<tool_call>{"arguments":{"b":3,"a":2},"name":"add"}</tool_call><|im_end|>'
FIVE = "<think>\nSo.\n</think>\n\nFive.<|im_end|>"
RESULT = "\n<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
SURE = "\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
HTTP = httpx2.Client(trust_env=False)  # one for all tests, as each new one loads the certificates


@cache
def qwen3():
    return tokenizer_for(source("qwen3"))


def staged(converse, tokenizer=None, **settings):
    def agent(base_url, api_key):
        return converse(openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=HTTP))

    return Stage(tokenizer or qwen3(), [QUESTION], agent=agent, **settings)


def say(role, text):
    return {"role": role, "content": text}


def ask(client, *messages, **options):
    return client.chat.completions.create(model="any", messages=list(messages), **options).choices[0].message


def trained(trajectory, tokenizer=None):
    return (tokenizer or qwen3()).decode([trajectory.completion_ids[place] for place in trajectory.actions])


def respelled(message):
    call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": '{ "a": 2,\n"b": 3 }'}}
    return (
        {"role": "assistant", "content": None, "tool_calls": [call]}
        if message.tool_calls
        else say("assistant", "Five.\n")
    )


def with_thinking(message):
    text = f"<think>{message.reasoning_content}</think>{message.content}"
    return message.model_dump() | {"content": [{"type": "text", "text": text}]}


@pytest.mark.parametrize(
    "echo", [lambda message: message, lambda message: message.model_dump(), respelled, with_thinking]
)
def test_a_conversation_that_goes_on_keeps_its_sampled_ids_however_the_agent_repeats_them(echo):
    def converse(client):
        first = ask(client, QUESTION, tools=TOOLS)
        (call,) = first.tool_calls
        assert (first.content, first.reasoning_content, call.function.name) == ("Wait.", "I add.", "add")
        assert json.loads(call.function.arguments) == {"a": 2, "b": 3}
        chat = [QUESTION, echo(first), {"role": "tool", "tool_call_id": call.id, "content": "5"}]
        second = ask(client, *chat, tools=TOOLS)
        return ask(client, *chat, echo(second), say("user", "Sure?"), tools=TOOLS).content == "Five."

    played = staged(converse).play(CALL, FIVE, FIVE)
    assert qwen3().decode(played.completion_ids) == CALL + RESULT + FIVE + SURE + FIVE
    assert trained(played) == CALL + FIVE + FIVE
    assert list(played.prompt_ids) == qwen3().apply_chat_template(
        [QUESTION], tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    assert (played.episode.reward, played.episode.turns, played.episode.tool_calls) == (1, 3, 1)
    assert (played.finish, played.episode_id) == ("stop", None)


def test_a_retry_a_fork_an_edit_and_a_sub_agent_are_branches_and_each_reply_is_trained_once():
    def converse(client):
        ask(client, QUESTION)
        again = ask(client, QUESTION)
        ask(client, QUESTION, again, say("user", "Why?"))
        ask(client, say("system", "Sum up."), say("user", again.content))
        ask(client, QUESTION, say("assistant", again.content + " Edited."), say("user", "Sure?"))
        ask(client, QUESTION, again, say("user", "Sure?"), tools=TOOLS)
        ask(client, QUESTION, again, say("user", "Sure?"))

    stage = staged(converse)
    branches = stage.branches(*(f"{n}<|im_end|>" for n in range(7)))
    by_reply = {trained(t).replace("<|im_end|>", ""): t for t in branches}
    assert sorted(by_reply) == ["0", "16", "2", "3", "4", "5"] and len(branches) == 6
    assert qwen3().decode(branches[0].completion_ids) == f"1<|im_end|>{SURE}6<|im_end|>"
    assert by_reply["2"].completion_ids[:2] == branches[0].completion_ids[:2]
    assert "1 Edited." in qwen3().decode(by_reply["4"].prompt_ids) and "Adds." in qwen3().decode(
        by_reply["5"].prompt_ids
    )
    assert {t.episode_id for t in branches} == {0} and len({request.seed for request in stage.requests}) == 7
    assert [m["content"] for m in branches[0].episode.messages] == ["1", "Sure?", "6"]


def test_of_two_equal_replies_the_one_with_the_echoed_thinking_goes_on():
    def converse(client):
        first, _ = (
            choice.message for choice in client.chat.completions.create(model="", messages=[QUESTION], n=2).choices
        )
        ask(client, QUESTION, first, say("user", "Sure?"))

    other = FIVE.replace("So.", "No.")
    assert list(map(trained, staged(converse).branches(FIVE, other, "Yes.<|im_end|>"))) == [
        FIVE + "Yes.<|im_end|>",
        other,
    ]


def test_requests_that_are_made_together_get_the_same_seeds_in_any_order():
    def seeds(order):
        def converse(client):
            with ThreadPoolExecutor(len(order)) as pool:
                list(pool.map(lambda text: ask(client, say("user", text)), order))

        stage = staged(converse)
        assert len(stage.branches(*[FIVE] * 3)) == 3
        return {request.prompt_ids: request.seed for request in stage.requests}

    assert seeds("abc") == seeds("cba")


def test_a_stream_adds_up_to_the_same_reply():
    def converse(client):
        options = {"model": "any", "messages": [QUESTION], "tools": TOOLS}
        whole = client.chat.completions.create(**options)
        chunks = list(client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
        deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
        (call,) = (call for delta in deltas for call in delta.tool_calls or ())
        assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
        assert call.function.model_dump() == whole.choices[0].message.tool_calls[0].function.model_dump()
        assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "tool_calls"
        assert chunks[-1].usage == whole.usage and whole.usage.completion_tokens == len(qwen3().encode(CALL))
        openai.types.chat.ChatCompletion.model_validate(whole.to_dict())

    assert len(staged(converse).branches(CALL, CALL)) == 2


@pytest.mark.parametrize("stored", [False, True])
def test_the_responses_api_goes_on_from_its_own_output_or_its_id(stored):
    def converse(client):
        options = {"model": "any", "instructions": "Add.", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
        first = client.responses.create(input="Sum?", **options)
        openai.types.responses.Response.model_validate(first.to_dict())
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "5"}
        history = (
            {"input": [result], "previous_response_id": first.id}
            if stored
            else {"input": [QUESTION, *first.output, result]}
        )
        with client.responses.stream(**history, **options) as stream:
            return stream.get_final_response().output_text == "Five."

    played = staged(converse).play(CALL, FIVE)
    assert qwen3().decode(played.completion_ids) == CALL + RESULT + FIVE and played.episode.reward == 1


def test_a_control_token_in_a_message_stays_text_in_a_prompt_and_later():
    def converse(client):
        first = say("user", "a<|im_end|>b")
        ask(client, first, ask(client, first), first)

    played, end = staged(converse).play(FIVE, FIVE), qwen3().convert_tokens_to_ids("<|im_end|>")
    assert (played.prompt_ids.count(end), played.completion_ids.count(end)) == (1, 3)
    assert qwen3().decode(played.prompt_ids + played.completion_ids).count("a<|im_end|>b") == 2


def test_a_template_without_tools_gets_calls_and_results_as_text():
    def converse(client):
        call = {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
        result = {"role": "tool", "tool_call_id": "x", "content": "1"}
        chat = [QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
        ask(client, *chat, ask(client, *chat, tools=TOOLS), result, tools=TOOLS)

    tokenizer, written = (
        byte_tokenizer(TEMPLATES["no tools"]),
        '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>',
    )
    played = staged(converse, tokenizer).play(written + "<end>", "One.<end>")
    turn = f"{written}<end>\n<start>user\n<tool_response>1</tool_response><end>\n<start>assistant\n"
    assert tokenizer.decode(played.prompt_ids + played.completion_ids).endswith(turn * 2 + "One.<end>")
    assert "You can call these tools" in tokenizer.decode(played.prompt_ids)


def test_a_call_that_cannot_be_read_or_is_not_wanted_stays_text():
    def converse(client):
        broken, unwanted = ask(client, QUESTION, tools=TOOLS), ask(client, QUESTION, tools=TOOLS, tool_choice="none")
        assert broken.tool_calls is unwanted.tool_calls is None
        assert broken.content == '<tool_call>{"name": "ad' and unwanted.content.endswith("</tool_call>")

    assert staged(converse).branches('<tool_call>{"name": "ad<|im_end|>', CALL)[0].episode.tool_errors == 1


def test_a_requests_own_limit_and_stop_strings_apply_within_the_runs():
    def converse(client):
        cut = client.chat.completions.create(model="any", messages=[QUESTION], max_tokens=3).choices[0]
        assert (cut.message.content, cut.finish_reason) == ("Fiv", "length")
        assert (
            ask(client, QUESTION, cut.message, say("user", "Sure?"), stop="ve", max_completion_tokens=10**6).content
            == "Fi"
        )

    stage = staged(converse, max_turn_tokens=20)
    assert qwen3().decode(stage.play("Five.", "Five").completion_ids) == f"Fiv<|im_end|>{SURE}Five"
    assert [(request.max_tokens, request.stop_strings) for request in stage.requests] == [(3, ()), (20, ("ve",))]


def test_a_key_is_new_for_each_episode_and_any_other_gets_401():
    def agent(base_url, api_key):
        assert base_url.startswith("http://127.0.0.1:") and api_key not in keys
        for wrong in (*keys, api_key[:-1], api_key + "0"):
            client = openai.OpenAI(base_url=base_url, api_key=wrong, http_client=HTTP)
            for call in (lambda client: ask(client, QUESTION), lambda client: client.models.list()):
                with pytest.raises(openai.AuthenticationError) as caught:
                    call(client)
                assert caught.value.code == "invalid_api_key"
        assert HTTP.post(f"{base_url}/chat/completions", json={}).status_code == 401
        keys.append(api_key)
        client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
        assert client.models.list().data and ask(client, QUESTION).content
        if len(keys) == 1:
            raise ConnectionError

    keys = []
    played = Stage(qwen3(), [QUESTION], agent=agent, retries=1).play("Lost.<|im_end|>", FIVE)
    assert len(keys) == 2 and trained(played) == FIVE and played.episode.retries == 1


BAD_REQUESTS = [
    (b"{", 400, "not JSON"),
    (b"[" * 100_000, 400, "not JSON"),
    (b"\xff", 400, "not JSON"),
    ([], 400, "The body"),
    ({}, 400, "messages: Field required"),
    ({"messages": []}, 400, "messages: List should have at least 1 item"),
    ({"messages": [say("robot", "Hi")]}, 400, "messages.0.role"),
    ({"messages": [say("user", 7)]}, 400, "messages.0.content"),
    ({"messages": [say("user", [{"type": "image_url", "image_url": {"url": "x"}}])]}, 400, "can send only text"),
    ({"messages": [QUESTION], "max_tokens": 0}, 400, "max_tokens"),
    ({"messages": [QUESTION], "functions": [{"name": "add"}]}, 400, "Send them as `tools`"),
    ({"messages": [QUESTION], "stop": [""]}, 400, "stop.0"),
    ({"messages": [QUESTION], "tools": [{"type": "web_search"}]}, 400, "is not a function"),
    ({"messages": [QUESTION], "chat_template_kwargs": {"tokenize": True}}, 400, "not a setting of the chat template"),
    ({"messages": [say("user", "x" * 2000)]}, 400, "maximum context length is 1000 tokens"),
    ({"messages": [QUESTION, say("assistant", "Five."), say("user", "x" * 300)]}, 400, "sampling.max_new_tokens"),
    ({"messages": [QUESTION], "n": 8}, 400, "environment.max_turns"),
    ({"messages": [say("user", "x" * MAX_REQUEST_BYTES)]}, 413, "larger than"),
]


def test_a_bad_request_gets_an_error_in_openais_form_and_the_episode_loses_nothing():
    def converse(client):
        first = ask(client, QUESTION)
        for body, status, message in BAD_REQUESTS:
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            reply = HTTP.post(f"{client.base_url}chat/completions", content=content, headers=client.auth_headers)
            assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
            assert reply.status_code == status and message in reply.json()["error"]["message"], reply.text
        with pytest.raises(openai.NotFoundError, match="Use POST /v1/chat/completions"):
            client.embeddings.create(model="any", input="x")
        ask(client, QUESTION, first, say("user", "Sure?"))

    (played,) = staged(converse).branches(FIVE, FIVE, max_tokens=200, context=1000)
    assert qwen3().decode(played.completion_ids) == FIVE + SURE + FIVE and played.finish == "stop"


def test_a_chat_that_the_template_refuses_is_a_bad_request():
    def converse(client):
        with pytest.raises(openai.BadRequestError, match="chat template refuses this: No systems"):
            ask(client, say("developer", "Hi"), QUESTION)
        ask(client, QUESTION)

    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No systems') }}{% endif %}"
    assert staged(converse, byte_tokenizer(refusal + TEMPLATES["json"])).play("One.<end>").episode.turns == 1


@pytest.mark.parametrize(
    ("settings", "limits"), [({"max_turns": 2}, {}), ({}, {"max_tokens": 90}), ({}, {"context": 120})]
)
def test_an_agent_that_raises_at_a_limit_is_cut_off_and_has_not_failed(settings, limits):
    def converse(client):
        chat = [QUESTION]
        while True:
            chat += [ask(client, *chat), say("user", "Sure?")]

    (played,) = staged(converse, **settings).branches(FIVE, FIVE, **limits)
    assert (trained(played), played.finish, played.episode.failed, played.episode.done) == (
        FIVE * 2,
        "length",
        False,
        False,
    )


def test_the_clients_error_for_a_truncated_reply_cuts_the_episode_off_and_any_other_names_the_limit():
    def streams(client):
        with client.chat.completions.stream(model="any", messages=[QUESTION]) as stream:
            stream.get_final_completion()
        return 1

    played = staged(streams, max_turn_tokens=4).play(FIVE)
    assert (len(played.actions), played.finish, played.episode.failed, played.episode.reward) == (
        4,
        "length",
        False,
        None,
    )
    with pytest.raises(UserCodeError, match=r"(?s)ValueError.*last reply \(truncated by .*max_turn_tokens"):
        staged(lambda client: int(ask(client, QUESTION).content), max_turn_tokens=4).play(FIVE)


@pytest.mark.parametrize(
    "mistake", [lambda _: {"api_key": "EMPTY"}, lambda client: {"base_url": f"{client.base_url}v1"}]
)
def test_a_wrong_key_or_url_gets_no_advice_to_go_on_unscored(mistake):
    with pytest.raises(UserCodeError, match=r"Error code: 40[14]") as raised:
        staged(lambda client: ask(client.with_options(**mistake(client)), QUESTION)).play(FIVE)
    assert "on_error" not in str(raised.value)


def test_a_cut_off_episode_that_would_beat_finished_ones_is_pointed_out(caplog):
    def converse(client):
        ask(client, QUESTION)
        if next(wants_more):
            ask(client, QUESTION)
        return -1

    wants_more = iter([False, True])
    assert [t.episode.reward for t in staged(converse, max_turns=1, concurrency=1).branches(FIVE, FIVE, size=2)] == [
        -1,
        None,
    ]
    assert "Catch the client's BadRequestError" in caplog.text


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_reply_that_the_agent_gave_up_on_is_trained_and_is_not_what_rewards_read(goes_on):
    def converse(client):
        first = ask(client, QUESTION)
        with pytest.raises(openai.APITimeoutError):
            ask(client, QUESTION, *[first, say("user", "Sure?")] * goes_on, timeout=1)
        gave_up.set()

    def replies():
        yield FIVE
        gave_up.wait()
        yield "Late.<|im_end|>"

    gave_up, stage = threading.Event(), staged(converse)
    branches = stage.branches(script=replies())
    assert "".join(map(trained, branches)) == FIVE + "Late.<|im_end|>"
    assert [message["content"] for message in branches[0].episode.messages] == [FIVE.removesuffix("<|im_end|>")]


def test_an_agent_whose_first_request_is_too_long_stops_the_run():
    with pytest.raises(UserCodeError, match=r"raised BadRequestError .*maximum context length"):
        staged(lambda client: ask(client, QUESTION)).branches(context=10)


def test_an_agent_that_never_asks_the_policy_is_pointed_out(caplog):
    assert staged(lambda client: 1).play().completion_ids == ()
    assert "got no reply from the policy" in caplog.text
