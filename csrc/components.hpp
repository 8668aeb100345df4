#pragma once
#include <bitset>
#include "disjoint_sets.hpp"
#include "parallel.hpp"
namespace weather {
inline void components(const uint64_t* hashes, size_t count, int radius, int64_t* groups, size_t) {
    DisjointSets sets(count);
    std::vector<std::pair<uint64_t, uint32_t>> keys(count);
    for (int block = 0; block <= radius; ++block) {
        uint64_t mask = 0;
        for (int bit = block; bit < 64; bit += radius + 1) mask |= uint64_t{1} << bit;
        for (uint32_t i = 0; i < count; ++i) keys[i] = {hashes[i] & mask, i};
        std::sort(keys.begin(), keys.end());
        for (size_t i = 0; i < count; ++i)
            for (size_t j = i + 1; j < count && keys[j].first == keys[i].first; ++j)
                if (int(std::bitset<64>(hashes[keys[i].second] ^ hashes[keys[j].second]).count()) <= radius)
                    sets.unite(keys[i].second, keys[j].second);
    }
    for (uint32_t i = 0; i < count; ++i) groups[i] = sets.find(i);
}
}  // namespace weather
