// One level, which runs in the command that SAPWOOD_TEST_GUEST gives. See calls.h.
#include <fcntl.h>
#include <sys/resource.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "calls.h"

namespace sapwood {
namespace {

int to_guest, from_guest;

template <class Result, class... Arguments>
void forward(Result (*&function)(Arguments...), auto entry) {
  function = [](Arguments... arguments) {
    const std::tuple<Arguments...> all(arguments...);
    send(to_guest, RemoteCall{decltype(entry)::value, &all});
    size_t result;
    if (!receive(from_guest, result)) std::abort();
    return Result(result);
  };
}

Level start_guest() {
  int replies[2];
  const int memory = open("/proc/self/mem", O_RDWR);
  if (memory < 0 || pipe(replies)) throw std::runtime_error("cannot share memory with a guest");
  // With no limit on its stack, Linux maps a process's memory far from where it maps ours.
  const std::string command = "ulimit -s unlimited && exec $SAPWOOD_TEST_GUEST " +
                              std::to_string(memory) + " " + std::to_string(replies[1]);
  to_guest = fileno(popen(command.c_str(), "we")), from_guest = replies[0];
  close(memory), close(replies[1]);
  static Greeting greeting;
  if (!receive(from_guest, greeting)) throw std::runtime_error("the guest did not start");
  const rlimit small{1 << 20, 1 << 20};  // or reading our stack would only grow qemu's
  prlimit(greeting.process, RLIMIT_STACK, &small, nullptr);
  Level level{greeting.level};
  for_each_entry([&]<size_t Index> {
    forward(level.*std::get<Index>(kEntries), std::integral_constant<size_t, Index>());
  });
  return level;
}

}  // namespace

std::vector<const Level*> usable_levels() {
  static const Level level = start_guest();
  return {&level};
}

}  // namespace sapwood
