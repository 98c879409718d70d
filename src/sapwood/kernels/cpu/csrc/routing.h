// Chooses each token's experts, and lists the choices by expert. It is the same at every level.
//
// A pair is one choice: token x choices a token + rank.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "pool.h"

namespace sapwood {

// `Routing` of interface.py.
struct Routing {
  int num_chosen;
  bool sigmoid, renormalize;
  float scale;
  const float* bias;
  int num_groups, num_chosen_groups, num_group_scores;
  float logit_scale;
  const float *logit_bias, *expert_scales;
};

class Choices {
 public:
  // `logits` is [tokens, stride], and the experts' come first.
  Choices(Pool& pool, const Routing& routing, const float* logits, int stride, int num_tokens,
          int num_experts)
      : shares(num_tokens * routing.num_chosen),
        places(shares.size()),
        tokens(shares.size()),
        firsts(num_experts + 1) {
    std::vector<int> chosen(shares.size());
    pool.run(num_tokens, [&](size_t token) {
      const size_t first = token * routing.num_chosen;
      choose(routing, logits + token * stride, num_experts, &chosen[first], &shares[first]);
    });
    for (const int expert : chosen) ++firsts[expert];
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    for (int pair = chosen.size() - 1; pair >= 0; --pair) {
      places[pair] = --firsts[chosen[pair]];
      tokens[places[pair]] = pair / routing.num_chosen;
    }
  }

  std::vector<float> shares;    // by pair
  std::vector<int32_t> places;  // by pair: where it is listed
  std::vector<int32_t> tokens;  // by place
  std::vector<int32_t> firsts;  // by expert, and one more: its first place

 private:
  static constexpr float kOut = -std::numeric_limits<float>::infinity();

  // The index of the highest value, which is then out of the running.
  static int take_best(float* values, int count) {
    float* best = std::max_element(values, values + count);
    *best = kOut;
    return best - values;
  }

  static void close_lesser_groups(const Routing& routing, std::vector<float>& merits) {
    const int size = merits.size() / routing.num_groups;
    std::vector<float> left = merits, worths(routing.num_groups), open(merits.size(), kOut);
    for (int group = 0, first = 0; group < routing.num_groups; ++group, first += size) {
      for (int i = 0; i < routing.num_group_scores; ++i) {
        worths[group] += merits[first + take_best(&left[first], size)];
      }
    }
    for (int i = 0; i < routing.num_chosen_groups; ++i) {
      const int first = take_best(worths.data(), routing.num_groups) * size;
      std::copy_n(&merits[first], size, &open[first]);
    }
    merits = open;
  }

  // Even NaN chooses real experts, and leaves its mark in their shares.
  static void choose(const Routing& routing, const float* logits, int count, int* chosen,
                     float* shares) {
    std::vector<float> scores(count), merits(count);
    for (int i = 0; i < count; ++i) {
      const float bias = routing.logit_bias ? routing.logit_bias[i] : 0;
      scores[i] = logits[i] * routing.logit_scale + bias;
    }
    const float peak = *std::max_element(scores.begin(), scores.end());
    for (float& score : scores) {
      score = routing.sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - peak);
    }
    const float total = routing.sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.f);
    for (int i = 0; i < count; ++i) {
      scores[i] /= total;
      merits[i] = scores[i] + (routing.bias ? routing.bias[i] : 0);
    }
    if (routing.num_chosen_groups < routing.num_groups) close_lesser_groups(routing, merits);
    float chosen_total = 1e-20f;
    for (int rank = 0; rank < routing.num_chosen; ++rank) {
      chosen[rank] = take_best(merits.data(), count);
      chosen_total += shares[rank] = scores[chosen[rank]];
    }
    const float factor = routing.renormalize ? routing.scale / chosen_total : routing.scale;
    for (int rank = 0; rank < routing.num_chosen; ++rank) {
      shares[rank] *= factor * (routing.expert_scales ? routing.expert_scales[chosen[rank]] : 1);
    }
  }
};

}  // namespace sapwood
