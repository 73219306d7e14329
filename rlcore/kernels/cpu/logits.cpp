// The statistics of a chunk of logits [tokens, columns], and its gradient. `sums` is [3, tokens], or [5, tokens]
// with the logits of a `teacher`, which may be null.

#include "vectors.h"

// Most of a vocabulary's tokens are so unlikely that fp32 drops them when it adds them, one by one, to the likeliest.
// Together they matter. So only blocks of this many are summed in fp32, and the blocks' sums in fp64.
constexpr long BLOCK = 32 * LANES;

extern "C" void logit_sums(long threads, float* sums, const Number* logits, const int64_t* targets, long tokens,
                           long columns, long usable, long first_id, float temperature, const Number* teacher,
                           long teacher_columns, float teacher_temperature) {
    float sharpness = 1 / temperature, teacher_sharpness = 1 / teacher_temperature;
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * usable >= LEAST_SHARED)
    for (long token = 0; token < tokens; token++) {
        const Number* row = logits + token * columns;
        const Number* theirs = teacher ? teacher + token * teacher_columns : nullptr;
        Vector peaks = filled(-INFINITE);
        along(usable, EACH_VECTOR { peaks = larger(peaks, first_lanes(load(row + at, count), count, -INFINITE)); });
        float peak = largest(peaks);
        double mass = 0, moment = 0, gap = 0;
        for (long first = 0; first < usable; first += BLOCK) {
            Vector masses = {}, moments = {}, gaps = {};
            along(smaller(BLOCK, usable - first), EACH_VECTOR {
                Vector own = load(row + first + at, count), below = (own - peak) * sharpness;
                Vector weights = first_lanes(exponential(below), count, 0);
                masses += weights;
                moments += weights * below;
                if (theirs) gaps += weights * (own * sharpness - load(theirs + first + at, count) * teacher_sharpness);
            });
            mass += sum(masses);
            moment += sum(moments);
            gap += sum(gaps);
        }
        long target = targets[token] - first_id;
        bool is_here = 0 <= target && target < usable;
        sums[token] = peak * sharpness + __builtin_logf(mass);
        sums[tokens + token] = peak * sharpness + float(moment / mass);
        sums[2 * tokens + token] = is_here ? widened(row[target]) * sharpness : 0;
        if (!theirs) continue;
        sums[3 * tokens + token] = gap / mass;
        sums[4 * tokens + token] = is_here ? widened(theirs[target]) * teacher_sharpness : 0;
    }
}

// It overwrites the logits. `grad_entropy` may be null, and so may `grad_kl` together with `teacher`.
extern "C" void logit_sums_backward(long threads, Number* logits, const float* grad_logprobs, const float* grad_entropy,
                                    const float* grad_kl, const int64_t* targets, const float* sums, long tokens,
                                    long columns, long usable, long first_id, float temperature, const Number* teacher,
                                    long teacher_columns, float teacher_temperature) {
    float sharpness = 1 / temperature, teacher_sharpness = 1 / teacher_temperature;
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * usable >= LEAST_SHARED)
    for (long token = 0; token < tokens; token++) {
        Number* row = logits + token * columns;
        float log_sum = sums[token], expected = sums[tokens + token];
        float pull = grad_logprobs[token] * sharpness, spread = grad_entropy ? grad_entropy[token] * sharpness : 0;
        const Number* theirs = teacher ? teacher + token * teacher_columns : nullptr;
        float expected_gap = theirs ? sums[3 * tokens + token] : 0, push = theirs ? grad_kl[token] * sharpness : 0;
        long target = targets[token] - first_id;
        along(usable, EACH_VECTOR {
            Vector x = load(row + at, count) * sharpness;
            Vector factor = (expected - x) * spread - pull;
            if (theirs) factor += (x - load(theirs + at, count) * teacher_sharpness - expected_gap) * push;
            Vector grad = exponential(x - log_sum) * factor;
            if (at <= target && target < at + count) grad[target - at] += pull;
            store(row + at, grad, count);
        });
        __builtin_memset(row + usable, 0, sizeof(Number) * (columns - usable));
    }
}
