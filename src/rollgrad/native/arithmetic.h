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

constexpr Index kPanel = 2 * kLanes;   // columns of a matmul that are held in registers
constexpr Index kBlock = 6;            // and rows: 12 sums, 2 operands and a broadcast fit 16 registers
constexpr Index kGrainSize = 1 << 15;  // elements, below which one thread is faster

// exp to about one ulp, in a form that vectorises: 2^n times a Taylor series on the rest. It keeps NaN.
inline float fast_exp(float x) {
  const bool underflows = x < -60.0f;  // to exactly 0, clear of the denormal numbers that slow matmuls down
  x = underflows ? -60.0f : x;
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
  return underflows ? 0.0f : series * power;
}

inline Index ceil_div(Index size, Index step) { return (size + step - 1) / step; }

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

using BFloat16 = uint16_t;
inline float to_float(BFloat16 value) { return from_bits(uint32_t(value) << 16); }
inline float to_float(float value) { return value; }

inline float* aligned(std::vector<float>& buffer, Index size) {
  if (Index(buffer.size()) < size + 16) buffer.resize(size + 16);
  return buffer.data() + -(uintptr_t)buffer.data() % 64 / 4;
}

inline float sum_of(float x) { return x; }
// As a tree: for a short row, adding the lanes one after another would take longer than the multiplies.
inline float sum_of(Lanes x) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[kLanes / 4], four = {};
  std::memcpy(quarters, &x, sizeof x);
  for (const Four quarter : quarters) four += quarter;
  return (four[0] + four[2]) + (four[1] + four[3]);
}

inline float dot(const float* a, const float* b, Index size) {
  Lanes sums = {};
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += *(const UnalignedLanes*)(a + i) * *(const UnalignedLanes*)(b + i);
  float sum = sum_of(sums);
  for (; i < size; i++) sum += a[i] * b[i];
  return sum;
}

// Turns scores into exp(score - row_max), and returns their sum.
inline float exp_and_sum(float* scores, Index count, float row_max) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < count; i++) sum += scores[i] = fast_exp(scores[i] - row_max);
  return sum;
}

inline float max_of(const float* values, Index count) {
  float row_max = -INFINITY;
#pragma omp simd reduction(max : row_max)
  for (Index i = 0; i < count; i++) row_max = values[i] > row_max ? values[i] : row_max;
  return row_max;
}

// A strided view of a matrix.
struct Matrix {
  const float* data;
  Index row, column;
};

// out[Rows, kPanel] (+)= left[Rows, depth] @ right[depth, kPanel].
template <int Rows>
void microkernel(Matrix left, const float* right, Index right_row, Index depth, float* out, Index out_row, bool add) {
  Lanes low[Rows] = {}, high[Rows] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; k++) {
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

// The same for any number of rows, in blocks of nearly equal height.
inline void matmul_panel(Matrix left, Index rows, const float* right, Index right_row, Index depth, float* out,
                         Index out_row, bool add) {
  static constexpr decltype(&microkernel<1>) kernels[] = {microkernel<1>, microkernel<2>, microkernel<3>,
                                                          microkernel<4>, microkernel<5>, microkernel<6>};
  const Index blocks = (rows + kBlock - 1) / kBlock;
  for (Index block = 0, row = 0; block < blocks; block++) {
    const Index height = (rows - row) / (blocks - block);
    kernels[height - 1]({left.data + row * left.row, left.row, left.column}, right, right_row, depth,
                        out + row * out_row, out_row, add);
    row += height;
  }
}

}  // namespace
