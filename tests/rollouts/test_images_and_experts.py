"""Images and routed experts on their way through episodes, the rollouts file, checkpoints and the report."""

import base64
import io
import json
import shutil
import zlib
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image as Pillow

import rollgrad
from rollgrad import UserError
from rollgrad.config.sources import TRAIN
from rollgrad.engines.replay import Replay
from rollgrad.environments.transcript import EpisodeLimits
from rollgrad.image_files import png_bytes
from rollgrad.parallel import Mesh
from rollgrad.preflight.inputs import Inputs
from rollgrad.recipes import configure
from rollgrad.records import Image, PromptImages, Rollout, RoutedExperts, Trajectory
from rollgrad.report.samples import choose_samples
from rollgrad.rollouts.client import run_turns
from rollgrad.rollouts.episodes import Pacing
from rollgrad.storage.images import rollout_lines
from rollgrad.storage.trajectories import load_trajectories, save_trajectories
from tests.plain import tiny, tiny_vision
from tests.plain.replaying import flat, line, write_lines
from tests.plain.tiny_vision import picture

PART = {"type": "image"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def play(model, made=None, observation="go on"):
    """The prompt, the requests and the trajectories of two episodes of three turns. Turn n chooses the expert n."""

    class Environment:
        def reset(self, prompt):
            return made

        def step(self, reply):
            return observation, 1.0, False

    def generate(turn):
        requests.append(turn)
        return {next(numbers): [reply(r, r.first_member + n) for n in range(r.n)] for r in turn}

    def reply(r, n):
        return Trajectory(
            0, r.prompt_ids, (5, 6 + n), sampler_logprobs=(0, 0), routed_experts=chosen(len(r.prompt_ids))
        )

    def chosen(context):
        return RoutedExperts(np.full((context + 1, 2, 1), len(requests), np.int16))

    numbers = count()
    keys = {"data": tiny_vision.rows()[:1], "environment": {"function": Environment, "max_turns": 3}}
    config, requests = configure({"model": model, "sampling.max_new_tokens": 50, **keys}, []), []
    with closing(Inputs(config, training=True, is_rank_zero=True)) as inputs:
        (prompt,) = inputs.prompts(200)[TRAIN]
        turns = inputs.episodes.run(
            {0: prompt}, 2, EpisodeLimits(50, 200, frozenset()), (0,), 0, str, Pacing(merges=True)
        )
        return inputs, prompt, requests, run_turns(turns, generate, Mesh())


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize("made", [None, "whose", [{"role": "user", "content": "whose"}], user(PART, {"text": "whose"})])
def test_every_turn_has_the_prompts_images_also_after_a_reset(qwen, made):
    inputs, prompt, requests, trajectories = play(qwen, made)
    (images,) = {each.images for each in [*trajectories, *(request for turn in requests for request in turn)]}
    assert images.images == prompt.images.images and images.text.endswith("<end>whose." if made else "<end>what.")
    assert trajectories[0].prompt_ids == tuple(images.inputs(inputs.processor)["input_ids"][0].tolist())
    assert [len(turn) for turn in requests] == [1, 2, 2] and images.length == len(trajectories[0].prompt_ids)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"made": user(PART, PART)}, r"after `reset`, the prompt has 2 image part\(s\), and the row has 1"),
        ({"made": user(PART | {"image": picture(1)})}, "holds an image of its own"),
        ({"observation": user(PART)}, "only a prompt of the data can have one"),
    ],
)
def test_an_environment_cannot_add_images(qwen, keys, message):
    with pytest.raises(UserError, match=message):
        play(qwen, **keys)


def test_a_token_keeps_the_experts_of_the_turn_that_first_read_it(qwen):
    _, _, requests, (t, _) = play(qwen)
    ends = [len(turn[0].prompt_ids) + 1 for turn in requests]
    assert t.routed_experts.ids[:, 0, 0].tolist() == np.repeat([1, 2, 3], np.diff([0, *ends])).tolist()
    assert len(t.routed_experts.ids) == t.length - 1


def test_the_rollouts_file_and_a_checkpoint_keep_both_and_store_an_image_once(tmp_path):
    (file := tmp_path / "source.png").write_bytes(content := png_bytes(picture(0)))
    images = PromptImages((Image.of(content, file), Image.of(png_bytes(picture(1)))), "<image><image>", 2)
    routed = RoutedExperts(np.arange(24, dtype=np.int16).reshape(4, 3, 2) * 100)
    full = Trajectory(0, (1, 2, 3), (4, 5), 1.0, images=images, routed_experts=routed)
    trajectories = (full, full, Trajectory(1, (1,), (2,), 0.0))
    (tmp_path / "rollouts.jsonl").write_text("\n".join(rollout_lines(Rollout(1, trajectories), tmp_path)))
    save_trajectories(trajectories, tmp_path / "saved")
    file.unlink()
    assert len(list((tmp_path / "images").iterdir())) == 2 and (tmp_path / "saved").read_bytes().count(content) == 1
    with closing(Replay(tmp_path / "rollouts.jsonl")) as replay:
        for read in (replay.rollout(1).trajectories, load_trajectories(tmp_path / "saved")):
            assert [(t.images, t.routed_experts) for t in read] == [(images, routed)] * 2 + [(None, None)]
            assert read[0].images.images[0].content() == content


