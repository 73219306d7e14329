// A linear layer for few tokens, as in a decode step.
//
// A library lays the weight out anew for each product, which takes as long as multiplying it with a few tokens.
// This kernel lays out the tokens instead. It reads the weight once as it lies, and fetches ahead while it computes.

#include "tiles.h"

namespace {

constexpr long MOST_TILES = 8;  // whose results are written together, so that each token gets whole cache lines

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
__attribute__((noinline)) void times_panel(float* result, long stride, const float* rows, const float* panel,
                                           long inputs, Upcoming next) {
    Tile<VECTORS> tile;
    tile.add_product({rows, inputs, 1}, panel, TILE_COLUMNS, inputs, next);
    tile.write(result, stride, false);
}

// result [TILE_ROWS, padded tokens] becomes some rows of the weight times all panels. It fetches the rows after them.
void times_panels(float* result, const Number* rows, float* wide_rows, const float* panels, long tokens, long inputs) {
    long padded = rounded_up(tokens, TILE_COLUMNS), panel_count = padded / TILE_COLUMNS;
    long bytes = rounded_up(TILE_ROWS * sizeof(Number), panel_count) / panel_count;
    Upcoming next = {(const char*)(rows + TILE_ROWS * inputs), bytes};
    if (BF16) copy(rows, wide_rows, TILE_ROWS * inputs);
    for (long first = 0; first < tokens; first += TILE_COLUMNS, next.address += inputs * bytes) {
        auto times = tokens - first > LANES ? times_panel<2> : times_panel<1>;
        times(result + first, padded, BF16 ? wide_rows : (const float*)rows, panels + first * inputs, inputs, next);
    }
}

// Writes `width` outputs of one token, which lie `stride` apart in `column`.
void write_token(Number* output, const float* column, long stride, const float* bias, long width) {
    along(width, EACH_VECTOR {
        Vector values = {};
        UNROLLED for (long lane = 0; lane < count; lane++) values[lane] = column[(at + lane) * stride];
        store(output + at, bias ? values + load(bias + at, count) : values, count);
    });
}

}  // namespace

// `panels` is working memory for the tokens, rounded up to whole panels. There are at least TILE_ROWS outputs.
extern "C" void linear(long threads, Number* output, const Number* hidden, const Number* weight, const float* bias,
                       float* panels, long tokens, long inputs, long outputs) {
    long padded = rounded_up(tokens, TILE_COLUMNS);
    long band = TILE_ROWS * smaller(MOST_TILES, 1 + outputs / TILE_ROWS / threads / 4);  // a few for each thread
#pragma omp parallel num_threads(threads) if (inputs * outputs >= LEAST_SHARED)
    {
#pragma omp for schedule(static)
        for (long first = 0; first < tokens; first += TILE_COLUMNS)
            fill_panel(panels + first * inputs, hidden + first * inputs, smaller(TILE_COLUMNS, tokens - first), inputs);
        Buffer wide_rows(BF16 ? TILE_ROWS * inputs : 1), memory((TILE_ROWS + band) * padded);
        float* results = memory + TILE_ROWS * padded;
#pragma omp for schedule(static) nowait
        for (long start = 0; start < outputs; start += band) {
            long width = smaller(band, outputs - start);
            for (long tile = 0; tile < width; tile += TILE_ROWS) {
                long row = smaller(tile, width - TILE_ROWS);  // the last tile reaches back, to stay within the weight
                const Number* rows = weight + (start + row) * inputs;
                times_panels(results + row * padded, rows, wide_rows, panels, tokens, inputs);
            }
            const float* own_bias = bias ? bias + start : nullptr;
            for (long token = 0; token < tokens; token++)
                write_token(output + token * outputs + start, results + token, padded, own_bias, width);
        }
    }
}
