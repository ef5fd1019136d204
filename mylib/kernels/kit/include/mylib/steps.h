// The interpreter for steps. It runs one primitive at a time over a piece of a block that is small
// enough to stay in the first cache level.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>
#include <mylib/matrix.h>
#include <mylib/primitive.h>

#include <bit>
#include <map>
#include <span>

namespace mylib {

// As INPUTS in expression.py. The operand `a<i>` is kOperands + i.
enum Slot { kX, kY, kG, kRow, kCol, kOperands };

// An input's values from the corner of a block. A stride of zero broadcasts.
struct Source {
  const void* data = nullptr;  // without data, `first` plus the strides' multiples
  at::ScalarType dtype = at::kFloat;
  int64_t row_stride = 0, col_stride = 0;
  bool padded = false;  // whether whole vectors can be read past a row's end
  float first = 0;

  static Source of(const Matrix& m) { return {m.data, m.dtype, m.row_stride, m.col_stride}; }
  static Source floats(const float* data, int64_t stride) {
    return {data, at::kFloat, stride, 1, true};
  }
  static Source number(float value) { return {.first = value}; }
  static Source counting_down(float first) { return {.row_stride = 1, .first = first}; }
  static Source counting_across(float first) { return {.col_stride = 1, .first = first}; }
};

// Where a result goes, in contiguous rows. It may be where an input lies, with the same strides.
struct Target {
  void* data;  // null if it is not wanted
  at::ScalarType dtype;
  int64_t stride;
  bool padded = false;

  static Target floats(float* data, int64_t stride) { return {data, at::kFloat, stride, true}; }
};

class Steps {
 public:
  using Inputs = c10::function_ref<Source(int slot)>;

  // With `by`, the results are the value and then the gradients of those inputs, given `g`.
  // Call it outside any task: a new text is parsed in Python, which raises if it is malformed.
  static Steps parse(std::string_view text, std::vector<std::string> by = {}) {
    thread_local std::map<std::string, Steps, std::less<>> known;
    std::string key;
    for (const std::string& name : by) key += name + '\n';
    const std::string_view wanted = by.empty() ? text : std::string_view(key += text);
    const auto found = known.find(wanted);
    if (found != known.end() && *found->second.program_->epoch == found->second.program_->made_in)
      return found->second;
    if (known.size() >= kMostKnown) known.clear();
    return known.insert_or_assign(std::string(wanted), Steps(ask(text, by))).first->second;
  }

  // A function of your own, of x and then of the operands in order. It may capture nothing.
  template <int Arity = 1, class Function>
  static Steps of(Function) {
    static_assert(Arity >= 1 && Arity <= 3 && std::is_empty_v<Function>);
    const Loop own = [](Strided out, const Strided* args, int64_t outer, int64_t inner) {
      loop<Arity>(Function(), out, args, outer, inner);
    };
    std::vector<Instruction> code;
    for (int i = 0; i < Arity; ++i) code.push_back({kInput, i ? kOperands + i - 1 : kX, i, -1});
    code.push_back({kCall, reinterpret_cast<int64_t>(own), Arity, 0, Arity, {0, 1, 2}});
    return Steps({std::move(code)});
  }

  bool reads(int slot) const { return program_->slots >> slot & 1; }
  int operands() const { return std::max<int>(std::bit_width(program_->slots) - kOperands, 0); }
  int results() const { return program_->results; }
  at::ScalarType dtype(at::ScalarType otherwise) const {
    return program_->dtype.value_or(otherwise);
  }

  // Whether the result is x as it stands.
  bool is_identity() const { return program_->is_identity; }

  __attribute__((noinline)) void run(int64_t rows, int64_t cols, Inputs inputs,
                                     std::span<const Target> targets) const {
    if (rows <= 0 || cols <= 0) return;
    thread_local Scratch scratch;
    float* const registers = scratch.get(program_->registers * kPiece);
    const int64_t pieces = ceil_div(cols, kPiece / std::min(rows, kFewestRows));
    const int64_t width = round_up(ceil_div(cols, pieces), kLanes), height = kPiece / width;
    for (int64_t top = 0; top < rows; top += height) {
      for (int64_t left = 0; left < cols; left += width) {
        const Piece piece{top, std::min(height, rows - top), left, std::min(width, cols - left)};
        run_piece(piece, inputs, targets, registers);
      }
    }
  }

 private:
  static constexpr int64_t kPiece = 1536, kFewestRows = 4;  // in floats, for each register
  static constexpr int kMostRegisters = 256;
  static constexpr size_t kMostKnown = 1024;

