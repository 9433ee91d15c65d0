// The kernels of matmul.py, which says what they compute and checks the shapes.

#include <omp.h>

#include "arithmetic.h"

namespace {

// A block of the right operand takes under half of a 1 MB cache. Its packing is spread over up to kHeight rows.
constexpr Index kDepth = 576, kWidth = 6 * kPanel, kHeight = 176 * kBlock;

// The smallest multiple of `unit` that splits `size` into at most `count` parts.
Index part_of(Index size, Index count, Index unit) { return ceil_div(ceil_div(size, count), unit) * unit; }

// [depth, columns] with these strides to [panels, depth, kPanel], with zeros past the last column.
template <typename Element>
void pack_right(const Element* right, Index row, Index column, Index depth, Index columns, float* __restrict packed) {
  for (Index first = 0; first < columns; first += kPanel) {
    float* panel = packed + first * depth;
    const Element* source = right + first * column;
    if (columns - first < kPanel) {
      for (Index k = 0; k < depth; k++)
        for (Index j = 0; j < kPanel; j++)
          panel[k * kPanel + j] = first + j < columns ? to_float(source[k * row + j * column]) : 0;
    } else if (column == 1) {
      for (Index k = 0; k < depth; k++)
        for (Index j = 0; j < kPanel; j++) panel[k * kPanel + j] = to_float(source[k * row + j]);
    } else {
      for (Index j = 0; j < kPanel; j += 8)
        for (Index k = 0; k < depth; k++)
#pragma GCC unroll 8
          for (Index i = j; i < j + 8; i++) panel[k * kPanel + i] = to_float(source[k * row + i * column]);
    }
  }
}

// A transposed operand would cost a cache line for every few elements, so it is copied to [blocks, depth, kBlock].
void pack_left(Matrix left, Index rows, Index depth, float* packed) {
  constexpr Index kLines = 16;  // read at a time, so that each block's writes fill whole cache lines
  for (Index start = 0; start < depth; start += kLines)
    for (Index row = 0; row < rows; row += kBlock)
      for (Index k = start; k < std::min(start + kLines, depth); k++) {
        const float* source = left.data + row * left.row + k * left.column;
        float* target = packed + row * depth + k * kBlock;
        if (left.row == 1 && row + kBlock <= rows)
          std::memcpy(target, source, 4 * kBlock);
        else
          for (Index i = 0; i < std::min(kBlock, rows - row); i++) target[i] = source[i * left.row];
      }
}

void matmul_rows(Matrix left, Index rows, const float* packed, Index depth, Index columns, float* out, Index out_row,
                 bool add) {
  for (Index first = 0; first < columns; first += kPanel) {
    const float* panel = packed + first * depth;
    if (columns - first >= kPanel) {
      for (Index i = 0; i < rows; i++)
        for (Index j = 0; j < kPanel; j += 16) __builtin_prefetch(out + i * out_row + first + j, 1);
      matmul_panel(left, rows, panel, kPanel, depth, out + first, out_row, add);
      continue;
    }
    float edge[kBlock * kPanel];
    matmul_panel(left, rows, panel, kPanel, depth, edge, kPanel, false);
    for (Index i = 0; i < rows; i++)
      for (Index j = first; j < columns; j++)
        out[i * out_row + j] = edge[i * kPanel + j - first] + (add ? out[i * out_row + j] : 0);
  }
}

}  // namespace

extern "C" {

int panel_width() { return kPanel; }

int is_amd_with_avx512() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

// Each element of `out` is summed by one thread in one order, however many threads there are.
void matmul(const float* left, const void* right, float* out, Index rows, Index columns, Index depth, Index left_row,
            Index left_column, Index right_row, Index right_column, Index out_row, Index add, Index is_bfloat16) {
  const Index threads = omp_get_max_threads(), step = part_of(depth, ceil_div(depth, kDepth), 1);
  // Tasks as large and as square as the threads allow, since each packs its operands.
  Index down = ceil_div(rows, kHeight), across = 1;
  while (down * across % threads && down * across < 4 * threads) (rows / down > columns / across ? down : across)++;
  const Index height = part_of(rows, down, kBlock), width = part_of(columns, across, kPanel);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (Index top = 0; top < rows; top += height)
    for (Index side = 0; side < columns; side += width) {
      static thread_local std::vector<float> buffers[2];
      float *lefts = aligned(buffers[0], kHeight * kDepth), *rights = aligned(buffers[1], kDepth * kWidth);
      const Index tall = std::min(height, rows - top), end = std::min(side + width, columns);
      for (Index k = 0; k < depth; k += step) {
        const Index deep = std::min(step, depth - k);
        const Matrix source{left + top * left_row + k * left_column, left_row, left_column};
        if (left_column != 1) pack_left(source, tall, deep, lefts);
        for (Index first = side; first < end; first += kWidth) {
          const Index wide = std::min(kWidth, end - first);
          const Index start = k * right_row + first * right_column;
          if (is_bfloat16)
            pack_right((const BFloat16*)right + start, right_row, right_column, deep, wide, rights);
          else
            pack_right((const float*)right + start, right_row, right_column, deep, wide, rights);
          for (Index row = 0; row < tall; row += kBlock) {
            const Matrix block = left_column == 1 ? Matrix{source.data + row * left_row, left_row, 1}
                                                  : Matrix{lefts + row * deep, 1, kBlock};
            matmul_rows(block, std::min(kBlock, tall - row), rights, deep, wide, out + (top + row) * out_row + first,
                        out_row, add || k);
          }
        }
      }
    }
}

}  // extern "C"
