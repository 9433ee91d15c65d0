// The kernel of paged_attention.py, which says what it computes and checks the shapes. Each query sums over its keys in
// one order, so its result is the same in a prefill and in a decode step, whatever else is in the batch.

#include "arithmetic.h"

namespace {

constexpr Index kPage = 16, kVectors = kPage / kLanes;
constexpr Index kRowsPerTask = 4 * kBlock;  // queries that share one pass over the pages

inline Lanes load(const float* source) { return *(const UnalignedLanes*)source; }

inline Lanes load(const BFloat16* source) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  return (Lanes)(__builtin_convertvector(*(const Halves*)source, Words) << 16);
}

inline void store(float value, float* target) { *target = value; }

// The value came from bfloat16, so nothing is rounded away.
inline void store(float value, BFloat16* target) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  *target = bits >> 16;
}

// out[Rows, kPage] += left[Rows, depth] @ right[depth, kPage], one term after another.
template <typename Element, int Rows>
void accumulate(const float* left, Index left_row, const Element* right, Index right_row, Index depth, float* out,
                Index out_row, Index ahead) {
  Lanes sums[Rows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++) sums[i][v] = load(out + i * out_row + v * kLanes);
  for (Index k = 0; k < depth; k++) {
    __builtin_prefetch(right + k * right_row + ahead, 0, 2);  // the hardware cannot foresee the next page
#pragma GCC unroll 8
    for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) sums[i][v] += left[i * left_row + k] * load(right + k * right_row + v * kLanes);
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; i++)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; v++) *(UnalignedLanes*)(out + i * out_row + v * kLanes) = sums[i][v];
}

// The same for any number of rows and columns.
template <typename Element>
void add_product(const float* left, Index left_row, Index rows, const Element* right, Index columns, Index depth,
                 float* out, Index out_row, Index ahead) {
  static constexpr decltype(&accumulate<Element, 1>) kernels[] = {accumulate<Element, 1>, accumulate<Element, 2>,
                                                                  accumulate<Element, 3>, accumulate<Element, 4>,
                                                                  accumulate<Element, 5>, accumulate<Element, 6>};
  const Index whole = columns / kPage * kPage;
  for (Index row = 0; row < rows; row += kBlock)
    for (Index column = 0; column < whole; column += kPage)
      kernels[std::min(kBlock, rows - row) - 1](left + row * left_row, left_row, right + column, columns, depth,
                                                out + row * out_row + column, out_row, ahead);
  for (Index row = 0; whole < columns && row < rows; row++)
    for (Index k = 0; k < depth; k++)
      for (Index column = whole; column < columns; column++)
        out[row * out_row + column] += left[row * left_row + k] * to_float(right[k * columns + column]);
}

struct Problem {
  const float *query, *key, *value, *sinks;
  const int32_t *block_table, *starts;
  const Index* positions;
  float* out;
  Index sequences, width, kv_heads, repeats, key_dim, value_dim, page_stride, window, is_chunked;
  float scale, softcap;

  Index first_visible(Index position) const {
    return !window ? 0 : is_chunked ? position - position % window : std::max<Index>(position - window + 1, 0);
  }

  // Where one head's part of a sequence's page begins.
  Index at(Index sequence, Index page, Index head, Index dim) const {
    return block_table[sequence * width + page] * page_stride + head * kPage * dim;
  }

  // Turns one query's scores into weights, and returns their sum. `seen` are those that it may see, of all `columns`.
  float softmax(float* row, Index columns, Index first, Index count, Index head) const {
    float* seen = row + first;
    std::fill(row, seen, 0.0f);
    std::fill(seen + count, row + columns, 0.0f);
    if (softcap)
      for (Index j = 0; j < count; j++) seen[j] = softcap * std::tanh(seen[j] / softcap);
    const float sink = sinks ? sinks[head] : -INFINITY, row_max = std::max(max_of(seen, count), sink);
    return exp_and_sum(seen, count, row_max) + fast_exp(sink - row_max);
  }
};

// Some tokens of one sequence, with the query heads that share one key head.
struct Task {
  Index sequence, head, token, tokens;
};

