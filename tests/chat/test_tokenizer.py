"""The shortcuts around transformers give its ids and its text, from any number of threads."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlcore.chat import tokenizer as module
from rlcore.chat.format import ChatFormat
from rlcore.chat.observations import NewMessages
from rlcore.chat.tokenizer import WORD_PATTERNS, RustTokenizer, tokenizer_for
from tests.support import tiny

PIECES = [
    *"aAbs1279.,'/-é語😀\ufffd\u0301\0\x1c\x85\xa0\u2003\u3000\t\r\n     ",
    *["'s", "'LL", "the", "  ", " \n", "<|end|>", "<think>", "e\u0301"],
]


def texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=generator.randrange(30))) for _ in range(count)]


def bytes_step(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_step(use_regex=False)])


def trained(pre_tokenizer, normalizer=None, added=(), decoder=None, kind=PreTrainedTokenizerFast):
    """Its merges are learned on whole texts, so a wrong cut between words changes the ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = bytes_step(use_regex=False)
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "▁"]
    core.train_from_iterator(texts(500), trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    core.pre_tokenizer, core.normalizer, core.decoder = pre_tokenizer, normalizer, decoder or decoders.ByteLevel()
    core.add_special_tokens([AddedToken("<|end|>", lstrip=True)])
    core.add_tokens(["<think>", "é語", *added])
    core.enable_truncation(5)  # some tokenizer.json files ask for both
    core.enable_padding(length=20)
    return kind(tokenizer_object=core)


def assert_same(make):
    ours, theirs = tokenizer_for(make()), make()
    for text in texts(1000):
        assert ours.encode(text).tolist() == theirs(text, add_special_tokens=False)["input_ids"], repr(text)
    for text in texts(50):
        assert ours.encode_literally(text).tolist() == theirs(text, split_special_tokens=True)["input_ids"]
    generator = np.random.default_rng(0)
    for _ in range(500):  # with broken characters, and ids beyond the vocabulary
        ids = generator.integers(0, generator.choice([256, len(theirs) + 5]), generator.integers(12), np.int32)
        assert ours.decode(ids) == theirs.decode(ids.tolist(), clean_up_tokenization_spaces=False)
    return ours


@pytest.mark.parametrize(
    "pre_tokenizer",
    [bytes_step(), pre_tokenizers.Sequence([pre_tokenizers.Digits(True), bytes_step()]), *map(split_by, WORD_PATTERNS)],
)
def test_remembered_words_and_tokens_change_nothing(pre_tokenizer, monkeypatch):
    monkeypatch.setattr(module, "_MAX_REMEMBERED", 300)
    ours = assert_same(lambda: trained(pre_tokenizer, normalizers.NFC()))
    assert ours.encodes_by_word and ours.decodes_by_token and len(ours._later_words) <= 300


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": bytes_step(add_prefix_space=True)},
        {"pre_tokenizer": bytes_step(use_regex=False)},
        {"pre_tokenizer": split_by(r"\S+ ?")},
        {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first"), "decoder": decoders.Metaspace()},
        {"pre_tokenizer": None},
        {"pre_tokenizer": bytes_step(), "normalizer": normalizers.Strip()},
        {"pre_tokenizer": bytes_step(), "added": ["a b"]},
        {"pre_tokenizer": bytes_step(), "added": [AddedToken("the", rstrip=True)]},
    ],
)
def test_a_tokenizer_that_looks_across_words_gets_whole_texts(parts):
    assert not assert_same(lambda: trained(**parts)).encodes_by_word


def test_a_class_with_code_of_its_own_is_called_through_transformers():
    class Shouting(PreTrainedTokenizerFast):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    ours = assert_same(lambda: trained(bytes_step(), kind=Shouting))
    assert not isinstance(ours, RustTokenizer) and ours.fingerprint() is None


@pytest.mark.parametrize("kind", [RustTokenizer, module.Tokenizer])
def test_threads_that_add_messages_do_not_disturb_each_other(tiny_model, monkeypatch, kind):
    monkeypatch.setattr("rlcore.chat.format.tokenizer_for", kind)
    chat, prompt = ChatFormat(tiny_model), [{"role": "user", "content": "q"}]

    def add(number):
        message = {"role": "user", "content": f"{number}<|end|>" * 3}
        ids, _ = NewMessages([message], chat, {}).with_prompt(prompt, "")
        return ids.tolist().count(tiny.TURN_END), chat.decode(ids)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(16) as threads:
            found = list(threads.map(add, range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert found == list(map(add, range(200))) and {ends for ends, _ in found} == {2}
