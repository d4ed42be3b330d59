// The functions that XLA calls. Each runs one kernel, once for each instance of a `vmap`.

#include <exception>

#include "call.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreplay {
namespace {

namespace ffi = xla::ffi;

using Numbers = ffi::Span<const int64_t>;

constexpr size_t kBlock = 512;  // Rows.

// `vmaps` has two numbers for each `vmap` around the call, from the innermost on: its size, and a
// bit for each argument that it maps over. It maps over every result.
class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool& pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
          Numbers sizes, Numbers vmaps, size_t instance)
      : pool_(pool),
        arguments_(arguments),
        results_(results),
        sizes_(sizes),
        vmaps_(vmaps),
        instance_(instance) {}

  size_t Size() override {
    Require(sizes_taken_ < sizes_.size(), "a size is missing");
    int64_t size = sizes_[sizes_taken_++];
    Require(InRange(size, size_t{1} << 31), "a size is out of range");
    return size;
  }

  bool HasResult() const override { return results_taken_ < results_.size(); }

  void ForBlocks(size_t rows, const std::function<void(size_t, size_t)>& step) override {
    ParallelFor(pool_, (rows + kBlock - 1) / kBlock, [&](size_t block) {
      step(block * kBlock, std::min((block + 1) * kBlock, rows));
    });
  }

 private:
  Bytes NextArgument() override {
    Require(arguments_taken_ < arguments_.size() && arguments_taken_ < 63, "an argument is missing");
    size_t number = arguments_taken_++;
    return OwnPart(*arguments_.get<ffi::AnyBuffer>(number), int64_t{1} << number);
  }

  Bytes NextResult() override {
    Require(HasResult(), "a result is missing");
    return OwnPart(**results_.get<ffi::AnyBuffer>(results_taken_++), ~int64_t{0});
  }

  // Returns the part of an array that belongs to this instance.
  Bytes OwnPart(const ffi::AnyBuffer& array, int64_t bit) const {
    size_t elements = array.element_count();
    size_t part = 0;
    size_t parts = 1;
    size_t instance = instance_;
    for (size_t i = 0; i + 1 < vmaps_.size(); i += 2) {
      size_t size = vmaps_[i];
      if (vmaps_[i + 1] & bit) {
        part += instance % size * parts;
        parts *= size;
        elements /= size;
      }
      instance /= size;
    }
    size_t element_size = ffi::ByteWidth(array.element_type());
    size_t bytes = elements * element_size;
    return {static_cast<std::byte*>(array.untyped_data()) + part * bytes, bytes, element_size};
  }

  ffi::ThreadPool& pool_;
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  Numbers sizes_;
  Numbers vmaps_;
  size_t instance_;
  size_t arguments_taken_ = 0;
  size_t results_taken_ = 0;
  size_t sizes_taken_ = 0;
};

template <void Kernel(Call&)>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
               Numbers sizes, Numbers vmaps) {
  size_t instances = 1;
  for (size_t i = 0; i < vmaps.size(); i += 2) instances *= vmaps[i];
  try {
    // A kernel's checks are of shapes alone, so if any instance fails one, the first does.
    ParallelFor(pool, instances, [&](size_t instance) {
      XlaCall call(pool, arguments, results, sizes, vmaps, instance);
      Kernel(call);
    });
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("In a kernel of jaxreplay, ") + error.what());
  }
  return ffi::Error::Success();
}

auto Signature() {
  auto arrays = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets();
  return std::move(arrays).Attr<Numbers>("sizes").Attr<Numbers>("vmaps");
}

}  // namespace

// `KERNELS` in `_backend/library.py` lists these too.
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_gather, Run<Gather>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_scatter, Run<Scatter>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_descend, Run<Descend>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_set_leaves, Run<SetLeaves>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_read_entries, Run<ReadEntries>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_set_priorities, Run<SetPriorities>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_append, Run<Append>, Signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_random_bits, Run<RandomBits>, Signature());
#pragma GCC visibility pop

}  // namespace jaxreplay
