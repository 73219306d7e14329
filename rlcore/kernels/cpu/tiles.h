// The innermost loop of a matrix product: a tile of the result, which stays in registers.
#pragma once

#include "vectors.h"

// 12 vectors of sums, 2 of the right matrix and 1 of the left fit into the 16 registers of AVX2.
constexpr long TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;

// The left matrix of a product. Its numbers are read one by one, so it can have any layout.
struct Strided {
    const float* numbers;
    long row_stride, column_stride;
};

// Memory to fetch into the cache while a tile is computed, some bytes for every second term.
struct Upcoming {
    const char* address;
    long bytes;
};

template <int VECTORS>
struct Tile {
    Vector sums[TILE_ROWS][VECTORS] = {};

    // Adds left [TILE_ROWS, terms] times right [terms, VECTORS * LANES].
    INLINE void add_product(Strided left, const float* right, long right_stride, long terms, Upcoming next = {}) {
        long term = 0;
        for (; term + 2 <= terms; term += 2, next.address += next.bytes) {
            if (next.address) __builtin_prefetch(next.address);
            add_term(left, right + term * right_stride, term);
            add_term(left, right + (term + 1) * right_stride, term + 1);
        }
        if (term < terms) add_term(left, right + term * right_stride, term);
    }

    INLINE void write(float* to, long stride, bool adds) const {
#pragma GCC unroll 12
        for (int index = 0; index < TILE_ROWS * VECTORS; index++) {
            int row = index / VECTORS, part = index % VECTORS;
            float* place = to + row * stride + part * LANES;
            store(place, adds ? sums[row][part] + load(place) : sums[row][part]);
        }
    }

  private:
    INLINE void add_term(Strided left, const float* right, long term) {
#pragma GCC unroll 12
        for (int index = 0; index < TILE_ROWS * VECTORS; index++) {
            int row = index / VECTORS, part = index % VECTORS;
            float factor = left.numbers[row * left.row_stride + term * left.column_stride];
            sums[row][part] += factor * load(right + part * LANES);
        }
    }
};

// result [rows, columns] becomes, or gains, left [rows, terms] times right [terms, columns], in whole tiles.
inline void multiply(float* result, bool adds, Strided left, const float* right, long rows, long terms, long columns) {
    for (long column = 0; column < columns; column += TILE_COLUMNS)
        for (long row = 0; row < rows; row += TILE_ROWS) {
            Tile<2> tile;
            Strided own = {left.numbers + row * left.row_stride, left.row_stride, left.column_stride};
            tile.add_product(own, right + column, columns, terms);
            tile.write(result + row * columns + column, columns, adds);
        }
}
