import random
from unittest import mock

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rollgrad
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.engines import SamplingParams
from rollgrad.engines.stop_strings import TokenTexts, decodes_piecewise
from rollgrad.head.sampling import Sampler
from tests.plain import tiny

TEXT = "ab é\n日😀"
WORDS = ["a", "b", "ab", "▁", "▁a", "▁▁", "b▁", "\n", "é", "日a"]
BYTES = [f"<0x{byte:02X}>" for byte in dict.fromkeys((TEXT + "▁").encode())]
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)[0][0]
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
PIECEWISE = {
    "byte level": ([BYTE_LEVEL[i : i + n] for n in (1, 2, 3) for i in range(len(BYTE_LEVEL))], decoders.ByteLevel()),
    "sentencepiece": (WORDS + BYTES, decoders.Sequence(LLAMA)),
    "sentencepiece with no word a": (WORDS[1:] + BYTES, decoders.Sequence(LLAMA)),
    "metaspace": (WORDS, decoders.Metaspace()),
    "no decoder": (WORDS, None),
}
OTHERS = {
    "rewrites across tokens": (WORDS, decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "c")])),
    "drops repeats": (WORDS, decoders.CTC()),
    "wordpiece": (["b", "##b", "##é"], decoders.WordPiece()),
}


def tokenizer(tokens, decoder):
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(dict.fromkeys(tokens))}, [], byte_fallback=True))
    core.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=["<end é>"])


@pytest.mark.parametrize("kind", PIECEWISE)
def test_the_cache_changes_no_result(kind):
    made, rng, results = tokenizer(*PIECEWISE[kind]), random.Random(0), []
    assert decodes_piecewise(made)
    decode = Detokenizer(made).continuation
    texts = TokenTexts(decode)
    for _ in range(250):
        ids = []
        while len(ids) < 16:  # runs of neighbours make whole characters, and the last ids have no text
            first = rng.randrange(len(made))
            ids += range(first, first + rng.randint(1, 4))
        text = decode(ids)
        stops = tuple(text[i : i + rng.randint(1, 6)] for i in rng.sample(range(len(text)), rng.randint(1, 2)))
        params = SamplingParams(Sampler(), frozenset(), stops, decode, texts)
        for end in range(1, len(ids) + 1):
            results.append(any(stop in decode(ids[:end][-len(stop.encode()) - 4 :]) for stop in stops))
            assert params.stops(ids[:end]) == results[-1], (stops, ids[:end])
    assert 0.2 < sum(results) / len(results) < 0.8


@pytest.mark.parametrize("kind", OTHERS)
def test_a_decoder_that_is_not_piecewise_gets_no_cache(kind):
    assert not decodes_piecewise(tokenizer(*OTHERS[kind]))


def test_a_tokenizer_with_its_own_decode_gets_no_cache():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def decode(self, *args, **kwargs):
            return super().decode(*args, **kwargs).upper()

    assert not decodes_piecewise(Shouting(tokenizer_object=tiny.tokenizer().backend_tokenizer))


def test_the_cache_is_no_part_of_equality():
    plain, cached = (SamplingParams(Sampler(), frozenset(), ("a",), str, texts) for texts in (None, TokenTexts(str)))
    cached.stops([1])
    assert plain == cached and hash(plain) == hash(cached)


def test_sampling_decodes_each_id_once_in_a_run(tmp_path):
    model = tiny.model("llama")
    keys = tiny.run_keys(tiny.save(tmp_path / "model", model), tmp_path / "run")
    with (
        mock.patch.object(Detokenizer, "continuation", autospec=True, side_effect=Detokenizer.continuation) as decode,
        rollgrad.Trainer(keys, **{"sampling.stop": ["zzzz", "qqqq"]}) as trainer,
    ):
        trajectories = trainer.collect().trajectories + trainer.collect().trajectories
    assert decode.call_count <= len(trajectories) + model.config.vocab_size < sum(t.length for t in trajectories)
