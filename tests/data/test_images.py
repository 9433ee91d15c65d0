"""From rows with images, in the forms that people have them, to prompts."""

import base64
import io
import json
import sys
from contextlib import closing

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image as Pillow

from rollgrad import UserError
from rollgrad.config import parse_keywords
from rollgrad.config.sources import TRAIN
from rollgrad.data import image_encoder
from rollgrad.data.tokenization import longest_prompt
from rollgrad.image_files import MAX_IMAGE_BYTES, checked_size, png_bytes
from rollgrad.preflight import processor as processors
from rollgrad.preflight.dry_run import dry_run
from rollgrad.preflight.inputs import Inputs
from rollgrad.recipes import configure
from rollgrad.records import Image, images
from rollgrad.storage.fingerprints import of_prompts
from tests.plain import tiny, tiny_vision
from tests.plain.tiny_vision import picture

PART, WHAT = {"type": "image"}, {"type": "text", "text": "what"}
PNG = png_bytes(picture(0))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def ask(*content, **columns):
    return {"prompt": [{"role": "user", "content": list(content) if content[1:] else content[0]}], **columns}


def configured(model, rows, **keys):
    keys = {"model.tokenizer" if key == "tokenizer" else key: value for key, value in keys.items()}
    return configure({"model": model, "data": {"train": rows}, "rewards": [tiny.vowels]}, [parse_keywords(keys)])


def load(model, rows, context=1000, **keys):
    with closing(Inputs(configured(model, rows, **keys), training=True, is_rank_zero=True)) as inputs:
        return inputs, inputs.prompts(context + inputs.config.sampling.max_new_tokens)[TRAIN].parts[None]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(prompt):
    return [np.asarray(image.open()).tolist() for image in prompt.images.images]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "idefics3", "llava"])
def test_the_ids_are_those_of_the_processors_own_chat_template(family, tmp_path):
    rows = tiny_vision.rows()
    inputs, prompts = load(tiny_vision.save(tmp_path, family), rows)
    for row, prompt in zip(rows[:3], prompts, strict=False):
        own = [PART | {"image": image} for image in row["images"]] + row["prompt"][0]["content"][-1:]
        expected = inputs.processor.apply_chat_template(
            [{"role": "user", "content": own}], tokenize=True, return_dict=True, return_tensors="pt"
        )
        made = prompt.images.inputs(inputs.processor)
        assert list(prompt.ids) == expected["input_ids"][0].tolist() == made["input_ids"][0].tolist()
        assert made["pixel_values"].equal(expected["pixel_values"]) and prompt.images.length == len(prompt.ids)
    assert prompts[0].ids == prompts[1].ids and prompts[0].images != prompts[1].images and prompts[3].images is None


def test_every_form_of_a_row_gives_the_same_prompt(qwen, tmp_path):
    (file := tmp_path / "a.png").write_bytes(PNG)
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    with Pillow.open(file) as unloaded:
        cells = [picture(0), unloaded, PNG, file, str(file), f"file://{file}", url, {"bytes": PNG, "path": "x.png"}]
        rows = [ask(PART, WHAT, images=[cell]) for cell in (*cells, {"bytes": None, "path": str(file)})]
        rows += [ask("what", image=cell) for cell in cells] + [ask("<image>what", images=[PNG])]
        rows += [ask(PART | {"image": picture(0)}, WHAT), ask({"type": "image_url", "image_url": {"url": url}}, WHAT)]
        _, prompts = load(qwen, rows)
        assert unloaded.tile  # its pixels were never loaded
    assert {(p.ids, p.images.text, repr(pixels(p)), repr(p.content)) for p in prompts} == {
        (
            prompts[0].ids,
            "<s><start><image><end>what.",
            repr([np.asarray(picture(0)).tolist()]),
            repr(rows[0]["prompt"]),
        )
    }


def test_paths_are_relative_to_each_data_file(qwen, tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name / "pictures").mkdir(parents=True)
        picture(seed).save(tmp_path / name / "pictures/x.png")
    (tmp_path / "a/rows.jsonl").write_text(json.dumps({"prompt": "what", "images": ["pictures/x.png"]}))
    (tmp_path / "b/rows.csv").write_text("Prompt,Images\nwhat,pictures\\x.png\nwhat,['pictures/x.png']\nwhat,\n")
    _, (alone,) = load(qwen, str(tmp_path / "a/rows.jsonl"), **{"data.chat": True})
    _, prompts = load(qwen, [str(tmp_path / "a/rows.jsonl"), str(tmp_path / "b/rows.csv")], **{"data.chat": True})
    assert alone.images == prompts[0].images != prompts[1].images == prompts[2].images and prompts[3].images is None