  enum Kind : int64_t { kNumber, kInput, kCall };
  struct Instruction {
    Kind kind;
    int64_t what;  // a float's bits, a slot, or a Loop
    int64_t to, result, arity, args[3];
  };

  struct Program {
    std::vector<Instruction> code;
    const int64_t* epoch = nullptr;  // it changes when a primitive is declared again
    int64_t made_in = 0;
    std::optional<at::ScalarType> dtype;
    bool is_identity = false;
    uint64_t slots = 0;
    int64_t registers = 0, results = 0;
  };

  struct Piece {
    int64_t top, rows, left, cols;

    int64_t vectors() const { return ceil_div(cols, kLanes); }
    bool is_whole() const { return cols % kLanes == 0; }
  };

  explicit Steps(Program program) {
    for (const Instruction& each : program.code) {
      if (each.kind == kInput) program.slots |= uint64_t{1} << each.what;
      program.registers = std::max(program.registers, each.to + 1);
      program.results = std::max(program.results, each.result + 1);
    }
    TORCH_CHECK(program.registers <= kMostRegisters, "the steps hold too many values at once");
    program_ = std::make_shared<const Program>(std::move(program));
  }

  // The layout is `_program`'s, in native.py.
  static Program ask(std::string_view text, const std::vector<std::string>& by) {
    std::vector<c10::IValue> stack{std::string(text), by};
    c10::Dispatcher::singleton().findSchemaOrThrow("mylib_runtime::program", "").callBoxed(stack);
    const std::vector<int64_t> words = stack[0].toIntVector();
    constexpr std::optional<at::ScalarType> kCasts[] = {{}, at::kFloat, at::kBFloat16, at::kHalf};
    Program program{
        {}, reinterpret_cast<const int64_t*>(words[0]), words[1], kCasts[words[2]], !!words[3]};
    program.code.resize((words.size() - 4) * sizeof(int64_t) / sizeof(Instruction));
    std::memcpy(program.code.data(), &words[4], program.code.size() * sizeof(Instruction));
    return program;
  }

  // A value's `outer` stride goes from row to row, and its `inner` one from vector to vector.
  void run_piece(const Piece& piece, Inputs inputs, std::span<const Target> targets,
                 float* registers) const {
    Strided values[kMostRegisters];
    const Instruction* const last = &program_->code.back();
    bool stored = false;
    for (const Instruction& each : program_->code) {
      float* const own = registers + each.to * kPiece;
      if (each.kind != kCall) {
        const float number = std::bit_cast<float>(int32_t(each.what));
        values[each.to] =
            load(each.kind == kInput ? inputs(each.what) : Source::number(number), piece, own);
        continue;
      }
      // What is the same in every row, or all along each, is computed once.
      Strided args[3];
      bool tall = each.result >= 0, wide = tall;
      for (int i = 0; i < each.arity; ++i) {
        args[i] = values[each.args[i]];
        tall |= args[i].outer != 0, wide |= args[i].inner != 0;
      }
      const int64_t vectors = wide ? piece.vectors() : 1;
      Strided out{own, tall ? vectors * kLanes : 0, wide ? kLanes : 0};
      // Only the last call may write in place: an earlier one could overwrite an input.
      if (const Target* to = &each == last ? &targets[each.result] : nullptr) {
        if (!to->data) break;
        stored = to->dtype == at::kFloat && (to->padded || piece.is_whole());
        if (stored)
          out = {static_cast<float*>(to->data) + piece.top * to->stride + piece.left, to->stride,
                 kLanes};
      }
      values[each.to] = out;
      call(reinterpret_cast<Loop>(each.what), out, {args, args + each.arity}, tall ? piece.rows : 1,
           vectors);
    }
    if (stored && program_->results == 1) return;
    for (const Instruction& each : program_->code) {
      if (each.result >= 0 && targets[each.result].data && !(stored && &each == last))
        store(values[each.to], piece, targets[each.result]);
    }
  }

  // As one long loop if there are no gaps, and otherwise with the longer loop inside.
  static void call(Loop function, Strided out, std::span<Strided> args, int64_t rows,
                   int64_t vectors) {
    const auto has_no_gaps = [&](const Strided& value) {
      return value.outer == value.inner * vectors;
    };
    if (has_no_gaps(out) && std::ranges::all_of(args, has_no_gaps))
      return function(out, args.data(), 1, rows * vectors);
    if (vectors >= std::min<int64_t>(rows, 4)) return function(out, args.data(), rows, vectors);
    std::swap(out.outer, out.inner);
    for (Strided& arg : args) std::swap(arg.outer, arg.inner);
    function(out, args.data(), vectors, rows);
  }

