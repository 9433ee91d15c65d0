// The kernel of linear.py, which says what it computes and checks the shapes.

#include <omp.h>

#include "arithmetic.h"

namespace {

enum Format : Index { kFloat32, kBFloat16, kFloat16, kFourBits };

constexpr Index kStripe = 24;             // rows of the weight that are widened at a time
constexpr Index kCachedFloats = 1 << 16;  // of x, while the whole weight streams past
constexpr Index kQuantBlock = 64;
constexpr Index kTall = kLanes == 16 ? 12 : 6;  // rows of the weight in a tile: AVX-512 has twice the registers

struct Weight {
  const uint8_t* data;
  Format format;
  const float *scales, *code;  // in 4 bits: one scale for each kQuantBlock weights, and the 16 levels

  Index bytes(Index count) const { return format == kFloat32 ? 4 * count : format == kFourBits ? count / 2 : 2 * count; }
};

void widen_four_bits(const Weight& weight, Index first, Index count, float* __restrict out) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  typedef uint32_t Indices __attribute__((vector_size(32)));
  const Eight low = *(const Eight*)weight.code, high = *(const Eight*)(weight.code + 8);
  for (Index start = 0; start < count; start += kQuantBlock) {
    const float scale = weight.scales[(first + start) / kQuantBlock];
    for (Index i = start; i < start + kQuantBlock; i += 8) {
      uint32_t word;
      std::memcpy(&word, weight.data + (first + i) / 2, 4);
      const Indices levels = word >> Indices{4, 0, 12, 8, 20, 16, 28, 24} & 15;  // a byte's high half comes first
#if defined(__clang__)
      for (int lane = 0; lane < 8; lane++) out[i + lane] = weight.code[levels[lane]] * scale;
#else
      *(Eight*)(out + i) = __builtin_shuffle(low, high, levels) * scale;
#endif
    }
  }
}

// The `count` weights from `first` on in float32: where they are, or else in `out`.
const float* widen(const Weight& weight, Index first, Index count, float* __restrict out) {
  const uint16_t* halves = (const uint16_t*)weight.data + first;
  if (weight.format == kFloat32) return (const float*)weight.data + first;
  if (weight.format == kFourBits) widen_four_bits(weight, first, count, out);
  if (weight.format == kBFloat16)
    for (Index i = 0; i < count; i++) out[i] = to_float(halves[i]);
  if (weight.format == kFloat16)
    for (Index i = 0; i < count; i++) {
      const uint32_t sign = uint32_t(halves[i] & 0x8000) << 16, rest = uint32_t(halves[i] & 0x7fff) << 13;
      out[i] = from_bits(sign | rest | (rest >= 0x7c00 << 13 ? 0x7f800000 : 0)) * 0x1p112f;
    }
  return out;
}

// [rows, depth] to [depth, width], with zeros past the last row.
void transpose(const float* x, Index rows, Index depth, Index first, Index last, Index width, float* packed) {
  for (Index k = first; k < last; k++)
    for (Index i = 0; i < width; i++) packed[k * width + i] = i < rows ? x[i * depth + k] : 0;
}

// Some rows of a weight, and the panel of packed inputs that they multiply.
struct Product {
  const float *weight, *packed;
  Index depth;
};

// sums += up to `Outputs` rows of the weight times `Vectors` vectors of x's rows. x is packed, being the smaller.
template <int Outputs, int Vectors>
__attribute__((always_inline)) inline void accumulate(Lanes (&sums)[Outputs][Vectors], Product product, Index outputs,
                                                      const uint8_t* prefetch, Index prefetch_step) {
  const float* weights[Outputs];
  for (Index j = 0; j < Outputs; j++) weights[j] = product.weight + std::min(j, outputs - 1) * product.depth;
#pragma GCC unroll 2
  for (Index k = 0; k < product.depth; k++, prefetch += prefetch_step) {
    __builtin_prefetch(prefetch, 0, 2);
#pragma GCC unroll 12
    for (int j = 0; j < Outputs; j++)
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; v++) sums[j][v] += weights[j][k] * ((const Lanes*)product.packed)[k * Vectors + v];
  }
}