@pytest.mark.parametrize("is_list", [False, True])
def test_a_data_set_and_its_parquet_file_give_their_images_and_rewards_get_the_column(qwen, tmp_path, is_list):
    name, seen = "images" if is_list else "image", []
    cells = [[picture(seed)] if is_list else picture(seed) for seed in range(2)]
    data_set = datasets.Dataset.from_list([ask("what", **{name: cell}) for cell in cells])
    data_set.to_parquet(tmp_path / "rows.parquet")
    expected = [[np.asarray(picture(seed)).tolist()] for seed in range(2)]
    assert [pixels(p) for p in load(qwen, str(tmp_path / "rows.parquet"))[1]] == expected
    assert [pixels(p) for p in load(qwen, data_set)[1]] == expected and "PIL" in repr(data_set[0])
    stored = [{"bytes": PNG[:-100], "path": None}]
    broken = datasets.Dataset.from_list([ask("what", **{name: stored if is_list else stored[0]})]).cast(
        data_set.features
    )
    with pytest.raises(UserError, match="row 1: image 1 is broken"):
        load(qwen, broken)

    def reward(completions, **columns):
        seen.append(columns[name][0][0] if is_list else columns[name][0])
        return [0.0] * len(completions)

    shown = "\n".join(dry_run(configured(qwen, data_set, rewards=[reward], **{"sampling.max_new_tokens": 4}), 1))
    assert [np.asarray(seen[0]).tolist()] == expected[0]
    assert "2 different images of 16 x 8 pixels" in shown and "(with 8 tokens for its 1 image)" in shown


def test_files_are_read_as_a_viewer_shows_them():
    def read(image, kind, **options):
        content = saved(image, kind, **options)
        opened = Image.of(content).open()
        assert opened.mode == "RGB" and checked_size(content) == opened.size
        return np.asarray(opened).astype(int)

    exif, upright = Pillow.Exif(), Pillow.new("RGB", (16, 32), "red")
    exif[0x0112] = 6
    upright.paste("blue", (0, 0, 16, 16))
    for kind in ("JPEG", "PNG", "WEBP", "TIFF"):
        turned = read(upright.transpose(Pillow.Transpose.ROTATE_90), kind, exif=exif)
        assert np.abs(turned - np.asarray(upright)).mean() < 10
    palette = Pillow.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    colours = [
        (read(Pillow.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG"), [255] * 3),
        (read(Pillow.new("LA", (2, 2), (0, 128)), "PNG"), [127] * 3),
        (read(palette, "GIF"), [10, 20, 30]),
        (read(palette, "PNG", transparency=1), [255] * 3),
        (read(Pillow.new("I;16", (2, 2), 257 * 100), "PNG"), [100] * 3),
        (read(Pillow.new("F", (2, 2), 0.2), "TIFF"), [51] * 3),
        (read(Pillow.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG"), [0, 255, 255]),
        (read(Pillow.new("1", (2, 2), 1), "BMP"), [255] * 3),
    ]
    assert [found[0, 0].tolist() for found, _ in colours] == [colour for _, colour in colours]


GOOD = ask(PART, WHAT, images=[PNG])
JPEG = saved(picture(0, 64, 64), "JPEG")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ask("what", images=["gone.png"]), r"image 1 \(gone.png\) does not exist"),
        (ask("what", image="gone.png"), "does not exist"),
        (ask("what", images=["."]), "is not a file"),
        (ask("what", images=[PNG, b"<html>"]), "image 2 is broken, or in none of the formats"),
        (ask("what", images=[PNG[:-100]]), "is broken"),
        (ask("what", images=[JPEG[:-200]]), "is broken .*truncated"),
        (ask("what", images=[saved(Pillow.new("1", (9000, 9000)), "PNG")]), "9,000 x 9,000 pixels, and the limit"),
        (ask("what", images=[None]), "is None. Give a file's path"),
        (ask("what", images=["https://example.invalid/a.png"]), "nothing is fetched"),
        (ask(PART | {"url": "http://example.invalid/a"}, WHAT), "nothing is fetched"),
        (ask(PART, WHAT), r"1 image part\(s\), and the row has 0"),
        (ask(PART, WHAT, images=[PNG, PNG]), r"1 image part\(s\), and the row has 2"),
        (ask(PART, WHAT | {"text": "an <image>"}, images=[PNG]), "text holds <image>"),
        (ask("a <video>"), "text holds <video>"),
        ({"prompt": "what", "images": [PNG]}, "Set data.chat=true, or write <image>"),
        (ask("what", images=[picture(0, 900, 2)]), "processor refuses its image.* 900 x 2"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(qwen, row, message):
    with pytest.raises(UserError, match=f"data.train row 2: .*{message}"):
        load(qwen, [GOOD, row])


def test_a_file_over_the_limit_is_refused(qwen, tmp_path):
    with (tmp_path / "big.png").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(UserError, match=r"row 1: .*big.png\) takes .* bytes"):
        load(qwen, [ask("what", images=[file.name])])


def test_a_reward_model_reads_the_text_of_a_prompt_with_images(qwen, tmp_path):
    config = tiny.model("llama", num_labels=1).config
    judge = {"model": tiny.save(tmp_path, transformers.AutoModelForSequenceClassification.from_config(config))}
    inputs, prompts = load(qwen, [GOOD, ask("what")], rewards=[judge])
    totals = inputs.rewards[TRAIN].score(prompts[:], ["a"] * 2, [(3,)] * 2, [None] * 2, seed=(0,), global_step=0).totals
    assert totals[0] == pytest.approx(totals[1])


def test_the_cures_for_a_string_prompt_and_for_a_text_model_work(qwen, llama):
    chat = load(qwen, [{"prompt": "what", "images": [PNG]}], **{"data.chat": True})[1][0]
    assert load(qwen, [{"prompt": "<start><image><end>what.", "images": [PNG]}])[1][0].ids == chat.ids
    with pytest.raises(UserError, match=r"row 2 has an image, and model\.name takes only text"):
        load(llama, [ask("what"), {"prompt": [{"role": "user", "content": [{"type": "image"}]}], "images": [PNG]}])
    inputs, prompts = load(llama, [ask("what", images=[PNG], image="missing.png")])
    assert inputs.processor is None and prompts[0].columns["images"] == [PNG]


def test_no_image_is_left_out_in_silence(qwen, caplog):
    encoded = base64.b64encode(PNG).decode()
    assert load(qwen, [ask("what", image=encoded)])[1][0].images == load(qwen, [ask("what", image=PNG)])[1][0].images
    with pytest.raises(UserError, match="row 1: the image 'gone' does not exist"):
        load(qwen, [ask("what", image="gone"), ask("what", image=encoded)])
    assert load(qwen, [ask("what", image="python:3.12", img=tiny_vision.picture(0))])[0].processor is None
    assert "not shown the column img, as its name is not images" in caplog.text


def test_a_processor_may_be_passed_and_keeps_its_own_settings_and_template():
    model, processor = tiny_vision.model("qwen3_vl"), tiny_vision.processor("qwen3_vl")
    with pytest.raises(UserError, match="pass the processor as tokenizer="):
        load(model, [GOOD], tokenizer=processor.tokenizer)
    processor.tokenizer.chat_template = "other"
    inputs, (small,) = load(model, [GOOD], tokenizer=processor, **{"data.processor_kwargs": {"max_pixels": 32}})
    assert inputs.tokenizer is processor.tokenizer and processor.tokenizer.chat_template == "other"
    assert len(small.images.inputs(inputs.processor)["input_ids"][0]) == len(small.ids)
    assert len(load(model, [GOOD], tokenizer=processor)[1][0].ids) == len(small.ids) + 6


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"max_pixel": 9}, "Did you mean max_pixels"),
        ({"return_tensors": "np"}, "no setting"),
        ({"size": "a"}, "refuses"),
    ],
)
def test_wrong_processor_settings_are_refused(qwen, kwargs, message):
    with pytest.raises(UserError, match=f"data.processor_kwargs: .*{message}"):
        load(qwen, [GOOD], **{"data.processor_kwargs": kwargs})


