// The kernels of elementwise.py, which says what each computes and checks the shapes.

#include "arithmetic.h"

extern "C" {

void rms_norm(const float* x, const float* weight, float* out, float* rstd, Index rows, Index width, float eps) {
#pragma omp parallel for schedule(static) if (rows * width > kGrainSize)
  for (Index row = 0; row < rows; row++) {
    const float* in = x + row * width;
    const float factor = rstd[row] = 1 / std::sqrt(dot(in, in, width) / width + eps);
#pragma omp simd
    for (Index i = 0; i < width; i++) out[row * width + i] = weight[i] * (in[i] * factor);
  }
}

// `d_weight` is [parts, width] of zeros, to be summed by the caller.
void rms_norm_backward(const float* d_out, const float* x, const float* weight, const float* rstd, float* d_x,
                       float* d_weight, Index rows, Index width, Index parts) {
#pragma omp parallel for schedule(static) if (rows * width > kGrainSize)
  for (Index part = 0; part < parts; part++)
    for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
      const float *in = x + row * width, *d = d_out + row * width, factor = rstd[row];
      float projection = 0;
#pragma omp simd reduction(+ : projection)
      for (Index i = 0; i < width; i++) projection += d[i] * weight[i] * in[i];
      projection *= factor * factor / width;
#pragma omp simd
      for (Index i = 0; i < width; i++) {
        d_x[row * width + i] = factor * (d[i] * weight[i] - projection * in[i]);
        d_weight[part * width + i] += d[i] * in[i] * factor;
      }
    }
}

void swiglu(const float* gate, const float* up, float* out, Index size) {
#pragma omp parallel for simd schedule(static) if (parallel : size > kGrainSize)
  for (Index i = 0; i < size; i++) out[i] = gate[i] / (1 + fast_exp(-gate[i])) * up[i];
}

void swiglu_backward(const float* d_out, const float* gate, const float* up, float* d_gate, float* d_up, Index size) {
#pragma omp parallel for simd schedule(static) if (parallel : size > kGrainSize)
  for (Index i = 0; i < size; i++) {
    const float sigmoid = 1 / (1 + fast_exp(-gate[i]));
    d_up[i] = d_out[i] * gate[i] * sigmoid;
    d_gate[i] = d_out[i] * up[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
  }
}

// x and out are [tokens, heads, width]; cos and sin are [tokens, width]. `transposed` gives the gradient's rotation.
void rope(const float* x, const float* cos, const float* sin, float* out, Index tokens, Index heads, Index width,
          Index transposed) {
  const Index half = width / 2;
  const float sign = transposed ? -1 : 1;
#pragma omp parallel for schedule(static) if (tokens * heads * width > kGrainSize)
  for (Index token = 0; token < tokens; token++) {
    const float *c = cos + token * width, *s = sin + token * width;
    const float *into_low = transposed ? s + half : s, *into_high = transposed ? s : s + half;
    for (Index at = token * heads * width; at < (token + 1) * heads * width; at += width)
#pragma omp simd
      for (Index i = 0; i < half; i++) {
        const float low = x[at + i], high = x[at + half + i];
        out[at + i] = low * c[i] - sign * high * into_low[i];
        out[at + half + i] = high * c[half + i] + sign * low * into_high[i];
      }
  }
}

}  // extern "C"
