// Draws the tokens that reference/sampling.py draws, without sorting.
//
// The filters keep the best few tokens, however they combine. So take the winner among all; if the
// filters would have dropped it, take the winner among those that rank above it; and so on. Each
// round discards about half of the probability that is left.
#pragma once

#include "simd.h"

namespace sapwood {
namespace {

constexpr int32_t kNoToken = -1;

// A place in the order of tokens: by falling score, and then by id.
struct Rank {
  float score;
  int token;

  // Which of a vector of tokens, whose ids start at `first`, come before it.
  INLINE Ints is_below(Floats scores, int first) const {
    return (scores > score) | ((scores == score) & (lane_numbers() + first < token));
  }
};

class Scores {
 public:
  Scores(const float* values, int count) : values_(values), count_(count) {}

  // Token -1 if the scores hold NaN, or their largest is not finite.
  Rank best() const {
    Floats peaks = splat(-INFINITY);
    Ints tokens{}, faults{};
    for_each([&](Floats scores, int first) {
      tokens = scores > peaks ? lane_numbers() + first : tokens;
      peaks = max(scores, peaks);
      faults |= scores != scores;
    });
    const float peak = max_of(peaks);
    if (sum_of(faults) || !std::isfinite(peak)) return {peak, kNoToken};
    return {peak, -max_of(peaks == peak ? -tokens : Ints{} - count_)};
  }

  Rank draw(const Draw& draw, float peak) const {
    const Rank all{-INFINITY, 0};
    const float max_mass = draw.top_p < 1 ? draw.top_p * above(all, peak).mass : INFINITY;
    Rank winner = draw.min_p > 0 ? Rank{peak + std::log(draw.min_p), count_} : all;
    while (true) {
      winner = noisy_best(draw, winner);
      if (!draw.top_k && draw.top_p >= 1) return winner;
      const auto [count, mass] = above(winner, peak);
      if ((!draw.top_k || count < draw.top_k) && mass <= max_mass) return winner;
    }
  }

 private:
  struct Share {
    int count;
    float mass;  // the best token's is 1
  };

  INLINE void for_each(auto visit) const {
    int first = 0;
    for (; first + kLanes <= count_; first += kLanes) visit(load_floats(values_ + first), first);
    const Floats rest = load_floats(values_ + first, count_ - first);
    visit(lane_numbers() + first < count_ ? rest : splat(-INFINITY), first);
  }

  Share above(Rank rank, float peak) const {
    Ints counts{};
    Floats masses{};
    for_each([&](Floats scores, int first) {
      const Ints chosen = rank.is_below(scores, first);
      counts -= chosen;
      masses += chosen ? exp2((scores - peak) * kLog2E) : Floats{};
    });
    return {sum_of(counts), sum_of(masses)};
  }

  // The best by score plus Gumbel noise, among the tokens above `limit`.
  Rank noisy_best(const Draw& draw, Rank limit) const {
    const uint32_t key_high = draw.key_high + uint32_t(draw.position) * 0x9E3779B9;
    Rank winner{};
    float record = -INFINITY;
    for_each([&](Floats scores, int first) {
      const Bits bits = mix(mix(Bits(lane_numbers() + first) ^ draw.key_low) + key_high);
      const Floats numerators = __builtin_convertvector(Ints(bits & 0x7FFFFFFF), Floats) + 0.5f;
      const Floats uniform = min(numerators * 0x1p-31f, splat(1 - 0x1p-24f));
      // The noise is below -ln(uniform), which the exponent bounds: few tokens need logarithms.
      const Floats bound = __builtin_convertvector(127 - (Ints(uniform) >> 23), Floats) * 0.7f;
      const Ints hopeful = limit.is_below(scores, first) & (scores + bound >= record);
      if (!sum_of(hopeful)) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!hopeful[lane]) continue;
        const float noisy = scores[lane] - std::log(-std::log1p(-uniform[lane]));
        if (noisy > record) record = noisy, winner = {scores[lane], first + lane};
      }
    });
    return winner;
  }

  INLINE static Bits mix(Bits bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
  }

  const float* values_;
  int count_;
};

// Penalties, bias and temperature. Without any, `scores` may be `logits`.
void adjust(const Sampling& job, const Draw& draw, const float* logits, float* scores) {
  const int vocab = job.vocab_size;
  const int32_t* seen = job.seen + size_t(draw.row) * vocab;
  const float* bias = job.bias + size_t(draw.row) * vocab;
  if (scores != logits) std::memcpy(scores, logits, vocab * sizeof(float));
  for (int i = 0; draw.penalized && i < vocab; ++i) {
    if (!seen[i]) continue;
    const int uses = seen[i] >> 1;
    const float score =
        scores[i] - draw.frequency_penalty * uses - draw.presence_penalty * (uses > 0);
    scores[i] = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
  }
  if (draw.biased) {
    for (int i = 0; i < vocab; ++i) scores[i] += bias[i];
  }
  if (const float temperature = draw.temperature; temperature > 0) {
    for (int i = 0; i < vocab; ++i) scores[i] /= temperature;
  }
}

void sample(Pool& pool, const Sampling& job) {
  pool.run(job.num_draws, [&](size_t index) {
    const Draw& draw = job.draws[index];
    float* values = job.scores + index * job.vocab_size;
    adjust(job, draw, job.logits + index * job.vocab_size, values);
    const Scores scores(values, job.vocab_size);
    Rank chosen = scores.best();
    if (chosen.token != kNoToken && draw.temperature > 0) chosen = scores.draw(draw, chosen.score);
    job.token_ids[index] = chosen.token;
    job.last_token_ids[draw.row] = max(chosen.token, 0);
  });
}

}  // namespace
}  // namespace sapwood