def test_only_images_need_pillow(qwen, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setattr(processors, "_from_pretrained", None)
    assert load(qwen, [ask("what")])[0].processor is None
    with pytest.raises(UserError, match="extra `images`"):
        load(qwen, [GOOD])


def test_an_images_tokens_count_against_the_context(qwen):
    rows = [ask("what", images=[picture(0, 4, 4)]), GOOD]
    with pytest.raises(UserError, match=r"row 2: the prompt has 16 tokens.*data\.processor_kwargs"):
        load(qwen, rows, context=15)
    assert [prompt.row for prompt in load(qwen, rows, context=15, **{"data.too_long": "drop"})[1]] == [1]
    assert len(load(qwen, rows, context=15, **{"data.processor_kwargs": {"max_pixels": 32}})[1]) == 2


def test_many_sizes_take_few_calls_of_the_processor(qwen, monkeypatch):
    calls = []
    monkeypatch.setattr(image_encoder, "process", lambda *args: calls.append(1) or images.process(*args))
    _, prompts = load(qwen, [ask("what" + "s" * n, images=[picture(n, 40 + n, 40)]) for n in range(60)])
    of_prompts(prompts)
    longest = longest_prompt(prompts)
    assert len(calls) < 16 and longest >= max(len(prompt.ids) for prompt in prompts)


def test_a_changed_file_is_noticed_during_a_run_and_by_the_fingerprint(qwen, tmp_path):
    rows = [GOOD] * 20 + [ask("what", images=[file := tmp_path / "a.png"])] + [GOOD] * 20
    file.write_bytes(PNG)
    _, prompts = load(qwen, rows)
    assert of_prompts(prompts) == of_prompts(load(qwen, [GOOD] * 41)[1])
    picture(1).save(file)
    with pytest.raises(UserError, match=r"a\.png has changed or gone since the run began"):
        prompts[20].images.images[0].open()
    assert of_prompts(prompts) != of_prompts(load(qwen, rows)[1])
