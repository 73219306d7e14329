// RMSNorm of one row, which the norm's own pass and the rotation share. The weight is in fp32, with its offset.
//
// The weight's gradient is summed over CHUNK_TOKENS at a time, so that the number of threads does not change it.
#pragma once

#include "vectors.h"

inline float norm_scale(const Number* row, long width, float eps) {
    return 1 / __builtin_sqrtf(dot(row, row, width) / width + eps);
}

template <class To>
void norm_row(To* normed, const Number* row, const float* weight, long width, float eps) {
    float scale = norm_scale(row, width, eps);
    along(width, EACH_VECTOR { store(normed + at, load(row + at, count) * scale * load(weight + at, count), count); });
}

// Writes the row's gradient, plus `other_grad` if there is one, and adds to the weight's.
template <class From>
void norm_row_backward(Number* grad_row, float* grad_weight, const From* grad, const Number* other_grad,
                       const Number* row, const float* weight, long width, float eps) {
    float scale = norm_scale(row, width, eps);
    Vector products = {};
    along(width, EACH_VECTOR {
        Vector product = load(grad + at, count) * (load(row + at, count) * scale);
        products += product * load(weight + at, count);
        store(grad_weight + at, load(grad_weight + at, count) + product, count);
    });
    float along_row = sum(products) / width * scale;
    along(width, EACH_VECTOR {
        Vector own = (load(grad + at, count) * load(weight + at, count) - load(row + at, count) * along_row) * scale;
        store(grad_row + at, other_grad ? own + load(other_grad + at, count) : own, count);
    });
}
