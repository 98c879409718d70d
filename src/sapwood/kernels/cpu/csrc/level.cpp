// Compiled once for each level, with SAPWOOD_LEVEL as its name and its instructions allowed.
//
// The kernels have internal linkage, so that the linker cannot give one level another's copy.
#include "level.h"

#include "attention.h"
#include "junction.h"
#include "linear.h"
#include "lora.h"
#include "packed.h"
#include "packing.h"
#include "rope.h"
#include "sampling.h"
#include "scan.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace sapwood {

const Level SAPWOOD_LEVEL = {
    .name = NAME_OF(SAPWOOD_LEVEL),
    .matrix_bytes = matrix_bytes,
    .scratch_bytes = scratch_bytes,
    .pack = transfer<true>,
    .unpack = transfer<false>,
    .embed = embed,
    .norm = norm,
    .post_norm = post_norm,
    .add_branches = add_branches,
    .soft_cap = soft_cap,
    .linear = linear,
    .low_rank_update = low_rank_update,
    .rope_and_store = rope_and_store<Rope>,
    .store_latent = rope_and_store<LatentRope>,
    .attend = attend,
    .attend_packed = attend_packed,
    .short_conv = short_conv,
    .gated_delta = gated_delta,
    .ssd = ssd,
    .sample = sample,
};

}  // namespace sapwood
