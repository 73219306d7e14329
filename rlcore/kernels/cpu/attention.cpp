// Attention over a forest, block by block, so that the scores never leave the cache.
//
// A block of queries is a run of the rows [queries * group] that share one KV head. It meets the keys that any of its
// tokens sees, a block at a time. Scores are [keys, queries], so a query's softmax runs down one lane of the vectors.

#include "tiles.h"

namespace {

constexpr long QUERIES = 3 * TILE_COLUMNS, KEYS = 8 * TILE_ROWS;
static_assert(QUERIES % TILE_ROWS == 0, "queries are the rows of some products, and the columns of others");

struct Pack {
    const Number *query, *key, *value;
    const int64_t *positions, *subtree_ends;
    const int64_t* places;  // of the tokens that have a query
    long queries, tokens, kv_heads, group, head_dim, window;
    float scale;

    long blocks() const { return rounded_up(queries * group, QUERIES) / QUERIES; }
};

// What the forward and the backward pass share: a block of queries, and its walk through the keys.
struct Blocks {
    const Pack& pack;
    const long width;  // of a head in the buffers, with zeros at its end
    Buffer queries{QUERIES * width}, queries_across{width * QUERIES};  // both scaled; the second is transposed
    Buffer keys{KEYS * width}, values{KEYS * width}, scores{KEYS * QUERIES};
    long query_count, query_rows[QUERIES];  // rows of [queries * heads, head_dim]
    long key_count, key_rows[KEYS];         // rows of [tokens * kv_heads, head_dim]

    explicit Blocks(const Pack& pack) : pack(pack), width(rounded_up(pack.head_dim, TILE_COLUMNS)) {}

    // A block that is not full repeats its last query.
    void begin(long block, long head) {
        query_count = smaller(QUERIES, pack.queries * pack.group - block * QUERIES);
        kv_head = head, next_key = 0, least_position = pack.tokens, most_position = 0;
        for (long query = 0; query < QUERIES; query++) {
            long row = block * QUERIES + smaller(query, query_count - 1), number = row / pack.group;
            long token = pack.places[number], position = pack.positions[token];
            query_rows[query] = (number * pack.kv_heads + head) * pack.group + row % pack.group;
            query_tokens[query / LANES][query % LANES] = last_token = token;
            query_positions[query / LANES][query % LANES] = position;
            least_position = smaller(least_position, position);
            most_position = position > most_position ? position : most_position;
        }
        first_token = query_tokens[0][0];
        gather(queries, queries_across, pack.query, pack.scale);
    }

    void gather(float* rows, float* across, const Number* heads, float factor) const {
        for (long query = 0; query < QUERIES; query++) {
            copy(heads + query_rows[query] * pack.head_dim, rows + query * width, pack.head_dim, factor);
            for (long at = 0; at < pack.head_dim; at++) across[at * QUERIES + query] = rows[query * width + at];
        }
    }

    // Loads the next keys and values, and computes their scores. Returns whether there were any.
    bool score_next_keys() {
        for (key_count = 0; key_count < KEYS && next_key <= last_token;) {
            long token = next_key++;
            if (pack.subtree_ends[token] <= first_token) {
                next_key = pack.subtree_ends[token];  // another branch, of which no query sees anything
            } else if (least_position - pack.positions[token] < pack.window) {
                long row = key_rows[key_count] = token * pack.kv_heads + kv_head;
                copy(pack.key + row * pack.head_dim, keys + key_count * width, pack.head_dim);
                copy(pack.value + row * pack.head_dim, values + key_count * width, pack.head_dim);
                key_count++;
            }
        }
        multiply(scores, false, {keys, width, 1}, queries_across, key_count, pack.head_dim, QUERIES);
        for (long key = 0; key < key_count; key++) hide(key_rows[key] / pack.kv_heads, scores + key * QUERIES);
        return key_count;
    }

  private:
    long kv_head, next_key, first_token, last_token, least_position, most_position;
    Integers query_tokens[QUERIES / LANES], query_positions[QUERIES / LANES];

    // Hides a key from the queries that do not see it.
    void hide(int token, float* row) const {
        int end = pack.subtree_ends[token], position = pack.positions[token], window = pack.window;
        if (token <= first_token && last_token < end && most_position - position < window) return;
        for (long part = 0; part < QUERIES / LANES; part++) {
            Integers sees = (query_tokens[part] >= token) & (query_tokens[part] < end);
            sees &= query_positions[part] - position < window;
            store(row + part * LANES, sees ? load(row + part * LANES) : filled(-INFINITE));
        }
    }
};

// Turns scores into weights relative to each query's peak so far. `fades` gets the factor for its earlier sums.
void continue_softmax(float* scores, long keys, float* peaks, float* masses, float* fades) {
    for (long at = 0; at < QUERIES; at += LANES) {
        Vector peak = load(peaks + at);
        for (long key = 0; key < keys; key++) peak = larger(peak, load(scores + key * QUERIES + at));
        Vector fade = exponential(load(peaks + at) - peak), mass = load(masses + at) * fade;
        for (long key = 0; key < keys; key++) {
            Vector weight = exponential(load(scores + key * QUERIES + at) - peak);
            store(scores + key * QUERIES + at, weight);
            mass += weight;
        }
        store(peaks + at, peak), store(masses + at, mass), store(fades + at, fade);
    }
}

// Adds each of the rows [key_count, width] to its key's row of `totals`.
void add_to_keys(float* totals, const float* rows, const Blocks& blocks) {
    for (long key = 0; key < blocks.key_count; key++) {
        float* total = totals + blocks.key_rows[key] * blocks.pack.head_dim;
        const float* row = rows + key * blocks.width;
        along(blocks.pack.head_dim, EACH_VECTOR {
            store(total + at, load(total + at, count) + load(row + at), count);
        });
    }
}

}  // namespace

