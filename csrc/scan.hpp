// Direct comparison of hashes. Every link that the search makes is checked here, at the full radius.
#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>

#include "disjoint_sets.hpp"
#include "parallel.hpp"

namespace weather {

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__POPCNT__)
// Baseline x86-64 has no popcnt, so GCC and Clang would call a slow routine. MSVC's bitset makes this check itself.
inline const bool kHasPopcnt = (__builtin_cpu_init(), __builtin_cpu_supports("popcnt") != 0);
inline int popcount(uint64_t bits) {
    if (!kHasPopcnt) return static_cast<int>(std::bitset<64>(bits).count());
    __asm__ volatile("popcnt %0, %0" : "+r"(bits) : : "cc");
    return static_cast<int>(bits);
}
#else
inline int popcount(uint64_t bits) { return static_cast<int>(std::bitset<64>(bits).count()); }
#endif

inline int lowest_bit(uint64_t bits) { return popcount(~bits & (bits - 1)); }

#pragma pack(push, 4)  // 12 bytes, not 16: the search spends most of its time moving these
struct Item {
    uint64_t hash;
    uint32_t index;
};
#pragma pack(pop)

// Items to be compared with each other. Those after the first `loose` are known to share one group.
struct Span {
    Item* items;
    size_t count;
    size_t loose;

    double pairs() const { return static_cast<double>(loose) * (count - (loose + 1) / 2.0); }
};

// The first item in [begin, end) within `radius` of `hash`, or `end`.
inline Item* find_near(Item* begin, Item* end, uint64_t hash, int radius) {
    auto is_near = [=](const Item& item) { return popcount(item.hash ^ hash) <= radius; };
    for (; end - begin >= 4; begin += 4)
        if (is_near(begin[0]) || is_near(begin[1]) || is_near(begin[2]) || is_near(begin[3])) break;
    while (begin != end && !is_near(*begin)) ++begin;
    return begin;
}

// Links every group in [begin, end) breadth first. An item that has been reached is not searched for again, so a dense
// cluster costs about one comparison an item.
inline void flood(Item* begin, Item* end, int radius, DisjointSets& sets) {
    for (Item* unreached_end = end; unreached_end != begin;) {
        const Item pivot = *--end;
        unreached_end = std::min(unreached_end, end);
        for (Item* hit = begin; (hit = find_near(hit, unreached_end, pivot.hash, radius)) != unreached_end;) {
            sets.unite(pivot.index, hit->index);
            std::swap(*hit, *--unreached_end);
        }
    }
}

// Links every near pair in the span.
inline void scan(Span span, int radius, DisjointSets& sets, size_t threads) {
    Item *const settled = span.items + span.loose, *const end = span.items + span.count;
    if (settled != end)
        parallel_for(span.loose, 1 + (size_t{1} << 18) / span.count, threads, [&](size_t first, size_t last) {
            for (size_t i = first; i < last; ++i)
                if (const Item* hit = find_near(settled, end, span.items[i].hash, radius); hit != end)
                    sets.unite(span.items[i].index, hit->index);
        });
    flood(span.items, settled, radius, sets);
}

// Links near items up to `reach` places apart. Over a run of tiny buckets, this compares more pairs than a scan of each
// bucket would, but mispredicts no branch.
inline void scan_window(const Item* items, size_t count, size_t reach, int radius, DisjointSets& sets) {
    for (size_t gap = 1; gap <= reach; ++gap)
        for (size_t i = gap; i < count; ++i)
            if (popcount(items[i - gap].hash ^ items[i].hash) <= radius)
                sets.unite(items[i - gap].index, items[i].index);
}

}  // namespace weather
