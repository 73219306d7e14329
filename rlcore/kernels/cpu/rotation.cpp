// Splitting a projection into queries, keys and values, with the heads' norms and RoPE.
//
// `qkv` is [tokens, kv_heads, group + 2, head_dim]. `weights` is [2, head_dim], for the queries' norm and the keys',
// or null if there are no norms.

#include "norm.h"

namespace {

// `turns` holds `half` cosines and then as many sines, which may leave a head's last channels unturned.
// A `direction` of -1 turns back.
template <class To, class From>
void turn(To* to, const From* from, const float* turns, long half, long head_dim, float direction) {
    copy(from + 2 * half, to + 2 * half, head_dim - 2 * half);
    along(half, EACH_VECTOR {
        Vector first = load(from + at, count), second = load(from + half + at, count);
        Vector cos = load(turns + at, count), sin = load(turns + half + at, count) * direction;
        store(to + at, first * cos - second * sin, count);
        store(to + half + at, second * cos + first * sin, count);
    });
}

}  // namespace

extern "C" void rotate(long threads, Number* query, Number* key, Number* value, const Number* qkv, const float* turns,
                       const float* weights, long tokens, long kv_heads, long group, long head_dim, long half,
                       float eps) {
#pragma omp parallel num_threads(threads) if (tokens * kv_heads * group * head_dim >= LEAST_SHARED)
    {
        Buffer normed(head_dim);
#pragma omp for schedule(static) nowait
        for (long row = 0; row < tokens * kv_heads; row++) {
            const Number* head = qkv + row * (group + 2) * head_dim;
            const float* own_turns = turns + row / kv_heads * 2 * half;
            for (long slot = 0; slot <= group; slot++, head += head_dim) {
                Number* to = slot < group ? query + (row * group + slot) * head_dim : key + row * head_dim;
                if (weights) {
                    norm_row((float*)normed, head, weights + (slot == group) * head_dim, head_dim, eps);
                    turn(to, (float*)normed, own_turns, half, head_dim, 1);
                } else {
                    turn(to, head, own_turns, half, head_dim, 1);
                }
            }
            copy(head, value + row * head_dim, head_dim);
        }
    }
}

// `grad_weights` is [chunks, 2, head_dim], and starts at 0.
extern "C" void rotate_backward(long threads, Number* grad_qkv, float* grad_weights, const Number* grad_query,
                                const Number* grad_key, const Number* grad_value, const Number* qkv, const float* turns,
                                const float* weights, long tokens, long kv_heads, long group, long head_dim,
                                long half, float eps) {
#pragma omp parallel num_threads(threads) if (tokens * kv_heads * group * head_dim >= LEAST_SHARED)
    {
        Buffer turned(head_dim);
#pragma omp for schedule(static) nowait
        for (long first = 0; first < tokens; first += CHUNK_TOKENS)
            for (long row = first * kv_heads; row < smaller(first + CHUNK_TOKENS, tokens) * kv_heads; row++) {
                long head = row * (group + 2) * head_dim;
                const float* own_turns = turns + row / kv_heads * 2 * half;
                for (long slot = 0; slot <= group; slot++, head += head_dim) {
                    bool is_key = slot == group;
                    const Number* grad =
                        is_key ? grad_key + row * head_dim : grad_query + (row * group + slot) * head_dim;
                    if (weights) {
                        turn((float*)turned, grad, own_turns, half, head_dim, -1);
                        float* grad_weight = grad_weights + (first / CHUNK_TOKENS * 2 + is_key) * head_dim;
                        norm_row_backward(grad_qkv + head, grad_weight, (float*)turned, nullptr, qkv + head,
                                          weights + is_key * head_dim, head_dim, eps);
                    } else {
                        turn(grad_qkv + head, grad, own_turns, half, head_dim, -1);
                    }
                }
                copy(grad_value + row * head_dim, grad_qkv + head, head_dim);
            }
    }
}
