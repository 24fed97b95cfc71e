// Multiplies floats by compressed weights in integer arithmetic, without ever expanding the weights in memory.
//
// Each row of the input is cut into blocks, and each block is rounded to integers with a scale of its own: 8 bits for
// 4-bit weights, and 16 bits for 8-bit weights. A block's dot product is then exact, and is scaled back to a float.
// Every row goes through the same operations in the same order, so its result depends neither on the other rows nor
// on the number of threads.
#include "product.h"

#include <immintrin.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

namespace {

// Vectors, and the one instruction that differs between processors

#ifdef __AVX512VNNI__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(4 * LANES)));
using Floats = float __attribute__((vector_size(4 * LANES)));

constexpr int TILE_VECTORS = 2;  // A lane is one output.
constexpr int TILE_OUTPUTS = TILE_VECTORS * LANES;
constexpr int TILE_ROWS = 5;  // The sums of more rows would not fit into the registers.

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
// Adds to each lane the dot product of its unsigned weights and signed values: four bytes each, or two 16-bit halves.
template <int Bits>
Ints add_dot(Ints sums, Ints weights, Ints values) {
#ifdef __AVX512VNNI__
    const auto s = __m512i(sums), w = __m512i(weights), v = __m512i(values);
    return Ints(Bits == 4 ? _mm512_dpbusd_epi32(s, w, v) : _mm512_dpwssd_epi32(s, w, v));
#else
    const auto s = __m256i(sums), w = __m256i(weights), v = __m256i(values);
    return Ints(Bits == 4 ? _mm256_dpbusd_avx_epi32(s, w, v) : _mm256_dpwssd_avx_epi32(s, w, v));
#endif
}
#endif

// Adds the dot products of one word of values with both vectors of a tile's weights to their sums.
// Without VNNI, a lane's sum for 4-bit weights is kept as two 16-bit halves, which `widen` adds up.
template <int Bits>
void add_dots(Ints (&sums)[TILE_VECTORS], Ints left, Ints right, const int32_t* word) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
    sums[0] = add_dot<Bits>(sums[0], left, Ints{} + *word);
    sums[1] = add_dot<Bits>(sums[1], right, Ints{} + *word);
#else
    float as_float;  // Loading a float into every lane is a little faster than loading an integer.
    std::memcpy(&as_float, word, sizeof as_float);
    Ints values = Ints(_mm256_set1_ps(as_float)), products;
    // With intrinsics, the compiler regroups the additions of a whole block, and runs out of registers.
    // Both multiplications come before both additions, which spreads them better over the processor's units.
    if (Bits == 4)
        asm("vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(values)
            : "x"(left), "x"(right));
    else
        asm("vpmaddwd %3, %4, %2; vpmaddwd %3, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(values)
            : "x"(left), "x"(right));
#endif
}

template <int Bits>
Ints widen(Ints sums) {
#if !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
    if (Bits == 4) return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
#endif
    return sums;
}

// Picks the even or the odd weights of each word.
template <int Bits>
Ints unpack(Ints words, int odd) {
    const Halves halves = Halves(words);
    if (Bits == 4) return Ints((odd ? halves >> 4 : halves) & 0x0f0f);
    return Ints(odd ? halves >> 8 : halves & 0x00ff);
}

Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

// Computes x / (1 + e^-x). The power is 2^whole * e^rest, with a Taylor series for the small rest.
Floats silu(Floats x) {
    constexpr float LIMIT = 87, ROUNDER = 0x1.8p23f;  // Adding ROUNDER leaves a whole number in a float's low bits.
    const Floats exponent = x > LIMIT ? -LIMIT : x < -LIMIT ? LIMIT : -x;
    const Floats rounded = exponent * float(M_LOG2E) + ROUNDER;
    const Floats rest = exponent - (rounded - ROUNDER) * float(M_LN2);
    Floats power = rest * (1.f / 720) + 1.f / 120;
    for (const float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) power = power * rest + term;
    return x / (1 + Floats(Ints(power) + (Ints(rounded) << 23)));
}

// Rounding the input

struct Block {
    float scale;
    float sum;      // of its integers, which the zero point is multiplied by
    // A dot product starts from this, which has the effect of counting the weights from the middle of their range.
    // A sum may wrap around on the way, but its final value then fits.
    int32_t start;
};

// The input as one matrix needs it. The integers are ordered as `unpack` yields the weights: for each word of weights,
// a word with the values for the even ones and a word with those for the odd ones. The rows that share a pass
// over a tile take turns, GROUP_MULTIPLE inputs at a time, and so do their blocks: one pointer then serves them all.
struct RoundedInput {
    int rows = 0, bits = 0, block_inputs = 0, row_blocks = 0, row_words = 0;
    std::vector<int32_t> words;
    std::vector<Block> blocks;

