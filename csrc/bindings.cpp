// The Python module `_weather_native`. Call it through weather.data.hashing, which explains bad input better.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <limits>

#include "components.hpp"
#include "phash.hpp"

namespace py = pybind11;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

Array<uint64_t> phash(const Array<uint8_t>& thumbnails, size_t threads) {
    if (thumbnails.ndim() != 3 || thumbnails.shape(1) != weather::kSide || thumbnails.shape(2) != weather::kSide)
        throw py::value_error("thumbnails must have shape [N, 32, 32]");
    Array<uint64_t> hashes(thumbnails.shape(0));
    const size_t count = static_cast<size_t>(hashes.size());
    const uint8_t* in = thumbnails.data();
    uint64_t* out = hashes.mutable_data();
    {
        py::gil_scoped_release released;
        weather::phash(in, count, out, threads);
    }
    return hashes;
}

Array<int64_t> components(const Array<uint64_t>& hashes, int radius, size_t threads) {
    const size_t count = static_cast<size_t>(hashes.size());
    if (hashes.ndim() != 1) throw py::value_error("hashes must have shape [N]");
    if (count > std::numeric_limits<uint32_t>::max()) throw py::value_error("at most 2**32 - 1 hashes can be grouped");
    if (radius < 0 || radius > 64) throw py::value_error("radius must be from 0 to 64");
    Array<int64_t> groups(hashes.size());
    const uint64_t* in = hashes.data();
    int64_t* out = groups.mutable_data();
    {
        py::gil_scoped_release released;
        weather::components(in, count, radius, out, threads);
    }
    return groups;
}

}  // namespace

PYBIND11_MODULE(_weather_native, native) {
    native.doc() = "Perceptual hashing and Hamming-distance grouping for weather.data.hashing.";
    native.def("phash", &phash, py::arg("thumbnails").noconvert(), py::arg("threads"));
    native.def("components", &components, py::arg("hashes").noconvert(), py::arg("radius"), py::arg("threads"));
}
