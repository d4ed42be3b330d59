// Reads and writes rows of bytes. The JAX code for both is in `_backend/rows.py`.

#include <algorithm>
#include <cstring>
#include <vector>

#include "call.h"

namespace jaxreplay {
namespace {

constexpr size_t kCacheLine = 64;  // Bytes.
constexpr size_t kGroup = 16;      // While so many rows are copied, the next are prefetched.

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
  call.ForBlocks(n, [&](size_t begin, size_t end) {
    auto prefetch_group = [&](size_t first) {
      for (size_t i = first; i < std::min(first + kGroup, end); i++) PrefetchAll(row_at(i), stride);
    };
    prefetch_group(begin);
    for (size_t first = begin; first < end; first += kGroup) {
      prefetch_group(first + kGroup);
      size_t size = std::min(kGroup, end - first);
      const std::byte* group[kGroup];
      for (size_t i = 0; i < size; i++) group[i] = row_at(first + i);
      for (auto [start, width, result] : parts) {
        for (size_t i = 0; i < size; i++) {
          CopyShort(result.At((first + i) * width, width), group[i] + start, width);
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