    void resize(const Matrix& matrix, int inputs, int row_count) {
        // These are the longest blocks whose sums fit: 32 * 8 * 127 in 16 bits, and 256 * 128 * 32767 in 32.
        block_inputs = matrix.bits == 4 ? 64 : 256;
        while (matrix.group % block_inputs) block_inputs -= GROUP_MULTIPLE;
        rows = row_count;
        bits = matrix.bits;
        row_blocks = inputs / block_inputs;
        row_words = inputs * bits / 16;
        words.resize(std::max<size_t>(words.size(), rows * row_words));
        blocks.resize(std::max<size_t>(blocks.size(), rows * row_blocks));
    }
};

// Compares the floats as integers, which makes NaN the largest: it then spoils the block's scale, and so the result.
float largest_magnitude(const float* values, int count) {
    int32_t largest = 0;
    for (int i = 0; i < count; ++i) {
        int32_t bits;
        std::memcpy(&bits, values + i, sizeof bits);
        largest = std::max(largest, bits & INT32_MAX);
    }
    float magnitude;
    std::memcpy(&magnitude, &largest, sizeof magnitude);
    return magnitude;
}

// Rounds one block to integers, which it writes to `words`, leaving room for the other rows of its pass.
template <int Bits>
Block round_block(const float* values, int count, int32_t* words, int pass_rows) {
    const float scale = largest_magnitude(values, count) / (Bits == 4 ? INT8_MAX : INT16_MAX);
    const __m256 factor = _mm256_set1_ps(scale >= FLT_MIN ? 1 / scale : 0);
    __m256i sums = _mm256_setzero_si256();
    for (int i = 0; i < count; i += 16, words += Bits * pass_rows) {
        const __m256i first = _mm256_cvtps_epi32(_mm256_loadu_ps(values + i) * factor);
        const __m256i second = _mm256_cvtps_epi32(_mm256_loadu_ps(values + i + 8) * factor);
        sums = _mm256_add_epi32(sums, _mm256_add_epi32(first, second));
        const __m256i halves = _mm256_permute4x64_epi64(_mm256_packs_epi32(first, second), _MM_SHUFFLE(3, 1, 2, 0));
        if (Bits == 4) {
            const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
            const __m128i even_then_odd = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
            _mm_storeu_si128(reinterpret_cast<__m128i*>(words), _mm_shuffle_epi8(bytes, even_then_odd));
        } else {
            constexpr int EVEN_THEN_ODD = _MM_SHUFFLE(3, 1, 2, 0);
            const __m256i low_ordered = _mm256_shufflelo_epi16(halves, EVEN_THEN_ODD);
            _mm256_storeu_si256(reinterpret_cast<__m256i*>(words), _mm256_shufflehi_epi16(low_ordered, EVEN_THEN_ODD));
        }
    }
    // Of each eight values, the first four go into the low half of a 16-bit sum, and the others into its high half.
    sums = _mm256_hadd_epi32(sums, sums);
    sums = _mm256_hadd_epi32(sums, sums);
    const int32_t low = _mm256_extract_epi32(sums, 0), high = _mm256_extract_epi32(sums, 4), middle = 1 << (Bits - 1);
    const bool in_halves = Bits == 4 && !HAS_VNNI;
    const int32_t start = in_halves ? (-middle * low & 0xffff) | -middle * high * 0x10000 : -middle * (low + high);
    return {scale, float(low + high), start};
}

void round_row(const float* values, int64_t row, RoundedInput& input) {
    const auto round = input.bits == 4 ? round_block<4> : round_block<8>;
    const int64_t turn = row % TILE_ROWS, first_row = row - turn;
    const int pass_rows = std::min<int64_t>(TILE_ROWS, input.rows - first_row);
    const int block_words = pass_rows * input.row_words / input.row_blocks;
    for (int block = 0; block < input.row_blocks; ++block) {
        int32_t* words = &input.words[first_row * input.row_words + block * block_words + turn * input.bits];
        input.blocks[first_row * input.row_blocks + block * pass_rows + turn] =
            round(values + block * input.block_inputs, input.block_inputs, words, pass_rows);
    }
}

