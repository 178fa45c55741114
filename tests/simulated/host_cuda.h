// Enough of CUDA to run a kernel's own source on an x86-64 host. Blocks run one at a time, and a block's threads are
// coroutines that take turns at each barrier. A seed shuffles both, so that a missing barrier shows. Shared memory
// starts poisoned, and every access is checked against the live blocks. It includes no header, to compile quickly.

#define __device__
#define __global__
#define __host__
#define __shared__ static __attribute__((used, section("shared_memory")))
#define __constant__ static
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define UNCHECKED __attribute__((no_sanitize("kernel-address", "undefined")))
#define EXPORTED extern "C" __attribute__((visibility("default"))) UNCHECKED

using size_t = unsigned long;
#define VECTORS(name, T)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                         \
  struct name##3 { T x, y, z; };                                             \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uint, unsigned) VECTORS(int, int) VECTORS(float, float) VECTORS(uchar, unsigned char)
static uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

extern "C" char __ehdr_start, _end;  // this library's own memory: stacks, parameters and shared memory
extern "C" char __start_shared_memory[], __stop_shared_memory[];
extern "C" void switch_stacks(void** save, void* resume);
asm(R"(.text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret)");

namespace host {
enum Fault { NONE, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, DEADLOCK };
enum Status { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };
struct Thread { void* stack; Status status; unsigned mask; size_t offered; uint3 index; };

static Thread threads[1024];
static unsigned order[1024], current, count, votes, last_votes;
static size_t exchanged[1024][2], base, range, gpu, random_state;
__shared__ unsigned so_that_the_section_exists;
static const unsigned short* map;
static void* scheduler;
static Fault fault;
alignas(16) static char stacks[1024][(1 << 15) + 320], dynamic_shared[64 << 10], parameters[32 << 10];

UNCHECKED static void pause(Status status) {
  threads[current].status = status;
  switch_stacks(&threads[current].stack, scheduler);
}
UNCHECKED static void fail(Fault why) {
  fault = why;
  pause(DONE);
}
UNCHECKED __attribute__((always_inline)) inline void check(size_t address, size_t size) {
  if (address - (size_t)&__ehdr_start < size_t(&_end - &__ehdr_start)) return;
  size_t last = address + size - 1 - base;
  if (address - base >= range || last >= range) fail(ILLEGAL_ADDRESS);
  unsigned entry = map[last / 256], owner = entry / 512;
  if (last % 256 >= entry % 512 || (owner && owner != gpu)) fail(ILLEGAL_ADDRESS);
}

// Waits for the lanes of `mask`, and gives what each of the warp's lanes offered.
UNCHECKED static const size_t (*meet(unsigned mask, size_t value))[2] {
  threads[current].mask = mask;
  threads[current].offered = value;
  pause(AT_WARP_BARRIER);
  return exchanged + current / 32 * 32;
}
template <class Value> Value from_lane(unsigned mask, Value value, int lane) {
  size_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  __builtin_memcpy(&value, meet(mask, bits)[lane], sizeof value);
  return value;
}
template <class To, class From> To recast(From from) { return __builtin_bit_cast(To, from); }
}  // namespace host

#define CHECKS(size)                                                                         \
  extern "C" UNCHECKED void __asan_load##size##_noabort(size_t at) { host::check(at, size); } \
  extern "C" UNCHECKED void __asan_store##size##_noabort(size_t at) { host::check(at, size); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
extern "C" UNCHECKED void __asan_loadN_noabort(size_t at, size_t size) { host::check(at, size); }
extern "C" UNCHECKED void __asan_storeN_noabort(size_t at, size_t size) { host::check(at, size); }
extern "C" UNCHECKED void __asan_handle_no_return() {}
extern "C" UNCHECKED void __ubsan_handle_type_mismatch_v1(void*, void*) { host::fail(host::MISALIGNED_ADDRESS); }
extern "C" UNCHECKED void __ubsan_handle_out_of_bounds(void*, void*) { host::fail(host::ILLEGAL_ADDRESS); }

