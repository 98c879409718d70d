// Threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace sapwood {

// Each thread starts on a run of neighbouring tasks, so that it reads memory in order, and then
// takes what is left from the far end of the others' runs. The caller works too, and waits for
// tasks rather than for threads: a helper that sleeps or has lost its core is simply not needed.
class Pool {
 public:
  // What a job's tasks read in order, as so many equal streams side by side.
  struct Memory {
    uintptr_t address;
    size_t num_bytes;
    int num_streams;
  };

  explicit Pool(int num_threads);
  ~Pool();

  int num_threads() const { return static_cast<int>(runs_.size()); }

  // Calls `task(0)` to `task(count - 1)`, and returns when all have. One caller at a time.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* t, int index) { (*static_cast<const Task*>(t))(index); });
  }

  // Says which memory a coming job's tasks will read. While the caller is busy with other
  // things, each helper fetches the start of its share.
  void expect(Memory memory);

 private:
  using Call = void (*)(const void* task, int index);
  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Run {
    std::atomic<Range> left{Range{0, 0}};
  };

  void dispatch(int count, const void* task, Call call);
  void help(int thread);
  void work(int thread);
  void fetch_expected(int thread, int job) const;

  std::vector<Run> runs_;  // by thread; the caller's is first
  std::vector<std::thread> helpers_;
  // A thread reads these only once it holds a task, which keeps the job from ending.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> num_jobs_{0};
  std::atomic<uintptr_t> expected_address_{0}, expected_bytes_{0};  // only ever a hint
  std::atomic<int> expected_streams_{1};
  alignas(64) std::atomic<int> num_unfinished_{0};
};

}  // namespace sapwood