// Applies the layer's RMS normalisation to a row. The result is valid until this thread's next call.
const float* normalise(const Layer& layer, const float* values) {
    __m256 squares = _mm256_setzero_ps();
    for (int i = 0; i < layer.inputs; i += 8) squares += _mm256_loadu_ps(values + i) * _mm256_loadu_ps(values + i);
    float total = 0;
    for (int lane = 0; lane < 8; ++lane) total += squares[lane];
    const float factor = 1 / std::sqrt(total / layer.inputs + layer.epsilon);
    thread_local std::vector<float> normalised;
    normalised.resize(layer.inputs);
    std::transform(values, values + layer.inputs, layer.norm, normalised.begin(),
                   [factor](float value, float gain) { return value * factor * gain; });
    return normalised.data();
}

// Multiplying

constexpr int PREFETCH_BYTES = 1024;
using TileResult = Floats[TILE_ROWS][TILE_VECTORS];

// A tile's weights, and the memory to ask for while they are multiplied.
struct Tile {
    const Ints* weights;   // those of its first vector of outputs
    int64_t half_vectors;  // how much further on those of the second one are
    int group;
    uintptr_t ahead;
    int64_t ahead_stride;  // `ahead` moves on by this many bytes for each vector of weights.
};

// Multiplies `Rows` rows by one tile. Nearly all of a model's time is spent in the innermost loop.
template <int Bits, int Rows>
void multiply_tile(Tile tile, const RoundedInput& input, int64_t row, TileResult& __restrict totals) {
    constexpr int STEP_WORDS = GROUP_MULTIPLE * Bits / 32;
    const int block_words = input.block_inputs * Bits / 32, group_blocks = tile.group / input.block_inputs;
    const int64_t row_blocks = input.row_blocks, second = tile.half_vectors;
    const int32_t* values = &input.words[row * input.row_words];
    const Block* blocks = &input.blocks[row * row_blocks];
    const Ints *weights = tile.weights, *header = nullptr;
    for (int r = 0; r < Rows; ++r) totals[r][0] = totals[r][1] = Floats{};
    for (int block = 0, next_group = 0; block < row_blocks; ++block, blocks += Rows) {
        if (block == next_group) {
            header = weights++;
            next_group += group_blocks;
            tile.ahead += tile.ahead_stride;
        }
        Ints sums[Rows][TILE_VECTORS];
        for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Ints{} + blocks[r].start;
        for (const Ints* end = weights + block_words; weights != end; tile.ahead += STEP_WORDS * tile.ahead_stride) {
            for (size_t line = 0; line < STEP_WORDS * sizeof(Ints); line += 64) {
                __builtin_prefetch(reinterpret_cast<const Ints*>(tile.ahead + line));
                __builtin_prefetch(reinterpret_cast<const Ints*>(tile.ahead + line) + second);
            }
#pragma GCC unroll 8
            for (int half_word = 0; half_word < 2 * STEP_WORDS; ++half_word) {
                const int word = half_word / 2, odd = half_word % 2;
                const Ints left = unpack<Bits>(weights[word], odd), right = unpack<Bits>(weights[second + word], odd);
#pragma GCC unroll 8
                for (int r = 0; r < Rows; ++r) add_dots<Bits>(sums[r], left, right, values + r * Bits + half_word);
            }
            weights += STEP_WORDS;
            values += Rows * Bits;
        }
        for (int v = 0; v < TILE_VECTORS; ++v) {
            const Floats scale = Floats(header[v * second] & ~0xff);
            const Floats zero_point = to_floats(header[v * second] << 24 >> 24);
            for (int r = 0; r < Rows; ++r) {
                const Floats dot = to_floats(widen<Bits>(sums[r][v])) - zero_point * blocks[r].sum;
                totals[r][v] += dot * (scale * blocks[r].scale);
            }
        }
    }
}

// Picks the version of `multiply_tile` that was compiled for this many rows, or for as many as a tile can take.
template <int Rows = TILE_ROWS>
auto tile_function(int bits, int64_t rows) {
    if constexpr (Rows > 1)
        if (rows < Rows) return tile_function<Rows - 1>(bits, rows);
    return bits == 4 ? multiply_tile<4, Rows> : multiply_tile<8, Rows>;
}

