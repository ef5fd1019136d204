// Mamba-2 and the gated delta rule. A single token is bound by reading and writing the state.
#include <ATen/core/dispatch/Dispatcher.h>
#include <mylib/gradients.h>

#include "chunks.h"

namespace mylib {
namespace {

at::Tensor floats(const at::Tensor& x) { return x.to(at::kFloat).contiguous(); }
const float* data(const at::Tensor& x) { return x.const_data_ptr<float>(); }

// How far eager spreads a value that is not finite depends on its own chunks, so it must tell.
Tensors<2> as_in_eager(const char* op, std::vector<Optional> tensors, int64_t chunk) {
  std::vector<c10::IValue> stack{op, c10::List<Optional>(tensors), chunk};
  c10::Dispatcher::singleton().findSchemaOrThrow("mylib_runtime::recurrence", "").callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

// Calls body(head of the batch, its old state, its new state, its result as floats).
template <class Body>
Tensors<2> step_each_head(const at::Tensor& given, const at::Tensor& like, const Body& body) {
  const at::Tensor old = given.contiguous(), state = new_output(old.sizes(), old.scalar_type());
  const at::Tensor out = new_output(like.sizes(), like.scalar_type());
  const Rows rows(out);
  const int64_t area = old.size(2) * old.size(3);
  run_ranges(rows.rows, area, [&](int64_t begin, int64_t end) {
    thread_local Scratch scratch;
    float* const result = scratch.get(2 * round_up(rows.cols, kLanes));
    with_float_type(old.scalar_type(), [&]<class T>(T) {
      for (int64_t head = begin; head < end; ++head) {
        body(head, old.const_data_ptr<T>() + head * area, state.data_ptr<T>() + head * area,
             result);
        store_floats(result, 0, rows.block(head, 1, 0, rows.cols));
      }
    });
  });
  return {out, state};
}

// Calls body(column, count) for each vector. The count is a constant for the whole ones.
template <class Body>
MYLIB_INLINE void along(int64_t width, const Body& body) {
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes) body(c, kLanes);
  if (c < width) body(c, width - c);
}

}  // namespace
}  // namespace mylib

mylib::Tensors<2> state_space(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A,
                              const at::Tensor& B, const at::Tensor& C, const mylib::Optional& D,
                              const mylib::Optional& initial, int64_t chunk) {
  using namespace mylib;
  const at::Tensor out = new_output(x.sizes(), x.scalar_type()), rate = dt.to(at::kFloat);
  const at::Tensor last = new_output({x.size(0), x.size(2), x.size(3), B.size(3)}, at::kFloat);
  const Recurrence recurrence{.query = C.transpose(1, 2),
                              .key = B.transpose(1, 2),
                              .value = x.transpose(1, 2),
                              .out = out.transpose(1, 2),
                              .log_decay = rate.mul(floats(A)).transpose(1, 2),
                              .rate = rate.transpose(1, 2),
                              .initial = initial ? initial->mT() : at::Tensor(),
                              .last = last.mT(),
                              .skip = D ? floats(*D) : at::Tensor()};
  if (ChunkedScan::run(recurrence)) return {out, last};
  return as_in_eager("state_space", {x, dt, A, B, C, D, initial}, chunk);
}

mylib::Tensors<2> gated_delta(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, const at::Tensor& log_decay,
                              const at::Tensor& beta, const mylib::Optional& initial,
                              int64_t chunk) {
  using namespace mylib;
  const at::Tensor out = new_output(value.sizes(), value.scalar_type());
  const at::Tensor last =
      new_output({key.size(0), key.size(1), key.size(3), value.size(3)}, at::kFloat);
  const at::Tensor logs = log_decay.to(at::kFloat), rate = beta.to(at::kFloat);
  const at::Tensor first = initial.value_or(at::Tensor());
  if (last.numel() == 0 ||
      ChunkedScan::run({query, key, value, out, logs, rate, first, last, {}, true}))
    return {out, last};
  return as_in_eager("gated_delta", {query, key, value, log_decay, beta, initial}, chunk);
}

mylib::Tensors<2> state_space_step(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A,
                                   const at::Tensor& B, const at::Tensor& C,
                                   const at::Tensor& state, const mylib::Optional& D) {
  using namespace mylib;
  const at::Tensor values = floats(x), rates = floats(dt), logs = floats(A), keys = floats(B);
  const at::Tensor queries = floats(C), skips = D ? floats(*D) : at::Tensor();
  const int64_t heads = x.size(1), width = x.size(2), size = B.size(2), shared = heads / B.size(1);
  return step_each_head(state, x, [&](int64_t head, const auto* from, auto* to, float* result) {
    const float *const key = data(keys) + head / shared * size, *const query = data(queries) +
                                                                               head / shared * size;
    const float *const value = data(values) + head * width, *const rate =
                                                                data(rates) + head * width;
    const Vec log_decay(data(logs)[head % heads]);
    along(width, [&](int64_t c, int64_t count) {
      store_vec(result + c, (load_vec(rate + c, count) * log_decay).exp());
    });
    for (int64_t row = 0; row < width; ++row, from += size, to += size) {
      const Vec decay(result[row]), written(rate[row] * value[row]);
      Vec sum(0.f);
      along(size, [&](int64_t c, int64_t count) MYLIB_ALWAYS {
        const Vec now = fmadd(load_vec(key + c, count), written, load_vec(from + c, count) * decay);
        store_vec(to + c, now, count);
        sum = Vec::set(sum, fmadd(now, load_vec(query + c, count), sum), count);
      });
      result[row] = sum_of_lanes(sum) + (D ? data(skips)[head % heads] * value[row] : 0);
    }
  });
}

mylib::Tensors<2> gated_delta_step(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, const at::Tensor& log_decay,
                                   const at::Tensor& beta, const at::Tensor& state) {
  using namespace mylib;
  const at::Tensor queries = floats(query), keys = floats(key), values = floats(value);
  const at::Tensor logs = floats(log_decay), rates = floats(beta);
  const int64_t size = key.size(2), width = value.size(2);
  return step_each_head(state, value, [&](int64_t head, const auto* from, auto* to, float* result) {
    const float *const k = data(keys) + head * size, *const q = data(queries) + head * size;
    const Vec decay(std::exp(data(logs)[head])), rate(data(rates)[head]);
    float* const correction = result + round_up(width, kLanes);
    std::fill_n(result, 2 * round_up(width, kLanes), 0.f);
    for (int64_t row = 0; row < size; ++row) {
      along(width, [&](int64_t c, int64_t count) MYLIB_ALWAYS {
        const Vec old = load_vec(from + row * width + c, count) * decay;
        store_vec(correction + c, fmadd(old, Vec(k[row]), load_vec(correction + c)));
      });
    }
    along(width, [&](int64_t c, int64_t count) {
      const Vec wanted = load_vec(data(values) + head * width + c, count);
      store_vec(correction + c, (wanted - load_vec(correction + c)) * rate);
    });
    for (int64_t row = 0; row < size; ++row, from += width, to += width) {
      along(width, [&](int64_t c, int64_t count) MYLIB_ALWAYS {
        const Vec old = load_vec(from + c, count) * decay;
        const Vec now = fmadd(load_vec(correction + c), Vec(k[row]), old);
        store_vec(to + c, now, count);
        store_vec(result + c, fmadd(now, Vec(q[row]), load_vec(result + c)));
      });
    }
  });
}
