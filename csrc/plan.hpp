// Estimates that steer the search. They decide how long it takes, never what it finds.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "scan.hpp"

namespace weather {

// Pseudo-random positions, since evenly spaced ones could fall in step with a pattern in the data.
class Sampler {
public:
    explicit Sampler(uint64_t seed) : state_(seed) {}

    size_t below(size_t limit) {
        state_ = state_ * 6364136223846793005u + 1442695040888963407u;
        return static_cast<size_t>((state_ >> 32) * limit >> 32);
    }

private:
    uint64_t state_;
};

// How well each bit tells a span's items apart: -log2 of the chance that a pair still to be compared agrees on it.
// A fair bit weighs 1 and a constant bit 0. Bucketing on bits of total weight w keeps about 2^-w of the pairs.
class BitWeights {
public:
    explicit BitWeights(Span span) {
        static const auto weight_of = [] {
            std::array<float, kSamples + 1> table{};
            for (int differing = 0; differing <= kSamples; ++differing)
                table[differing] = -std::log2(std::max(1 - static_cast<float>(differing) / kSamples, 0.45f));
            return table;
        }();
        Sampler sampler(span.count);
        uint64_t counters[8] = {};  // byte j of counters[i] counts differences in bit 8j + i
        for (int sample = 0; sample < kSamples; ++sample) {
            const size_t first = sampler.below(span.loose), second = sampler.below(span.count);
            const uint64_t difference = span.items[first].hash ^ span.items[second].hash;
            for (int i = 0; i < 8; ++i) counters[i] += difference >> i & 0x0101010101010101u;
        }
        for (int bit = 0; bit < 64; ++bit) weights_[bit] = weight_of[counters[bit % 8] >> bit / 8 * 8 & 0xff];
    }

    double total(uint64_t bits) const {
        double sum = 0;
        for (; bits; bits &= bits - 1) sum += weights_[lowest_bit(bits)];
        return sum;
    }

    // The lowest of `bits` that weigh about `wanted` together; at least one.
    uint64_t take(uint64_t bits, double wanted) const {
        uint64_t rest = bits;
        do {
            wanted -= weights_[lowest_bit(rest)];
            rest &= rest - 1;
        } while (rest && wanted > weights_[lowest_bit(rest)] / 2);
        return bits ^ rest;
    }

private:
    static constexpr int kSamples = 96;  // at most 255, to fit a byte
    float weights_[64];
};

struct Plan {
    double cost;          // in comparisons
    double block_weight;  // of the bits to bucket on next; 0 to scan the span as it is
};

// The cheapest way to find the pairs that differ in at most `errors` of some bits whose total weight is `weight`.
// Cut into errors + depth blocks, such a pair agrees on `depth` of them: C(errors + depth, depth) ways to bucket.
inline Plan cheapest_plan(Span span, double weight, int errors) {
    const double bucketing_cost = 16.0 * span.count + 1000;
    Plan best{span.pairs(), 0};
    double ways = 1;
    for (int depth = 1; depth <= weight; ++depth) {
        ways *= static_cast<double>(errors + depth) / depth;
        if (ways * bucketing_cost >= best.cost) break;
        const double block_weight = weight / (errors + depth);
        const double cost = ways * (bucketing_cost + span.pairs() * std::exp2(-depth * block_weight));
        if (cost < best.cost) best = {cost, block_weight};
    }
    return best;
}

}  // namespace weather