// `log_sums` is [queries, heads]: the log of each softmax's denominator, for the backward pass.
extern "C" void attend(long threads, Number* output, float* log_sums, const Number* query, const Number* key,
                       const Number* value, const int64_t* positions, const int64_t* subtree_ends,
                       const int64_t* places, long queries, long tokens, long kv_heads, long group, long head_dim,
                       long window, float scale) {
    const Pack pack = {query, key, value, positions, subtree_ends, places,
                       queries, tokens, kv_heads, group, head_dim, window, scale};
#pragma omp parallel num_threads(threads)
    {
        Blocks blocks(pack);
        long width = blocks.width;
        Buffer totals(QUERIES * width);
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < kv_heads * pack.blocks(); task++) {
            float peaks[QUERIES], masses[QUERIES] = {}, fades[QUERIES];
            for (float& peak : peaks) peak = -__FLT_MAX__;  // finite, for a query that sees none of the first keys
            blocks.begin(task % pack.blocks(), task / pack.blocks());
            for (bool adds = false; blocks.score_next_keys(); adds = true) {
                continue_softmax(blocks.scores, blocks.key_count, peaks, masses, fades);
                for (long row = 0; adds && row < QUERIES; row++)
                    if (fades[row] != 1) copy(totals + row * width, totals + row * width, width, fades[row]);
                multiply(totals, adds, {blocks.scores, 1, QUERIES}, blocks.values, QUERIES, blocks.key_count, width);
            }
            for (long row = 0; row < blocks.query_count; row++) {
                copy(totals + row * width, output + blocks.query_rows[row] * head_dim, head_dim, 1 / masses[row]);
                log_sums[blocks.query_rows[row]] = peaks[row] + __builtin_logf(masses[row]);
            }
        }
    }
}

// A KV head's blocks of queries are dealt out into `parts`, so that no two threads add to the same key's gradient.
// `grad_pairs` is [parts, 2, tokens, kv_heads, head_dim], for the keys and the values, and starts at 0.
extern "C" void attend_backward(long threads, Number* grad_query, float* grad_pairs, long parts,
                                const Number* grad_output, const Number* output, const float* log_sums,
                                const Number* query, const Number* key, const Number* value, const int64_t* positions,
                                const int64_t* subtree_ends, const int64_t* places, long queries, long tokens,
                                long kv_heads, long group, long head_dim, long window, float scale) {
    const Pack pack = {query, key, value, positions, subtree_ends, places,
                       queries, tokens, kv_heads, group, head_dim, window, scale};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < kv_heads * parts; task++) {
        Blocks blocks(pack);
        long width = blocks.width, part = task % parts, size = tokens * kv_heads * head_dim;
        float *grad_key = grad_pairs + 2 * part * size, *grad_value = grad_key + size, *weights = blocks.scores;
        Buffer pulls(QUERIES * width), pulls_across(width * QUERIES), totals(QUERIES * width);
        Buffer grad_scores(KEYS * QUERIES), by_key(KEYS * width);
        for (long block = part; block < pack.blocks(); block += parts) {
            blocks.begin(block, task / parts);
            blocks.gather(pulls, pulls_across, grad_output, 1);
            float own_log_sums[QUERIES], mean_pulls[QUERIES];
            for (long row = 0; row < QUERIES; row++) {
                own_log_sums[row] = log_sums[blocks.query_rows[row]];
                mean_pulls[row] = dot(pulls + row * width, output + blocks.query_rows[row] * head_dim, head_dim);
            }
            for (bool adds = false; blocks.score_next_keys(); adds = true) {
                long keys = blocks.key_count;
                multiply(grad_scores, false, {blocks.values, width, 1}, pulls_across, keys, head_dim, QUERIES);
                for (long at = 0; at < keys * QUERIES; at += LANES) {
                    Vector weight = exponential(load(weights + at) - load(own_log_sums + at % QUERIES));
                    store(weights + at, weight);
                    store(grad_scores + at, weight * (load(grad_scores + at) - load(mean_pulls + at % QUERIES)));
                }
                multiply(by_key, false, {weights, QUERIES, 1}, pulls, keys, blocks.query_count, width);
                add_to_keys(grad_value, by_key, blocks);
                multiply(by_key, false, {grad_scores, QUERIES, 1}, blocks.queries, keys, blocks.query_count, width);
                add_to_keys(grad_key, by_key, blocks);
                multiply(totals, adds, {grad_scores, 1, QUERIES}, blocks.keys, QUERIES, keys, width);
            }
            for (long row = 0; row < blocks.query_count; row++)
                copy(totals + row * width, grad_query + blocks.query_rows[row] * head_dim, head_dim, scale);
        }
    }
}