// The sum of two products, as [Outputs, Vectors * kLanes]: the layout of packed inputs.
template <int Outputs, int Vectors>
void tile(Product base, Product adapter, Index outputs, float* results, const uint8_t* prefetch, Index prefetch_step) {
  Lanes sums[Outputs][Vectors] = {};
  accumulate(sums, base, outputs, prefetch, prefetch_step);
  accumulate(sums, adapter, outputs, prefetch, 0);
#pragma GCC unroll 12
  for (int j = 0; j < Outputs; j++)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; v++) ((Lanes*)results)[j * Vectors + v] = sums[j][v];
}

Index panel_of(Index rows) { return rows > kLanes ? kPanel : kLanes; }
Index height_of(Index rows) { return rows > kLanes ? kTall : 8; }
auto tile_of(Index rows) { return rows > kLanes ? tile<kTall, 2> : tile<8, 1>; }

}  // namespace

extern "C" {

// out = x @ weight.T + (x @ down.T) @ up.T. Each element is summed in one order, whatever the rows or the threads.
void linear(const float* x, const uint8_t* data, const float* scales, const float* code, const float* down,
            const float* up, float* out, Index format, Index rows, Index columns, Index depth, Index rank) {
  constexpr Index kDepthPerTask = 64;
  const Weight weight{data, Format(format), scales, code};
  const Index chunk = std::max<Index>(kCachedFloats / depth, 64) / kPanel * kPanel;
  const Index held = std::min(chunk, ceil_div(rows, kPanel) * kPanel), padded_rank = ceil_div(rank, kStripe) * kStripe;
  static thread_local std::vector<float> inputs;
  float* const packed = aligned(inputs, held * (depth + padded_rank));
  float* const reduced = packed + held * depth;  // x @ down.T, packed too
#pragma omp parallel if (columns * depth > kGrainSize)
  for (Index top = 0; top < rows; top += chunk) {
    static thread_local std::vector<float> buffer;
    float* const results = aligned(buffer, kStripe * (kPanel + depth));
    float* const widened = results + kStripe * kPanel;
    const Index count = std::min(chunk, rows - top);
#pragma omp for collapse(2) schedule(static)
    for (Index row = 0; row < count; row += kPanel)
      for (Index k = 0; k < depth; k += kDepthPerTask)
        transpose(x + (top + row) * depth, count - row, depth, k, std::min(k + kDepthPerTask, depth),
                  panel_of(count - row), packed + row * depth);
    for (Index row = 0; rank && row < count; row += kPanel) {
      const Index left = count - row, height = height_of(left);
#pragma omp for schedule(static)
      for (Index j = 0; j < rank; j += height)
        tile_of(left)({down + j * depth, packed + row * depth, depth}, {}, rank - j,
                      reduced + row * padded_rank + j * panel_of(left), data, 0);
    }
    // The next stripe comes from memory while this one is multiplied.
    const Index step = ceil_div(weight.bytes(kStripe), ceil_div(count, kPanel) * kStripe / height_of(count));
#pragma omp for schedule(static)
    for (Index first = 0; first < columns; first += kStripe) {
      const Index outputs = std::min(kStripe, columns - first);
      const float* stripe = widen(weight, first * depth, outputs * depth, widened);
      const uint8_t* next = data + weight.bytes((first + outputs) * depth);
      for (Index row = 0; row < count; row += kPanel) {
        const Index left = count - row, width = panel_of(left);
        for (Index j = 0; j < outputs; j += height_of(left), next += depth * step)
          tile_of(left)({stripe + j * depth, packed + row * depth, depth},
                        {up + (first + j) * rank, reduced + row * padded_rank, rank}, outputs - j, results + j * width,
                        next, step);
        for (Index i = 0; i < std::min(kPanel, left); i++)
          for (Index j = 0; j < outputs; j++) out[(top + row + i) * columns + first + j] = results[j * width + i];
      }
    }
  }
}

}  // extern "C"
