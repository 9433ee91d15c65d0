// The kernel of matmul.py, which says what it computes and checks the shapes.
//
// It is one level of Strassen's algorithm, folded into the packing. A tile of the result has two halves of rows, of
// columns and of depth. Each operand is packed as seven sums of its quarters, and the seven products are combined
// while they are in the L1 cache. Sums mix a row with another, so each row of the left operand and each column of the
// right is first scaled by a power of two: a large one then costs a small one no precision.

#include <omp.h>

#include "arithmetic.h"

namespace {

constexpr Index kRows = 2 * kBlock, kColumns = 2 * kPanel;  // of a tile
constexpr Index kProducts = 7, kUnroll = 4;
// A thread's packed columns take a third of its L2 cache. All threads stream the packed rows from L3.
constexpr Index kDepth = 768, kHeight = 96 * kRows;
constexpr Index kLine = 16;  // floats in a cache line

// Packing works on strips of up to 8 rows or columns, whatever the width of the processor's vectors.
typedef float Strip __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t StripBits __attribute__((vector_size(32)));
typedef uint16_t NarrowStrip __attribute__((vector_size(16), aligned(2), may_alias));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, StripBits{__VA_ARGS__})
#endif

inline Strip load_strip(const float* source) { return *(const Strip*)source; }
inline Strip load_strip(const BFloat16* source) {
  return (Strip)(__builtin_convertvector(*(const NarrowStrip*)source, StripBits) << 16);
}

