// Lock-free union-find. A parent is never larger than its child, so a root is the smallest index of its set
// whatever order the threads run in.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

namespace weather {

class DisjointSets {
public:
    explicit DisjointSets(size_t count) : parents_(count) {
        for (size_t i = 0; i < count; ++i) parents_[i].store(static_cast<uint32_t>(i), kOrder);
    }

    uint32_t find(uint32_t index) {
        for (;;) {
            const uint32_t parent = parents_[index].load(kOrder);
            const uint32_t grandparent = parents_[parent].load(kOrder);
            if (parent == grandparent) return parent;
            parents_[index].store(grandparent, kOrder);  // a racing store also writes an ancestor, so either may win
            index = grandparent;
        }
    }

    // Returns whether the two were apart.
    bool unite(uint32_t a, uint32_t b) {
        for (;;) {
            a = find(a);
            b = find(b);
            if (a == b) return false;
            if (a < b) std::swap(a, b);
            if (parents_[a].compare_exchange_weak(a, b, kOrder)) return true;
        }
    }

private:
    static constexpr std::memory_order kOrder = std::memory_order_relaxed;  // parents guard no other memory
    std::vector<std::atomic<uint32_t>> parents_;
};

}  // namespace weather
