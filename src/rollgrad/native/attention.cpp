// The kernels of attention.py, which says what they compute. A block of one head's queries is scored against all the
// keys that it sees, so memory grows with a sequence's length and not with its square.

#include "arithmetic.h"

namespace {

constexpr Index kQueries = 6 * kBlock;

inline Index whole_panels(Index count) { return (count + kPanel - 1) / kPanel * kPanel; }

struct Segment {
  Index start, length, seen_start, seen_length;
};

struct Shape {
  Index rows, heads, width, key_heads;
  Index query_row() const { return heads * width; }
  Index key_row() const { return key_heads * width; }
};

// Keys or values as [kv heads, panels, width, kPanel]. Each segment starts a new panel.
struct Transposed {
  std::vector<float> data;
  std::vector<Index> places;  // for each row that starts a segment
  Index length = 0, width;

  Transposed(const float* source, const Segment* segments, Index count, Shape shape)
      : places(shape.rows), width(shape.width) {
    for (Index s = 0; s < count; s++) {
      places[segments[s].start] = length;
      length += whole_panels(segments[s].length);
    }
    data.resize(shape.key_heads * length * width);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Index s = 0; s < count; s++)
      for (Index head = 0; head < shape.key_heads; head++) {
        float* target = data.data() + (head * length + places[segments[s].start]) * width;
        for (Index j = 0; j < segments[s].length; j++)
          for (Index k = 0; k < width; k++)
            target[(j - j % kPanel) * width + k * kPanel + j % kPanel] =
                source[(segments[s].start + j) * shape.key_row() + head * width + k];
      }
  }

  const float* at(Index head, Index start) const { return data.data() + (head * length + places[start]) * width; }
};

// Some queries of one head. Their scores are [queries, columns]: the seen segment's, padded, and then their own's.
struct Block {
  Segment segment;
  Index head, key_head, first, queries;

  Index own_column() const { return whole_panels(segment.seen_length); }
  Index own_keys() const { return first + queries; }
  Index columns() const { return own_column() + whole_panels(own_keys()); }
  Index offset(Shape shape) const { return (segment.start + first) * shape.query_row() + head * shape.width; }

  // Calls visit(first row, how many keys, first column) for its own keys and then for those of the seen segment.
  template <class Visit>
  void each_part(Visit visit) const {
    visit(segment.start, own_keys(), own_column());
    if (segment.seen_length) visit(segment.seen_start, segment.seen_length, 0);
  }

  // scores = left @ keys.T
  void score(const float* left, const Transposed& keys, float* scores, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index j = 0; j < count; j += kPanel)
        multiply_panel({left + offset(shape), shape.query_row(), 1}, queries,
                       keys.at(key_head, start) + j * shape.width, kPanel, shape.width, scores + column + j, columns(),
                       false);
    });
  }

  // out = weights @ values
  void mix(const float* weights, const float* values, float* out, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index k = 0; k < shape.width; k += kPanel)
        multiply_panel({weights + column, columns(), 1}, queries,
                       values + start * shape.key_row() + key_head * shape.width + k, shape.key_row(), count,
                       out + offset(shape) + k, shape.query_row(), start != segment.start);
    });
  }

  // totals += weights.T @ right
  void spread(const float* weights, const float* right, float* totals, Shape shape) const {
    each_part([&](Index start, Index count, Index column) {
      for (Index k = 0; k < shape.width; k += kPanel)
        multiply_panel({weights + column, 1, columns()}, count, right + offset(shape) + k, shape.query_row(), queries,
                       totals + start * shape.key_row() + key_head * shape.width + k, shape.key_row(), true);
    });
  }

  // Scales one query's scores, and gives those that it may not see no weight.
  void mask(float* row, Index query, float scale) const {
    const Index count = columns();
#pragma omp simd
    for (Index j = 0; j < count; j++) row[j] *= scale;
    std::fill(row + segment.seen_length, row + own_column(), -INFINITY);
    std::fill(row + own_column() + first + query + 1, row + columns(), -INFINITY);
  }
};

std::vector<Block> blocks_of(const Segment* segments, Index count, Shape shape) {
  std::vector<Block> blocks;
  // Heads innermost: neighbours cost the same, so threads that take them in turn get equal shares.
  for (const Segment* s = segments; s < segments + count; s++)
    for (Index left = (s->length + kQueries - 1) / kQueries, first = 0; left > 0; left--) {
      for (Index head = 0; head < shape.heads; head++)
        blocks.push_back({*s, head, head / (shape.heads / shape.key_heads), first, (s->length - first) / left});
      first += blocks.back().queries;
    }
  return blocks;
}

}  // namespace

extern "C" {

void attention(const float* query, const float* key, const float* value, const Segment* segments, float* out,
               float* log_mass, Index count, Index rows, Index heads, Index width, Index key_heads, float scale) {
  const Shape shape{rows, heads, width, key_heads};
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
      block.score(query, keys, scores.data(), shape);
      for (Index i = 0; i < block.queries; i++) {
        float* row = scores.data() + i * columns;
        block.mask(row, i, scale);
        const float peak = largest(row, columns), mass = exponentiate(row, columns, peak), share = 1 / mass;
#pragma omp simd
        for (Index j = 0; j < columns; j++) row[j] *= share;
        log_mass[(block.segment.start + block.first + i) * heads + block.head] = peak + std::log(mass);
      }
      block.mix(scores.data(), value, out, shape);
    }
  }
}

// `d_key` and `d_value` are [parts, rows, kv heads, width] of zeros, to be summed by the caller.
void attention_backward(const float* query, const float* key, const float* value, const Segment* segments,
                        const float* out, const float* log_mass, const float* upstream, float* d_query, float* d_key,
                        float* d_value, Index parts, Index count, Index rows, Index heads, Index width,
                        Index key_heads, float scale) {
  const Shape shape{rows, heads, width, key_heads};
  const Transposed keys(key, segments, count, shape), values(value, segments, count, shape);
  const std::vector<Block> blocks = blocks_of(segments, count, shape);
#pragma omp parallel for schedule(static)
  for (Index part = 0; part < parts; part++) {
    std::vector<float> weights, slopes;
    for (size_t b = part; b < blocks.size(); b += parts) {
      const Block block = blocks[b];
      const Index columns = block.columns();
      weights.resize(std::max<size_t>(weights.size(), block.queries * columns));
      slopes.resize(weights.size());
      block.score(query, keys, weights.data(), shape);
      block.score(upstream, values, slopes.data(), shape);
      for (Index i = 0; i < block.queries; i++) {
        float *weight = weights.data() + i * columns, *slope = slopes.data() + i * columns;
        const Index at = block.offset(shape) + i * shape.query_row();
        block.mask(weight, i, scale);
        exponentiate(weight, columns, log_mass[at / width]);
        const float mean = dot(upstream + at, out + at, width);
#pragma omp simd
        for (Index j = 0; j < columns; j++) slope[j] = weight[j] * (slope[j] - mean) * scale;
      }
      block.mix(slopes.data(), key, d_query, shape);
      block.spread(slopes.data(), query, d_key + part * rows * shape.key_row(), shape);
      block.spread(weights.data(), upstream, d_value + part * rows * shape.key_row(), shape);
    }
  }
}

}  // extern "C"