extern "C" {
float floorf(float), ceilf(float), roundf(float), rintf(float), truncf(float), fabsf(float), sqrtf(float);
float expf(float), exp2f(float), logf(float), log1pf(float), sinf(float), cosf(float), tanhf(float);
float fminf(float, float), fmaxf(float, float), powf(float, float), atan2f(float, float), fmodf(float, float);
float fmaf(float, float, float), copysignf(float, float);
void *memcpy(void*, const void*, size_t), *memset(void*, int, size_t);
}
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define __expf expf
#define __logf logf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
template <class Word> Word __ldg(const Word* from) { return *from; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (size_t)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __float_as_uint(float x) { return host::recast<unsigned>(x); }
inline int __float_as_int(float x) { return host::recast<int>(x); }
inline float __uint_as_float(unsigned x) { return host::recast<float>(x); }
inline float __int_as_float(int x) { return host::recast<float>(x); }

#define ATOMIC(name, result)                                \
  template <class A, class B> A name(A* at, B given) {      \
    A old = *at, value = given;                             \
    *at = result;                                           \
    return old;                                             \
  }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMin, min(old, value)) ATOMIC(atomicMax, max(old, value)) ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ATOMIC(atomicOr, old | value) ATOMIC(atomicAnd, old & value) ATOMIC(atomicXor, old ^ value)
template <class A, class B, class C> A atomicCAS(A* at, B expected, C value) {
  return atomicExch(at, *at == A(expected) ? A(value) : *at);
}

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __syncthreads() { host::pause(host::AT_BLOCK_BARRIER); }
inline int __syncthreads_count(int vote) {
  host::votes += vote != 0;
  __syncthreads();
  return host::last_votes;
}
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __syncwarp(unsigned mask = ~0u) { host::meet(mask, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return host::meet(mask, vote != 0)[host::current % 32][1]; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }
#define SHUFFLE(name, source)                                                        \
  template <class Value> Value name(unsigned mask, Value value, int n, int width = 32) { \
    int lane = host::current % 32, own = lane % width, other = source;               \
    return host::from_lane(mask, value, other < 0 || other >= width ? lane : lane - own + other); \
  }
SHUFFLE(__shfl_sync, n & (width - 1)) SHUFFLE(__shfl_up_sync, own - n) SHUFFLE(__shfl_down_sync, own + n)
SHUFFLE(__shfl_xor_sync, own ^ n)

namespace host {
// Lets a warp's lanes go on if all that they wait for have arrived, or have ended.
UNCHECKED static bool release_warp(unsigned first) {
  unsigned waiting = 0, absent = 0, ballot = 0, lanes = count - first < 32 ? count - first : 32;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    Status status = threads[first + lane].status;
    waiting |= unsigned(status == AT_WARP_BARRIER) << lane;
    absent |= unsigned(status == AT_BLOCK_BARRIER) << lane;
    ballot |= unsigned(status == AT_WARP_BARRIER && threads[first + lane].offered) << lane;
  }
  bool released = false;
  for (unsigned lane = 0; lane < lanes; ++lane)
    if (Thread& thread = threads[first + lane]; waiting >> lane & 1 && !(thread.mask & absent)) {
      exchanged[first + lane][0] = thread.offered;
      exchanged[first + lane][1] = ballot & thread.mask;
      thread.status = READY;
      released = true;
    }
  return released;
}

UNCHECKED __attribute__((always_inline)) inline unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}
UNCHECKED static void shuffle_threads() {
  for (unsigned i = 0; i < count; ++i) {
    unsigned other = random_below(i + 1);
    order[i] = order[other], order[other] = i;
  }
}
UNCHECKED static bool are_coprime(size_t a, size_t b) { return b ? are_coprime(b, a % b) : a == 1; }
UNCHECKED static void fill(void* at, size_t size, unsigned word) {
  size /= 4;
  asm volatile("rep stosl" : "+D"(at), "+c"(size) : "a"(word) : "memory");
}