int tiles_of(const Matrix& matrix) { return (matrix.outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS; }

// Multiplies up to TILE_ROWS of the input's rows, from `row` on, by one tile of a matrix.
void multiply_rows(const Matrix& matrix, int number, const RoundedInput& input, int row, TileResult& result) {
    const int64_t vectors = input.row_words / 2 + input.row_blocks * input.block_inputs / matrix.group;
    const Ints* weights = reinterpret_cast<const Ints*>(matrix.words) + number * vectors;
    // A single pass over a tile waits for memory, and so fetches just ahead of itself. Several passes share the
    // fetching of the next tile, so that memory works while they compute.
    const int passes = (input.rows + TILE_ROWS - 1) / TILE_ROWS, stride = (sizeof(Ints) + passes - 1) / passes;
    const int64_t distance = passes == 1 ? PREFETCH_BYTES : vectors * (sizeof(Ints) + row / TILE_ROWS * stride);
    const Tile tile{weights, tiles_of(matrix) * vectors, matrix.group, uintptr_t(weights) + distance, stride};
    tile_function(matrix.bits, input.rows - row)(tile, input, row, result);
}

// Stores one row of a tile's result. The last tile of a matrix can have fewer outputs than the others.
void store_row(const Floats (&values)[TILE_VECTORS], int outputs, const float* residual, float* result) {
    for (int v = 0; v < outputs / LANES; ++v) {
        Floats sum{};
        if (residual) std::memcpy(&sum, residual + v * LANES, sizeof sum);
        sum += values[v];
        std::memcpy(result + v * LANES, &sum, sizeof sum);
    }
    for (int i = outputs - outputs % LANES; i < outputs; ++i)
        result[i] = values[i / LANES][i % LANES] + (residual ? residual[i] : 0);
}

// Calls work(item) for each item, on the threads that OpenVINO runs the model with. Each thread begins with a run of
// neighbouring items and then helps the others, so that one which loses its core to another program delays little.
template <class Work>
void share_out(int items, int at_a_time, const Work& work) {
    struct alignas(64) Counter {
        std::atomic<int> taken{0};
    };
    const int threads = std::min(items, tbb::this_task_arena::max_concurrency());
    std::vector<Counter> runs(threads);
    const auto take_items = [&](int thread) {
        for (int turn = 0; turn < threads; ++turn) {
            const int run = (thread + turn) % threads;
            const int first = items * run / threads, end = items * (run + 1) / threads;
            for (int next; (next = first + runs[run].taken.fetch_add(at_a_time)) < end;)
                for (int item = next; item < std::min(next + at_a_time, end); ++item) work(item);
        }
    };
    tbb::parallel_for(0, threads, take_items, tbb::static_partitioner());
}

}  // namespace

int tokenpace_lanes() { return LANES; }

void tokenpace_multiply(const Layer* layer, const float* input, int rows, const float* residual,
                        float* const* results) {
    const Matrix* matrices = layer->matrices;

    // Matrices of one kind share their rounded input. Its memory is kept for this thread's next call.
    thread_local RoundedInput storage[MAX_MATRICES];
    RoundedInput* rounded[MAX_MATRICES];
    const auto is_like_previous = [&](int m) {
        return m && matrices[m].bits == matrices[m - 1].bits && matrices[m].group == matrices[m - 1].group;
    };
    for (int m = 0; m < layer->count; ++m) {
        rounded[m] = is_like_previous(m) ? rounded[m - 1] : &storage[m];
        rounded[m]->resize(matrices[m], layer->inputs, rows);
    }
    const auto prepare_row = [&](int64_t row) {
        const float* values = input + row * layer->inputs;
        if (layer->norm) values = normalise(*layer, values);
        for (int m = 0; m < layer->count; ++m)
            if (!is_like_previous(m)) round_row(values, row, *rounded[m]);
    };
    if (rows > 2 * TILE_ROWS)
        share_out(rows, 1, prepare_row);
    else
        for (int64_t row = 0; row < rows; ++row) prepare_row(row);

    int tiles = 0;
    for (int m = 0; m < result_count(*layer); ++m) tiles += tiles_of(matrices[m]);
    // With few rows a tile is done so soon that taking the next one would be a good part of the work.
    share_out(tiles, rows > TILE_ROWS ? 1 : 4, [&](int tile) {
        int m = 0;
        while (tile >= tiles_of(matrices[m])) tile -= tiles_of(matrices[m++]);
        const int width = matrices[m].outputs, outputs = std::min(TILE_OUTPUTS, width - tile * TILE_OUTPUTS);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            TileResult result, second;
            multiply_rows(matrices[m], tile, *rounded[m], row, result);
            if (layer->gated) multiply_rows(matrices[1], tile, *rounded[1], row, second);
            for (int r = 0; r < TILE_ROWS && row + r < rows; ++r) {
                if (layer->gated)
                    for (int v = 0; v < TILE_VECTORS; ++v) result[r][v] = silu(result[r][v]) * second[r][v];
                const int64_t place = int64_t(row + r) * width + tile * TILE_OUTPUTS;
                store_row(result[r], outputs, residual ? residual + place : nullptr, results[m] + place);
            }
        }
    });
}
