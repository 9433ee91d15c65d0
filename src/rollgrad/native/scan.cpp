// The kernels of scan.py, which says what they compute and checks the shapes.
//
// They run token by token. A state's columns do not depend on each other, so a block of them stays in the cache for a
// chunk of tokens. The backward pass keeps a state for each chunk, and computes those in between again.

#include "arithmetic.h"

namespace {

constexpr Index kChunk = 16;  // tokens

struct Inputs {
  const float *query, *key, *value, *log_decay, *beta;  // without `beta` there is no delta rule
  Index query_stride, key_stride, value_stride;         // between tokens
  Index heads, key_heads, key_dim, value_dim, decays, normalizes;
  float scale;

  Index state_size() const { return key_dim * value_dim; }
};

struct Gradients {
  const float* d_out;
  float *query, *key, *value, *log_decay, *beta;  // zeros to add to, all with a part for each value head
};

// N vectors or numbers T, side by side in a row of a state.
template <class T, int N>
struct Block {
  static constexpr Index kWidth = N * sizeof(T) / sizeof(float);
  T parts[N] = {};

  static T load(const float* row, int part) {
    T value;
    std::memcpy(&value, row + part * (kWidth / N), sizeof value);
    return value;
  }
  static void store(float* row, int part, T value) { std::memcpy(row + part * (kWidth / N), &value, sizeof value); }
  T& operator[](int part) { return parts[part]; }
};

template <class Work>
void for_each_block(Index columns, Work work) {
  Index column = 0;
  for (; column + 4 * kLanes <= columns; column += 4 * kLanes) work(Block<Lanes, 4>(), column);
  for (; column + kLanes <= columns; column += kLanes) work(Block<Lanes, 1>(), column);
  for (; column < columns; column++) work(Block<float, 1>(), column);
}

// Up to kChunk tokens of one head, with queries and keys scaled and decays exponentiated.
struct Chunk {
  const Inputs& in;
  Index head, start, length;
  float *query, *key, *decay;  // [length, key_dim]
  float query_factor[kChunk], key_factor[kChunk];

  Chunk(const Inputs& in, Index head, Index start, Index end)
      : in(in), head(head), start(start), length(std::min(end - start, kChunk)) {
    static thread_local std::vector<float> buffer;
    const Index width = in.key_dim, key_head = head / (in.heads / in.key_heads);
    query = aligned(buffer, 3 * kChunk * width), key = query + kChunk * width, decay = key + kChunk * width;
    for (Index t = 0; t < length; t++) {
      const float* q = in.query + (start + t) * in.query_stride + key_head * width;
      const float* k = in.key + (start + t) * in.key_stride + key_head * width;
      const float for_query = query_factor[t] = in.scale * inverse_norm(q), for_key = key_factor[t] = inverse_norm(k);
#pragma omp simd
      for (Index i = 0; i < width; i++) query[t * width + i] = for_query * q[i], key[t * width + i] = for_key * k[i];
      const float* g = in.log_decay + row(t) * in.decays;
      if (in.decays == 1) {
        std::fill_n(decay + t * width, width, fast_exp(*g));
      } else {
#pragma omp simd
        for (Index i = 0; i < width; i++) decay[t * width + i] = fast_exp(g[i]);
      }
    }
  }

