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

// Memory to fetch into the cache while a tile is computed, some bytes for each term.
struct Upcoming {
    const char* address;
    long bytes;
};

template <int VECTORS>
struct Tile {
    Vector sums[TILE_ROWS][VECTORS] = {};

    // Adds left [TILE_ROWS, terms] times right [terms, VECTORS * LANES].
    INLINE void add_product(Strided left, const float* right, long right_stride, long terms, Upcoming next = {}) {
#pragma GCC unroll 1  // unrolled, the loop gets too few registers
        for (long term = 0; term < terms; term++, right += right_stride, next.address += next.bytes) {
            if (next.bytes) __builtin_prefetch(next.address);
            UNROLLED for (int index = 0; index < TILE_ROWS * VECTORS; index++) {
                int row = index / VECTORS, part = index % VECTORS;
                float factor = left.numbers[row * left.row_stride + term * left.column_stride];
                sums[row][part] += factor * load(right + part * LANES);
            }
        }
    }

    INLINE void write(float* to, long stride, bool adds) const {
        UNROLLED for (int index = 0; index < TILE_ROWS * VECTORS; index++) {
            int row = index / VECTORS, part = index % VECTORS;
            float* place = to + row * stride + part * LANES;
            store(place, adds ? sums[row][part] + load(place) : sums[row][part]);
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
