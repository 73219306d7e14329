// Attention of a decode step: each reply's newest token meets the cached keys of its prompt and of the reply itself.

#include "vectors.h"

namespace {

constexpr long AT_ONCE = 4;  // sums that grow side by side, so that no addition waits for the one before it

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

// It may write up to AT_ONCE - 1 scores too many.
void score(float* scores, const float* query, Run run, long head_dim) {
    for (long first = 0; first < run.length; first += AT_ONCE) {
        const Number* keys[AT_ONCE];
        Vector products[AT_ONCE] = {};
#pragma GCC unroll 4
        for (long each = 0; each < AT_ONCE; each++)
            keys[each] = run.keys + smaller(first + each, run.length - 1) * head_dim;
        along(head_dim, EACH_VECTOR {
            Vector part = load(query + at, count);
_Pragma("GCC unroll 4")
            for (long each = 0; each < AT_ONCE; each++) products[each] += part * load(keys[each] + at, count);
        });
#pragma GCC unroll 4
        for (long each = 0; each < AT_ONCE; each++) scores[first + each] = sum(products[each]);
    }
}

// Turns scores into weights, and returns their sum. It may write up to the end of the last vector.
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

// `total` has room for whole vectors.
void add_values(float* total, const float* weights, Run run, long head_dim) {
    long start = 0;
    for (; start + AT_ONCE * LANES <= head_dim; start += AT_ONCE * LANES) {
        Vector sums[AT_ONCE] = {};
        for (long key = 0; key < run.length; key++)
#pragma GCC unroll 4
            for (long each = 0; each < AT_ONCE; each++)
                sums[each] += weights[key] * load(run.values + key * head_dim + start + each * LANES);
#pragma GCC unroll 4
        for (long each = 0; each < AT_ONCE; each++)
            store(total + start + each * LANES, load(total + start + each * LANES) + sums[each]);
    }
    along(head_dim - start, EACH_VECTOR {
        Vector rest = load(total + start + at);
        for (long key = 0; key < run.length; key++)
            rest += weights[key] * load(run.values + key * head_dim + start + at, count);
        store(total + start + at, rest);
    });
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
        Buffer scores(prompt_capacity + reply_capacity + LANES), scaled(head_dim), total(head_dim + LANES);
#pragma omp for schedule(dynamic, 4) nowait
        for (long task = 0; task < kv_heads * count; task++) {  // neighbours often read the same prompt's head
            long head = task / count, reply = task % count, length = places[2 * count + reply];
            long own = (reply * kv_heads + head) * head_dim, newest = replies.offset(reply, head, length);
            copy(key + own, reply_keys + newest, head_dim);
            copy(value + own, reply_values + newest, head_dim);
            Run in_reply = replies.last(window, reply, head, length + 1);
            Run in_prompt = prompts.last(window - in_reply.length, places[reply], head, places[count + reply]);
            for (long start = own * group; start < (own + head_dim) * group; start += head_dim) {
                copy(query + start, (float*)scaled, head_dim, scale);
                score(scores, scaled, in_prompt, head_dim);
                score(scores + in_prompt.length, scaled, in_reply, head_dim);
                float mass = weigh(scores, in_prompt.length + in_reply.length);
                __builtin_memset(total, 0, 4 * head_dim);
                add_values(total, scores, in_prompt, head_dim);
                add_values(total, scores + in_prompt.length, in_reply, head_dim);
                copy((float*)total, output + start, head_dim, 1 / mass);
            }
        }
    }
}
