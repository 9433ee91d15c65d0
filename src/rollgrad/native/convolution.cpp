// The kernels of convolution.py, which says what they compute and checks the shapes.

#include "arithmetic.h"

namespace {

constexpr Index kChannels = 256;  // in one task

struct Inputs {
  const float *x, *history, *weight, *bias;  // `weight` is [width, channels]
  const int32_t* bounds;
  Index channels, width;

  // The row that a token's tap reads: in `tokens` or, before its segment's start, in that segment's part of `earlier`.
  template <class T>
  T* tap(T* tokens, T* earlier, Index segment, Index token, Index index) const {
    const Index source = token - (width - 1) + index, start = bounds[segment];
    return source >= start ? tokens + source * channels
                           : earlier + ((segment + 1) * (width - 1) + source - start) * channels;
  }

  void convolve(Index segment, Index token, Index first, Index count, float* sums) const {
    bias ? std::copy_n(bias + first, count, sums) : std::fill_n(sums, count, 0.0f);
    for (Index index = 0; index < width; index++) {
      const float *in = tap(x, history, segment, token, index) + first, *w = weight + index * channels + first;
#pragma omp simd
      for (Index i = 0; i < count; i++) sums[i] += w[i] * in[i];
    }
  }
};

}  // namespace

extern "C" {

void convolve(const float* x, const float* history, const float* weight, const float* bias, const int32_t* bounds,
              float* out, Index segments, Index channels, Index width, Index silu) {
  const Inputs in = {x, history, weight, bias, bounds, channels, width};
#pragma omp parallel for schedule(static) if (bounds[segments] * channels > kGrainSize)
  for (Index token = 0; token < bounds[segments]; token++) {
    float* row = out + token * channels;
    in.convolve(std::upper_bound(bounds, bounds + segments, token) - bounds - 1, token, 0, channels, row);
    if (silu)
#pragma omp simd
      for (Index i = 0; i < channels; i++) row[i] /= 1 + fast_exp(-row[i]);
  }
}

// The gradients come as zeros. Each task has channels of its own, so no two add to the same number.
void convolve_backward(const float* x, const float* history, const float* weight, const float* bias,
                       const int32_t* bounds, const float* d_out, float* d_x, float* d_history, float* d_weight,
                       float* d_bias, Index segments, Index channels, Index width, Index silu) {
  const Inputs in = {x, history, weight, bias, bounds, channels, width};
#pragma omp parallel for schedule(dynamic) if (bounds[segments] * channels > kGrainSize)
  for (Index first = 0; first < channels; first += kChannels) {
    const Index count = std::min(kChannels, channels - first);
    float d_sums[kChannels];
    for (Index segment = 0; segment < segments; segment++)
      for (Index token = bounds[segment]; token < bounds[segment + 1]; token++) {
        const float* d = d_out + token * channels + first;
        if (silu) {
          in.convolve(segment, token, first, count, d_sums);
#pragma omp simd
          for (Index i = 0; i < count; i++) {
            const float sigmoid = 1 / (1 + fast_exp(-d_sums[i]));
            d_sums[i] = d[i] * sigmoid * (1 + d_sums[i] * (1 - sigmoid));
          }
          d = d_sums;
        }
        for (Index i = 0; i < count; i++) d_bias[first + i] += d[i];
        for (Index index = 0; index < width; index++) {
          const float *source = in.tap(x, history, segment, token, index) + first, *w = weight + index * channels + first;
          float *d_source = in.tap(d_x, d_history, segment, token, index) + first;
          float* d_w = d_weight + index * channels + first;
#pragma omp simd
          for (Index i = 0; i < count; i++) d_source[i] += w[i] * d[i], d_w[i] += source[i] * d[i];
        }
      }
  }
}

}  // extern "C"
