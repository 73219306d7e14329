// The gated activation. Both activations are x * sigmoid(linear * x + cubic * x^3), with their own two factors.

#include "vectors.h"

namespace {

INLINE Vector openness(Vector x, float linear, float cubic) {
    return 1 / (1 + exponential(-x * (linear + cubic * x * x)));
}

}  // namespace

extern "C" void gate(long threads, Number* output, const Number* gate_and_up, long tokens, long ffn, float linear,
                     float cubic) {
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * ffn >= LEAST_SHARED)
    for (long token = 0; token < tokens; token++) {
        const Number *gates = gate_and_up + 2 * token * ffn, *up = gates + ffn;
        Number* row = output + token * ffn;
        along(ffn, EACH_VECTOR {
            Vector x = load(gates + at, count);
            store(row + at, x * openness(x, linear, cubic) * load(up + at, count), count);
        });
    }
}

extern "C" void gate_backward(long threads, Number* result, const Number* grad, const Number* gate_and_up, long tokens,
                              long ffn, float linear, float cubic) {
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * ffn >= LEAST_SHARED)
    for (long token = 0; token < tokens; token++) {
        const Number *gates = gate_and_up + 2 * token * ffn, *up = gates + ffn, *pulls = grad + token * ffn;
        Number *grad_gates = result + 2 * token * ffn, *grad_up = grad_gates + ffn;
        along(ffn, EACH_VECTOR {
            Vector x = load(gates + at, count), open = openness(x, linear, cubic), pull = load(pulls + at, count);
            Vector slope = open + x * open * (1 - open) * (linear + 3 * cubic * x * x);
            store(grad_gates + at, pull * load(up + at, count) * slope, count);
            store(grad_up + at, pull * x * open, count);
        });
    }
}