inline void transpose(Strip* x) {
  Strip y[8];
  for (int i = 0; i < 8; i += 2) {
    y[i] = SHUFFLE(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    y[i + 1] = SHUFFLE(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    x[i] = SHUFFLE(y[from], y[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    x[i + 1] = SHUFFLE(y[from], y[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; i++) {
    y[i] = SHUFFLE(x[i], x[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    y[i + 4] = SHUFFLE(x[i], x[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
  for (int i = 0; i < 8; i++) x[i] = y[i];
}

// The smallest multiple of `unit` that splits `size` into at most `count` parts.
Index part_of(Index size, Index count, Index unit) { return ceil_div(ceil_div(size, count), unit) * unit; }

// The rows of a left operand, or the columns of a right one.
template <typename Element>
struct Vectors {
  const Element* data;
  Index count, depth, stride, step;  // `stride` is between vectors, and `step` within one

  Vectors part(Index first, Index most, Index k, Index deep) const {
    return {data + first * stride + k * step, std::min(most, count - first), std::min(deep, depth - k), stride, step};
  }
};

// The layout of a packed operand: for each product, [half, width] and a gap for the overhang of a narrow strip.
struct Packing {
  Index half, width;
  Index product() const { return half * width + kLine; }
  Index size() const { return kProducts * product(); }
};

// Copies Strips x Width vectors to [depth, Strips], with zeros past their depth. Lanes with no vector of their own
// have zeros or another's numbers.
template <int Strips, int Width, typename Element>
void gather(Vectors<Element> x, Index depth, Strip* __restrict strips) {
  Index done = 0;
  if (x.stride == 1 && x.count >= (Strips - 1) * Width + 8) {
    for (; done < x.depth; done++) {
#pragma GCC unroll 8
      for (int s = 0; s < Strips; s++) strips[done * Strips + s] = load_strip(x.data + done * x.step + s * Width);
    }
  } else if (x.step == 1) {
    done = x.depth / 8 * 8;
    for (int s = 0; s < Strips; s++)
      for (Index k = 0; k < done; k += 8) {
        Strip block[8] = {};
#pragma GCC unroll 8
        for (int i = 0; i < Width; i++) {
          const Element* source = x.data + std::min<Index>(s * Width + i, x.count - 1) * x.stride + k;
          __builtin_prefetch(source + Width * x.stride);
          block[i] = load_strip(source);
        }
        transpose(block);
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) strips[(k + i) * Strips + s] = block[i];
      }
  }
  std::memset(strips + done * Strips, 0, (depth - done) * Strips * sizeof(Strip));
  const Index count = std::min<Index>(x.count, Strips * Width);
  for (Index k = done; k < x.depth; k++)
    for (Index i = 0; i < count; i++)
      strips[k * Strips + i / Width][i % Width] = to_float(x.data[i * x.stride + k * x.step]);
}

// For each gathered vector, the power of two next below its largest magnitude, or 0.
template <int Strips>
void find_scales(const Strip* strips, Index depth, Strip* scales) {
  StripBits exponents[Strips] = {};
  for (Index k = 0; k < depth; k++)
#pragma GCC unroll 8
    for (int s = 0; s < Strips; s++) {
      const StripBits next = (StripBits)strips[k * Strips + s] & 0x7f800000;
      exponents[s] = next > exponents[s] ? next : exponents[s];
    }
  for (int s = 0; s < Strips; s++)  // 2^126 is the last with a normal inverse
    scales[s] = (Strip)(exponents[s] > 0x7e800000 ? 0x7e800000 : exponents[s]);
}

inline Strip inverse(Strip scale) { return (Strip)(0x7f000000 - (StripBits)scale); }

// Packs Strassen's seven sums for the first of the gathered strips and the one that is `Partner` after it.
template <bool IsLeft, int Strips, int Partner>
void pack(const Strip* strips, const Strip* scales, Packing layout, float* __restrict packed) {
  const Index half = layout.half;
  const Strip first = inverse(scales[0]), second = inverse(scales[Partner]);
  for (Index k = 0; k < half; k++, strips += Strips) {
    const Strip a = strips[0] * first, b = strips[half * Strips] * first;
    const Strip c = strips[Partner] * second, d = strips[half * Strips + Partner] * second;
    const Strip left[] = {a + d, c + d, a, d, a + b, c - a, b - d};
    const Strip right[] = {a + d, a, c - d, b - a, d, a + c, b + d};
#pragma GCC unroll 8
    for (int p = 0; p < kProducts; p++)
      *(Strip*)(packed + p * layout.product() + k * layout.width) = IsLeft ? left[p] : right[p];
  }
}

// Walks over some vectors' memory, to fetch a little of it at a time.
class Prefetcher {
 public:
  template <typename Element>
  explicit Prefetcher(Vectors<Element> x)
      : run_((const char*)x.data),
        runs_(x.count <= 0 ? 0 : x.step == 1 ? x.count : x.depth),
        bytes_((x.step == 1 ? x.depth : x.count) * sizeof(Element)),
        stride_((x.step == 1 ? x.stride : x.step) * sizeof(Element)) {}

  Index lines() const { return runs_ * ceil_div(bytes_, 64); }

  void fetch(Index lines) {
    for (; lines > 0 && runs_ > 0; lines--) {
      __builtin_prefetch(run_ + done_, 0, 2);
      if ((done_ += 64) >= bytes_) done_ = 0, run_ += stride_, runs_--;
    }
  }

 private:
  const char* run_;
  Index runs_, bytes_, stride_, done_ = 0;
};

// out[kBlock, kPanel] = left[depth, kBlock].T @ right[depth, kPanel]. Inlined, it would be short of registers.
__attribute__((noinline)) void packed_microkernel(const float* left, const float* right, Index depth, Lanes* out) {
  Lanes low[kBlock] = {}, high[kBlock] = {};
  for (const float* end = right + depth * kPanel; right < end; left += kUnroll * kBlock, right += kUnroll * kPanel) {
#pragma GCC unroll 8
    for (int k = 0; k < kUnroll; k++) {
      const Lanes a = ((const Lanes*)right)[2 * k], b = ((const Lanes*)right)[2 * k + 1];
#pragma GCC unroll 8
      for (int i = 0; i < kBlock; i++) {
        low[i] += left[k * kBlock + i] * a;
        high[i] += left[k * kBlock + i] * b;
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; i++) out[2 * i] = low[i], out[2 * i + 1] = high[i];
}

// Turns the seven products into a [kRows, kColumns] tile, and returns whether all of it is finite.
bool combine(const Lanes (*products)[2 * kBlock], const float* row_scales, const Lanes* column_scales,
             Lanes* __restrict tile) {
  Lanes totals[2][2] = {};
#pragma GCC unroll 12
  for (int at = 0; at < 2 * kBlock; at++) {
    const auto m = [&](int number) { return products[number - 1][at]; };
    const Lanes quarters[2][2] = {{m(1) + m(4) - m(5) + m(7), m(3) + m(5)}, {m(2) + m(4), m(1) - m(2) + m(3) + m(6)}};
    for (int down = 0; down < 2; down++)
      for (int across = 0; across < 2; across++) {
        const int column = 2 * across + at % 2;
        totals[down][across] += tile[4 * (down * kBlock + at / 2) + column] =
            quarters[down][across] * column_scales[column] * row_scales[8 * down + at / 2];
      }
  }
  const Lanes total = (totals[0][0] + totals[0][1]) + (totals[1][0] + totals[1][1]);
  float sum = 0;
  for (int i = 0; i < kLanes; i++) sum += total[i];
  return std::isfinite(sum);
}

void write_tile(const float* tile, Index rows, Index columns, float* out, Index out_row, bool add) {
  for (Index i = 0; i < rows; i++, tile += kColumns, out += out_row) {
    Index j = 0;
    for (; j + kLanes <= columns; j += kLanes) {
      UnalignedLanes& target = *(UnalignedLanes*)(out + j);
      target = add ? target + *(const Lanes*)(tile + j) : *(const Lanes*)(tile + j);
    }
    for (; j < columns; j++) out[j] = add ? out[j] + tile[j] : tile[j];
  }
}

// The packed left operand: for each kRows rows, the scales of their two strips and then their seven sums.
struct PackedRows {
  float* data;
  Packing layout;

  static Index size(Index rows, Packing layout) { return ceil_div(rows, kRows) * (kLine + layout.size()); }
  float* scales(Index row) const { return data + size(row, layout); }
  float* sums(Index row) const { return scales(row) + kLine; }
};

// The parts of a matmul that one team of threads runs between two barriers.
template <typename Element>
void multiply_block(Vectors<float> left, Vectors<Element> right, float* packed_left, float* out, Index out_row,
                    bool add) {
  constexpr Index kLeftStrips = 4, kRightStrips = kColumns / 8, kStrips = std::max(kLeftStrips, kRightStrips);
  const Index half = part_of(left.depth, 2, kUnroll), threads = omp_get_num_threads();
  const PackedRows rows{packed_left, {half, kBlock}};
  const Packing layout{half, kPanel};
  static thread_local std::vector<float> buffer;
  float* columns = aligned(buffer, layout.size() + 2 * half * kStrips * 8);
  Strip* strips = (Strip*)(columns + layout.size());

#pragma omp for schedule(dynamic, 2)
  for (Index top = 0; top < left.count; top += kLeftStrips * kBlock) {
    gather<kLeftStrips, kBlock>(left.part(top, left.count, 0, left.depth), 2 * half, strips);
    Strip scales[kLeftStrips];
    find_scales<kLeftStrips>(strips, 2 * half, scales);
    for (Index s = 0, row = top; s < kLeftStrips && row < left.count; s += 2, row += kRows) {
      std::memcpy(rows.scales(row), scales + s, 2 * sizeof(Strip));
      pack<true, kLeftStrips, 1>(strips + s, scales + s, rows.layout, rows.sums(row));
    }
  }

  // Rows are split too only where there are few tiles of columns for each thread, since each task packs its columns.
  const Index across = ceil_div(right.count, kColumns);
  const Index height = part_of(left.count, ceil_div(3 * threads, across), kRows);
#pragma omp for collapse(2) schedule(dynamic)
  for (Index top = 0; top < left.count; top += height)
    for (Index side = 0; side < right.count; side += kColumns) {
      const Vectors<Element> own = right.part(side, kColumns, 0, right.depth);
      Lanes column_scales[4], products[kProducts][2 * kBlock], tile[4 * kRows];
      gather<kRightStrips, 8>(own, 2 * half, strips);
      Strip* scales = (Strip*)column_scales;
      find_scales<kRightStrips>(strips, 2 * half, scales);
      for (Index s = 0; s < kRightStrips / 2; s++)
        pack<false, kRightStrips, kRightStrips / 2>(strips + s, scales + s, layout, columns + 8 * s);

      // Weights come from memory. Threads that keep pace take the tasks in turn, so these columns are likely next.
      Prefetcher next(right.part(std::min(side + threads * kColumns, right.count), kColumns, 0, right.depth));
      const Index bottom = std::min(top + height, left.count);
      const Index lines = ceil_div(next.lines(), kProducts * ceil_div(bottom - top, kRows));
      for (Index row = top; row < bottom; row += kRows) {
        const Index tall = std::min(kRows, bottom - row);
        float* target = out + row * out_row + side;
        Prefetcher targets(Vectors<float>{target, tall, own.count, out_row, 1});
        for (Index p = 0; p < kProducts; p++) {
          next.fetch(lines);
          targets.fetch(ceil_div(kRows * kColumns, kProducts * kLine));
          packed_microkernel(rows.sums(row) + p * rows.layout.product(), columns + p * layout.product(), half,
                             products[p]);
        }
        // An infinity, such as a weight that bans an id, would make NaN of the numbers that it was summed with.
        if (!combine(products, rows.scales(row), column_scales, tile))
          for (Index j = 0; j < kColumns; j += kPanel)
            matmul_panel({left.data + row * left.stride, left.stride, left.step}, tall, (float*)strips + j, kColumns,
                         left.depth, (float*)tile + j, kColumns, false);
        write_tile((float*)tile, tall, own.count, target, out_row, add);
      }
    }
}

template <typename Element>
void multiply(Vectors<float> left, Vectors<Element> right, float* out, Index out_row, bool add) {
  const Index depth = part_of(left.depth, ceil_div(left.depth, kDepth), 2 * kUnroll);
  const Index height = part_of(left.count, ceil_div(left.count, kHeight), kRows);
  static thread_local std::vector<float> buffer;
  float* packed = aligned(buffer, PackedRows::size(height, {depth / 2, kBlock}));
#pragma omp parallel
  for (Index top = 0; top < left.count; top += height)
    for (Index k = 0; k < left.depth; k += depth)
      multiply_block(left.part(top, height, k, depth), right.part(0, right.count, k, depth), packed,
                     out + top * out_row, out_row, add || k);
}

}  // namespace

extern "C" {

int panel_width() { return kPanel; }

int is_amd_with_fma() {
#if defined(__AVX2__) && defined(__FMA__)
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

// Each element of `out` is summed by one thread in one order, however many threads there are.
void matmul(const float* left, const void* right, float* out, Index rows, Index columns, Index depth, Index left_row,
            Index left_column, Index right_row, Index right_column, Index out_row, Index add, Index is_bfloat16) {
  const Vectors<float> lefts{left, rows, depth, left_row, left_column};
  if (is_bfloat16)
    multiply<BFloat16>(lefts, {(const BFloat16*)right, columns, depth, right_column, right_row}, out, out_row, add);
  else
    multiply<float>(lefts, {(const float*)right, columns, depth, right_column, right_row}, out, out_row, add);
}

}  // extern "C"
