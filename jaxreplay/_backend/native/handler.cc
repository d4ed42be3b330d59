// The functions that XLA calls. Each runs one kernel, once for each instance of a `vmap`.

#include <exception>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreplay {
namespace {

namespace ffi = xla::ffi;

using Numbers = ffi::Span<const int64_t>;

Bytes BytesOf(ffi::AnyBuffer array) {
  size_t element_size = ffi::ByteWidth(array.element_type());
  auto data = static_cast<std::byte*>(array.untyped_data());
  return {data, array.element_count() * element_size, element_size};
}

// Narrows each array, of arguments and then results, to the part that belongs to an instance.
// `vmaps` has two numbers for each `vmap` around the call, from the outermost on: its size, and a
// bit for each argument that it maps over. It maps over every result.
void KeepOwnParts(std::vector<Bytes>& arrays, size_t arguments, Numbers vmaps, size_t instance) {
  for (size_t i = 0; i < vmaps.size(); i += 2) {
    size_t size = vmaps[i];
    uint64_t mapped = vmaps[i + 1];
    for (size_t number = 0; number < arrays.size(); number++) {
      if (number < arguments && !(mapped >> number & 1)) continue;
      arrays[number].size /= size;
      arrays[number].data += instance % size * arrays[number].size;
    }
    instance /= size;
  }
}

template <void Kernel(Call&)>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
               Numbers sizes, Numbers vmaps) {
  Threads threads = [&](std::function<void()> task) { pool.Schedule([task] { task(); }); };
  size_t instances = 1;
  for (size_t i = 0; i < vmaps.size(); i += 2) instances *= vmaps[i];

  auto run_instance = [&](size_t instance) {
    std::vector<Bytes> arrays;
    arrays.reserve(arguments.size() + results.size());
    for (size_t i = 0; i < arguments.size(); i++) {
      arrays.push_back(BytesOf(*arguments.get<ffi::AnyBuffer>(i)));
    }
    for (size_t i = 0; i < results.size(); i++) {
      arrays.push_back(BytesOf(**results.get<ffi::AnyBuffer>(i)));
    }
    KeepOwnParts(arrays, arguments.size(), vmaps, instance);
    Array<Bytes> all{arrays.data(), arrays.size()};
    Call call(threads, {sizes.begin(), sizes.size()}, all.Slice(0, arguments.size()),
              all.Slice(arguments.size(), all.size));
    Kernel(call);
  };
  try {
    Require(arguments.size() < 64, "there are too many arguments");
    // A kernel's checks are of shapes alone, so if any instance fails one, the first does.
    ParallelFor(threads, instances, run_instance);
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
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxreplay_steps_left, Run<StepsLeft>, Signature());
#pragma GCC visibility pop

}  // namespace jaxreplay
