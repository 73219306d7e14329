"""The kernels of flash attention over a forest. `attention_tiles` describes their jobs.

Queries are [rows, KV_HEADS * GROUP, DIM], and keys and values [tokens, KV_HEADS, DIM]. `log_sums` and `deltas` are
[heads, padded_rows]: the softmax's log-sum-exp to base 2, and the output's dot product with its gradient. There is a
row for each token, or under context parallelism for some of them.

The backward pass has one kernel for the queries and one for the keys and values. Both compute the scores again, which
costs two products more than one kernel would. In return, no two programs add to one gradient.

The grid's second axis is the KV head, so that the programs which run together find their keys in the cache.
"""

import triton
import triton.language as tl

_VARYING = ["tokens", "rows", "window"]


@triton.jit
def _tile(
    tensor: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MAY_OVERHANG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses [ROWS, PADDED] of one head from the token `first` on, and which of them exist."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = column < DIM
    if MAY_OVERHANG:
        inside = inside & (row < tokens - first)
    return tensor + (first.to(tl.int64) * HEADS + head) * DIM + (row * (HEADS * DIM) + column), inside


@triton.jit
def _load(
    tensor: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MAY_OVERHANG: tl.constexpr,
) -> tl.tensor:
    addresses, inside = _tile(tensor, first, head, tokens, ROWS, HEADS, DIM, PADDED, MAY_OVERHANG)
    return tl.load(addresses, inside, 0)


@triton.jit
def _sees(query: tl.tensor, key: tl.tensor, table: tl.tensor, padded_tokens: tl.tensor, window: tl.tensor) -> tl.tensor:
    """For the numbers of queries and of keys, one as a row and one as a column."""
    place = tl.load(table + 2 * padded_tokens + query)
    visible = (key <= place) & (place < tl.load(table + key))
    if window is not None:
        visible &= tl.load(table + 3 * padded_tokens + query) - tl.load(table + padded_tokens + key) < window
    return visible


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")  # fp32 would otherwise mean TF32


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    jobs: tl.tensor,
    partners: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    padded_tokens: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    job, kv_head = jobs + tl.program_id(0) // GROUP * 5, tl.program_id(1)
    first, head = tl.multiple_of(tl.load(job), OWN), kv_head * GROUP + tl.program_id(0) % GROUP
    own = first + tl.arange(0, OWN)
    queries = _load(query, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    # The peak starts finite, because a query may see nothing of the first partners.
    peak, mass = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    total = tl.zeros((OWN, PADDED), tl.float32)
    for IS_FULL in tl.static_range(2):
        for index in range(tl.load(job + 1 + IS_FULL), tl.load(job + 2 + IS_FULL)):
            other = tl.multiple_of(tl.load(partners + index), STEP)
            keys = _load(key, other, kv_head, tokens, STEP, KV_HEADS, DIM, PADDED, not IS_FULL)
            scores = _dot(queries, tl.trans(keys))
            if not IS_FULL:
                visible = _sees(own[:, None], other + tl.arange(0, STEP)[None, :], table, padded_tokens, window)
                scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, fading = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * fading + tl.sum(weights, 1)
            values = _load(value, other, kv_head, tokens, STEP, KV_HEADS, DIM, PADDED, not IS_FULL)
            total = _dot(weights, values, total * fading[:, None])
    mass = tl.where(own < rows, mass, 1)
    addresses, inside = _tile(output, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    tl.store(addresses, total / mass[:, None], inside)
    tl.store(log_sums + head * padded_rows + own, peak + tl.log2(mass))


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_output: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    output: tl.tensor,
    grad_query: tl.tensor,
    jobs: tl.tensor,
    partners: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    padded_tokens: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also writes `deltas`, which the keys' kernel reads."""
    job, kv_head = jobs + tl.program_id(0) // GROUP * 5, tl.program_id(1)
    first, head = tl.multiple_of(tl.load(job), OWN), kv_head * GROUP + tl.program_id(0) % GROUP
    own = first + tl.arange(0, OWN)
    queries = _load(query, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    pulls = _load(grad_output, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    outputs = _load(output, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    delta = tl.sum(pulls.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(deltas + head * padded_rows + own, delta)
    log_sum = tl.load(log_sums + head * padded_rows + own, own < rows, 0)
    total = tl.zeros((OWN, PADDED), tl.float32)
    for IS_FULL in tl.static_range(2):
        for index in range(tl.load(job + 1 + IS_FULL), tl.load(job + 2 + IS_FULL)):
            other = tl.multiple_of(tl.load(partners + index), STEP)
            keys = _load(key, other, kv_head, tokens, STEP, KV_HEADS, DIM, PADDED, not IS_FULL)
            values = _load(value, other, kv_head, tokens, STEP, KV_HEADS, DIM, PADDED, not IS_FULL)
            exponents = _dot(queries, tl.trans(keys)) * scale - log_sum[:, None]
            if not IS_FULL:
                visible = _sees(own[:, None], other + tl.arange(0, STEP)[None, :], table, padded_tokens, window)
                exponents = tl.where(visible, exponents, -float("inf"))
            total = _dot(tl.exp2(exponents) * (_dot(pulls, tl.trans(values)) - delta[:, None]), keys, total)
    addresses, inside = _tile(grad_query, first, head, rows, OWN, KV_HEADS * GROUP, DIM, PADDED, True)
    tl.store(addresses, total * (scale * 0.6931471805599453), inside)  # ln 2 gives the scores' own scale back


@triton.jit(do_not_specialize=_VARYING)
def attention_backward_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_output: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    parts: tl.tensor,
    jobs: tl.tensor,
    partners: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    padded_tokens: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Its scores are [keys, queries]. A part of a split tile goes to the fp32 `parts` [parts, 2, OWN, heads, DIM]."""
    job, kv_head = jobs + tl.program_id(0) * 5, tl.program_id(1)
    first = tl.multiple_of(tl.load(job), OWN)
    own = first + tl.arange(0, OWN)
    keys = _load(key, first, kv_head, tokens, OWN, KV_HEADS, DIM, PADDED, True)
    values = _load(value, first, kv_head, tokens, OWN, KV_HEADS, DIM, PADDED, True)
    of_keys, of_values = tl.zeros((OWN, PADDED), tl.float32), tl.zeros((OWN, PADDED), tl.float32)
    for IS_FULL in tl.static_range(2):
        for index in range(tl.load(job + 1 + IS_FULL) * GROUP, tl.load(job + 2 + IS_FULL) * GROUP):
            other, head = tl.multiple_of(tl.load(partners + index // GROUP), STEP), kv_head * GROUP + index % GROUP
            others = other + tl.arange(0, STEP)
            queries = _load(query, other, head, rows, STEP, KV_HEADS * GROUP, DIM, PADDED, not IS_FULL)
            pulls = _load(grad_output, other, head, rows, STEP, KV_HEADS * GROUP, DIM, PADDED, not IS_FULL)
            log_sum = tl.load(log_sums + head * padded_rows + others)
            delta = tl.load(deltas + head * padded_rows + others)
            exponents = _dot(keys, tl.trans(queries)) * scale - log_sum[None, :]
            if not IS_FULL:  # beyond the last row, the two vectors may hold anything
                visible = _sees(others[None, :], own[:, None], table, padded_tokens, window)
                exponents, delta = tl.where(visible, exponents, -float("inf")), tl.where(others < rows, delta, 0)
            chances = tl.exp2(exponents)
            of_values = _dot(chances, pulls, of_values)
            of_keys = _dot(chances * (_dot(values, tl.trans(pulls)) - delta[None, :]), queries, of_keys)
    of_keys *= scale * 0.6931471805599453
    part = tl.load(job + 4)
    if part < 0:
        addresses, inside = _tile(grad_key, first, kv_head, tokens, OWN, KV_HEADS, DIM, PADDED, True)
        tl.store(addresses, of_keys, inside)
        addresses, inside = _tile(grad_value, first, kv_head, tokens, OWN, KV_HEADS, DIM, PADDED, True)
        tl.store(addresses, of_values, inside)
    else:
        places, exists = _tile(parts, part * 2 * OWN, kv_head, tokens, OWN, KV_HEADS, DIM, PADDED, False)
        tl.store(places, of_keys, exists)
        tl.store(places + OWN * KV_HEADS * DIM, of_values, exists)


@triton.jit(do_not_specialize=["tokens"])
def sum_parts(
    parts: tl.tensor,
    splits: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    tokens: tl.tensor,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A program takes one token of a split tile, with all its heads."""
    split, row, column = splits + tl.program_id(0) * 3, tl.program_id(1), tl.arange(0, PADDED)
    of_key, of_value = tl.zeros((PADDED,), tl.float32), tl.zeros((PADDED,), tl.float32)
    for part in range(tl.load(split + 1), tl.load(split + 2)):
        own = parts + (part * 2 * OWN + row) * WIDTH + column
        of_key += tl.load(own, column < WIDTH, 0)
        of_value += tl.load(own + OWN * WIDTH, column < WIDTH, 0)
    token = (tl.load(split) + row).to(tl.int64)
    tl.store(grad_key + token * WIDTH + column, of_key, (column < WIDTH) & (token < tokens))
    tl.store(grad_value + token * WIDTH + column, of_value, (column < WIDTH) & (token < tokens))
