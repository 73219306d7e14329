// Attention of a decode step: each reply's newest token meets the cached keys of its prompt and of the reply itself.

#include "vectors.h"

namespace {

// Several sums grow side by side, so that no addition waits for the one before it.
constexpr long KEYS_AT_ONCE = 4, VECTORS_AT_ONCE = 8;
constexpr long BLOCK_KEYS = 32;  // they stay in the first cache for all queries of a KV head

// Some neighbouring tokens of one head of a cache.
struct Run {
    const Number *keys, *values;
    long length;
};

// Each part of a cache is [rows, kv_heads, capacity, head_dim].
struct Cache {
    Number *keys, *values;
    long kv_heads, capacity, head_dim;

    long offset(long row, long head, long token) const {
        return ((row * kv_heads + head) * capacity + token) * head_dim;
    }

    // Of a row's first `length` tokens, at most the last `most`.
    Run last(long most, long row, long head, long length) const {
        long count = smaller(most, length), start = offset(row, head, length - count);
        return {keys + start, values + start, count};
    }
};

// Calls `visit(first, block)` for the blocks of both runs. `first` counts the keys before the block.
template <class Visit>
INLINE void in_blocks(const Run (&runs)[2], long head_dim, Visit visit) {
    long before = 0;
    for (Run run : runs) {
        for (long key = 0; key < run.length; key += BLOCK_KEYS) {
            long start = key * head_dim, length = smaller(BLOCK_KEYS, run.length - key);
            visit(before + key, Run{run.keys + start, run.values + start, length});
        }
        before += run.length;
    }
}

// It may write up to KEYS_AT_ONCE - 1 scores too many.
void score(float* scores, const float* query, Run run, long head_dim) {
    for (long first = 0; first < run.length; first += KEYS_AT_ONCE) {
        const Number* keys[KEYS_AT_ONCE];
        Vector products[KEYS_AT_ONCE] = {};
        UNROLLED for (long each = 0; each < KEYS_AT_ONCE; each++)
            keys[each] = run.keys + smaller(first + each, run.length - 1) * head_dim;
        along(head_dim, EACH_VECTOR {
            Vector part = load(query + at, count);
            UNROLLED for (long each = 0; each < KEYS_AT_ONCE; each++)
                products[each] += part * load(keys[each] + at, count);
        });
        UNROLLED for (long each = 0; each < KEYS_AT_ONCE; each++) scores[first + each] = sum(products[each]);
    }
}

// Turns scores into weights, and returns their sum. It writes a vector beyond their end.
float weigh(float* scores, long keys) {
    Vector peaks = filled(-INFINITE), masses = {};
    store(scores + keys, peaks);
    for (long at = 0; at < keys; at += LANES) peaks = larger(peaks, load(scores + at));
    float peak = largest(peaks);
    for (long at = 0; at < keys; at += LANES) {
        Vector weights = exponential(load(scores + at) - peak);
        store(scores + at, weights);
        masses += weights;
    }
    return sum(masses);
}

// Adds the weighted values to the channels of `total` from `start` on, for as long as VECTORS whole vectors are left.
template <long VECTORS>
INLINE void add_channels(float* total, long& start, const float* weights, Run run, long head_dim) {
    for (; start + VECTORS * LANES <= head_dim; start += VECTORS * LANES) {
        Vector sums[VECTORS];
        UNROLLED for (long each = 0; each < VECTORS; each++) sums[each] = load(total + start + each * LANES);
        for (long key = 0; key < run.length; key++)
            UNROLLED for (long each = 0; each < VECTORS; each++)
                sums[each] += weights[key] * load(run.values + key * head_dim + start + each * LANES);
        UNROLLED for (long each = 0; each < VECTORS; each++) store(total + start + each * LANES, sums[each]);
    }
}

void add_values(float* total, const float* weights, Run run, long head_dim) {
    long start = 0;
    add_channels<VECTORS_AT_ONCE>(total, start, weights, run, head_dim);
    add_channels<VECTORS_AT_ONCE / 2>(total, start, weights, run, head_dim);
    add_channels<1>(total, start, weights, run, head_dim);
    for (; start < head_dim; start++)
        for (long key = 0; key < run.length; key++)
            total[start] += weights[key] * widened(run.values[key * head_dim + start]);
}

}  // namespace

// `places` is [3, replies]: each one's prompt's row, that prompt's length, and the reply's length so far.
extern "C" void attend_cached(long threads, Number* output, const Number* query, const Number* key, const Number* value,
                              Number* prompt_keys, Number* prompt_values, long prompt_capacity, Number* reply_keys,
                              Number* reply_values, long reply_capacity, const int64_t* places, long count,
                              long kv_heads, long group, long head_dim, long window, float scale) {
    const Cache prompts = {prompt_keys, prompt_values, kv_heads, prompt_capacity, head_dim};
    const Cache replies = {reply_keys, reply_values, kv_heads, reply_capacity, head_dim};
#pragma omp parallel num_threads(threads)
    {
        long room = prompt_capacity + reply_capacity + LANES;  // for the scores of one query
        Buffer scores(group * room), queries(group * head_dim), totals(group * head_dim), masses(group);
#pragma omp for schedule(dynamic, 4) nowait
        for (long task = 0; task < kv_heads * count; task++) {  // neighbours often read the same prompt's head
            long head = task / count, reply = task % count, length = places[2 * count + reply];
            long own = (reply * kv_heads + head) * head_dim, newest = replies.offset(reply, head, length);
            copy(key + own, reply_keys + newest, head_dim);
            copy(value + own, reply_values + newest, head_dim);
            Run in_reply = replies.last(window, reply, head, length + 1);
            Run in_prompt = prompts.last(window - in_reply.length, places[reply], head, places[count + reply]);
            copy(query + own * group, (float*)queries, group * head_dim, scale);
            in_blocks({in_prompt, in_reply}, head_dim, [&](long first, Run block) {
                for (long each = 0; each < group; each++)
                    score(scores + each * room + first, queries + each * head_dim, block, head_dim);
            });
            for (long each = 0; each < group; each++)
                masses[each] = weigh(scores + each * room, in_prompt.length + in_reply.length);
            __builtin_memset(totals, 0, 4 * group * head_dim);
            in_blocks({in_prompt, in_reply}, head_dim, [&](long first, Run block) {
                for (long each = 0; each < group; each++)
                    add_values(totals + each * head_dim, scores + each * room + first, block, head_dim);
            });
            for (long each = 0; each < group; each++)
                copy(totals + each * head_dim, output + own * group + each * head_dim, head_dim, 1 / masses[each]);
        }
    }
}