  static Strided load(const Source& source, const Piece& piece, float* own) {
    const int64_t rows = source.row_stride ? piece.rows : 1;
    const int64_t stride = (source.col_stride ? piece.vectors() : 1) * kLanes;
    const int64_t offset = piece.top * source.row_stride + piece.left * source.col_stride;
    const Strided copy{own, source.row_stride ? stride : 0, source.col_stride ? kLanes : 0};
    if (!source.data) {
      const Vec lanes = source.col_stride ? Vec::arange(0.f, float(source.col_stride)) : Vec(0.f);
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < stride; c += kLanes) {
          const Vec count = lanes + Vec(offset + r * source.row_stride + c * source.col_stride);
          // Adding a zero would turn -0 into 0.
          store_vec(own + r * stride + c,
                    copy.outer | copy.inner ? count + Vec(source.first) : Vec(source.first));
        }
      }
      return copy;
    }
    const Matrix m =
        Matrix{source.data, source.dtype, 0, 0, source.row_stride, source.col_stride}.block(
            piece.top, rows, piece.left, piece.cols);
    if (m.col_stride == 0) {
      m.visit([&](auto* data) {
        for (int64_t r = 0; r < rows; ++r)
          store_vec(own + r * kLanes, Vec(static_cast<float>(data[r * m.row_stride])));
      });
    } else if (m.dtype == at::kFloat && m.col_stride == 1 && (source.padded || piece.is_whole())) {
      return {static_cast<float*>(const_cast<void*>(m.data)), m.row_stride, kLanes};
    } else {
      copy_to_floats(m, own, stride);
    }
    return copy;
  }

  static void store(const Strided& value, const Piece& piece, const Target& to) {
    const int64_t cols = to.padded ? piece.vectors() * kLanes : piece.cols;
    const Matrix whole{to.data, to.dtype, 0, 0, to.stride, 1};
    store_floats(value.data, value.outer, whole.block(piece.top, piece.rows, piece.left, cols));
  }

  std::shared_ptr<const Program> program_;
};

// A tensor that is broadcast to a result's shape, read as rows. Its leading axes need not fold.
class Operand {
 public:
  Operand(const at::Tensor& tensor, at::IntArrayRef shape) : tensor_(tensor) {
    const int64_t shift = shape.size() - tensor.dim();
    TORCH_CHECK(is_float(tensor.scalar_type()) || tensor.scalar_type() == at::kBool,
                "an operand must hold float32, bfloat16, float16 or booleans");
    const auto stride = [&](int64_t axis) -> int64_t {
      const int64_t size = axis < shift ? 1 : tensor.size(axis - shift);
      TORCH_CHECK(shift >= 0 && (size == 1 || size == shape[axis]), "an operand of shape ",
                  tensor.sizes(), " does not broadcast to ", shape);
      return size == 1 ? 0 : tensor.stride(axis - shift);
    };
    col_stride_ = stride(shape.size() - 1);
    for (int64_t axis = int64_t(shape.size()) - 2; axis >= 0; --axis) {
      const Axis next{shape[axis], stride(axis)};
      if (!axes_.empty() && next.stride == axes_.back().size * axes_.back().stride) {
        axes_.back().size *= next.size;
      } else if (next.size != 1) {
        axes_.push_back(next);
      }
    }
    if (axes_.empty()) axes_.push_back({1, 0});
  }

  // How many rows from `row` on lie at one stride.
  int64_t rows_from(int64_t row) const {
    return axes_[0].size - (axes_.size() > 1 ? row % axes_[0].size : row);
  }

  Source at(int64_t row, int64_t col) const {
    int64_t offset = col * col_stride_;
    for (size_t axis = 0; axis + 1 < axes_.size(); row /= axes_[axis++].size)
      offset += row % axes_[axis].size * axes_[axis].stride;
    offset += row * axes_.back().stride;
    return {data_ + offset * c10::elementSize(dtype_), dtype_, axes_[0].stride, col_stride_};
  }

  // Whether each element of the result has one of its own, so that they will not be in the cache.
  bool is_large() const { return col_stride_ == 1 && axes_[0].stride != 0; }

 private:
  struct Axis {
    int64_t size, stride;
  };

  at::Tensor tensor_;
  const char* data_ = static_cast<const char*>(tensor_.const_data_ptr());
  at::ScalarType dtype_ = tensor_.scalar_type();
  c10::SmallVector<Axis, 2> axes_;  // innermost first
  int64_t col_stride_;
};

}  // namespace mylib
