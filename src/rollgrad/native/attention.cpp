// The kernels of attention.py, which says what they compute. A block of one head's queries is scored against all the
// keys that it sees, so memory grows with a sequence's length and not with its square.

#include "arithmetic.h"

namespace {

constexpr Index kQueries = 6 * kBlock;

inline Index pad_to_panels(Index count) { return (count + kPanel - 1) / kPanel * kPanel; }

struct Segment {
  Index start, length, prefix_start, prefix_length;
};

struct Shape {
  Index tokens, heads, head_dim, kv_heads;
  Index q_stride() const { return heads * head_dim; }
  Index kv_stride() const { return kv_heads * head_dim; }
};

// Keys or values as [kv heads, panels, head_dim, kPanel]. Each segment starts a new panel.
struct Transposed {
  std::vector<float> data;
  std::vector<Index> offsets;  // for each token that starts a segment
  Index length = 0, head_dim;

  Transposed(const float* source, const Segment* segments, Index count, Shape shape)
      : offsets(shape.tokens), head_dim(shape.head_dim) {
    for (Index s = 0; s < count; s++) {
      offsets[segments[s].start] = length;
      length += pad_to_panels(segments[s].length);
    }
    data.resize(shape.kv_heads * length * head_dim);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Index s = 0; s < count; s++)
      for (Index head = 0; head < shape.kv_heads; head++) {
        float* target = data.data() + (head * length + offsets[segments[s].start]) * head_dim;
        for (Index j = 0; j < segments[s].length; j++)
          for (Index k = 0; k < head_dim; k++)
            target[(j - j % kPanel) * head_dim + k * kPanel + j % kPanel] =
                source[(segments[s].start + j) * shape.kv_stride() + head * head_dim + k];
      }
  }

  const float* at(Index head, Index start) const { return data.data() + (head * length + offsets[start]) * head_dim; }
};

// Some queries of one head. Their scores are [queries, columns]: the prefix's keys, padded, then the segment's.
struct Block {
  Segment segment;
  Index head, kv_head, first, queries;

  Index causal_column() const { return pad_to_panels(segment.prefix_length); }
  Index causal_keys() const { return first + queries; }
  Index columns() const { return causal_column() + pad_to_panels(causal_keys()); }
  Index offset(Shape shape) const { return (segment.start + first) * shape.q_stride() + head * shape.head_dim; }

  // Calls visit(first token, key count, first column) for the segment's causal keys, and then for the prefix's.
  template <class Visit>
  void each_part(Visit visit) const {
    visit(segment.start, causal_keys(), causal_column());
    if (segment.prefix_length) visit(segment.prefix_start, segment.prefix_length, 0);
  }

  // scores = left @ keys.T
  void matmul_t(const float* left, const Transposed& keys, float* scores, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index j = 0; j < count; j += kPanel)
        matmul_panel({left + offset(shape), shape.q_stride(), 1}, queries, keys.at(kv_head, start) + j * shape.head_dim,
                     kPanel, shape.head_dim, scores + column + j, columns(), false);
    });
  }

  // out = weights @ values
  void matmul(const float* weights, const float* values, float* out, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index k = 0; k < shape.head_dim; k += kPanel)
        matmul_panel({weights + column, columns(), 1}, queries,
                     values + start * shape.kv_stride() + kv_head * shape.head_dim + k, shape.kv_stride(), count,
                     out + offset(shape) + k, shape.q_stride(), start != segment.start);
    });
  }

  // totals += weights.T @ right
  void add_matmul_t(const float* weights, const float* right, float* totals, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index k = 0; k < shape.head_dim; k += kPanel)
        matmul_panel({weights + column, 1, columns()}, count, right + offset(shape) + k, shape.q_stride(), queries,
                     totals + start * shape.kv_stride() + kv_head * shape.head_dim + k, shape.kv_stride(), true);
    });
  }

  // Scales one query's scores, and gives those that it may not see no weight.
  void mask(float* row, Index query, float scale) const {
    const Index count = columns();
#pragma omp simd
    for (Index j = 0; j < count; j++) row[j] *= scale;
    std::fill(row + segment.prefix_length, row + causal_column(), -INFINITY);
    std::fill(row + causal_column() + first + query + 1, row + columns(), -INFINITY);
  }
};

