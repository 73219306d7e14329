// A linear layer for up to some hundred tokens, as in a decode step or a small pack.
//
// A library lays the weight out anew for each product, which takes as long as multiplying it with a few tokens.
// This kernel lays out the tokens instead. It reads the weight once as it lies, and fetches ahead while it computes.

#include "tiles.h"

namespace {

// A thread takes a band of the weight's rows, and meets it with one block of tokens after the other.
constexpr long BAND_ROWS = 8 * TILE_ROWS;  // so that each token's outputs fill whole cache lines
constexpr long BLOCK_TOKENS = 64;          // so that their panels stay in the second cache

// A panel holds TILE_COLUMNS tokens side by side: [inputs, TILE_COLUMNS].
void fill_panel(float* panel, const Number* hidden, long tokens, long inputs) {
    if (tokens < TILE_COLUMNS) __builtin_memset(panel, 0, 4 * inputs * TILE_COLUMNS);
    for (long first = 0; first < inputs; first += 64)  // so many rows of the panel stay in the first cache
        for (long token = 0; token < tokens; token++)
            for (long input = first; input < smaller(first + 64, inputs); input++)
                panel[input * TILE_COLUMNS + token] = widened(hidden[token * inputs + input]);
}

// A tile of the result becomes some rows of the weight times a panel.
template <int VECTORS>
__attribute__((noinline)) void times_panel(float* result, const float* rows, const float* panel, long inputs,
                                           Upcoming next) {
    Tile<VECTORS> tile;
    tile.add_product({rows, inputs, 1}, panel, TILE_COLUMNS, inputs, next);
    tile.write(result, BLOCK_TOKENS, false);
}

// result [TILE_ROWS, BLOCK_TOKENS] becomes some rows of the weight times a block. It fetches the rows after them.
void times_block(float* result, const Number* rows, float* wide_rows, const float* panels, long tokens, long inputs) {
    long panel_count = rounded_up(tokens, TILE_COLUMNS) / TILE_COLUMNS;
    long bytes = rounded_up(TILE_ROWS * sizeof(Number), panel_count) / panel_count;
    Upcoming next = {(const char*)(rows + TILE_ROWS * inputs), bytes};
    if (BF16) copy(rows, wide_rows, TILE_ROWS * inputs);
    for (long first = 0; first < tokens; first += TILE_COLUMNS, next.address += inputs * bytes) {
        auto times = tokens - first > LANES ? times_panel<2> : times_panel<1>;
        times(result + first, BF16 ? wide_rows : (const float*)rows, panels + first * inputs, inputs, next);
    }
}

// Writes `width` outputs of one token, from its column of the results.
void write_token(Number* output, const float* column, const float* bias, long width) {
    along(width, EACH_VECTOR {
        Vector values = {};
        UNROLLED for (long lane = 0; lane < count; lane++) values[lane] = column[(at + lane) * BLOCK_TOKENS];
        store(output + at, bias ? values + load(bias + at, count) : values, count);
    });
}

}  // namespace

// `panels` is working memory for the tokens, rounded up to whole panels. There are at least TILE_ROWS outputs.
extern "C" void linear(long threads, Number* output, const Number* hidden, const Number* weight, const float* bias,
                       float* panels, long tokens, long inputs, long outputs) {
    long band = smaller(BAND_ROWS, rounded_up(1 + outputs / threads / 4, TILE_ROWS));  // a few for each thread
#pragma omp parallel num_threads(threads) if (inputs * outputs >= LEAST_SHARED)
    {
#pragma omp for schedule(static)
        for (long first = 0; first < tokens; first += TILE_COLUMNS)
            fill_panel(panels + first * inputs, hidden + first * inputs, smaller(TILE_COLUMNS, tokens - first), inputs);
        Buffer wide_rows(BF16 ? TILE_ROWS * inputs : 1), memory((TILE_ROWS + band) * BLOCK_TOKENS);
        float* results = memory + TILE_ROWS * BLOCK_TOKENS;
#pragma omp for schedule(static) nowait
        for (long start = 0; start < outputs; start += band)
            for (long first = 0; first < tokens; first += BLOCK_TOKENS) {
                long width = smaller(band, outputs - start), count = smaller(BLOCK_TOKENS, tokens - first);
                for (long tile = 0; tile < width; tile += TILE_ROWS) {
                    long row = smaller(tile, width - TILE_ROWS);  // the last reaches back, to stay within the weight
                    const Number* rows = weight + (start + row) * inputs;
                    times_block(results + row * BLOCK_TOKENS, rows, wide_rows, panels + first * inputs, count, inputs);
                }
                const float* own_bias = bias ? bias + start : nullptr;
                for (long token = 0; token < count; token++)
                    write_token(output + (first + token) * outputs + start, results + token, own_bias, width);
            }
    }
}