  Index row(Index t) const { return (start + t) * in.heads + head; }
  float inverse_norm(const float* x) const { return in.normalizes ? 1 / std::sqrt(dot(x, x, in.key_dim) + 1e-6f) : 1; }
};

// One token of a block of columns. `residual` gets the value, less what the decayed state holds for the key.
template <class T, int N>
void advance(Block<T, N> zero, const Chunk& chunk, Index t, Index column, const float* from, float* to, Index stride,
             float* out, float* residual) {
  const Inputs& in = chunk.in;
  const Index rows = in.key_dim;
  const float *q = chunk.query + t * rows, *k = chunk.key + t * rows, *a = chunk.decay + t * rows;
  const float* value = in.value + (chunk.start + t) * in.value_stride + chunk.head * in.value_dim + column;
  auto update = zero, held = zero, read = zero;
  if (in.beta)
    for (Index i = 0; i < rows; i++) {
      const float weight = k[i] * a[i];
      for (int n = 0; n < N; n++) held[n] += weight * zero.load(from + i * stride, n);
    }
  for (int n = 0; n < N; n++) {
    update[n] = zero.load(value, n) - held[n];
    if (residual) zero.store(residual, n, update[n]);
    if (in.beta) update[n] *= in.beta[chunk.row(t)];
  }
  for (Index i = 0; i < rows; i++) {
    const float query = q[i], key = k[i], decay = a[i];
    for (int n = 0; n < N; n++) {
      const T state = decay * zero.load(from + i * stride, n) + key * update[n];
      zero.store(to + i * stride, n, state);
      read[n] += query * state;
    }
  }
  if (out)
    for (int n = 0; n < N; n++) zero.store(out + chunk.row(t) * in.value_dim + column, n, read[n]);
}

// Runs the tokens [start, end) from the state `from`, and leaves the last state in `to`, which may be the same.
void run(const Inputs& in, Index head, Index start, Index end, const float* from, float* to, float* out) {
  for (Index at = start; at < end; at += kChunk, from = to) {
    const Chunk chunk(in, head, at, end);
    for_each_block(in.value_dim, [&](auto block, Index column) {
      for (Index t = 0; t < chunk.length; t++)
        advance(block, chunk, t, column, (t ? to : from) + column, to + column, in.value_dim, out, nullptr);
    });
  }
}

// The backward pass of `advance`. `before` is the block's state before the token, with no gaps between its rows.
template <class T, int N>
void retreat(Block<T, N> zero, const Chunk& chunk, Index t, Index column, const float* before, const float* residual,
             float* d_state, const Gradients& d) {
  const Inputs& in = chunk.in;
  const Index rows = in.key_dim, row = chunk.row(t), stride = in.value_dim;
  const float *q = chunk.query + t * rows, *k = chunk.key + t * rows, *a = chunk.decay + t * rows;
  const float beta = in.beta ? in.beta[row] : 1;
  auto d_out = zero, update = zero, d_update = zero, d_held = zero;
  for (int n = 0; n < N; n++) d_out[n] = zero.load(d.d_out + row * stride + column, n);
  for (Index i = 0; i < rows; i++) {
    const float query = q[i], key = k[i];
    for (int n = 0; n < N; n++) d_update[n] += key * (zero.load(d_state + i * stride, n) + query * d_out[n]);
  }
  T d_beta = {}, overlap = {}, d_decays = {};
  for (int n = 0; n < N; n++) {
    update[n] = beta * zero.load(residual, n);
    d_beta += d_update[n] * zero.load(residual, n), overlap += update[n] * d_out[n];
    zero.store(d.value + row * stride + column, n, beta * d_update[n]);
    if (in.beta) d_held[n] = -beta * d_update[n];
  }
  if (in.beta) d.beta[row] += sum_of(d_beta);
  const bool is_per_key = in.decays > 1;
  for (Index i = 0; i < rows; i++) {
    const float query = q[i], key = k[i], decay = a[i];
    T d_query = key * overlap, d_key = {}, d_decay = {};
    for (int n = 0; n < N; n++) {
      const T decayed = decay * zero.load(before + i * zero.kWidth, n);
      const T d_after = zero.load(d_state + i * stride, n) + query * d_out[n], d_decayed = d_after + key * d_held[n];
      d_query += decayed * d_out[n], d_decay += decayed * d_decayed;
      d_key += d_after * update[n], d_key += decayed * d_held[n];
      zero.store(d_state + i * stride, n, decay * d_decayed);
    }
    d.query[row * rows + i] += sum_of(d_query), d.key[row * rows + i] += sum_of(d_key);
    if (is_per_key) d.log_decay[row * rows + i] += sum_of(d_decay);
    d_decays += d_decay;
  }
  if (!is_per_key) d.log_decay[row] += sum_of(d_decays);
}

// From the gradient of `scaled`, which is `factor` times a vector, to that of the vector. `size` is its norm.
void unscale(const Inputs& in, const float* scaled, float factor, float size, float* gradient) {
  const float along = in.normalizes ? dot(scaled, gradient, in.key_dim) / (size * size) : 0;
#pragma omp simd
  for (Index i = 0; i < in.key_dim; i++) gradient[i] = factor * (gradient[i] - along * scaled[i]);
}

// The state before each chunk of [start, end), and with `and_last` the one after them.
float* checkpoints(const Inputs& in, Index head, Index start, Index end, const float* first, bool and_last,
                   std::vector<float>& buffer) {
  const Index size = in.state_size(), count = ceil_div(end - start, kChunk) + and_last;
  float* states = aligned(buffer, count * size);
  first ? std::copy_n(first, size, states) : std::fill_n(states, size, 0.0f);
  for (Index n = 1, at = start; n < count; n++, at += kChunk)
    run(in, head, at, std::min(at + kChunk, end), states + (n - 1) * size, states + n * size, nullptr);
  return states;
}

// `d_state` comes as the gradient of the last state, and leaves as that of the first.
void run_backward(const Inputs& in, Index head, Index start, Index end, const float* states, float* d_state,
                  const Gradients& d) {
  static thread_local std::vector<float> buffer;
  for (Index n = ceil_div(end - start, kChunk); n--;) {
    const Chunk chunk(in, head, start + n * kChunk, end);
    for_each_block(in.value_dim, [&](auto block, Index column) {
      const Index width = block.kWidth, size = in.key_dim * width;
      float *between = aligned(buffer, (kChunk + 1) * (size + width)), *residuals = between + (kChunk + 1) * size;
      for (Index i = 0; i < in.key_dim; i++)
        std::copy_n(states + n * in.state_size() + i * in.value_dim + column, width, between + i * width);
      for (Index t = 0; t < chunk.length; t++)
        advance(block, chunk, t, column, between + t * size, between + (t + 1) * size, width, nullptr,
                residuals + t * width);
      for (Index t = chunk.length; t--;)
        retreat(block, chunk, t, column, between + t * size, residuals + t * width, d_state + column, d);
    });
    for (Index t = 0; t < chunk.length; t++) {
      unscale(in, chunk.query + t * in.key_dim, chunk.query_factor[t], in.scale, d.query + chunk.row(t) * in.key_dim);
      unscale(in, chunk.key + t * in.key_dim, chunk.key_factor[t], 1, d.key + chunk.row(t) * in.key_dim);
    }
  }
}

Inputs inputs_of(const float* const* data, const Index* sizes, float scale) {
  return {data[0],  data[1],  data[2],  data[3],  data[4],  sizes[0], sizes[1], sizes[2],
          sizes[3], sizes[4], sizes[5], sizes[6], sizes[7], sizes[8], scale};
}

}  // namespace