std::vector<Block> blocks_of(const Segment* segments, Index count, Shape shape) {
  std::vector<Block> blocks;
  // Heads innermost: neighbours cost the same, so threads that take them in turn get equal work.
  for (const Segment* s = segments; s < segments + count; s++)
    for (Index left = (s->length + kQueries - 1) / kQueries, first = 0; left > 0; left--) {
      for (Index head = 0; head < shape.heads; head++)
        blocks.push_back({*s, head, head / (shape.heads / shape.kv_heads), first, (s->length - first) / left});
      first += blocks.back().queries;
    }
  return blocks;
}

}  // namespace

extern "C" {

void attention(const float* query, const float* key, const float* value, const Segment* segments, float* out,
               float* lse, Index count, Index tokens, Index heads, Index head_dim, Index kv_heads, float scale) {
  const Shape shape{tokens, heads, head_dim, kv_heads};
  const Transposed keys(key, segments, count, shape);
  const std::vector<Block> blocks = blocks_of(segments, count, shape);
#pragma omp parallel
  {
    std::vector<float> scores;
#pragma omp for schedule(dynamic, 2)
    for (size_t b = 0; b < blocks.size(); b++) {
      const Block block = blocks[b];
      const Index columns = block.columns();
      scores.resize(std::max<size_t>(scores.size(), block.queries * columns));
      block.matmul_t(query, keys, scores.data(), shape);
      for (Index i = 0; i < block.queries; i++) {
        float* row = scores.data() + i * columns;
        block.mask(row, i, scale);
        const float row_max = max_of(row, columns), sum_exp = exp_and_sum(row, columns, row_max), norm = 1 / sum_exp;
#pragma omp simd
        for (Index j = 0; j < columns; j++) row[j] *= norm;
        lse[(block.segment.start + block.first + i) * heads + block.head] = row_max + std::log(sum_exp);
      }
      block.matmul(scores.data(), value, out, shape);
    }
  }
}

// `d_key` and `d_value` are [parts, tokens, kv heads, head_dim] of zeros, to be summed by the caller.
void attention_backward(const float* query, const float* key, const float* value, const Segment* segments,
                        const float* out, const float* lse, const float* d_out, float* d_query, float* d_key,
                        float* d_value, Index parts, Index count, Index tokens, Index heads, Index head_dim,
                        Index kv_heads, float scale) {
  const Shape shape{tokens, heads, head_dim, kv_heads};
  const Transposed keys(key, segments, count, shape), values(value, segments, count, shape);
  const std::vector<Block> blocks = blocks_of(segments, count, shape);
#pragma omp parallel for schedule(static)
  for (Index part = 0; part < parts; part++) {
    std::vector<float> weights, d_scores;
    for (size_t b = part; b < blocks.size(); b += parts) {
      const Block block = blocks[b];
      const Index columns = block.columns();
      weights.resize(std::max<size_t>(weights.size(), block.queries * columns));
      d_scores.resize(weights.size());
      block.matmul_t(query, keys, weights.data(), shape);
      block.matmul_t(d_out, values, d_scores.data(), shape);
      for (Index i = 0; i < block.queries; i++) {
        float *weight = weights.data() + i * columns, *d_score = d_scores.data() + i * columns;
        const Index at = block.offset(shape) + i * shape.q_stride();
        block.mask(weight, i, scale);
        exp_and_sum(weight, columns, lse[at / head_dim]);
        const float delta = dot(d_out + at, out + at, head_dim);
#pragma omp simd
        for (Index j = 0; j < columns; j++) d_score[j] = weight[j] * (d_score[j] - delta) * scale;
      }
      block.matmul(d_scores.data(), key, d_query, shape);
      block.add_matmul_t(d_scores.data(), query, d_key + part * tokens * shape.kv_stride(), shape);
      block.add_matmul_t(weights.data(), d_out, d_value + part * tokens * shape.kv_stride(), shape);
    }
  }
}

}  // extern "C"
