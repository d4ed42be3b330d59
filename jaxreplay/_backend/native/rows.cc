// Reads and writes rows of bytes. The JAX code for both is in `_backend/rows.py`.

#include <algorithm>
#include <cstring>
#include <vector>

#include "call.h"

namespace jaxreplay {
namespace {

constexpr size_t kCacheLine = 64;      // Bytes.
constexpr size_t kPrefetched = 16384;  // Bytes at a time, so that they fit the nearest cache.

// Some bytes of each row, and the array to which they are copied.
struct Part {
  size_t start;
  size_t width;
  Array<std::byte> result;
};

void PrefetchAll(const std::byte* start, size_t width) {
  for (size_t offset = 0; offset < width; offset += kCacheLine) Prefetch(start + offset);
  Prefetch(start + width - 1);
}

// `memcpy` of a few bytes, in steps that the compiler inlines. The last step may overlap.
void CopyShort(std::byte* to, const std::byte* from, size_t width) {
  if (width >= 16) {
    for (size_t offset = 0; offset + 16 < width; offset += 16) {
      std::memcpy(to + offset, from + offset, 16);
    }
    std::memcpy(to + width - 16, from + width - 16, 16);
  } else if (width >= 8) {
    std::memcpy(to, from, 8);
    std::memcpy(to + width - 8, from + width - 8, 8);
  } else if (width == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, width);
  }
}

}  // namespace

// Copies parts of the rows at an index. An index out of range reads the nearest row.
//
//   sizes:   rows, the stride in bytes, and for each part its first byte and its width
//   inputs:  the array, index[n]
//   results: [n, width] for each part
void Gather(Call& call) {
  size_t rows = call.Size();
  size_t stride = call.Size();
  Require(rows > 0 && stride > 0, "the array is empty");
  auto array = call.Input<std::byte>(rows * stride);
  auto index = call.Input<int32_t>();
  size_t n = index.size;

  std::vector<Part> parts;
  parts.reserve(call.ResultsLeft());
  while (call.ResultsLeft()) {
    size_t start = call.Size();
    size_t width = call.Size();
    Require(start + width <= stride, "a part lies outside its row");
    parts.push_back({start, width, call.Result<std::byte>(n * width)});
  }

  auto row_at = [&](size_t i) {
    size_t row = std::clamp<int64_t>(index[i], 0, rows - 1);
    return array.At(row * stride, stride);
  };
  size_t group = kPrefetched / stride + 1;
  call.ForBlocks(n, [&](size_t begin, size_t end) {
    // Memory keeps up best with a loop that does nothing but prefetch.
    for (size_t first = begin; first < end; first += group) {
      size_t last = std::min(first + group, end);
      for (size_t i = first; i < last; i++) PrefetchAll(row_at(i), stride);
      for (size_t i = first; i < last; i++) {
        const std::byte* row = row_at(i);
        for (auto [start, width, result] : parts) {
          CopyShort(result.At(i * width, width), row + start, width);
        }
      }
    }
  });
}

// Writes rows at an index, and drops those whose index is out of range.
//
//   sizes:   rows, and the stride and the width of a row in bytes
//   updated: the array
//   inputs:  index[n], the new rows [n, width]
void Scatter(Call& call) {
  size_t rows = call.Size();
  size_t stride = call.Size();
  size_t width = call.Size();
  Require(width <= stride, "a row is wider than its stride");
  auto array = call.Updated<std::byte>(rows * stride);
  auto index = call.Input<int32_t>();
  auto values = call.Input<std::byte>(index.size * width);

  for (size_t i = 0; i < index.size; i++) {
    if (InRange(index[i], rows)) {
      std::memcpy(array.At(index[i] * stride, width), values.At(i * width, width), width);
    }
  }
}

}  // namespace jaxreplay
