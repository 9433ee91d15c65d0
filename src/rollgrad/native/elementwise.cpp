// The kernels of elementwise.py, which says what each computes and checks the shapes.

#include "arithmetic.h"

extern "C" {

void rms_norm(const float* x, const float* weight, float* out, float* inverse, Index rows, Index width, float eps) {
#pragma omp parallel for schedule(static) if (rows * width > kWorthThreads)
  for (Index row = 0; row < rows; row++) {
    const float* in = x + row * width;
    const float factor = inverse[row] = 1 / std::sqrt(dot(in, in, width) / width + eps);
#pragma omp simd
    for (Index i = 0; i < width; i++) out[row * width + i] = weight[i] * (in[i] * factor);
  }
}

// `d_weight` is [parts, width] of zeros, to be summed by the caller.
void rms_norm_backward(const float* upstream, const float* x, const float* weight, const float* inverse, float* d_x,
                       float* d_weight, Index rows, Index width, Index parts) {
#pragma omp parallel for schedule(static) if (rows * width > kWorthThreads)
  for (Index part = 0; part < parts; part++)
    for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
      const float *in = x + row * width, *up = upstream + row * width, factor = inverse[row];
      float along = 0;
#pragma omp simd reduction(+ : along)
      for (Index i = 0; i < width; i++) along += up[i] * weight[i] * in[i];
      along *= factor * factor / width;
#pragma omp simd
      for (Index i = 0; i < width; i++) {
        d_x[row * width + i] = factor * (up[i] * weight[i] - along * in[i]);
        d_weight[part * width + i] += up[i] * in[i] * factor;
      }
    }
}

void swiglu(const float* gate, const float* up, float* out, Index size) {
#pragma omp parallel for simd schedule(static) if (parallel : size > kWorthThreads)
  for (Index i = 0; i < size; i++) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void swiglu_backward(const float* upstream, const float* gate, const float* up, float* d_gate, float* d_up,
                     Index size) {
#pragma omp parallel for simd schedule(static) if (parallel : size > kWorthThreads)
  for (Index i = 0; i < size; i++) {
    const float sigmoid = 1 / (1 + exponential(-gate[i]));
    d_up[i] = upstream[i] * gate[i] * sigmoid;
    d_gate[i] = upstream[i] * up[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
  }
}

// x and out are [rows, heads, width]; cos and sin are [rows, width]. `transposed` gives the gradient's rotation.
void rotate(const float* x, const float* cos, const float* sin, float* out, Index rows, Index heads, Index width,
            Index transposed) {
  const Index half = width / 2;
  const float sign = transposed ? -1 : 1;
#pragma omp parallel for schedule(static) if (rows * heads * width > kWorthThreads)
  for (Index row = 0; row < rows; row++) {
    const float *c = cos + row * width, *s = sin + row * width;
    const float *into_low = transposed ? s + half : s, *into_high = transposed ? s : s + half;
    for (Index at = row * heads * width; at < (row + 1) * heads * width; at += width)
#pragma omp simd
      for (Index i = 0; i < half; i++) {
        const float low = x[at + i], high = x[at + half + i];
        out[at + i] = low * c[i] - sign * high * into_low[i];
        out[at + half + i] = high * c[half + i] + sign * low * into_high[i];
      }
  }
}

}  // extern "C"
