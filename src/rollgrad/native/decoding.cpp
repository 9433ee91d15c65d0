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
void packed_matmul(const float* x, const float* packed, float* out, Index rows, Index columns, Index depth) {
  constexpr Index kRowsInCache = 16 * kBlock;
#pragma omp parallel
  for (Index row = 0; row < rows; row += kRowsInCache) {
#pragma omp for schedule(static) nowait
    for (Index first = 0; first < columns; first += kPanel) {
      const float* panel = packed + first * depth;
      matmul_panel({x + row * depth, depth, 1}, std::min(kRowsInCache, rows - row), panel, kPanel, depth,
                   out + row * columns + first, columns, false, panel + kPanel * depth);
    }
  }
}

// `state` is [4, batch]: each sequence's cached length, prompt length, prompt slot and first visible position.
void decode_attention(const float* query, const float* key, const float* value, float* keys, float* values,
                      const float* prompt_keys, const float* prompt_values, const Index* state, float* out, Index batch,
                      Index kv_heads, Index repeats, Index head_dim, Index capacity, Index prompt_capacity,
                      float scale) {
#pragma omp parallel
  {
    std::vector<float> scores, sum_exp(repeats);
#pragma omp for schedule(dynamic, 4)
    for (Index task = 0; task < kv_heads * batch; task++) {
      // Neighbouring tasks share a prompt's head, which is then still in the cache.
      const Index head = task / batch, seq = task % batch, at = seq * kv_heads + head;
      const Index cached = state[seq], prompt = state[batch + seq], first = std::max<Index>(state[3 * batch + seq], 0);
      const Index slot = at * capacity * head_dim;
      const Index prefix = (state[2 * batch + seq] * kv_heads + head) * prompt_capacity * head_dim;
      std::copy_n(key + at * head_dim, head_dim, keys + slot + cached * head_dim);
      std::copy_n(value + at * head_dim, head_dim, values + slot + cached * head_dim);

      const Index count = prompt + cached + 1 - first, from_prompt = std::max<Index>(prompt - first, 0);
      const Index slot_start = slot + std::max<Index>(first - prompt, 0) * head_dim,
                  prefix_start = prefix + first * head_dim;
      scores.resize(repeats * count);
      for (Index j = 0; j < count; j++) {
        const float* k = j < from_prompt ? prompt_keys + prefix_start + j * head_dim
                                         : keys + slot_start + (j - from_prompt) * head_dim;
        const float* v = j < from_prompt ? prompt_values + prefix_start + j * head_dim
                                         : values + slot_start + (j - from_prompt) * head_dim;
        // The cache comes from memory, and the values are read next, in an order that the hardware cannot foresee.
        for (Index i = 0; i < head_dim; i += 16)
          __builtin_prefetch(v + i, 0, 2), __builtin_prefetch(k + 8 * head_dim + i);
        for (Index r = 0; r < repeats; r++)
          scores[r * count + j] = scale * dot(query + (at * repeats + r) * head_dim, k, head_dim);
      }
      for (Index r = 0; r < repeats; r++)
        sum_exp[r] = exp_and_sum(&scores[r * count], count, max_of(&scores[r * count], count));

      float* result = out + at * repeats * head_dim;
      for (Index column = 0; column < head_dim; column += kPanel) {
        matmul_panel({scores.data() + from_prompt, count, 1}, repeats, values + slot_start + column, head_dim,
                     count - from_prompt, result + column, head_dim, false);
        if (from_prompt)
          matmul_panel({scores.data(), count, 1}, repeats, prompt_values + prefix_start + column, head_dim, from_prompt,
                       result + column, head_dim, true);
      }
      for (Index r = 0; r < repeats; r++)
        for (Index i = 0; i < head_dim; i++) result[r * head_dim + i] /= sum_exp[r];
    }
  }
}

}  // extern "C"
