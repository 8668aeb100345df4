// Connected components of 64-bit hashes under "Hamming distance <= radius". docs/hashing.md explains the method.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "buckets.hpp"
#include "disjoint_sets.hpp"
#include "parallel.hpp"
#include "plan.hpp"
#include "scan.hpp"

namespace weather {

constexpr uint64_t kAllBits = ~uint64_t{0};

// The pairs that a search must link: those within `radius` that differ in at most `errors` of the bits in `open`.
struct Query {
    int radius;
    uint64_t open;
    int errors;
};

class Linker {
public:
    Linker(int radius, DisjointSets& sets) : radius_(radius), sets_(sets) {}

    // Takes a block of the open bits. A pair either agrees on it, and so meets in one of its buckets, or spends one of
    // its errors there. Both cases go on without the block: the first by recursion, the second in the loop.
    // `may_reopen` allows a fresh start on all 64 bits; it is true only as spans shrink, so the recursion ends.
    void search(Span span, Query query, bool may_reopen, size_t threads) {
        if (span.count > kScanBelow) settle(span);
        if (span.count <= kScanBelow || span.loose <= kFewLoose) return scan(span, radius_, sets_, threads);
        if (span.count < kThreadFrom) threads = 1;

        BitWeights weights(span);
        auto plan_for = [&](Query option) { return cheapest_plan(span, weights.total(option.open), option.errors); };
        Plan plan = plan_for(query);
        auto is_costly = [&] { return plan.cost > kCostlyPerItem * span.count; };
        auto reassess = [&] {
            settle(span);
            if (span.loose) weights = BitWeights(span);
        };

        if (const Query fresh{query.radius, kAllBits, query.radius}; may_reopen && is_costly())
            if (plan_for(fresh).cost < plan.cost / 2) plan = plan_for(query = fresh);

        // Skewed bits suggest a dense core, which buckets cannot thin out. A cheap search for closer pairs links most
        // of it, after which its pairs need no comparing.
        if (query.errors > 0 && is_costly() && weights.total(query.open) < 0.75 * popcount(query.open)) {
            search(span, {query.radius / 2, query.open, query.errors / 2}, false, threads);
            span.loose = span.count;  // that search reordered the items
            reassess();
            plan = plan_for(query);
        }

        std::optional<Buckets> buckets;
        while (plan.block_weight > 0) {
            // More buckets than this would be mostly empty or, for a large span, fall out of the cache.
            const double most_bits = span.count > kCachedItems ? 12 : std::log2(span.count) + 0.5;
            const double weight = std::min(plan.block_weight, most_bits + 1);
            const uint64_t block = weights.take(query.open, weight);
            const int bits = static_cast<int>(std::min({popcount(block) + 1.0, weight + 3, most_bits + 1}));
            query.open &= ~block;
            if (!buckets) buckets.emplace(span.count);
            buckets->fill(span, block, bits);
            search_buckets(*buckets, span, span.count * std::exp2(-std::min<double>(weight, bits)), query, threads);
            if (--query.errors < 0) return;
            if (span.count > kReassessFrom) reassess();
            plan = plan_for(query);
        }
        scan(span, radius_, sets_, threads);
    }

private:
    static constexpr size_t kScanBelow = 48;
    static constexpr size_t kFewLoose = 16;
    static constexpr size_t kReassessFrom = 2048;
    static constexpr size_t kThreadFrom = 8192;
    static constexpr size_t kCachedItems = 1 << 17;
    static constexpr double kCostlyPerItem = 300;

    void search_buckets(const Buckets& buckets, Span whole, double mean_size, Query query, size_t threads) {
        // Where nearly all buckets are tiny, one window that is wider than they are covers them together.
        const bool use_window = whole.loose == whole.count && mean_size < 6;
        const size_t window = use_window ? static_cast<size_t>(mean_size + 1.5 * std::sqrt(mean_size) + 2) : 1;
        // A bucket too large to be one thread's share is searched afterwards, by all of them.
        const size_t share = threads > 1 ? std::max(kThreadFrom, whole.count / (2 * threads)) : whole.count;
        auto descend = [&](Span bucket, size_t with_threads) {
            search(bucket, query, bucket.count <= whole.count / 2, with_threads);
        };

        parallel_for(buckets.size(), 1 + buckets.size() / (32 * threads), threads, [&](size_t begin, size_t end) {
            const Item* run = buckets[begin].items;  // of buckets left to the window
            for (size_t slot = begin; slot < end; ++slot) {
                const Span bucket = buckets[slot];
                if (bucket.count <= window) continue;
                scan_window(run, bucket.items - run, window - 1, radius_, sets_);
                run = bucket.items + bucket.count;
                if (bucket.loose && bucket.count <= share) descend(bucket, 1);
            }
            const Span last = buckets[end - 1];
            scan_window(run, last.items + last.count - run, window - 1, radius_, sets_);
        });
        if (share < whole.count)
            for (size_t slot = 0; slot < buckets.size(); ++slot)
                if (buckets[slot].count > share) descend(buckets[slot], threads);
    }

    // If a sample shows one group to be common, moves its members behind the loose items.
    void settle(Span& span) {
        static constexpr int kVotes = 8;
        if (span.loose <= kFewLoose) return;
        uint32_t roots[kVotes];
        Sampler sampler(span.count + span.loose);
        for (uint32_t& root : roots) root = sets_.find(span.items[sampler.below(span.count)].index);
        auto votes = [&](uint32_t root) { return std::count(roots, roots + kVotes, root); };
        const uint32_t common = *std::max_element(roots, roots + kVotes, [&](uint32_t a, uint32_t b) {
            return votes(a) < votes(b);
        });
        if (votes(common) < 3) return;

        // Another thread may give the group a new root meanwhile. Members that are then missed just stay loose.
        if (sets_.find(span.items[span.count - 1].index) != common) span.loose = span.count;
        auto is_loose = [&](const Item& item) { return sets_.find(item.index) != common; };
        span.loose = std::partition(span.items, span.items + span.loose, is_loose) - span.items;
    }

    const int radius_;
    DisjointSets& sets_;
};

// Links repeats of a hash and returns the rest. A collision in the table lets a repeat through, which is harmless.
inline std::vector<Item> drop_repeats(const uint64_t* hashes, size_t count, DisjointSets& sets) {
    const int bits = std::clamp(static_cast<int>(std::log2(count + 1.0)), 1, 18);
    std::vector<uint32_t> last_seen(size_t{1} << bits);
    std::vector<Item> items;
    items.reserve(count);
    for (uint32_t index = 0; index < count; ++index) {
        uint32_t& earlier = last_seen[slot_of(hashes[index], bits)];
        if (index > 0 && hashes[earlier] == hashes[index]) {
            sets.unite(earlier, index);
        } else {
            earlier = index;
            items.push_back({hashes[index], index});
        }
    }
    return items;
}

// Writes, for each hash, the smallest index in its component.
inline void components(const uint64_t* hashes, size_t count, int radius, int64_t* groups, size_t threads) {
    DisjointSets sets(count);
    std::vector<Item> items = drop_repeats(hashes, count, sets);
    const Span span{items.data(), items.size(), items.size()};
    Linker(radius, sets).search(span, {radius, kAllBits, radius}, false, std::max<size_t>(threads, 1));
    for (uint32_t index = 0; index < count; ++index) groups[index] = sets.find(index);
}

}  // namespace weather
