// The vector arithmetic that the kernels share. No kernel's result depends on how its threads are timed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif
typedef float Lanes __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedLanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

constexpr Index kPanel = 2 * kLanes;  // columns of a product that are held in registers
constexpr Index kBlock = 6;           // and rows: 12 sums, 2 operands and a broadcast fit 16 registers
constexpr Index kWorthThreads = 1 << 15;

// exp to about one ulp, in a form that vectorises: 2^n times a Taylor series on the rest. It keeps NaN.
inline float exponential(float x) {
  const bool vanishes = x < -60.0f;  // to exactly 0, clear of the denormal numbers that slow products down
  x = vanishes ? -60.0f : x;
  x = x > 80.0f ? 80.0f : x;
  const float shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 leaves the nearest integer in the low bits
  const float n = shifted - 12582912.0f;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const float series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
  uint32_t bits;
  std::memcpy(&bits, &shifted, 4);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, 4);
  return vanishes ? 0.0f : series * power;
}

inline float dot(const float* a, const float* b, Index size) {
  Lanes sums = {};
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += *(const UnalignedLanes*)(a + i) * *(const UnalignedLanes*)(b + i);
  // As a tree: for a short row, adding the lanes one after another would take longer than the products.
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[kLanes / 4], four = {};
  std::memcpy(quarters, &sums, sizeof sums);
  for (const Four quarter : quarters) four += quarter;
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; i < size; i++) sum += a[i] * b[i];
  return sum;
}

// Turns scores into exp(score - peak), and returns their sum.
inline float exponentiate(float* scores, Index count, float peak) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < count; i++) sum += scores[i] = exponential(scores[i] - peak);
  return sum;
}

inline float largest(const float* values, Index count) {
  float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
  for (Index i = 0; i < count; i++) peak = values[i] > peak ? values[i] : peak;
  return peak;
}

// A strided view of a matrix.
struct Left {
  const float* data;
  Index row, column;
};

// out[Rows, kPanel] (+)= left[Rows, depth] @ right[depth, kPanel], while fetching `ahead` into the cache.
template <int Rows>
void multiply_block(Left left, const float* right, Index right_row, Index depth, float* out, Index out_row, bool add,
                    const float* ahead, Index ahead_step) {
  Lanes low[Rows] = {}, high[Rows] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; k++) {
    __builtin_prefetch(ahead + k * ahead_step, 0, 2);
    const Lanes a = *(const UnalignedLanes*)(right + k * right_row);
    const Lanes b = *(const UnalignedLanes*)(right + k * right_row + kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; i++) {
      const float factor = left.data[i * left.row + k * left.column];
      low[i] += factor * a;
      high[i] += factor * b;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; i++) {
    UnalignedLanes* target = (UnalignedLanes*)(out + i * out_row);
    target[0] = add ? low[i] + target[0] : low[i];
    target[1] = add ? high[i] + target[1] : high[i];
  }
}

// The same for any number of rows, in blocks of nearly equal height. `next` is a panel to fetch meanwhile.
inline void multiply_panel(Left left, Index rows, const float* right, Index right_row, Index depth, float* out,
                           Index out_row, bool add, const float* next = nullptr) {
  static constexpr decltype(&multiply_block<1>) kernels[] = {multiply_block<1>, multiply_block<2>, multiply_block<3>,
                                                             multiply_block<4>, multiply_block<5>, multiply_block<6>};
  const Index blocks = (rows + kBlock - 1) / kBlock;
  for (Index block = 0, row = 0; block < blocks; block++) {
    const Index height = (rows - row) / (blocks - block), step = next ? (kPanel + blocks - 1) / blocks : 0;
    const float* ahead = next ? next + std::min(block * step, kPanel - step) * depth : right;
    kernels[height - 1]({left.data + row * left.row, left.row, left.column}, right, right_row, depth,
                        out + row * out_row, out_row, add, ahead, step);
    row += height;
  }
}

}  // namespace