def routing(shape, ids):
    packed = base64.b64encode(zlib.compress(np.array(ids, "<i2").tobytes())).decode()
    return {"routed_experts": {"shape": shape, "ids": packed}}


def shown(name, **more):
    return {"images": {"files": [name], "text": "<image>", **more}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (routing([1, 1, 1], [0]), "has 1 rows, and the line needs 3"),
        (routing([5, 1, 1], [0] * 5), "has 5 rows"),
        (routing([3, 1, 1], [0] * 10**6), "does not hold 3 x 1 x 1"),
        (routing([3, 1, 1], [0, 0]), "does not hold"),
        (routing([3, 10**9, 1], [0]), "the limit is"),
        (routing([3, 1, 2], [0, 1, -1, -1, -1, 1]), "holds the id -1"),
        ({"routed_experts": [[1]]}, "`routed_experts`: input should be an object"),
        ({"images": {"files": ["a.png"]}}, "`images.text`: field required"),
        (shown("gone.png"), "does not exist"),
        (shown("rollouts.jsonl"), "is broken"),
        (shown("../outside.png"), "is outside"),
        (shown("link.png"), "is outside"),
        (shown("a.png", length=3), "`images.length` is 3"),
    ],
)
def test_a_bad_line_is_refused(tmp_path, fields, message):
    (folder := tmp_path / "run").mkdir()
    picture(0).save(tmp_path / "outside.png")
    picture(0).save(folder / "a.png")
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    write_lines(folder / "rollouts.jsonl", [line([4, 5], 1.0) | {"prompt_ids": [1, 2]} | fields])
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        Replay(folder / "rollouts.jsonl")


def test_the_report_reads_no_image_outside_the_run(tmp_path):
    (folder := tmp_path / "run").mkdir()
    picture(0).save(outside := tmp_path / "outside.png")
    picture(0, 3000, 1000).save(folder / "a.jpeg")
    (folder / "link.png").symlink_to(outside)
    names = ["a.jpeg", "../outside.png", str(outside), "link.png", "samples.jsonl", "a\0", "more.png"]
    write_lines(folder / "samples.jsonl", [{"step": 1, "completion": "x", "images": names}] * 2)
    (step,) = choose_samples(folder, 10**6)
    assert step["images"][1:] == [None] * 5 and [sample["moreImages"] for sample in step["samples"]] == [1, 1]
    assert Pillow.open(io.BytesIO(base64.b64decode(step["images"][0].partition(",")[2]))).size == (384, 128)


def test_a_run_with_images_evaluates_resumes_replays_and_shows_them(qwen, tmp_path):
    def reward(completions, **_):
        return tiny.vowels([messages[0]["content"] for messages in completions])

    data = {"train": tiny_vision.rows(), "processor_kwargs": {"max_pixels": 64}}
    keys = tiny.run_keys(qwen, tmp_path / "whole") | {"data": data, "rewards": [reward], "rollout.prompts": 4}
    ahead = {"rollout.max_staleness": 1, "rollout.save": True}
    whole = rollgrad.train(keys, **ahead, **{"data.eval": data["train"]}, steps=2)
    assert whole.metrics[0]["mismatch/mean_abs"] < 1e-4 and len(whole.evaluations) == 2

    rollgrad.train(keys, **ahead, steps=1, out=tmp_path / "parts")
    assert torch.equal(flat(rollgrad.train(keys, **ahead, steps=2, out=tmp_path / "parts").model), flat(whole.model))

    moved = Path(shutil.move(whole.out, tmp_path / "moved"))
    replaying = {"rollout.engine": "replay", "rollout.path": moved / "rollouts.jsonl", "steps": 2}
    assert torch.equal(flat(rollgrad.train(keys, **replaying).model), flat(whole.model))
    with pytest.raises(UserError, match=r"makes other ids of them.*data\.processor_kwargs"):
        rollgrad.Trainer(keys | {"data": None}, **replaying)

    logged = [json.loads(text) for text in (moved / "samples.jsonl").read_text().splitlines()]
    assert all(row["prompt"].count("<image>") == len(row.get("images", ())) for row in logged)
    urls = [url for step in choose_samples(moved, 10**6) for url in step.get("images", ())]
    assert urls and all(urls)
