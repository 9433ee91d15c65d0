"""Models that cannot be given a run's images are refused at start-up, and one that can is the cure."""

from dataclasses import replace

import pytest

from rollgrad import UserError
from tests.plain import tiny, tiny_vision


def trainer(model=None, **keys):
    settings = {"model": {"tokenizer": tiny_vision.processor("llava")}, "sampling": {"max_new_tokens": 2}}
    return tiny_vision.trainer_on(model or tiny_vision.model("llava"), settings | keys)


def test_a_model_whose_images_also_take_another_way():
    def scale_with_images(module, inputs, arguments, output):
        output.last_hidden_state = output.last_hidden_state * (1 + 0.01 * (arguments["pixel_values"] is not None))
        return output

    model = tiny_vision.model("llava")
    model.model.register_forward_hook(scale_with_images, with_kwargs=True)
    with pytest.raises(UserError, match=r"as its own forward gives other logits\. Use another vision-language model"):
        trainer(model)
    trainer().close()


def test_an_anchor_that_takes_only_text():
    def anchored(model):
        return trainer(objective={"anchors": {"ref": {"model": model, "coef": 0.1}}})

    with pytest.raises(UserError, match=r"anchors\.ref\.model: the prompts have images, .* Use a vision-language"):
        anchored(tiny.model("llama", vocab_size=tiny_vision.VOCABULARY))
    anchored(tiny_vision.model("llava", seed=1)).close()


def test_a_critic_that_needs_another_processor():
    def with_critic(family):
        return trainer(objective={"advantage": {"baseline": "gae", "critic": tiny_vision.model(family)}})

    with pytest.raises(UserError, match=r"critic: Gemma3\w+ cannot be given these images, .* the policy's processor"):
        with_critic("gemma3")
    with_critic("llava").close()


def test_a_rollout_whose_images_were_processed_in_another_way():
    with trainer() as run:
        rollout = run.collect()
        shorter = [replace(t, images=t.images and replace(t.images, length=3)) for t in rollout.trajectories]
        with pytest.raises(UserError, match=r"now the processor makes .* Use the same images, processor"):
            run.update(run.score(replace(rollout, trajectories=tuple(shorter))))
        run.update(run.score(rollout))
