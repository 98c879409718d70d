#include "pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

namespace sapwood {
namespace {

using namespace std::chrono_literals;

// Long enough to span the Python between two steps, since waking a thread takes tens of
// microseconds.
constexpr auto kHelperSpin = 1ms;
// A task that takes longer has probably lost its core, and the caller's may as well be free for it.
constexpr auto kCallerSpin = 200us;

// About what memory delivers while Python prepares a product. The last-level cache takes the
// excess.
constexpr size_t kMaxFetchedBytes = 1 << 20;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins and then sleeps until `value` is no longer `old`. Any other work for the core goes first.
void await_change(const std::atomic<int>& value, int old, std::chrono::microseconds spin) {
  const auto deadline = std::chrono::steady_clock::now() + spin;
  do {
    for (int i = 0; i < 512; ++i) {
      if (value.load(std::memory_order_acquire) != old) return;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  value.wait(old);
}

}  // namespace

Pool::Pool(int num_threads) : runs_(num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      helpers_.emplace_back(&Pool::help, this, thread);
    }
  } catch (const std::system_error&) {
    // Under a limit on processes, the threads that did start take the others' tasks.
  }
}

Pool::~Pool() {
  stopping_ = true;
  ++num_jobs_;
  num_jobs_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void Pool::dispatch(int count, const void* task, Call call) {
  if (count <= 1) {
    if (count) call(task, 0);
    return;
  }
  task_ = task;
  call_ = call;
  num_unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int64_t thread) { return int32_t(thread * count / num_threads()); };
  for (int thread = 0; thread < num_threads(); ++thread) {
    runs_[thread].left.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++num_jobs_;
  num_jobs_.notify_all();
  work(0);
  while (const int left = num_unfinished_) await_change(num_unfinished_, left, kCallerSpin);
}

void Pool::help(int thread) {
  for (int seen = 0; !stopping_;) {
    await_change(num_jobs_, seen, kHelperSpin);
    seen = num_jobs_;
    work(thread);
    fetch_expected(thread, seen);
  }
}

void Pool::expect(Memory memory) {
  expected_address_.store(memory.address, std::memory_order_relaxed);
  expected_bytes_.store(memory.num_bytes, std::memory_order_relaxed);
  expected_streams_.store(std::max(memory.num_streams, 1), std::memory_order_relaxed);
}

void Pool::fetch_expected(int thread, int job) const {
  const int streams = expected_streams_;
  const size_t gap = expected_bytes_ / streams, share = gap / num_threads();
  const uintptr_t begin = expected_address_ + thread * share;
  const uintptr_t end = begin + std::min(share, kMaxFetchedBytes / streams);
  for (uintptr_t line = begin; line < end && num_jobs_ == job; line += 64) {
    for (int i = 0; i < streams; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(line + i * gap), 0, 2);
    }
  }
}

void Pool::work(int thread) {
  int num_done = 0;
  for (int offset = 0; offset < num_threads(); ++offset) {
    auto& left = runs_[(thread + offset) % num_threads()].left;
    const bool is_own = offset == 0;
    for (Range range = left; range.begin < range.end;) {
      const Range rest{range.begin + is_own, range.end - !is_own};
      if (!left.compare_exchange_weak(range, rest)) continue;
      call_(task_, is_own ? range.begin : rest.end);
      ++num_done;
      range = rest;
    }
  }
  if (num_done && num_unfinished_.fetch_sub(num_done) == num_done) num_unfinished_.notify_one();
}

}  // namespace sapwood
