"""An agent's two turns with a call, in every chat template that TRL ships."""

import json
import os
import re

import pytest

from rollgrad.environments.tools import Tools
from tests.agents.test_conversations import ask, staged
from tests.data.real_templates import NAMES
from tests.environments.test_every_template import FALLBACK, QUESTION, Family, check_thinking, frozen_clock, say, search

TOOLS, ARGUMENTS = Tools([search]).schemas, {"query": "sunny", "limit": 2}


pytestmark = pytest.mark.usefixtures(frozen_clock.__name__)


@pytest.mark.parametrize("name", NAMES)
def test_the_agent_gets_clean_messages_and_its_episode_is_one_trajectory(name, caplog):
    family = Family(name)
    thinking, _ = check_thinking(family, caplog)
    options, result = thinking | {"tools": TOOLS}, say("tool", "found", name="search", tool_call_id="call00001")
    closing = "Hmm.</think>" * family.own([QUESTION], **options).rstrip().endswith("<think>")
    call = family.continuation(
        family.calls(("search", ARGUMENTS), reasoning_content="Hmm.", thinking="Hmm."), result, **options
    )
    if is_fallback := "sunny" not in call:
        call = closing + FALLBACK.replace("ARGUMENTS", json.dumps(ARGUMENTS)) + "</s>"
    reply = say("assistant", "Four.", reasoning_content="Hmm.", thinking="Hmm.")
    opened, whole = (
        family.own([QUESTION], **options),
        family.own([QUESTION, reply], add_generation_prompt=False, **options),
    )
    opened, whole = (text.rpartition(QUESTION["content"])[2] for text in (opened, whole))
    final = whole[len(re.sub(r"<[^<>]*$", "", os.path.commonprefix([opened, whole]))) :]  # noqa: RUF071
    final = closing * ("</think>" not in final) + final + "</s>"

    def converse(client):
        fields = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": thinking}}
        first = ask(client, QUESTION, **fields)
        (made,) = first.tool_calls
        assert (first.content, made.function.name, json.loads(made.function.arguments)) == (None, "search", ARGUMENTS)
        answered = {"role": "tool", "tool_call_id": made.id, "content": "found"}
        second = ask(client, QUESTION, first, answered, **fields)
        assert (second.content.strip(), second.tool_calls) == ("Four.", None)
        assert getattr(second, "reasoning_content", None) == ("Hmm." if "Hmm." in final else None)

    text = family.tokenizer.decode(staged(converse, family.tokenizer).play(call, final).completion_ids)
    assert text.startswith(call) and (is_fallback or "found" in call) and text.count("found") == 1
