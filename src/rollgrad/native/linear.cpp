// The kernel of linear.py, which says what it computes and checks the shapes.

#include <omp.h>

#include "arithmetic.h"

namespace {

enum Format : Index { kFloat32, kBFloat16, kFloat16, kFourBits };

constexpr Index kStripe = 24;             // rows of the weight that are widened at a time
constexpr Index kCachedFloats = 1 << 16;  // of x, while the whole weight streams past
constexpr Index kQuantBlock = 64;

struct Weight {
  const uint8_t* data;
  Format format;
  const float *scales, *code;  // in 4 bits: one scale for each kQuantBlock weights, and the 16 levels

  Index bytes(Index count) const { return format == kFloat32 ? 4 * count : format == kFourBits ? count / 2 : 2 * count; }
};

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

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
    for (Index i = 0; i < count; i++) out[i] = from_bits(uint32_t(halves[i]) << 16);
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

// Up to `Outputs` rows of the weight times `Vectors` vectors of x's rows. It is x that is packed, being the smaller.
template <int Outputs, int Vectors>
void tile(const float* weight, const float* packed, Index depth, Index outputs, Index rows, float* out, Index out_row,
          const uint8_t* prefetch, Index prefetch_step) {
  const float* weights[Outputs];
  for (Index j = 0; j < Outputs; j++) weights[j] = weight + std::min(j, outputs - 1) * depth;
  Lanes sums[Outputs][Vectors] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; k++, prefetch += prefetch_step) {
    __builtin_prefetch(prefetch, 0, 2);
#pragma GCC unroll 8
    for (int j = 0; j < Outputs; j++)
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; v++) sums[j][v] += weights[j][k] * ((const Lanes*)packed)[k * Vectors + v];
  }
  float results[Outputs][Vectors * kLanes];
#pragma GCC unroll 8
  for (int j = 0; j < Outputs; j++)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; v++) *(UnalignedLanes*)(results[j] + v * kLanes) = sums[j][v];
  for (Index j = 0; j < std::min<Index>(outputs, Outputs); j++)
    for (Index i = 0; i < rows; i++) out[i * out_row + j] = results[j][i];
}

Index panel_of(Index rows) { return rows > kLanes ? kPanel : kLanes; }

}  // namespace

extern "C" {

// Each element of `out` is summed in one order, whatever the number of rows or of threads.
void linear(const float* x, const uint8_t* data, const float* scales, const float* code, float* out, Index format,
            Index rows, Index columns, Index depth) {
  constexpr Index kDepthPerTask = 64;
  const Weight weight{data, Format(format), scales, code};
  const Index chunk = std::max<Index>(kCachedFloats / depth, 64) / kPanel * kPanel;
  static thread_local std::vector<float> inputs;
  float* const packed = aligned(inputs, std::min(chunk, ceil_div(rows, kPanel) * kPanel) * depth);
#pragma omp parallel if (columns * depth > kGrainSize)
  for (Index top = 0; top < rows; top += chunk) {
    static thread_local std::vector<float> buffer;
    float* widened = aligned(buffer, kStripe * depth);
    const Index count = std::min(chunk, rows - top);
#pragma omp for collapse(2) schedule(static)
    for (Index row = 0; row < count; row += kPanel)
      for (Index k = 0; k < depth; k += kDepthPerTask)
        transpose(x + (top + row) * depth, count - row, depth, k, std::min(k + kDepthPerTask, depth),
                  panel_of(count - row), packed + row * depth);
    // The next stripe comes from memory while this one is multiplied.
    const Index tiles = count > kLanes ? ceil_div(count, kPanel) * kStripe / 6 : kStripe / 8;
    const Index step = ceil_div(weight.bytes(kStripe), tiles);
#pragma omp for schedule(static)
    for (Index first = 0; first < columns; first += kStripe) {
      const Index outputs = std::min(kStripe, columns - first);
      const float* stripe = widen(weight, first * depth, outputs * depth, widened);
      const uint8_t* next = data + weight.bytes((first + outputs) * depth);
      for (Index row = 0; row < count; row += kPanel) {
        const bool is_wide = panel_of(count - row) == kPanel;
        const auto run = is_wide ? tile<6, 2> : tile<8, 1>;
        for (Index j = 0; j < outputs; j += is_wide ? 6 : 8, next += depth * step)
          run(stripe + j * depth, packed + row * depth, depth, outputs - j, std::min(kPanel, count - row),
              out + (top + row) * columns + first + j, columns, next, step);
      }
    }
  }
}

}  // extern "C"
