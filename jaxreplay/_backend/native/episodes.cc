// Finds where episodes end in the rings of steps. The JAX code is in `_index/episode_ends.py`.

#include <algorithm>
#include <vector>

#include "call.h"

namespace jaxreplay {
namespace {

constexpr int32_t kEnded = 2 | 4;  // The flags `terminated` and `truncated`.

// A packed `StepInfo`.
struct Info {
  int32_t obs_index;
  int32_t episode_step;
  int32_t flags;
};

// Returns the remainder from 0 to `length - 1`, also of a negative number.
int64_t Wrap(int64_t value, int64_t length) {
  if (value < 0) value += length;
  if (value >= length) value -= length;
  return InRange(value, length) ? value : (value % length + length) % length;
}

// A search for the last stored step of an episode. A *shift* counts steps from the row's own.
//
// If episodes are equally long, it takes three probes, where a bisection of a million steps takes
// twenty. It never takes much more than twice as many as that.
struct Search {
  size_t row;
  int64_t first_slot;  // Of its ring.
  int64_t ring_index;  // Of the row's step.
  int64_t obs_index;   // The same.
  int64_t low, high;   // The last step's shift is within these.
  int64_t probe;       // The shift to look at next. It is above `low`, and at most `high`.

  size_t SlotToProbe(int64_t length) const { return first_slot + Wrap(ring_index + probe, length); }

  void Narrow(Info probed, int64_t length) {
    // Each episode's end has put one more observation than steps between the two.
    int64_t ends_between = Wrap(Wrap(probed.obs_index - obs_index, length) - probe, length);
    int64_t guess;
    if (ends_between == 0) {
      low = probe;
      if (probed.flags & kEnded) high = probe;
      guess = std::min(2 * probe, Middle());
    } else if (ends_between == 1) {
      // That episode follows the row's. Its start is only a guess, since `episode_step` may count
      // steps that have left, or those of other episodes.
      high = probe - 1;
      guess = probe - probed.episode_step - 1;
    } else {
      high = probe - 1;
      int64_t mean_length = (probe - low) / ends_between;
      guess = std::min(low + mean_length, Middle());
    }
    probe = std::min(std::max(guess, low + 1), high);
  }

  int64_t Middle() const { return (low + high + 1) / 2; }
};

}  // namespace

// Counts the later steps of each slot's episode that are stored. A slot out of range has none.
//
//   sizes:   the number of rings, and the length of each
//   inputs:  the steps' info, the rings' extent[2, rings], slot[n]
//   results: the counts [n]
void StepsLeft(Call& call) {
  size_t rings = call.Size();
  size_t length = call.Size();
  Require(rings > 0 && length > 0, "there are no slots");
  auto info = call.Input<Info>(rings * length);
  auto extent = call.Input<int32_t>(2 * rings);
  auto slot = call.Input<int32_t>();
  auto steps_left = call.Result<int32_t>(slot.size);

  call.ForBlocks(slot.size, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; row++) {
      if (InRange(slot[row], rings * length)) Prefetch(&info[slot[row]]);
    }
    std::vector<Search> searches;
    searches.reserve(end - begin);
    for (size_t row = begin; row < end; row++) {
      steps_left[row] = 0;
      if (!InRange(slot[row], rings * length)) continue;
      size_t ring = slot[row] / length;
      int64_t first_slot = ring * length;
      int64_t ring_index = slot[row] - first_slot;
      int64_t size = std::min<int64_t>(extent[rings + ring], length);
      int64_t newest = size - 1 - Wrap(ring_index - extent[ring], length);
      if (newest <= 0) continue;
      int64_t obs_index = info[slot[row]].obs_index;
      searches.push_back({row, first_slot, ring_index, obs_index, 0, newest, newest});
    }

    // All searches make one probe at a time, so that their cache misses overlap.
    while (!searches.empty()) {
      for (const Search& search : searches) Prefetch(&info[search.SlotToProbe(length)]);
      size_t unfinished = 0;
      for (Search search : searches) {
        search.Narrow(info[search.SlotToProbe(length)], length);
        steps_left[search.row] = search.low;
        if (search.low < search.high) searches[unfinished++] = search;
      }
      searches.resize(unfinished);
    }
  });
}

}  // namespace jaxreplay
