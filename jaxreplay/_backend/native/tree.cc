// Draws from a sum tree, and updates it. The JAX code is in `_index/weight_tree.py` and `tree.py`.
//
// Floats are added in the same order as there, so that both give the same bits. A short loop
// is marked `unroll 1` where GCC would otherwise unroll it, instead of making vector code of it.

#include <algorithm>
#include <array>
#include <cstring>

#include "call.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define MAY_HAVE_AVX2
#include <immintrin.h>
#endif

namespace jaxreplay {
namespace {

constexpr size_t kFanBits = 4;
constexpr size_t kFan = 1 << kFanBits;  // The children of a node.
constexpr size_t kMostLevels = 8;

// A tree's levels, from the leaves up. The last has the root's children, and then the root.
template <class Float>
using Levels = std::array<Array<Float>, kMostLevels>;

size_t Depth(Call& call) {
  size_t depth = call.Size();
  Require(0 < depth && depth <= kMostLevels, "a tree has too few or too many levels");
  return depth;
}

// Returns the children of a node. A node that is out of range, which only a damaged tree can lead
// to, has those of the last one.
template <class Float>
Float* Children(Array<Float> level, uint32_t node) {
  size_t last = level.size / kFan - 1;
  return level.At(std::min<size_t>(node, last) * kFan, kFan);
}

// The random numbers of one level, as `words` and `fractions` in `_base/random.py` make them.
struct Fractions {
  uint32_t first_salt;  // Plus the number in the batch of the row that counts as 0 here.
  uint32_t second_salt;

  static uint32_t Scramble(uint32_t word) {
    word = (word ^ (word >> 16)) * 0x85EBCA6B;
    word = (word ^ (word >> 13)) * 0xC2B2AE35;
    return word ^ (word >> 16);
  }

