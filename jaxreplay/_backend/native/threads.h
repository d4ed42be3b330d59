// Shares a loop among XLA's threads, if it is long enough to be worth waking them.

#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

namespace jaxreplay {

// Has one of XLA's threads run a task.
using Threads = const std::function<void(std::function<void()>)>;

constexpr std::chrono::microseconds kWorkPerThread{20};

// Runs `step(i)` for each `i` below `count`. The steps must be independent, and alike: the first
// runs here, and its time tells how many threads the others need. Only the first may throw.
template <class Step>
void ParallelFor(Threads& schedule, size_t count, const Step& step) {
  if (count <= 1) {
    if (count == 1) step(0);
    return;
  }
  auto start = std::chrono::steady_clock::now();
  step(0);
  size_t worthwhile = (std::chrono::steady_clock::now() - start) * (count - 1) / kWorkPerThread;
  static const size_t cores = std::thread::hardware_concurrency();
  size_t threads = std::min({worthwhile, count - 1, cores});

  // A thread may wake after this function has returned. It then finds no step left to take, and
  // touches nothing but these counts. So nobody waits for a thread that has not started.
  struct Progress {
    std::atomic<size_t> taken{1};
    std::atomic<size_t> finished{1};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, shared_step = &step] {
    for (size_t i = progress->taken++; i < count; i = progress->taken++) {
      (*shared_step)(i);
      progress->finished++;
    }
  };
  for (size_t thread = 1; thread < threads; thread++) schedule(work);
  work();
  while (progress->finished < count) std::this_thread::yield();
}

}  // namespace jaxreplay
