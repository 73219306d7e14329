"""A sample as text for people to read: its branches, its turns, and which of its tokens are trained on.

The text is decoded from the ids, so that it is what the model gets. `rlcore check` prints it, and a run writes it to
`samples/`, where the studio reads it. docs/runs.md describes the fields.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any, TypedDict

import numpy as np

from rlcore.core.trajectory import TokenIds, Trajectory

Decode = Callable[[TokenIds], str]
_QUOTED_TOKENS = 8  # before a fork
_CHARACTER_TOKENS = 4  # the most that one character takes, at a byte each
_SEARCHED_TOKENS = 32  # before a cut, for one that ends a character
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to


class Piece(TypedDict):
    """Tokens in a row that the model wrote in one turn, or that it only read."""

    text: str
    tokens: int
    turn: int | None  # from 0; None for tokens that the model only read, which are not trained on


class BranchText(TypedDict):
    """What is new in a branch, and where it starts."""

    leaves: int | None  # the branch that it leaves, from 1; 0 is the prompt. None if it begins a new context
    shared_tokens: int  # the length of its context up to there
    shared_end: str  # the last few of those tokens
    pieces: list[Piece]


def branch_texts(decode: Decode, prompt_ids: TokenIds, trajectory: Trajectory) -> list[BranchText]:
    """Takes time in proportion to the sample's tokens, however long the contexts are that its branches share."""
    ids, mask, branches = trajectory.ids, trajectory.mask, trajectory.branches
    turn_ends = (np.flatnonzero(mask)[np.cumsum(trajectory.turn_lengths, dtype=int) - 1] + 1).tolist()
    edges = sorted({*(np.flatnonzero(np.diff(mask)) + 1).tolist(), *turn_ends})
    starts, texts, ends_before = [tokens.start for tokens, _ in branches], list[BranchText](), list[TokenIds]()
    for tokens, parent in branches:
        if parent is None:
            leaves, shared, before = None, 0, prompt_ids[:0]
        elif parent < 0:
            leaves, shared = 0, len(prompt_ids) + parent + 1
            before = prompt_ids[:shared]
        else:
            leaves = bisect_right(starts, parent)
            own = ids[starts[leaves - 1] : parent + 1]
            shared = texts[leaves - 1]["shared_tokens"] + len(own)
            before = np.concatenate([ends_before[leaves - 1], own])
        ends_before.append(before := before[-_QUOTED_TOKENS - _SEARCHED_TOKENS :].copy())
        inner = edges[bisect_right(edges, tokens.start) : bisect_left(edges, tokens.stop)]
        cuts = [tokens.start, *inner, tokens.stop] if tokens else [tokens.start]
        shared_end, *parts = _decode_parts(
            decode,
            np.concatenate([before, ids[tokens.start : tokens.stop]]),
            [max(0, len(before) - _QUOTED_TOKENS), *(cut - tokens.start + len(before) for cut in cuts)],
        )
        pieces = [
            Piece(text=text, tokens=stop - start, turn=bisect_right(turn_ends, start) if mask[start] else None)
            for text, (start, stop) in zip(parts, pairwise(cuts), strict=True)
        ]
        texts.append(BranchText(leaves=leaves, shared_tokens=shared, shared_end=shared_end, pieces=pieces))
    return texts


def are_branch_texts(value: object) -> bool:
    """For what was read from a file."""

    def has_fields(each: Any, kind: type) -> bool:
        types = kind.__annotations__.items()
        return isinstance(each, dict) and all(
            isinstance(each.get(name, ...), list if name == "pieces" else own) for name, own in types
        )

    return isinstance(value, list) and all(
        has_fields(branch, BranchText) and all(has_fields(piece, Piece) for piece in branch["pieces"])
        for branch in value
    )


def origin_of(branches: Sequence[BranchText], number: int, prompt_tokens: int) -> str:
    """Where a branch starts, in words. It is empty for a first branch that follows the whole prompt."""
    branch = branches[number - 1]
    if (leaves := branch["leaves"]) is None:
        return "begins anew"
    if number == 1 and branch["shared_tokens"] == prompt_tokens:
        return ""
    source = f"branch {leaves}" if leaves else "the prompt"
    return f"leaves {source} after {branch['shared_tokens']} tokens, at {branch['shared_end']!r}"


def marked_tree(decode: Decode, prompt_ids: TokenIds, trajectory: Trajectory) -> str:
    """The prompt and each branch, with the trained tokens between ⟦ and ⟧."""
    branches, parts = branch_texts(decode, prompt_ids, trajectory), [decode(prompt_ids)]
    for number, branch in enumerate(branches, 1):
        if origin := origin_of(branches, number, len(prompt_ids)):
            parts.append(f"\n├─ branch {number} {origin}\n")
        parts += [piece["text"] if piece["turn"] is None else f"⟦{piece['text']}⟧" for piece in branch["pieces"]]
    return "".join(parts)


def _decode_parts(decode: Decode, ids: TokenIds, cuts: Sequence[int]) -> list[str]:
    """The text between each two cuts. A character that a cut splits goes to the part that completes it.

    Decoded alone, a part could begin or end with half a character, and a SentencePiece tokenizer would drop its
    leading space. So each is decoded from a whole character before it, up to its last whole character. The next
    part's decoding supplies the rest.
    """
    anchors = [_last_whole_character(decode, ids, cut) for cut in cuts[:-1]]
    stops = [*(stop for _, stop in anchors[1:]), cuts[-1]]
    parts = [""]  # for what precedes the first cut
    for (lead, start), cut, stop in zip(anchors, cuts, stops, strict=False):
        skipped, text = len(decode(ids[lead:start])), decode(ids[lead:stop])
        split = max(skipped, len(commonprefix([decode(ids[lead:cut]), text])))  # noqa: RUF071 (these are no paths)
        parts[-1] += text[skipped:split]
        parts.append(text[split:])
    return parts[1:]


def _last_whole_character(decode: Decode, ids: TokenIds, cut: int) -> tuple[int, int]:
    """The start and stop of a few tokens whose text ends with a whole character, as close before `cut` as possible."""
    for stop in range(cut, max(0, cut - _SEARCHED_TOKENS), -1):
        for start in range(stop - 1, max(0, stop - _CHARACTER_TOKENS) - 1, -1):
            if not decode(ids[start:stop]).endswith(_BROKEN):
                return start, stop
    return (0, 0) if cut <= _SEARCHED_TOKENS else (cut - 1, cut)  # bytes that spell nothing
