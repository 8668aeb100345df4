// The perceptual hash: the lowest 8 x 8 frequencies of a 32 x 32 orthonormal DCT-II, thresholded at their median.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "parallel.hpp"

namespace weather {

constexpr int kSide = 32;
constexpr int kFrequencies = 8;
constexpr int kCoefficients = kFrequencies * kFrequencies;
constexpr int kBatch = 8;         // thumbnails whose medians are found side by side, in vector lanes
constexpr double kMargin = 1e-7;  // keeps rounding noise out of the hash where coefficients tie

class Hasher {
public:
    Hasher() {
        const double pi = std::acos(-1.0);
        for (int k = 0; k < kFrequencies; ++k)
            for (int i = 0; i < kSide; ++i)
                basis_[k][i] = std::sqrt((k ? 2.0 : 1.0) / kSide) * std::cos(pi * (2 * i + 1) * k / (2 * kSide));
        // Batcher's odd-even merge sort: a fixed list of exchanges, so it has no branch to mispredict.
        for (int run = 1; run < kCoefficients; run *= 2)
            for (int gap = run; gap >= 1; gap /= 2)
                for (int start = gap % run; start + gap < kCoefficients; start += 2 * gap)
                    for (int i = start; i < start + gap && i + gap < kCoefficients; ++i)
                        if (i / (2 * run) == (i + gap) / (2 * run)) exchanges_.emplace_back(i, i + gap);
    }

    // Hashes up to kBatch thumbnails.
    void hash(const uint8_t* thumbnails, size_t count, uint64_t* hashes) const {
        double coefficients[kBatch][kFrequencies][kFrequencies];  // [thumbnail][horizontal][vertical]
        double sorted[kCoefficients][kBatch] = {};
        for (size_t n = 0; n < count; ++n) {
            transform(thumbnails + n * kSide * kSide, coefficients[n]);
            for (int i = 0; i < kCoefficients; ++i) sorted[i][n] = coefficients[n][i / kFrequencies][i % kFrequencies];
        }
        sort_columns(sorted);
        for (size_t n = 0; n < count; ++n) {
            const double median = (sorted[kCoefficients / 2 - 1][n] + sorted[kCoefficients / 2][n]) / 2;
            uint64_t bits = 0;
            for (int v = 0; v < kFrequencies; ++v)
                for (int u = 0; u < kFrequencies; ++u) bits = 2 * bits + (coefficients[n][u][v] - median > kMargin);
            hashes[n] = bits;
        }
    }

private:
    void transform(const uint8_t* pixels, double (&coefficients)[kFrequencies][kFrequencies]) const {
        int16_t image[kSide][kSide];  // wide enough for the sum of a column
        double vertical[kFrequencies][kSide], transposed[kSide][kFrequencies];
        for (int y = 0; y < kSide; ++y)
            for (int x = 0; x < kSide; ++x) image[y][x] = pixels[y * kSide + x];
        transform_columns<kSide>(image, vertical);
        for (int x = 0; x < kSide; ++x)
            for (int v = 0; v < kFrequencies; ++v) transposed[x][v] = vertical[v][x];
        transform_columns<kSide>(transposed, coefficients);
    }

    // The low frequencies of each column, overwriting `rows`. Odd cosines are antisymmetric about the middle row, so
    // they need only the differences of mirrored rows; even ones need only the sums, which fold again in the same way.
    template <int Height, class Value, int Width>
    void transform_columns(Value (&rows)[kSide][Width], double (&out)[kFrequencies][Width]) const {
        if constexpr (Height == 1) {
            for (int x = 0; x < Width; ++x) out[0][x] = basis_[0][0] * rows[0][x];
        } else {
            constexpr int half = Height / 2, lowest = kSide / Height;
            double differences[half][Width];
            for (int y = 0; y < half; ++y)
                for (int x = 0; x < Width; ++x) {
                    differences[y][x] = rows[y][x] - rows[Height - 1 - y][x];
                    rows[y][x] += rows[Height - 1 - y][x];
                }
            for (int k = lowest; k < kFrequencies; k += 2 * lowest)
                for (int x = 0; x < Width; ++x) {
                    double sum = 0;
                    for (int y = 0; y < half; ++y) sum += basis_[k][y] * differences[y][x];
                    out[k][x] = sum;
                }
            transform_columns<half>(rows, out);
        }
    }

    void sort_columns(double (&values)[kCoefficients][kBatch]) const {
        for (const auto& [first, second] : exchanges_) {
            double low[kBatch], high[kBatch];
            for (int n = 0; n < kBatch; ++n) {
                const double a = values[first][n], b = values[second][n];
                low[n] = a < b ? a : b;
                high[n] = a > b ? a : b;
            }
            std::memcpy(values[first], low, sizeof low);
            std::memcpy(values[second], high, sizeof high);
        }
    }

    double basis_[kFrequencies][kSide];
    std::vector<std::pair<int, int>> exchanges_;
};

inline void phash(const uint8_t* thumbnails, size_t count, uint64_t* hashes, size_t threads) {
    static const Hasher hasher;
    parallel_for(count, 32 * kBatch, threads, [&](size_t begin, size_t end) {
        for (size_t n = begin; n < end; n += kBatch)
            hasher.hash(thumbnails + n * kSide * kSide, std::min<size_t>(kBatch, end - n), hashes + n);
    });
}

}  // namespace weather
