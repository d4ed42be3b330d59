// What a kernel sees of a call: its arrays and sizes, in the order in which Python passed them.

#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "threads.h"

namespace jaxreplay {

// A call that fails a check raises an error in Python. It never touches memory that is not its own.
inline void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Whether an index from a state or an argument lies in [0, size).
inline bool InRange(int64_t index, size_t size) {
  return index >= 0 && static_cast<uint64_t>(index) < size;
}

// Starts to load a cache line. A loop that waits for its misses one by one is several times slower.
inline void Prefetch(const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

// XLA packs small arrays into one allocation, where a sanitizer cannot see their ends. So a build
// with sanitizers also turns on these assertions.
template <class T>
struct Array {
  T* data;
  size_t size;

  T& operator[](size_t i) const {
    assert(i < size);
    return data[i];
  }

  // Returns the address of `count` elements from `start` on.
  T* At(size_t start, [[maybe_unused]] size_t count) const {
    assert(start + count <= size);
    return data + start;
  }

  Array Slice(size_t begin, size_t end) const { return {At(begin, end - begin), end - begin}; }
};

// One value for each row, or a single one for all.
template <class T>
struct PerRow {
  Array<const T> values;

  T operator[](size_t row) const { return values[values.size == 1 ? 0 : row]; }
};

using Flag = uint8_t;  // A bool of JAX's. Any byte but 0 counts as true.

// An array of any type.
struct Bytes {
  std::byte* data;
  size_t size;
  size_t element_size;
};

// Under `vmap`, a kernel gets one of these for each instance. Each method takes the next of its
// kind, and an array must have at least `least` elements. The updated arrays come first.
class Call {
 public:
  Call(Threads& threads, Array<const int64_t> sizes, Array<Bytes> arguments, Array<Bytes> results)
      : threads_(threads), sizes_(sizes), arguments_(arguments), results_(results) {}

  size_t Size() {
    int64_t size = TakeFirst(sizes_, "a size is missing");
    Require(InRange(size, size_t{1} << 31), "a size is out of range");
    return size;
  }

  template <class T>
  Array<T> Updated(size_t least = 0) {
    Bytes before = NextArgument();
    Bytes after = NextResult();
    Require(before.size == 0 || before.data == after.data, "XLA did not alias an updated array");
    return As<T>(after, least);
  }

  template <class T>
  Array<const T> Input(size_t least = 0) {
    return As<const T>(NextArgument(), least);
  }

  template <class T>
  PerRow<T> InputPerRow(size_t rows) {
    Array<const T> values = Input<T>();
    Require(values.size == 1 || values.size == rows, "an array has the wrong number of rows");
    return {values};
  }

  template <class T>
  Array<T> Result(size_t least = 0) {
    return As<T>(NextResult(), least);
  }

  size_t ResultsLeft() const { return results_.size; }

  // Runs `step(begin, end)` on blocks of `rows` that are small enough for the caches. Other threads
  // may take some of them.
  template <class Step>
  void ForBlocks(size_t rows, const Step& step) {
    constexpr size_t kBlock = 512;
    ParallelFor(threads_, (rows + kBlock - 1) / kBlock, [&](size_t block) {
      step(block * kBlock, std::min((block + 1) * kBlock, rows));
    });
  }

 private:
  Bytes NextArgument() { return TakeFirst(arguments_, "an argument is missing"); }
  Bytes NextResult() { return TakeFirst(results_, "a result is missing"); }

  template <class T>
  static T TakeFirst(Array<T>& array, const char* if_empty) {
    Require(array.size > 0, if_empty);
    T first = array[0];
    array = array.Slice(1, array.size);
    return first;
  }

  template <class T>
  static Array<T> As(Bytes bytes, size_t least) {
    constexpr bool is_raw = std::is_same_v<const T, const std::byte>;
    Require(is_raw || bytes.element_size == alignof(T), "an array has the wrong dtype");
    size_t size = bytes.size / sizeof(T);
    Require(size >= least, "an array is too small");
    return {reinterpret_cast<T*>(bytes.data), size};
  }

  Threads& threads_;
  Array<const int64_t> sizes_;
  Array<Bytes> arguments_;
  Array<Bytes> results_;
};

// The kernels. Each is described where it is defined.
void Gather(Call& call);
void Scatter(Call& call);
void Descend(Call& call);
void SetLeaves(Call& call);
void ReadEntries(Call& call);
void SetPriorities(Call& call);
void Append(Call& call);
void RandomBits(Call& call);
void StepsLeft(Call& call);

}  // namespace jaxreplay
