// Reads and writes the slot table. The JAX code is in `_index/table.py` and `_buffers/insert.py`.

#include <algorithm>

#include "call.h"

namespace jaxreplay {
namespace {

constexpr uint32_t kHidden = 1u << 31;

// A packed entry. A free slot's is all zeros.
struct Entry {
  uint32_t high;  // The serial number's high word, and kHidden.
  uint32_t low;
  int32_t priority;  // In sortable form.
  int32_t version;
};

// Turns a float's bits into an integer of the same order, and back.
int32_t KeepOrder(int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The results from which Python makes `Entries`.
struct Columns {
  Array<uint32_t> high, low;
  Array<int32_t> priority_bits, version;
  Array<Flag> hidden;

  Columns(Call& call, size_t n)
      : high(call.Result<uint32_t>(n)),
        low(call.Result<uint32_t>(n)),
        priority_bits(call.Result<int32_t>(n)),
        version(call.Result<int32_t>(n)),
        hidden(call.Result<Flag>(n)) {}

  void Set(size_t row, Entry entry) const {
    high[row] = entry.high & ~kHidden;
    low[row] = entry.low;
    priority_bits[row] = KeepOrder(entry.priority);
    version[row] = entry.version;
    hidden[row] = (entry.high & kHidden) != 0;
  }
};

// A state's 64-bit counters.
struct Counts {
  Array<uint32_t> high, low;

  explicit Counts(Call& call)
      : high(call.Updated<uint32_t>()), low(call.Updated<uint32_t>(high.size)) {}

  uint64_t Get(size_t place) const {
    Require(place < high.size, "there is no such counter");
    return uint64_t{high[place]} << 32 | low[place];
  }

  void Add(size_t place, uint64_t amount) const {
    uint64_t sum = Get(place) + amount;
    high[place] = sum >> 32;
    low[place] = sum;
  }
};

}  // namespace

// Unpacks the entries of some slots. A slot out of range reads as a free one.
//
//   sizes:   the capacity
//   inputs:  the entries, slot[n]
//   results: `Columns`
void ReadEntries(Call& call) {
  size_t capacity = call.Size();
  auto entries = call.Input<Entry>(capacity);
  auto slot = call.Input<int32_t>();
  Columns columns(call, slot.size);

  call.ForBlocks(slot.size, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; row++) {
      if (InRange(slot[row], capacity)) Prefetch(&entries[slot[row]]);
    }
    for (size_t row = begin; row < end; row++) {
      columns.Set(row, InRange(slot[row], capacity) ? entries[slot[row]] : Entry{});
    }
  });
}

// Sets the good priorities of the items that are still stored. If an id repeats, the largest wins.
//
//   sizes:   the capacity, the place of the counter `ignored_updates`
//   updated: the entries, the largest priority so far, `Counts`
//   inputs:  the ids' slot[n], high[n] and low[n]; priority, mask and good for each row
//   results: the slots that were written [n], and their new `Columns`
void SetPriorities(Call& call) {
  size_t capacity = call.Size();
  size_t ignored_place = call.Size();
  auto entries = call.Updated<Entry>(capacity);
  int32_t& largest_bits = call.Updated<int32_t>(1)[0];  // It is positive, so its bits are in order.
  Counts counts(call);
  auto slot = call.Input<int32_t>();
  size_t n = slot.size;
  auto high = call.Input<uint32_t>(n);
  auto low = call.Input<uint32_t>(n);
  auto priority_bits = call.InputPerRow<int32_t>(n);
  auto mask = call.InputPerRow<Flag>(n);
  auto good = call.InputPerRow<Flag>(n);
  auto written = call.Result<int32_t>(n);
  Columns columns(call, n);

  auto is_stored = [&](size_t row) {
    if (!InRange(slot[row], capacity)) return false;
    Entry entry = entries[slot[row]];
    bool is_null = high[row] == 0 && low[row] == 0;
    return !is_null && (entry.high & ~kHidden) == high[row] && entry.low == low[row];
  };

  for (size_t row = 0; row < n; row++) {
    if (InRange(slot[row], capacity)) Prefetch(&entries[slot[row]]);
  }
  size_t ignored = 0;
  for (size_t row = 0; row < n; row++) {
    bool is_meant = mask[row] && is_stored(row);
    ignored += is_meant && !good[row];
    written[row] = is_meant && good[row] ? slot[row] : capacity + is_meant;
    if (InRange(written[row], capacity)) entries[slot[row]].priority = INT32_MIN;
  }
  counts.Add(ignored_place, ignored);
  for (size_t row = 0; row < n; row++) {
    if (!InRange(written[row], capacity)) continue;
    int32_t& priority = entries[written[row]].priority;
    priority = std::max(priority, KeepOrder(priority_bits[row]));
    largest_bits = std::max(largest_bits, priority_bits[row]);
  }
  for (size_t row = 0; row < n; row++) {
    columns.Set(row, InRange(written[row], capacity) ? entries[written[row]] : Entry{});
  }
}

