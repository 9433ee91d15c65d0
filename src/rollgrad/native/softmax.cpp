// The kernels of head/native_kernels.py. They take a tile a row at a time, so that all passes over it are in the cache.

#include "arithmetic.h"

namespace {

// As in head/softmax.py.
constexpr float kMaxFloor = -1e30f, kShiftedFloor = -60, kAnchorFloor = -1e9f;

// One distribution over a tile of [rows, columns] logits. `bitmap` is [rows, words], or null for no restriction.
struct Softmax {
  const float* logits;
  const uint64_t* bitmap;
  float inverse_temperature;
};

struct TileShape {
  Index columns, words, first_id;
};

// A row's logits, with -inf added outside its support. The result may be in `buffer`.
const float* restricted(Softmax softmax, Index row, TileShape shape, float* buffer) {
  const float* logits = softmax.logits + row * shape.columns;
  if (!softmax.bitmap) return logits;
  const uint64_t* words = softmax.bitmap + row * shape.words;
  for (Index start = 0, count; start < shape.columns; start += count) {
    const Index id = shape.first_id + start;
    const uint32_t bits = words[id / 64] >> id % 64;
    count = std::min(32 - id % 32, shape.columns - start);
#pragma omp simd
    for (uint32_t i = 0; i < uint32_t(count); i++)
      buffer[start + i] = logits[start + i] + (bits >> i & 1 ? 0.0f : -INFINITY);
  }
  return buffer;
}

inline float at_least(float value, float floor) { return value < floor ? floor : value; }  // it keeps NaN

}  // namespace

extern "C" {

// `state` is [6, rows] of zeros, in the order of `SoftmaxState`. `anchor` may be null.
void reduce_tile(const float* logits, const uint64_t* bitmap, const float* anchor, const uint64_t* anchor_bitmap,
                 float* state, Index rows, Index columns, Index words, Index first_id, float inverse_temperature,
                 float anchor_inverse_temperature, Index entropy) {
  const TileShape shape{columns, words, first_id};
  const Softmax policy{logits, bitmap, inverse_temperature}, other{anchor, anchor_bitmap, anchor_inverse_temperature};
#pragma omp parallel if (rows * columns > kGrainSize)
  {
    std::vector<float> buffer(2 * columns);
    float* exps = buffer.data();
#pragma omp for schedule(static)
    for (Index row = 0; row < rows; row++) {
      const float* x = restricted(policy, row, shape, exps + columns);
      const float row_max = state[row] = at_least(max_of(x, columns), kMaxFloor);
      float sum_exp = 0, sum_exp_x = 0;
#pragma omp simd reduction(+ : sum_exp, sum_exp_x)
      for (Index i = 0; i < columns; i++) {
        const float shifted = at_least((x[i] - row_max) * inverse_temperature, kShiftedFloor);
        sum_exp += exps[i] = fast_exp(shifted);
        sum_exp_x += exps[i] * shifted;
      }
      state[rows + row] = sum_exp, state[2 * rows + row] = entropy ? sum_exp_x : 0;
      if (!anchor) continue;

      const float* a = restricted(other, row, shape, exps + columns);
      const float anchor_max = state[3 * rows + row] = at_least(max_of(a, columns), kMaxFloor);
      float anchor_sum_exp = 0, sum_exp_a = 0;
#pragma omp simd reduction(+ : anchor_sum_exp, sum_exp_a)
      for (Index i = 0; i < columns; i++) {
        const float shifted = at_least((a[i] - anchor_max) * anchor_inverse_temperature, kAnchorFloor);
        anchor_sum_exp += fast_exp(at_least(shifted, kShiftedFloor));
        sum_exp_a += exps[i] * shifted;
      }
      state[4 * rows + row] = anchor_sum_exp, state[5 * rows + row] = sum_exp_a;
    }
  }
}

// `coefs` is [5, rows], in the order of `GradCoefs`. `anchor` may be null.
void tile_gradient(const float* logits, const uint64_t* bitmap, const float* anchor, const uint64_t* anchor_bitmap,
                   const float* coefs, float* gradient, Index rows, Index columns, Index words, Index first_id,
                   float inverse_temperature, float anchor_inverse_temperature, Index add) {
  const TileShape shape{columns, words, first_id};
  const Softmax policy{logits, bitmap, inverse_temperature}, other{anchor, anchor_bitmap, anchor_inverse_temperature};
#pragma omp parallel if (rows * columns > kGrainSize)
  {
    std::vector<float> buffer(2 * columns);
    float* anchor_terms = buffer.data();
#pragma omp for schedule(static)
    for (Index row = 0; row < rows; row++) {
      const float row_max = coefs[row], constant = coefs[rows + row], x_coef = coefs[2 * rows + row];
      if (anchor) {
        const float* a = restricted(other, row, shape, anchor_terms + columns);
        const float anchor_max = coefs[3 * rows + row], a_coef = coefs[4 * rows + row];
#pragma omp simd
        for (Index i = 0; i < columns; i++)
          anchor_terms[i] = a_coef * at_least((a[i] - anchor_max) * anchor_inverse_temperature, kAnchorFloor);
      }
      const float* x = restricted(policy, row, shape, anchor_terms + columns);
      float* out = gradient + row * columns;
      if (!add) std::fill_n(out, columns, 0.0f);
#pragma omp simd
      for (Index i = 0; i < columns; i++) {
        const float shifted = at_least((x[i] - row_max) * inverse_temperature, kShiftedFloor);
        out[i] += fast_exp(shifted) * (constant + x_coef * shifted + anchor_terms[i]);
      }
    }
  }
}

}  // extern "C"
