import pytest
from pydantic import ValidationError

from rollgrad.config.validation_errors import describe
from rollgrad.config.vllm import VllmConfig


def test_urls_are_normalised_and_a_saved_section_reads_back():
    settings = VllmConfig(urls="http://127.0.0.1:8000/v1/")
    assert settings.urls == ("http://127.0.0.1:8000",)
    for section in (settings, VllmConfig(), VllmConfig(start=True, args=["--seed", 3])):
        assert VllmConfig(**section.model_dump(mode="json")) == section


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"urls": "http://me:secret@localhost:8000"}, "VLLM_API_KEY"),
        ({"urls": ["localhost:8000?key=secret"]}, "VLLM_API_KEY"),
        ({"urls": "http://me:secret"}, "expected URLs"),
        ({"urls": 8000}, "expected URLs"),
        ({"args": "--api-key=secret"}, "VLLM_API_KEY"),
        ({"env": {"VLLM_API_KEY": "secret"}}, "VLLM_API_KEY"),
        ({"urls": ["http://localhost:1", "http://localhost:1/"]}, "twice"),
        ({"urls": "http://localhost:1", "start": True}, "one of the two"),
        ({"urls": "http://localhost:1", "port": 2}, "`port` is for"),
        ({"start": False}, "needs `urls`"),
        ({"args": "--port 1"}, "Set `port`"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(keys, words):
    with pytest.raises(ValidationError) as caught:
        VllmConfig(**keys)
    assert words in describe(caught.value) and "secret" not in describe(caught.value)