  float operator[](uint32_t row) const {
    int32_t half = Scramble(Scramble(row + first_salt) ^ second_salt) >> 1;
    return std::min((static_cast<float>(half) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  }
};

// Returns the float before a positive one. For 0 it returns a NaN.
float JustBelow(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits--;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

// Returns the first child whose running sum passes this fraction of the total.
uint32_t Choose(const float* children, float fraction) {
  float sums[kFan] = {children[0]};
  for (size_t child = 1; child < kFan; child++) sums[child] = sums[child - 1] + children[child];
  float total = sums[kFan - 1];
  float target = fraction * total < JustBelow(total) ? fraction * total : JustBelow(total);
  uint32_t passed = 0;
  for (size_t child = 0; child < kFan - 1; child++) passed += sums[child] <= target;
  return passed;
}

#ifdef MAY_HAVE_AVX2

constexpr size_t kLanes = 8;

// `Choose` for eight rows at once, each in a lane of its own.
__attribute__((target("avx2"))) void ChooseEight(const float* const children[kLanes],
                                                 const float fractions[kLanes],
                                                 uint32_t chosen[kLanes]) {
  __m256 sums[kFan];
  // Transpose four children at a time, so that sums[child] has that child of each row.
  for (size_t child = 0; child < kFan; child += 4) {
    __m256 rows[4];
    for (size_t i = 0; i < 4; i++) {
      __m256 lower = _mm256_castps128_ps256(_mm_loadu_ps(children[i] + child));
      rows[i] = _mm256_insertf128_ps(lower, _mm_loadu_ps(children[i + 4] + child), 1);
    }
    __m256 front_01 = _mm256_unpacklo_ps(rows[0], rows[1]);
    __m256 front_23 = _mm256_unpacklo_ps(rows[2], rows[3]);
    __m256 back_01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    __m256 back_23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    sums[child] = _mm256_shuffle_ps(front_01, front_23, _MM_SHUFFLE(1, 0, 1, 0));
    sums[child + 1] = _mm256_shuffle_ps(front_01, front_23, _MM_SHUFFLE(3, 2, 3, 2));
    sums[child + 2] = _mm256_shuffle_ps(back_01, back_23, _MM_SHUFFLE(1, 0, 1, 0));
    sums[child + 3] = _mm256_shuffle_ps(back_01, back_23, _MM_SHUFFLE(3, 2, 3, 2));
  }
  for (size_t child = 1; child < kFan; child++) {
    sums[child] = _mm256_add_ps(sums[child - 1], sums[child]);
  }
  __m256 total = sums[kFan - 1];
  __m256i just_below = _mm256_sub_epi32(_mm256_castps_si256(total), _mm256_set1_epi32(1));
  __m256 product = _mm256_mul_ps(_mm256_loadu_ps(fractions), total);
  __m256 target = _mm256_min_ps(product, _mm256_castsi256_ps(just_below));
  __m256i passed = _mm256_setzero_si256();
  for (size_t child = 0; child < kFan - 1; child++) {
    __m256 minus_one_if_passed = _mm256_cmp_ps(sums[child], target, _CMP_LE_OQ);
    passed = _mm256_sub_epi32(passed, _mm256_castps_si256(minus_one_if_passed));
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(chosen), passed);
}

// `StepDown` for as many whole groups of eight rows as there are. Returns how many rows that was.
__attribute__((target("avx2"))) size_t StepDownInEights(Array<const float> level,
                                                        Array<const float> below,
                                                        Fractions fractions, Array<uint32_t> node) {
  size_t row = 0;
  for (; row + kLanes <= node.size; row += kLanes) {
    uint32_t* nodes = node.At(row, kLanes);
    const float* children[kLanes];
    float fraction[kLanes];
    uint32_t chosen[kLanes];
    for (size_t i = 0; i < kLanes; i++) children[i] = Children(level, nodes[i]);
#pragma GCC unroll 1
    for (uint32_t i = 0; i < kLanes; i++) fraction[i] = fractions[static_cast<uint32_t>(row) + i];
    ChooseEight(children, fraction, chosen);
    for (size_t i = 0; i < kLanes; i++) nodes[i] = nodes[i] * kFan + chosen[i];
    for (size_t i = 0; i < kLanes; i++) Prefetch(Children(below, nodes[i]));
  }
  return row;
}

#endif

// Moves each row from its node to a child in `level`, and prefetches its children in `below`.
void StepDown(Array<const float> level, Array<const float> below, Fractions fractions,
              Array<uint32_t> node) {
  size_t row = 0;
#ifdef MAY_HAVE_AVX2
  if (__builtin_cpu_supports("avx2")) row = StepDownInEights(level, below, fractions, node);
#endif
  for (; row < node.size; row++) {
    node[row] = node[row] * kFan + Choose(Children(level, node[row]), fractions[row]);
    Prefetch(Children(below, node[row]));
  }
}

// Adds neighbours, then neighbouring sums, and so on.
float PairwiseSum(const float* children) {
  float quarters[4];
#pragma GCC unroll 1
  for (size_t i = 0; i < 4; i++) {
    const float* four = children + 4 * i;
    quarters[i] = (four[0] + four[1]) + (four[2] + four[3]);
  }
  return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
}

}  // namespace

// Draws leaves in proportion to their weights. A whole block descends one level at a time, so
// that its cache misses overlap.
//
//   sizes:   the number of levels
//   inputs:  the levels from the leaves up, salts[2, levels]
//   results: index[n], weight[n]
void Descend(Call& call) {
  size_t depth = Depth(call);
  Levels<const float> levels;
  for (size_t i = 0; i < depth; i++) levels[i] = call.Input<float>(kFan);
  auto salts = call.Input<uint32_t>(2 * depth);
  auto node = call.Result<uint32_t>();
  auto weight = call.Result<float>(node.size);

  call.ForBlocks(node.size, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; row++) node[row] = 0;
    for (size_t step = 0; step < depth; step++) {
      size_t height = depth - 1 - step;
      Array<const float> below = levels[height == 0 ? 0 : height - 1];
      Fractions fractions{salts[step] + static_cast<uint32_t>(begin), salts[depth + step]};
      StepDown(levels[height], below, fractions, node.Slice(begin, end));
    }
    for (size_t row = begin; row < end; row++) {
      weight[row] = Children(levels[0], node[row] / kFan)[node[row] % kFan];
    }
  });
}

// Sets the leaves whose index is in range, and recomputes all that lies above them.
//
//   sizes:   the capacity, the number of levels
//   updated: the levels from the leaves up
//   inputs:  index[n], weight[n]
void SetLeaves(Call& call) {
  size_t capacity = call.Size();
  Require(capacity > 0, "a tree has no leaves");
  size_t depth = Depth(call);
  auto nodes_at = [&](size_t height) { return ((capacity - 1) >> kFanBits * height) + 1; };
  Levels<float> levels;
  for (size_t i = 0; i < depth; i++) levels[i] = call.Updated<float>(std::max(nodes_at(i), kFan));
  Array<float> top = levels[depth - 1];
  Require(top.size > kFan, "a tree has no root");
  auto index = call.Input<int32_t>();
  size_t n = index.size;
  auto weight = call.Input<float>(n);

  for (size_t row = 0; row < n; row++) {
    if (InRange(index[row], capacity)) levels[0][index[row]] = weight[row];
  }
  for (size_t height = 1; height < depth; height++) {
    auto recompute = [level = levels[height], below = levels[height - 1]](size_t node) {
      level[node] = PairwiseSum(Children(below, node));
    };
    if (nodes_at(height) <= n) {  // It is less work to recompute the whole level.
      for (size_t node = 0; node < nodes_at(height); node++) recompute(node);
      continue;
    }
    for (size_t row = 0; row < n; row++) {
      if (InRange(index[row], capacity)) recompute(index[row] >> kFanBits * height);
    }
  }
  top[kFan] = PairwiseSum(Children(top, 0));
}

}  // namespace jaxreplay
