// A parallel loop on std::thread. OpenMP would bring a second runtime into a process that has torch's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace weather {

// Calls work(begin, end) on chunks that cover [0, count), and rethrows a worker's exception in the caller.
template <class Work>
void parallel_for(size_t count, size_t chunk, size_t threads, const Work& work) {
    threads = std::min(threads, (count + chunk - 1) / chunk);
    if (threads <= 1) return work(size_t{0}, count);

    std::atomic<size_t> next{0};
    std::exception_ptr failure;
    std::mutex failure_lock;
    auto take_chunks = [&] {
        try {
            for (size_t begin; (begin = next.fetch_add(chunk)) < count;) work(begin, std::min(begin + chunk, count));
        } catch (...) {
            next = count;
            std::lock_guard<std::mutex> guard(failure_lock);
            failure = std::current_exception();
        }
    };
    std::vector<std::thread> helpers;
    helpers.reserve(threads - 1);
    try {
        while (helpers.size() < threads - 1) helpers.emplace_back(take_chunks);
    } catch (const std::system_error&) {
        // At the process's thread limit, the threads already running finish the loop.
    }
    take_chunks();
    for (std::thread& helper : helpers) helper.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace weather
