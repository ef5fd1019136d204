// A linear recurrence over a sequence, a chunk of steps at a time.
//
// Each step scales a state [size, width] by exp(log_decay), adds outer(key, u), and gives
// query @ state. There u is rate * value, or under the delta rule rate * (value - key @ state).
// Within a chunk that is a masked product of queries and keys, so the state changes once a chunk.
#pragma once

#include <mylib/blocks.h>
#include <mylib/math.h>
#include <mylib/tasks.h>

namespace mylib {

// Decayed values pass through the denormal range, where an x86 multiply takes 150 cycles.
class WithoutDenormals {
#ifdef MYLIB_X86
 public:
  WithoutDenormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~WithoutDenormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// All start with the axes [batch, heads], and may have any strides.
struct Recurrence {
  at::Tensor query, key;       // [length, size], with groups in the place of heads
  at::Tensor value, out;       // [length, width]
  at::Tensor log_decay, rate;  // [length], float32
  at::Tensor initial, last;    // [size, width]; the first may be undefined
  at::Tensor skip;             // undefined, or for each head alone a float32 factor of the value
  bool corrects = false;
};

class ChunkedScan {
 public:
  // Whether all decays and results were finite.
  static bool run(const Recurrence& r) {
    const int64_t groups = r.value.size(0) * r.key.size(1), heads = r.value.size(1) / r.key.size(1);
    if (groups * heads == 0) return true;
    // The heads of a task share their group's scores, so groups are cut only to share the work.
    const int64_t threads = threads_for(r.value.numel() * r.key.size(3) / 4);
    const int64_t state_bytes = r.key.size(3) * r.value.size(3) * sizeof(float);
    const int64_t to_fit = ceil_div(2 * heads * state_bytes, second_level_cache_bytes());
    const int64_t to_share = threads > 1 ? ceil_div(2 * threads, groups) : 1;
    const int64_t parts = std::min(heads, std::max(to_fit, to_share));
    std::atomic<bool> finite = true;
    run_tasks(groups * parts, threads, [&](int64_t task) {
      [[maybe_unused]] const WithoutDenormals guard{};
      const int64_t group = task / parts % r.key.size(1), part = task % parts;
      ChunkedScan own(r, task / parts / r.key.size(1), group, group * heads + heads * part / parts,
                      group * heads + heads * (part + 1) / parts);
      own.scan();
      if (!own.finite_) finite = false;
    });
    return finite;
  }

 private:
  static constexpr int64_t kChunk = 48;  // whole vectors, and whole tiles

  ChunkedScan(const Recurrence& r, int64_t batch, int64_t group, int64_t first, int64_t end)
      : r_(r), batch_(batch), group_(group), first_(first), end_(end) {
    thread_local Scratch scratch;
    const int64_t stride = Block::stride_for(size_);
    float* const memory =
        scratch.get((2 * kChunk + kTileRows) * stride + size_ * kChunk + (end - first) * area());
    queries_ = {memory, stride}, keys_ = queries_.from(kChunk), spare_ = keys_.from(kChunk);
    across_ = spare_[kTileRows], states_ = across_ + size_ * kChunk;
  }

  int64_t area() const { return size_ * round_up(width_, kLanes); }
  Panels state(int64_t head) const { return {states_ + (head - first_) * area(), size_, width_}; }

  Matrix of(const at::Tensor& tensor, int64_t head) const {
    return Matrix::of(tensor, batch_ * tensor.stride(0) + head * tensor.stride(1));
  }

  float at_step(const at::Tensor& tensor, int64_t head, int64_t step) const {
    const at::IntArrayRef strides = tensor.strides();
    return tensor
        .const_data_ptr<float>()[batch_ * strides[0] + head * strides[1] + step * strides[2]];
  }

  void scan() {
    std::fill_n(states_, (end_ - first_) * area(), 0.f);
    for (int64_t head = first_; r_.initial.defined() && head < end_; ++head)
      state(head).load(of(r_.initial, head));
    for (const int64_t length = r_.value.size(2); top_ < length; top_ += kChunk) {
      steps_ = std::min(kChunk, length - top_);
      score();
      for (int64_t head = first_; head < end_; ++head) {
        weigh(head);
        for (int64_t col = 0; col < width_; col += kTileRows) advance(head, col);
      }
    }
    for (int64_t head = first_; head < end_; ++head) {
      for (int64_t col = 0; col < width_; col += kTileRows) store_state(head, col);
    }
  }

  void score() {
    queries_.load(of(r_.query, group_).block(top_, steps_, 0, size_));
    keys_.load(of(r_.key, group_).block(top_, steps_, 0, size_));
    const Panels across{across_, size_, steps_};
    across.load(keys_.matrix(steps_, size_).transposed());
    Prefetcher nothing;
    multiply(queries_.matrix(steps_, size_), across, {scores_[0], kChunk}, false, nothing);
    if (r_.corrects)
      multiply(keys_.matrix(steps_, size_), across, {overlaps_[0], kChunk}, false, nothing);
  }