UNCHECKED static void run_block(void (*start)()) {
  shuffle_threads();
  for (unsigned i = 0; i < count; ++i) {
    void** top = (void**)(stacks[i] + sizeof stacks[i]);
    top[-2] = (void*)start;
    threads[i].stack = top - 8;
    threads[i].status = READY;
  }
  for (;;) {
    unsigned with[4] = {};
    for (unsigned turn = 0; turn < count && !fault; ++turn) {
      current = order[turn];
      if (threads[current].status == READY) {
        threadIdx = threads[current].index;
        switch_stacks(&scheduler, threads[current].stack);
      }
      ++with[threads[current].status];
    }
    if (fault || with[DONE] == count) return;
    if (with[AT_WARP_BARRIER]) {
      bool released = false;
      for (unsigned first = 0; first < count; first += 32) released |= release_warp(first);
      if (!released) fault = DEADLOCK;
      continue;
    }
    for (unsigned i = 0; i < count; ++i)
      if (threads[i].status == AT_BLOCK_BARRIER) threads[i].status = READY;
    last_votes = votes;
    votes = 0;
    shuffle_threads();
  }
}

template <class... Parameter> struct Signature {
  static constexpr unsigned length = sizeof...(Parameter), sizes[] = {sizeof(Parameter)..., 0};
  static constexpr unsigned offset(unsigned n) { return n ? offset(n - 1) + (sizes[n - 1] + 15) / 16 * 16 : 0; }
  template <unsigned N> static constexpr unsigned offset_of = offset(N);
  template <unsigned... N> UNCHECKED static void call(void (*kernel)(Parameter...)) {
    kernel(*(Parameter*)(parameters + offset_of<N>)...);
  }
  UNCHECKED static void call_all(void (*kernel)(Parameter...)) {
    call<__integer_pack(length)...>(kernel);
  }
};
template <class... Parameter> Signature<Parameter...> signature_of(void (*)(Parameter...));

template <class Kernel> UNCHECKED int launch(void (*start)(), const char** values, const size_t* numbers) {
  for (unsigned n = 0, at = 0; n < Kernel::length; at += (Kernel::sizes[n++] + 15) / 16 * 16)
    memcpy(parameters + at, values[n], Kernel::sizes[n]);
  gridDim = {unsigned(numbers[0]), unsigned(numbers[1]), unsigned(numbers[2])};
  blockDim = {unsigned(numbers[3]), unsigned(numbers[4]), unsigned(numbers[5])};
  base = numbers[6], range = numbers[7], map = (const unsigned short*)numbers[8], gpu = numbers[9];
  count = blockDim.x * blockDim.y * blockDim.z, fault = NONE, votes = 0;
  for (unsigned i = 0; i < count; ++i)
    threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
  random_state = (numbers[10] + 1) * 0x9E3779B97F4A7C15;
  // A step that shares no factor with the number of blocks visits each of them once.
  size_t blocks = numbers[0] * numbers[1] * numbers[2], at = random_below(blocks), step = random_below(blocks);
  while (!are_coprime(step, blocks)) ++step;
  for (size_t done = 0; done < blocks && !fault; ++done) {
    at = (at + step) % blocks;
    blockIdx = {unsigned(at % gridDim.x), unsigned(at / gridDim.x % gridDim.y), unsigned(at / gridDim.x / gridDim.y)};
    fill(__start_shared_memory, __stop_shared_memory - __start_shared_memory, numbers[12]);
    fill(dynamic_shared, numbers[11] + 3, numbers[12]);
    run_block(start);
  }
  return fault;
}
}  // namespace host

#include KERNEL

#ifdef HAS_HALF
float widen(Half x) { return host::recast<_Float16>(x); }
void narrow(float x, Half& out) { out = host::recast<Half>(_Float16(x)); }
#endif

namespace host {
using Entry = decltype(signature_of(::ENTRY));
UNCHECKED static void start_thread() {
  Entry::call_all(::ENTRY);
  pause(DONE);
}
}  // namespace host

EXPORTED int host_parameter_sizes(unsigned* host_sizes) {
  memcpy(host_sizes, host::Entry::sizes, sizeof host::Entry::sizes);
  return host::Entry::length;
}
EXPORTED int host_launch(const char** host_values, const size_t* host_numbers) {
  return host::launch<host::Entry>(host::start_thread, host_values, host_numbers);
}