// Gives the wanted rows the next slots of the ring and the next serial numbers, writes their
// entries, and counts them.
//
//   sizes:   the capacity; whether a full ring overwrites; the places of the counters `added`,
//            `displaced` and `refused_full`
//   updated: the entries, `Counts`, the ring's tail and size
//   inputs:  the ring's slots, whether they are mixed, wanted[n], priority[n], version[n]
//   results: accepted[n]; the ids' slot[n], high[n] and low[n]; the slot to write each row to [n]
void Append(Call& call) {
  size_t capacity = call.Size();
  Require(capacity > 0, "the ring is empty");
  bool overwrites = call.Size();
  size_t added_place = call.Size();
  size_t displaced_place = call.Size();
  size_t refused_place = call.Size();
  auto entries = call.Updated<Entry>(capacity);
  Counts counts(call);
  auto extent = call.Updated<uint32_t>(2);
  auto ring = call.Input<int32_t>(capacity);
  bool is_mixed = call.Input<Flag>(1)[0];
  auto wanted = call.Input<Flag>();
  size_t n = wanted.size;
  auto priority_bits = call.Input<int32_t>(n);
  auto version = call.Input<int32_t>(n);
  auto accepted = call.Result<Flag>(n);
  auto slot = call.Result<int32_t>(n);
  auto high = call.Result<uint32_t>(n);
  auto low = call.Result<uint32_t>(n);
  auto target = call.Result<int32_t>(n);

  size_t tail = extent[0] % capacity;
  size_t size = std::min<size_t>(extent[1], capacity);
  size_t free = capacity - size;
  size_t num_wanted = 0;
  for (size_t row = 0; row < n; row++) num_wanted += wanted[row] != 0;
  size_t num_accepted = overwrites ? num_wanted : std::min(num_wanted, free);
  uint64_t first_serial = counts.Get(added_place) + 1;

  size_t rank = 0;  // How many earlier rows are wanted.
  for (size_t row = 0; row < n; row++) {
    size_t place = (tail + rank) % capacity;
    uint64_t serial = first_serial + std::min(rank, num_accepted);
    accepted[row] = wanted[row] && rank < num_accepted;
    slot[row] = is_mixed ? ring[place] : place;
    high[row] = serial >> 32;
    low[row] = serial;
    // In a batch that is larger than the ring, later rows displace the first ones.
    bool stays = accepted[row] && num_accepted - rank <= capacity;
    target[row] = stays ? slot[row] : capacity;
    if (InRange(target[row], capacity)) {
      entries[target[row]] = {high[row], low[row], KeepOrder(priority_bits[row]), version[row]};
    }
    rank += wanted[row] != 0;
  }

  extent[0] = (tail + num_accepted) % capacity;
  extent[1] = std::min(size + num_accepted, capacity);
  counts.Add(added_place, num_accepted);
  counts.Add(displaced_place, num_accepted - std::min(num_accepted, free));
  counts.Add(refused_place, num_wanted - num_accepted);
}

}  // namespace jaxreplay
