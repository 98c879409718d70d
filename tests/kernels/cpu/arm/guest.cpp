// Runs the host's calls on this processor's best level. See calls.h.
//
// A page of the host's is copied to the same address here when a kernel first touches it. What the
// call changed is copied back, and no more: the host's other threads may be using the rest.
#include <signal.h>
#include <sys/mman.h>

#include <cstring>
#include <span>

#include "calls.h"

using namespace sapwood;

namespace {

constexpr size_t kPageBytes = 4096, kPageWords = kPageBytes / 8;

struct Page {
  uint64_t* words;
  uint64_t before[kPageWords];
} pages[1 << 15];
size_t num_pages;

int host_memory;

void on_fault(int, siginfo_t* fault, void*) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(fault->si_addr) & -kPageBytes;
  if (num_pages == std::size(pages)) std::abort();
  Page& page = pages[num_pages++];
  page.words = reinterpret_cast<uint64_t*>(address);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  if (mmap(page.words, kPageBytes, PROT_READ | PROT_WRITE, flags, -1, 0) != page.words ||
      pread(host_memory, page.words, kPageBytes, address) != kPageBytes) {
    std::abort();
  }
  std::memcpy(page.before, page.words, kPageBytes);
}

void give_back(const Page& page) {
  for (size_t first = 0, end; first < kPageWords; first = end + 1) {
    for (end = first; end < kPageWords && page.words[end] != page.before[end];) ++end;
    const ssize_t size = 8 * (end - first);
    const uint64_t* run = page.words + first;
    if (size && pwrite(host_memory, run, size, reinterpret_cast<off_t>(run)) != size) std::abort();
  }
  munmap(page.words, kPageBytes);
}

template <class... Arguments>
size_t run(size_t (*function)(Arguments...), const void* arguments) {
  return std::apply(function, *static_cast<const std::tuple<Arguments...>*>(arguments));
}

// One thread, so that none can read a page which another has yet to fill.
template <class... Arguments>
size_t run(void (*function)(Pool&, Arguments...), const void* arguments) {
  static Pool pool(1);
  std::apply([&](Pool&, Arguments... rest) { function(pool, rest...); },
             *static_cast<const std::tuple<Pool&, Arguments...>*>(arguments));
  return 0;
}

}  // namespace

// The library's clears whole cache lines, and qemu cannot resume that instruction after a fault.
extern "C" void* __wrap_memset(void* to, int value, size_t size) {
  for (volatile char& byte : std::span(static_cast<char*>(to), size)) byte = value;
  return to;
}

int main(int, char** arguments) {
  host_memory = std::atoi(arguments[1]);
  const int to_host = std::atoi(arguments[2]);
  struct sigaction action = {};
  action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);

  const Level& level = *usable_levels().back();
  Greeting greeting{{}, getpid()};
  std::strcpy(greeting.level, level.name);
  send(to_host, greeting);
  for (RemoteCall call; receive(STDIN_FILENO, call);) {
    size_t result = 0;
    for_each_entry([&]<size_t Index> {
      if (call.entry == Index) result = run(level.*std::get<Index>(kEntries), call.arguments);
    });
    while (num_pages) give_back(pages[--num_pages]);
    send(to_host, result);
  }
}
