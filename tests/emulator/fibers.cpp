// The scheduler: blocks run in a shuffled order, and within one, whichever thread the dice pick
// runs until it must wait. The caller sees to it that there is one launch at a time.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Meters meters;

namespace {

constexpr unsigned kMostThreads = 256, kWarp = 32;
constexpr size_t kStackBytes = 256 * 1024, kMostParameterBytes = 32764;

struct Jump {
  void* buffer[5];
};

struct Meeting {
  std::vector<unsigned> waiting;
  bool any = false, result = false;
};

Jump scheduler, fibers[kMostThreads];
std::vector<unsigned> runnable;
Meeting block, warps[kMostThreads / kWarp];
uint64_t offered[2][kMostThreads];
unsigned exchanges[kMostThreads], finished;
std::minstd_rand dice;
const Thread* thread_body;
const char* failure;

// Unlike swapcontext, these builtins make no system call. They may not share a function.
// Without `noipa`, GCC has callers keep values in registers that only other fibers overwrite.
__attribute__((noinline, noipa)) void jump(Jump& to) { __builtin_longjmp(to.buffer, 1); }

__attribute__((noinline, noipa)) void transfer(Jump& from, Jump& to) {
  if (!__builtin_setjmp(from.buffer)) jump(to);
}

void pause() { transfer(fibers[threadIdx.x], scheduler); }

void fiber_main() {
  for (;; ++finished) {
    pause();
    (*thread_body)();
  }
}

__attribute__((noinline, noipa)) void enter(ucontext_t& context) {
  if (!__builtin_setjmp(scheduler.buffer)) setcontext(&context);
}

void create_fibers() {
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {&stacks[threadIdx.x * kStackBytes], 0, kStackBytes};
    makecontext(&context, fiber_main, 0);
    enter(context);
  }
  block = {};
  std::fill(std::begin(warps), std::end(warps), Meeting{});
}

bool meet(Meeting& meeting, unsigned size, bool flag) {
  meeting.any |= flag;
  meeting.waiting.push_back(threadIdx.x);
  if (meeting.waiting.size() == size) {
    meeting.result = meeting.any, meeting.any = false;
    runnable.insert(runnable.end(), meeting.waiting.begin(), meeting.waiting.end());
    meeting.waiting.clear();
  }
  pause();
  return meeting.result;
}

void run_block() {
  runnable.resize(blockDim.x);
  std::iota(runnable.begin(), runnable.end(), 0);
  std::fill(std::begin(exchanges), std::end(exchanges), 0);
  // In half of the blocks whoever was woken last mostly runs on, so one warp gets far ahead.
  const bool is_fair = dice() % 2;
  for (finished = 0; !runnable.empty();) {
    if (is_fair || dice() % 16 == 0) std::swap(runnable[dice() % runnable.size()], runnable.back());
    threadIdx.x = runnable.back();
    runnable.pop_back();
    transfer(scheduler, fibers[threadIdx.x]);
  }
  if (finished != blockDim.x) fail("some threads never reached a barrier or shuffle");
}

}  // namespace

void fail(const char* why) { failure = failure ? failure : why; }

bool block_barrier(bool flag) { return meet(block, blockDim.x, flag); }

bool warp_vote(bool flag) { return meet(warps[threadIdx.x / kWarp], kWarp, flag); }

uint64_t exchange(uint64_t value, int lane_mask) {
  // Two sets in turn, since a fast lane may offer again before a slow one has read.
  const unsigned thread = threadIdx.x;
  uint64_t* const values = offered[exchanges[thread]++ % 2];
  values[thread] = value;
  meet(warps[thread / kWarp], kWarp, false);
  return values[thread ^ lane_mask];
}

void maybe_yield() {
  if (dice() % 4) return;
  runnable.push_back(threadIdx.x);
  pause();
}

const char* run(const cudaLaunchConfig_t& config, size_t parameter_bytes, const Thread& thread) {
  if (meters.launches++ == 0 || failure) create_fibers();  // a failure may leave some stuck
  failure = nullptr;
  meters.blocks += config.gridDim.x, meters.parameter_bytes += parameter_bytes;
  gridDim = config.gridDim, blockDim = config.blockDim;
  if (blockDim.x > kMostThreads || blockDim.x % kWarp) fail("a block must be whole warps");
  if (parameter_bytes > kMostParameterBytes) fail("the parameters are too large");
  thread_body = &thread;
  std::vector<unsigned> order(gridDim.x);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), dice);
  for (size_t i = 0; i < order.size() && !failure; ++i) {
    blockIdx = order[i];
    run_block();
  }
  return failure;
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) emulator::Meters* emulator_meters() {
  return &emulator::meters;
}
