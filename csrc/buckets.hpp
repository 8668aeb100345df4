// A counting sort that brings together the items that agree on a block of bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "scan.hpp"

namespace weather {

// Fibonacci hashing into 2^bits slots, for bits from 1 to 63.
inline size_t slot_of(uint64_t key, int bits) { return static_cast<size_t>(key * 0x9e3779b97f4a7c15u >> (64 - bits)); }

class Buckets {
public:
    explicit Buckets(size_t capacity) : items_(new Item[capacity]) {}

    // Copies the span's items into 2^bits buckets. Keys that collide share a bucket, which only adds comparisons.
    void fill(Span span, uint64_t block, int bits) {
        const int shift = lowest_bit(block);  // Fibonacci hashing spreads consecutive keys best
        auto slot = [=](const Item& item) { return slot_of((item.hash & block) >> shift, bits); };
        starts_.assign((size_t{1} << bits) + 1, 0);
        for (size_t i = 0; i < span.count; ++i) ++starts_[slot(span.items[i])];
        std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

        auto place = [&](size_t begin, size_t end) {
            for (size_t i = begin; i < end; ++i) items_[--starts_[slot(span.items[i])]] = span.items[i];
        };
        place(span.loose, span.count);  // buckets fill from the back, so settled items stay last
        if (span.loose < span.count) settled_starts_ = starts_;
        else settled_starts_.clear();
        place(0, span.loose);
    }

    size_t size() const { return starts_.size() - 1; }

    Span operator[](size_t slot) const {
        const size_t start = starts_[slot], end = starts_[slot + 1];
        return {items_.get() + start, end - start, (settled_starts_.empty() ? end : settled_starts_[slot]) - start};
    }

private:
    std::unique_ptr<Item[]> items_;
    std::vector<uint32_t> starts_, settled_starts_;
};

}  // namespace weather
