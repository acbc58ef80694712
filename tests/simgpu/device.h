// A simulated GPU: streams are threads, and device memory is host memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <unistd.h>

#define API extern "C" __attribute__((visibility("default"))) int

inline long setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    return text && *text ? atol(text) : otherwise;
}

// A real host spins while it waits for the device. This one polls: never idle, yet it leaves the cores to others.
template <class Done> void spin_until(Done done) {
    while (!done()) {
        for (volatile int i = 0; i < 20000; i = i + 1) {}
        usleep(200);
    }
}

class Stream {
public:
    static Stream& of(void* handle);  // the default stream for CUDA's three special handles
    static Stream* create();
    static void drain_all();
    // While a graph is captured, `launch` is kept for each replay and true is returned. Replays use one stream.
    static bool capture(std::function<void(Stream&)> launch);

    void push(std::function<void()> work);  // blocks the host when 1,024 launches are pending, as a real queue does
    void run(std::function<void()> work);   // at once if the stream is idle
    bool idle() const { return done_ == pushed_; }
    void drain();

private:
    void serve();

    std::mutex lock_;
    std::condition_variable wake_;
    std::deque<std::function<void()>> queue_;
    std::atomic<unsigned long> pushed_{0}, done_{0};
    bool serving_ = false;
};
