// The interface of the integer matrix product. packing.py builds these structures, and must declare the same fields.
#pragma once

#include <cstdint>

constexpr int MAX_MATRICES = 3, GROUP_MULTIPLE = 16;

// A matrix of unsigned 4-bit or 8-bit weights. A weight stands for (weight - zero point) * scale, and each `group`
// consecutive inputs of one output share a zero point and a scale.
//
// A tile is two vectors of tokenpace_lanes() neighbouring outputs. The first vectors of all tiles are stored before the
// second ones, so that a product reads memory in two straight lines, which processors do faster than one:
//
//     words[vector][tile][group][1 + group * bits / 32][lane]
//
// A group's first word is its scale as a float, whose lowest byte is replaced by the zero point, counted from the
// middle of the weights' range. The other words hold the weights as OpenVINO stores them, 8 or 4 to a word.
struct Matrix {
    const int32_t* words;  // aligned to 64 bytes
    int32_t outputs;
    int32_t bits;
    int32_t group;  // a multiple of GROUP_MULTIPLE that divides the number of inputs
};

// The matrices that read one input, with the cheap steps before and after them.
struct Layer {
    Matrix matrices[MAX_MATRICES];
    int32_t count;
    int32_t inputs;
    const float* norm;  // If this is not null, the input first goes through RMS normalisation with these gains.
    float epsilon;
    int32_t gated;  // If this is not 0, there are two matrices and one result: silu(first) * second.
};

inline int result_count(const Layer& layer) { return layer.gated ? 1 : layer.count; }

extern "C" {

int tokenpace_lanes();

// Multiplies input[rows][inputs] by each matrix, into results[matrix][rows][outputs].
// If `residual` is not null, there is one result, and `residual` has its shape and is added to it.
void tokenpace_multiply(const Layer* layer, const float* input, int rows, const float* residual, float* const* results);
}
