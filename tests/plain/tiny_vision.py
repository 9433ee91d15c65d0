"""Tiny random vision-language models with their real processors, and pictures for them."""

from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image as Pillow

import rollgrad
from rollgrad.image_files import png_bytes
from rollgrad.preflight.processor import _videos_optional
from rollgrad.records.images import Image, PromptImages
from tests.plain import multimodal_checkpoints as checkpoints
from tests.plain import tiny

VOCABULARY = 64
_SPECIAL = [
    *("<image>", "<start>", "<end>", "<video>", "<audio>", "<fake_token_around_image>", "<end_of_utterance>"),
    *("<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)), "<|video|>"),
]
IMAGE, START, END, VIDEO, AUDIO = range(36, 41)  # after the ids of `tiny.tokenizer`

_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_GEMMA4 = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
# Beside those of `multimodal_checkpoints`: the settings of the text model, of the tower and of the whole.
_SETTINGS = {
    "qwen3_5": ({}, {}, _QWEN),
    "qwen3_5_moe": ({}, {}, _QWEN),
    "qwen3_vl": ({}, {}, _QWEN),
    "gemma3": ({}, {"image_size": 12}, {"mm_tokens_per_image": 9, "image_token_index": IMAGE}),
    "gemma4": (
        {"vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": "vision"},
        {"pooling_kernel_size": 2, "position_embedding_size": 80},
        _GEMMA4,
    ),
    "idefics3": ({}, {}, {"image_token_id": IMAGE, "scale_factor": 1}),
    "llava": ({}, {}, {"image_token_index": IMAGE}),
}
FAMILIES = list(_SETTINGS)


def model(family, seed=0):
    (text, vision, whole), more = checkpoints.FAMILIES[family], _SETTINGS[family]
    text = checkpoints._TEXT | text | {"vocab_size": VOCABULARY, "max_position_embeddings": 512} | more[0]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision | more[1], **(whole | more[2])
    )
    made = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.12 * torch.randn_like(weight)
    return made.eval()


def placeholder(family):
    """What stands for one image in a prompt's text."""
    return "<start><image><end>" if family.startswith("qwen") else "<start>" if family == "gemma3" else "<image>"


def _tokenizer():
    plain = tiny.tokenizer()
    plain.add_tokens(_SPECIAL, special_tokens=True)
    named = {"image_token": "<image>", "video_token": "<video>", "audio_token": "<audio>"}
    named |= dict.fromkeys(("boi_token", "boa_token", "vision_start_token"), "<start>")
    named |= dict.fromkeys(("eoi_token", "eoa_token", "vision_end_token"), "<end>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, **plain.special_tokens_map, extra_special_tokens=named
    )


def _videos(name):
    return getattr(transformers, name)() if transformers.utils.is_torchvision_available() else None


@_videos_optional()
def processor(family):
    t, tokenizer = transformers, _tokenizer()
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}.{% endfor %}"
    ).replace("IMAGE", placeholder(family))
    tokenizer.chat_template = template
    shared = {"tokenizer": tokenizer, "chat_template": template}
    if family.startswith("qwen"):
        images = t.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 160})
        return t.Qwen3VLProcessor(images, video_processor=_videos("Qwen3VLVideoProcessor"), **shared)
    if family == "gemma3":
        return t.Gemma3Processor(
            t.Gemma3ImageProcessorPil(size={"height": 12, "width": 12}), image_seq_length=9, **shared
        )
    if family == "gemma4":
        images = t.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        others = {
            "feature_extractor": t.Gemma4AudioFeatureExtractor(),
            "video_processor": _videos("Gemma4VideoProcessor"),
        }
        return t.Gemma4Processor(image_processor=images, **others, **shared)
    if family == "idefics3":
        images = t.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
        return t.Idefics3Processor(images, image_seq_len=4, **shared)
    images = t.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return t.LlavaProcessor(images, **settings, **shared)


def save(folder, family, seed=0, dtype=torch.float32):
    model(family, seed).to(dtype).save_pretrained(folder)
    made = processor(family)
    parts = [name for name in made.get_attributes() if getattr(made, name) is not None]
    with patch.object(type(made), "get_attributes", lambda *_: parts):  # without torchvision it has none for videos
        made.save_pretrained(folder)
    return str(folder)


def picture(seed, width=16, height=8):
    """Noise, as an image of Pillow's."""
    return Pillow.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def prompt(processor, text, pictures):
    """The ids and the `PromptImages` of a text that has a `placeholder` for each picture."""
    images = tuple(Image.of(png_bytes(each)) for each in pictures)
    ids = tuple(PromptImages(images, text, 0).inputs(processor)["input_ids"][0].tolist())
    return ids, PromptImages(images, text, len(ids))


def rows():
    """Data in TRL's form: the same words with two pictures, two pictures in one prompt, and a row without any."""

    def row(text, *pictures):
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
        return {"prompt": [{"role": "user", "content": content}], "images": list(pictures)}

    return [row("what", picture(0)), row("what", picture(1)), row("both", picture(2, 8, 16), picture(3)), row("none")]


def id_sum(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def trainer_on(source, keys):
    """A trainer on `rows`."""
    model = {"name": source, "dtype": "float32", "device": "cpu"} | keys.get("model", {})
    run = {"data": rows(), "rewards": [id_sum], "rollout": {"prompts": 4, "group_size": 2}}
    return rollgrad.Trainer(**(run | keys | {"model": model}))