  // The logarithms are summed for each pair of steps. A difference of two sums would cancel.
  void weigh(int64_t head) {
    alignas(kCacheLine) float between[kChunk] = {};
    double so_far = 0;
    for (int64_t i = 0; i < steps_; ++i) {
      const float log_decay = at_step(r_.log_decay, head, top_ + i);
      rates_[i] = at_step(r_.rate, head, top_ + i);
      from_start_[i] = std::exp(so_far += log_decay);
      for (int64_t j = 0; j < steps_; j += kLanes) {
        const Vec place = Vec::arange(float(j), 1.f), is_seen = place <= Vec(float(i));
        const Vec sum = (load_vec(between + j) + Vec(log_decay)) & (place < Vec(float(i)));
        const Vec decay = j <= i ? exp(sum) : Vec(0.f);
        store_vec(between + j, sum), store_vec(to_end_ + j, decay);
        store_vec(weights_[i] + j, (load_vec(scores_[i] + j) * decay) & is_seen);
        if (r_.corrects) store_vec(earlier_[i] + j, load_vec(overlaps_[i] + j) * decay);
      }
    }
    finite_ &= std::isfinite(so_far);
  }

  // One panel of a head's state. Its columns do not meet.
  void advance(int64_t head, int64_t col) {
    const int64_t width = std::min(kTileRows, width_ - col);
    const Block held = state(head).at(col), added{added_, held.stride}, out{out_, held.stride};
    const auto each_vector = [&](int64_t rows, const auto& body) {
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t c = 0; c < held.stride; c += kLanes) body(i, i * held.stride + c);
      }
    };
    const Matrix keys = keys_.matrix(steps_, size_);
    added.load(of(r_.value, head).block(top_, steps_, col, width));
    if (r_.corrects) {
      multiply(keys, held, width, out, false);
      with_constant<kTileVectors>(held.stride / kLanes, [&](auto v) { correct<v.value>(); });
    }
    multiply(queries_.matrix(steps_, size_), held, width, out, false);
    const float* const skip = r_.skip.defined() ? r_.skip.const_data_ptr<float>() + head : nullptr;
    each_vector(steps_, [&](int64_t i, int64_t at) {
      const Vec value = load_vec(added_ + at), carried = load_vec(out_ + at) * Vec(from_start_[i]);
      store_vec(out_ + at, skip ? fmadd(value, Vec(*skip), carried) : carried);
      if (!r_.corrects) store_vec(added_ + at, value * Vec(rates_[i]));
    });
    // Each band of steps stops at its own last one.
    for (int64_t i = 0; i < steps_; i += 2 * kTileCols) {
      const int64_t rows = std::min<int64_t>(2 * kTileCols, steps_ - i);
      multiply(Block{weights_[i], kChunk}.matrix(rows, i + rows), added, width, out.from(i), true);
    }
    finite_ &= is_finite(out.matrix(steps_, width));
    store_floats(out_, held.stride, of(r_.out, head).block(top_, steps_, col, width));

    each_vector(steps_, [&](int64_t i, int64_t at) {
      store_vec(added_ + at, load_vec(added_ + at) * Vec(to_end_[i]));
    });
    const Vec kept(from_start_[steps_ - 1]);
    each_vector(size_, [&](int64_t, int64_t at) {
      store_vec(held.data + at, load_vec(held.data + at) * kept);
    });
    multiply(keys.transposed(), added, width, held, true);
  }

  // Turns values into corrections. `out_` has what the state at the chunk's start says of each key.
  template <int Vectors>
  void correct() {
    constexpr int64_t kStride = Vectors * kLanes;
    for (int64_t i = 0; i < steps_; ++i) {
      Register known[Vectors];
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v)
        known[v] = load_vec(out_ + i * kStride + v * kLanes) * Vec(from_start_[i]);
      for (int64_t j = 0; j < i; ++j) {
        const Vec overlap(earlier_[i][j]);
        MYLIB_UNROLL
        for (int v = 0; v < Vectors; ++v)
          known[v] = add_product(known[v], load_vec(added_ + j * kStride + v * kLanes), overlap);
      }
      MYLIB_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* const at = added_ + i * kStride + v * kLanes;
        store_vec(at, (load_vec(at) - Vec(known[v])) * Vec(rates_[i]));
      }
    }
  }

  void store_state(int64_t head, int64_t col) const {
    const int64_t width = std::min(kTileRows, width_ - col);
    const Block held = state(head).at(col);
    const Matrix to = of(r_.last, head).block(0, size_, col, width);
    if (to.col_stride == 1) return store_floats(held.data, held.stride, to);
    spare_.load(held.matrix(size_, width).transposed());
    store_floats(spare_.data, spare_.stride, to.transposed());
  }

  const Recurrence& r_;
  const int64_t batch_, group_, first_, end_;  // heads
  const int64_t size_ = r_.key.size(3), width_ = r_.value.size(3);
  int64_t top_ = 0, steps_ = 0;  // of the present chunk
  bool finite_ = true;
  Block queries_, keys_, spare_;
  float *across_, *states_;
  // For steps i and j: query i . key j, key i . key j, and the same with the decay between them.
  alignas(kCacheLine) float scores_[kChunk][kChunk], overlaps_[kChunk][kChunk];
  alignas(kCacheLine) float weights_[kChunk][kChunk], earlier_[kChunk][kChunk];
  alignas(kCacheLine) float added_[kChunk * kTileRows], out_[kChunk * kTileRows];
  alignas(kCacheLine) float to_end_[kChunk], from_start_[kChunk], rates_[kChunk];
};

}  // namespace mylib
