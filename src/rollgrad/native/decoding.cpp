// The kernels of decoding.py, which says what each computes and checks the shapes.

#include "arithmetic.h"

extern "C" {

int panel_width() { return kPanel; }

// [columns, depth] to [panels, depth, kPanel], with zeros past the last column.
void pack_weight(const float* weight, float* packed, Index columns, Index depth) {
#pragma omp parallel for schedule(static)
  for (Index first = 0; first < columns; first += kPanel)
    for (Index k = 0; k < depth; k++)
      for (Index j = 0; j < kPanel; j++)
        packed[first * depth + k * kPanel + j] = first + j < columns ? weight[(first + j) * depth + k] : 0;
}

// `columns` is a multiple of kPanel. Each panel comes from memory once, while the one before it is multiplied.
void packed_product(const float* x, const float* packed, float* out, Index rows, Index columns, Index depth) {
  constexpr Index kRowsInCache = 16 * kBlock;
#pragma omp parallel
  for (Index row = 0; row < rows; row += kRowsInCache) {
#pragma omp for schedule(static) nowait
    for (Index first = 0; first < columns; first += kPanel) {
      const float* panel = packed + first * depth;
      multiply_panel({x + row * depth, depth, 1}, std::min(kRowsInCache, rows - row), panel, kPanel, depth,
                     out + row * columns + first, columns, false, panel + kPanel * depth);
    }
  }
}

// Stores each row's new key and value, then attends to its prompt and its own past. `state` is [4, rows]: each row's
// age, prompt length, prompt slot and first visible position.
void decode_attention(const float* query, const float* key, const float* value, float* keys, float* values,
                      const float* prompt_keys, const float* prompt_values, const Index* state, float* out, Index rows,
                      Index key_heads, Index repeats, Index width, Index capacity, Index prompt_capacity, float scale) {
#pragma omp parallel
  {
    std::vector<float> scores, masses(repeats);
#pragma omp for schedule(dynamic, 4)
    for (Index task = 0; task < key_heads * rows; task++) {
      // Neighbouring tasks share a prompt's head, which is then still in the cache.
      const Index head = task / rows, row = task % rows, at = row * key_heads + head;
      const Index age = state[row], prompt = state[rows + row], first = std::max<Index>(state[3 * rows + row], 0);
      const Index own = at * capacity * width;
      const Index shared = (state[2 * rows + row] * key_heads + head) * prompt_capacity * width;
      std::copy_n(key + at * width, width, keys + own + age * width);
      std::copy_n(value + at * width, width, values + own + age * width);

      const Index count = prompt + age + 1 - first, from_prompt = std::max<Index>(prompt - first, 0);
      const Index own_start = own + std::max<Index>(first - prompt, 0) * width, shared_start = shared + first * width;
      scores.resize(repeats * count);
      for (Index j = 0; j < count; j++) {
        const float* k = j < from_prompt ? prompt_keys + shared_start + j * width
                                         : keys + own_start + (j - from_prompt) * width;
        const float* v = j < from_prompt ? prompt_values + shared_start + j * width
                                         : values + own_start + (j - from_prompt) * width;
        // The cache comes from memory, and the values are read next, in an order that the hardware cannot foresee.
        for (Index i = 0; i < width; i += 16) __builtin_prefetch(v + i, 0, 2), __builtin_prefetch(k + 8 * width + i);
        for (Index r = 0; r < repeats; r++)
          scores[r * count + j] = scale * dot(query + (at * repeats + r) * width, k, width);
      }
      for (Index r = 0; r < repeats; r++)
        masses[r] = exponentiate(&scores[r * count], count, largest(&scores[r * count], count));

      float* result = out + at * repeats * width;
      for (Index column = 0; column < width; column += kPanel) {
        multiply_panel({scores.data() + from_prompt, count, 1}, repeats, values + own_start + column, width,
                       count - from_prompt, result + column, width, false);
        if (from_prompt)
          multiply_panel({scores.data(), count, 1}, repeats, prompt_values + shared_start + column, width, from_prompt,
                         result + column, width, true);
      }
      for (Index r = 0; r < repeats; r++)
        for (Index i = 0; i < width; i++) result[r * width + i] /= masses[r];
    }
  }
}

}  // extern "C"