template <typename Element>
void attend(const Problem& p, const Task task, const Element* keys, const Element* values) {
  const Index rows = task.tokens * p.repeats, position = p.positions[task.token], end = position + task.tokens;
  const Index first_page = p.first_visible(position) / kPage, pages = ceil_div(end, kPage) - first_page;
  const Index columns = pages * kPage, origin = first_page * kPage;
  static thread_local std::vector<float> buffer;
  float* const scores = aligned(buffer, rows * (columns + p.value_dim + p.key_dim + 1));
  float *const sums = scores + rows * columns, *const queries = sums + rows * p.value_dim;
  float* const totals = queries + rows * p.key_dim;
  std::fill(scores, queries, 0.0f);

  const auto index = [&](Index row) {
    return ((task.token + row / p.repeats) * p.kv_heads + task.head) * p.repeats + row % p.repeats;
  };
  const auto at = [&](Index page, Index dim) { return p.at(task.sequence, first_page + page, task.head, dim); };
  for (Index row = 0; row < rows; row++) {
    const float* query = p.query + index(row) * p.key_dim;
    for (Index k = 0; k < p.key_dim; k++) queries[row * p.key_dim + k] = query[k] * p.scale;
  }
  for (Index page = 0; page < pages; page++) {
    const Element* here = keys + at(page, p.key_dim);
    const Element* next = page + 1 < pages ? keys + at(page + 1, p.key_dim) : values + at(0, p.value_dim);
    add_product(queries, p.key_dim, rows, here, kPage, p.key_dim, scores + page * kPage, columns, next - here);
  }
  for (Index row = 0; row < rows; row++) {
    const Index own = position + row / p.repeats, first = p.first_visible(own);
    totals[row] = p.softmax(scores + row * columns, columns, first - origin, own + 1 - first,
                            task.head * p.repeats + row % p.repeats);
  }
  for (Index page = 0; page < pages; page++) {
    const Index here = at(page, p.value_dim), next = at(std::min(page + 1, pages - 1), p.value_dim);
    add_product(scores + page * kPage, columns, rows, values + here, p.value_dim,
                std::min(kPage, end - origin - page * kPage), sums, p.value_dim, next - here);
  }
  for (Index row = 0; row < rows; row++) {
    float* out = p.out + index(row) * p.value_dim;
    for (Index k = 0; k < p.value_dim; k++) out[k] = sums[row * p.value_dim + k] / totals[row];
  }
}

template <typename Element>
void append(const Problem& p, const Task task, Element* keys, Element* values) {
  for (Index token = task.token; token < task.token + task.tokens; token++) {
    const Index page = p.positions[token] / kPage, slot = p.positions[token] % kPage;
    const Index source = token * p.kv_heads + task.head;
    Element* key = keys + p.at(task.sequence, page, task.head, p.key_dim) + slot;
    Element* value = values + p.at(task.sequence, page, task.head, p.value_dim) + slot * p.value_dim;
    for (Index k = 0; k < p.key_dim; k++) store(p.key[source * p.key_dim + k], key + k * kPage);
    for (Index k = 0; k < p.value_dim; k++) store(p.value[source * p.value_dim + k], value + k);
  }
}

template <typename Element>
void run(const Problem& p, Element* keys, Element* values) {
  std::vector<Task> tasks;
  Index work = 0;
  const Index step = std::max<Index>(kRowsPerTask / p.repeats, 1);
  // Neighbours share a head and often a prompt, whose pages are then still in the processor's cache.
  for (Index head = 0; head < p.kv_heads; head++)
    for (Index s = 0; s < p.sequences; s++)
      for (Index token = p.starts[s]; token < p.starts[s + 1]; token += step) {
        tasks.push_back({s, head, token, std::min(step, p.starts[s + 1] - token)});
        work += tasks.back().tokens * (p.positions[token] + 1) * p.key_dim;
      }
#pragma omp parallel if (work > kGrainSize)
  {
#pragma omp for schedule(static)
    for (size_t t = 0; t < tasks.size(); t++) append(p, tasks[t], keys, values);
#pragma omp for schedule(dynamic, 4)
    for (size_t t = 0; t < tasks.size(); t++) attend<Element>(p, tasks[t], keys, values);
  }
}

}  // namespace

extern "C" {

// A page of keys is [kv heads, key_dim, kPage], and one of values is [kv heads, kPage, value_dim].
void paged_attention(const float* query, const float* key, const float* value, const float* sinks,
                     const int32_t* block_table, const int32_t* starts, const Index* positions, float* out, void* keys,
                     void* values, Index is_bfloat16, Index sequences, Index width, Index kv_heads, Index repeats,
                     Index key_dim, Index value_dim, Index page_stride, Index window, Index is_chunked, float scale,
                     float softcap) {
  const Problem problem{query,    key,     value,   sinks,     block_table, starts, positions,  out,   sequences, width,
                        kv_heads, repeats, key_dim, value_dim, page_stride, window, is_chunked, scale, softcap};
  if (is_bfloat16)
    run(problem, (BFloat16*)keys, (BFloat16*)values);
  else
    run(problem, (float*)keys, (float*)values);
}

}  // extern "C"
