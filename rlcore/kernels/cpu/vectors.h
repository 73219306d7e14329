// Vectors of fp32 numbers, in the vector extension of GCC and Clang, so that one source serves every instruction set.
//
// The build sets LANES, the numbers in a vector, and BF16, whether tensors are stored in bf16. Arithmetic is in fp32.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")  // so that an array which the loop indexes can live in registers

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t ShortBits __attribute__((vector_size(2 * LANES)));

struct Bfloat16 {
    uint16_t bits;  // the upper half of an fp32 number
};

#if BF16
typedef Bfloat16 Number;
#else
typedef float Number;
#endif

constexpr float INFINITE = __builtin_inff();

// With fewer elements than this, a pass ends before other threads could join it.
constexpr long LEAST_SHARED = 32768;

INLINE long smaller(long first, long second) { return first < second ? first : second; }
INLINE long rounded_up(long count, long unit) { return (count + unit - 1) / unit * unit; }
INLINE Vector filled(float value) { return value - Vector{}; }
INLINE Vector larger(Vector first, Vector second) { return first > second ? first : second; }

INLINE float widened(float number) { return number; }
INLINE float widened(Bfloat16 number) { return ((Vector)(Bits{number.bits} << 16))[0]; }

// The lanes from `count` on are 0.
INLINE Vector load(const float* from, long count = LANES) {
    Vector values = {};
    __builtin_memcpy(&values, from, 4 * count);
    return values;
}

INLINE Vector load(const Bfloat16* from, long count = LANES) {
    ShortBits bits = {};
    __builtin_memcpy(&bits, from, 2 * count);
    return (Vector)(__builtin_convertvector(bits, Bits) << 16);
}

INLINE void store(float* to, Vector values, long count = LANES) { __builtin_memcpy(to, &values, 4 * count); }

// It rounds to the nearest number, and to the even one in a tie. A NaN stays one.
INLINE void store(Bfloat16* to, Vector values, long count = LANES) {
    Bits bits = (Bits)values;
    bits = values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
    ShortBits upper = __builtin_convertvector(bits, ShortBits);
    __builtin_memcpy(to, &upper, 2 * count);
}

// Calls `step(start, count)` for each vector of a row. Only the last can have fewer than LANES numbers.
template <class Step>
INLINE void along(long width, Step step) {
    long start = 0;
    for (; start + LANES <= width; start += LANES) step(start, LANES);
    if (start < width) step(start, width - start);
}
#define EACH_VECTOR [&](long at, long count) __attribute__((always_inline))

template <class From, class To>
void copy(const From* from, To* to, long width, float factor = 1) {
    along(width, EACH_VECTOR { store(to + at, load(from + at, count) * factor, count); });
}

// The lanes from `count` on become `other`.
INLINE Vector first_lanes(Vector values, long count, float other) {
    for (long lane = count; lane < LANES; lane++) values[lane] = other;
    return values;
}

INLINE float sum(Vector values) {
    typedef float Four __attribute__((vector_size(16)));
    union {
        Vector whole;
        Four parts[LANES / 4];
    } split = {values};
    Four total = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += split.parts[part];
    return (total[0] + total[2]) + (total[1] + total[3]);
}

INLINE float largest(Vector values) {
    float peak = values[0];
    for (int lane = 1; lane < LANES; lane++) peak = values[lane] > peak ? values[lane] : peak;
    return peak;
}

template <class First, class Second>
float dot(const First* first, const Second* second, long width) {
    Vector total = {};
    along(width, EACH_VECTOR { total += load(first + at, count) * load(second + at, count); });
    return sum(total);
}

// exp(x) = 2^n * exp(rest), where the rest is so small that a short Taylor series is exact to fp32's last bit or two.
// The result is 0 below -87, and stops growing at 88, the ends of fp32's range. A NaN stays one.
INLINE Vector exponential(Vector x) {
    Vector bounded = x < -87.f ? filled(-87) : x;
    bounded = bounded > 88.f ? filled(88) : bounded;
    constexpr float ROUNDER = 3 << 22;  // a sum with it has no fraction, and holds the integer in its lowest bits
    Vector shifted = bounded * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Vector rest = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // log(2) in two parts; the first product is exact
    Vector series = rest * (1.f / 5040) + 1.f / 720;
    series = ((series * rest + 1.f / 120) * rest + 1.f / 24) * rest + 1.f / 6;
    series = ((series * rest + 0.5f) * rest + 1) * rest + 1;
    return x < -87.f ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
}

// Working memory of one thread, zeroed and aligned to a cache line.
class Buffer {
    float* numbers;

  public:
    explicit Buffer(long count) {
        long bytes = rounded_up(4 * count, 64);
        numbers = (float*)__builtin_memset(aligned_alloc(64, bytes), 0, bytes);
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { free(numbers); }
    operator float*() const { return numbers; }
};
