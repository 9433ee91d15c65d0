"""The chat templates that TRL ships, each with a byte tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"  # found without importing it
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
_SPECIAL = re.compile(r'<\|[\w"/]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>')  # noqa: RUF001


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template, special=None, words=()):
    """Like a base model's, its EOS is not the end of a turn. Each of `words` is one token."""
    special = sorted(set(_SPECIAL.findall(template))) if special is None else special
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(list(words))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)
