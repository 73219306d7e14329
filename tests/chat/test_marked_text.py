"""The text of an episode's turns and branches is that of its ids, wherever they are cut."""

import json
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rlcore.chat.marked_text import branch_texts, marked_tree
from rlcore.chat.tokenizer import tokenizer_for
from rlcore.core.trajectory import Group, Sample, Trajectory
from tests.support import trees
from tests.support.records import run_log, trajectory
from tests.support.runs import read_jsonl

TEXT = "a b  語語語😀😀 a<|end|> é😀語 b\n\ta語😀語😀語é a <|end|>"


def byte_level():
    """Some of its tokens hold the end of one character and the start of the next."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(["語😀", "😀語", "a b"], trainers.BpeTrainer(vocab_size=256, initial_alphabet=alphabet))
    ((spelled, _),) = core.pre_tokenizer.pre_tokenize_str("語😀語")
    merges = [(spelled[2], spelled[3]), (spelled[6], spelled[7]), ("a", "Ġ")]
    core.model = models.BPE(core.get_vocab() | {"".join(pair): 256 + at for at, pair in enumerate(merges)}, merges)
    return core


def sentencepiece():
    """As Llama 2's: it drops a text's first space, and breaks a whole run of bytes if any is out of place."""
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(vocabulary)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.fixture(params=[byte_level, sentencepiece])
def tokenizer(request):
    core = request.param()
    core.add_special_tokens(["<|end|>"])
    return tokenizer_for(PreTrainedTokenizerFast(tokenizer_object=core))


def texts_of(branch):
    return [piece["text"] for piece in branch["pieces"]]


def test_no_cut_loses_a_space_or_breaks_a_character(tokenizer):
    prompt, ids = tokenizer.encode("b"), tokenizer.encode(f" {TEXT}")
    generator = np.random.default_rng(0)
    for share in np.linspace(0.02, 0.5, 100):
        mask = np.cumsum(generator.random(len(ids)) < share) % 2 == 0
        (branch,) = branch_texts(tokenizer.decode, prompt, Trajectory.given(ids, mask))
        assert "".join(texts_of(branch)) == f" {TEXT}"
        assert [piece["turn"] is not None for piece in branch["pieces"] for _ in range(piece["tokens"])] == list(mask)


def test_a_split_character_goes_to_the_piece_that_completes_it(tokenizer):
    ids = tokenizer.encode("éé語b")
    (branch,) = branch_texts(tokenizer.decode, ids[:1], Trajectory.given(ids[1:], np.arange(1, len(ids)) < 6))
    assert texts_of(branch) == ["éé", "語b"]


def test_a_turn_that_is_cut_off_within_a_character_keeps_its_broken_end(tokenizer):
    ids = np.concatenate([tokenizer.encode("a語")[:2], tokenizer.encode("<|end|> b")])
    tokens = Trajectory.given(ids, np.arange(len(ids)) < 2)
    assert marked_tree(tokenizer.decode, tokenizer.encode("b"), tokens) == "b⟦a\ufffd⟧<|end|> b"


def test_a_branch_that_forks_within_a_character_shows_it_whole(tokenizer):
    agent, prompt = trees.Agent(np.random.default_rng(0)), tokenizer.encode("b")
    agent.call(prompt.tolist(), tokenizer.encode(" a😀").tolist())
    agent.call(tokenizer.encode("b a😁").tolist(), tokenizer.encode(" b").tolist())
    first, second = branch_texts(tokenizer.decode, prompt, agent.tree.trajectory(prompt, "stop"))
    assert (texts_of(first), second["shared_end"], texts_of(second)) == ([" a😀"], "b a", ["😁", " b"])


def spelled(ids):
    return "".join(chr(0x100 + each) for each in ids)


@pytest.mark.parametrize("habit", trees.HABITS)
@pytest.mark.parametrize("seed", range(3))
def test_the_branches_give_each_calls_context_and_reply(habit, seed):
    (agent,) = trees.play([habit], seed, longest=30)
    prompt = agent.tree.first_context
    contexts, calls = [spelled(prompt)], []
    for branch in branch_texts(spelled, prompt, agent.tree.trajectory(prompt, "stop")):
        context = "" if branch["leaves"] is None else contexts[branch["leaves"]][: branch["shared_tokens"]]
        assert (branch["shared_tokens"], branch["shared_end"]) == (len(context), context[-8:])
        for piece in branch["pieces"]:
            calls += [] if piece["turn"] is None else [(piece["turn"], context, piece["text"])]
            context += piece["text"]
        contexts.append(context)
    assert calls == [(turn, spelled(context), spelled(reply)) for turn, (context, reply) in enumerate(agent.calls)]


def test_a_run_writes_branches_for_the_groups_that_have_episodes(tmp_path):
    (agent,) = trees.play([trees.only_appends])
    prompt, plain, failed = agent.tree.first_context, trajectory([7, 8]), trajectory([], "abort")
    members = [(plain, plain), (agent.tree.trajectory(prompt, "stop"), plain, failed)]
    groups = [Group(at, "", prompt, tuple(Sample(each, "", None) for each in own)) for at, own in enumerate(members)]
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/step_1.jsonl.partial-0123abcd").write_text(json.dumps({"left by": "a kill"}))
    with run_log(tmp_path, "log.tensorboard=false") as log:
        log.write_samples(1, groups, spelled)
    (file,) = (tmp_path / "samples").iterdir()
    rows = read_jsonl(file)
    assert ["branches" in row for row in rows] == [False, False, True, True, True]
    for row, turns in zip(rows[2:], [[0, None, 1], [0], []], strict=True):
        (pieces,) = [branch["pieces"] for branch in row["branches"]]
        assert [piece["turn"] for piece in pieces] == turns
        cuts = np.cumsum([0, *(piece["tokens"] for piece in pieces)])
        assert [piece["text"] for piece in pieces] == [spelled(row["response_ids"][a:b]) for a, b in pairwise(cuts)]
