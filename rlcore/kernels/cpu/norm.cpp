// The residual add with RMSNorm.

#include "norm.h"

// Without an `update`, `summed` is `hidden` itself.
extern "C" void norm(long threads, Number* summed, Number* normed, const Number* hidden, const Number* update,
                     const float* weight, long tokens, long width, float eps) {
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * width >= LEAST_SHARED)
    for (long start = 0; start < tokens * width; start += width) {
        if (update)
            along(width, EACH_VECTOR {
                store(summed + start + at, load(hidden + start + at, count) + load(update + start + at, count), count);
            });
        norm_row(normed + start, summed + start, weight, width, eps);
    }
}

// `grad_weights` is [chunks, width], and starts at 0.
extern "C" void norm_backward(long threads, Number* grad, float* grad_weights, const Number* grad_summed,
                              const Number* grad_normed, const Number* summed, const float* weight, long tokens,
                              long width, float eps) {
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * width >= LEAST_SHARED)
    for (long first = 0; first < tokens; first += CHUNK_TOKENS)
        for (long token = first; token < smaller(first + CHUNK_TOKENS, tokens); token++) {
            long start = token * width;
            norm_row_backward(grad + start, grad_weights + first / CHUNK_TOKENS * width, grad_normed + start,
                              grad_summed ? grad_summed + start : nullptr, summed + start, weight, width, eps);
        }
}
