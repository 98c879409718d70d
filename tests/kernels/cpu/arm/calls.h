// Lets the tests, which need PyTorch and so run natively, call Arm's kernels in qemu.
//
// host.cpp takes detect.cpp's place in the Python module. Its levels pass each call down a pipe to
// guest.cpp, which has the real ones. Structures lie alike on both processors, so a call is only a
// number and the address of its arguments. The guest reads and writes the host's memory as a file.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <tuple>

#include "level.h"

namespace sapwood {

constexpr std::tuple kEntries{&Level::matrix_bytes, &Level::scratch_bytes,   &Level::pack,
                              &Level::unpack,       &Level::embed,           &Level::norm,
                              &Level::post_norm,    &Level::add_branches,    &Level::soft_cap,
                              &Level::linear,       &Level::low_rank_update, &Level::rope_and_store,
                              &Level::store_latent, &Level::attend,          &Level::attend_packed,
                              &Level::short_conv,   &Level::gated_delta,     &Level::ssd,
                              &Level::sample};
constexpr size_t kNumEntries = std::tuple_size_v<decltype(kEntries)>;
static_assert(sizeof(Level) == (1 + kNumEntries) * sizeof(void*), "list every function of a level");

// Calls `visit.operator()<index>()` for each of them.
void for_each_entry(auto visit) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    (visit.template operator()<Index>(), ...);
  }(std::make_index_sequence<kNumEntries>());
}

struct RemoteCall {
  size_t entry;
  const void* arguments;  // a tuple
};

// The guest's first message, with the last of its usable levels.
struct Greeting {
  char level[16];
  pid_t process;
};

inline void send(int pipe, const auto& message) {
  if (write(pipe, &message, sizeof message) != sizeof message) std::abort();
}

inline bool receive(int pipe, auto& message) {
  return read(pipe, &message, sizeof message) == sizeof message;
}

}  // namespace sapwood