// `data` and `sizes` hold the fields of `Inputs`. Segment s has the tokens from bounds[s] to bounds[s + 1]. Group g has
// the segments from groups[g] to groups[g + 1]: a prompt, and the completions that follow from it.
extern "C" {

void scan_packed(const float* const* data, const Index* sizes, const int32_t* bounds, const Index* groups, float* out,
                 Index count, float scale) {
  const Inputs in = inputs_of(data, sizes, scale);
#pragma omp parallel for schedule(dynamic)
  for (Index task = 0; task < count * in.heads; task++) {
    static thread_local std::vector<float> buffer;
    const Index head = task % in.heads, first = groups[task / in.heads], last = groups[task / in.heads + 1];
    float *prompt = aligned(buffer, 2 * in.state_size()), *own = prompt + in.state_size();
    std::fill_n(prompt, in.state_size(), 0.0f);
    for (Index s = first; s < last; s++) run(in, head, bounds[s], bounds[s + 1], prompt, s == first ? prompt : own, out);
  }
}

void scan_packed_backward(const float* const* data, const Index* sizes, const int32_t* bounds, const Index* groups,
                          const float* d_out, float* d_query, float* d_key, float* d_value, float* d_log_decay,
                          float* d_beta, Index count, float scale) {
  const Inputs in = inputs_of(data, sizes, scale);
  const Gradients d = {d_out, d_query, d_key, d_value, d_log_decay, d_beta};
#pragma omp parallel
  {
    std::vector<float> of_prompt, of_completion, gradients;
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < count * in.heads; task++) {
      const Index head = task % in.heads, first = groups[task / in.heads], last = groups[task / in.heads + 1];
      const Index size = in.state_size(), start = bounds[first], end = bounds[first + 1];
      const float* states = checkpoints(in, head, start, end, nullptr, true, of_prompt);
      const float* shared = states + ceil_div(end - start, kChunk) * size;
      float *d_shared = aligned(gradients, 2 * size), *d_own = d_shared + size;
      std::fill_n(d_shared, size, 0.0f);
      for (Index s = first + 1; s < last; s++) {
        std::fill_n(d_own, size, 0.0f);
        const float* own = checkpoints(in, head, bounds[s], bounds[s + 1], shared, false, of_completion);
        run_backward(in, head, bounds[s], bounds[s + 1], own, d_own, d);
        for (Index i = 0; i < size; i++) d_shared[i] += d_own[i];
      }
      run_backward(in, head, start, end, states, d_shared, d);
    }
  }
}

// Segment s starts from the state in slot slots[s], and leaves its last in slot slots[count + s].
void scan_cached(const float* const* data, const Index* sizes, const int32_t* bounds, const Index* slots, float* states,
                 float* out, Index count, Index slot_stride, float scale) {
  const Inputs in = inputs_of(data, sizes, scale);
#pragma omp parallel for schedule(dynamic, 2) if (bounds[count] * in.heads * in.state_size() > kGrainSize)
  for (Index task = 0; task < count * in.heads; task++) {
    const Index head = task % in.heads, s = task / in.heads;
    float* of_head = states + head * in.state_size();
    run(in, head, bounds[s], bounds[s + 1], of_head + slots[s] * slot_stride, of_head + slots[count + s] * slot_stride,
        out);
  }
}

}  // extern "C"
