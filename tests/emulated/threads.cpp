// Threads as fibers, the seeded order that they run in, and the ways in which they meet.
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <list>
#include <numeric>
#include <random>
#include <string>

#include "state.h"

namespace machine {

// Mirrored in device.py.
struct Launch {
  const Kernel* kernel;
  void** parameters;
  u32 blocks, threads, cluster, shared_bytes, programmatic, most_resident, seed;
};

struct Fiber {
  jmp_buf start, resume;
  char stack[120'000];  // translated PTX keeps every register here
};

Thread* self;

namespace {

constexpr u32 SM_REGISTERS = 65536;

Launch launch;
std::mt19937 generator;
std::list<Cluster> resident;
std::vector<std::function<void()>> in_flight;
std::vector<Fiber*> idle_fibers;
u32 elected_lane;
jmp_buf scheduler, abandon;
std::string failure;

template <typename... Values>
std::string text(const char* format, Values... values) {
  char buffer[200];
  snprintf(buffer, sizeof buffer, format, values...);
  return buffer;
}

// ucontext makes a system call at every switch, so it only gives a fiber its stack, once. This frame never
// returns, and every thread that borrows the fiber starts from it.
void fiber_base() {
  if (_setjmp(idle_fibers.back()->start)) {
    launch.kernel->entry(launch.parameters);
    self->exited = true;
  }
  _longjmp(scheduler, 1);
}

Fiber* take_fiber() {
  if (idle_fibers.empty()) {
    idle_fibers.push_back(new Fiber);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {idle_fibers.back()->stack, 0, sizeof(Fiber::stack)};
    makecontext(&context, fiber_base, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  Fiber* const fiber = idle_fibers.back();
  idle_fibers.pop_back();
  memcpy(fiber->resume, fiber->start, sizeof(jmp_buf));
  return fiber;
}

void start_cluster(u32 index) {
  // ptxas gives each thread as many registers as the launch bounds allow, by whole warpgroups.
  const u32 allotted = (launch.kernel->most_threads + 127) / 128 * 128 * launch.kernel->least_blocks;
  Cluster& cluster = resident.emplace_back();
  cluster.blocks.resize(launch.cluster);
  cluster.live = launch.cluster * launch.threads;
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block.cluster = &cluster, block.rank = rank, block.index = index * launch.cluster + rank;
    block.delay = random_below(2) * random_below(64);
    block.memory.assign(launch.shared_bytes, GARBAGE);
    block.unfenced.resize(launch.shared_bytes / CHUNK + 1);
    block.landed.resize(block.unfenced.size());
    block.readers.resize(block.unfenced.size());
    block.warps.resize(block.live_warps = launch.threads / WARP);
    for (u32 thread = 0; thread < launch.threads; ++thread) {
      Warp& warp = block.warps[thread / WARP];
      warp.block = &block, warp.index = thread / WARP, warp.registers = std::min(256u, SM_REGISTERS / allotted / 8 * 8);
      Thread& lane = warp.lanes[thread % WARP];
      lane.warp = &warp, lane.index = thread, lane.fiber = take_fiber();
    }
  }
}

// A thread that has exited counts no more at the barriers of its warp, block and cluster.
void retire(Thread& thread) {
  Warp& warp = *thread.warp;
  Block& block = *warp.block;
  Meeting& meeting = block.cluster->meeting;
  idle_fibers.push_back(thread.fiber);
  thread.fiber = nullptr;
  if (thread.in_cluster_barrier && thread.cluster_round == meeting.round) --meeting.arrived;
  meeting.end_if(--block.cluster->live);
  if (warp.meeting.arrived && strcmp(warp.instruction, "syncwarp")) fail("exits while its warp is at %s", warp.instruction);
  warp.meeting.end_if(--warp.live);
  if (warp.live) return;
  if (!warp.mmas.jobs.empty()) fail("exits with wgmma in flight");
  block.named[0].end_if(--block.live_warps);
  if (block.live_warps) return;
  if (block.incoming) fail("its block exits while %u loads or arrivals are on their way to it", block.incoming);
  for (const auto& [owner, stores] : block.stores)
    if (!stores.jobs.empty()) fail("its block exits before thread %u's TMA stores have read its memory", owner);
  for (const auto& [owner, copies] : block.copies)
    if (!copies.jobs.empty()) fail("its block exits before thread %u's cp.async copies have landed", owner);
}

__attribute__((noinline)) void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.fiber->resume, 1);
  if (self->exited) retire(*self);
  self = nullptr;
}

// Runs each lane that can, until it stops. Returns whether any could.
bool step(Warp& warp) {
  bool ran = false;
  for (u32 i = 0, order = random_below(WARP); warp.live && i < WARP; ++i) {
    Thread& thread = warp.lanes[i ^ order];
    if (!thread.exited && !(thread.word && *thread.word == thread.value)) resume(thread), ran = true;
  }
  return ran;
}

// Each warp has a pace that changes now and then, so that any of them may fall far behind.
bool step(Block& block, bool every_warp) {
  if (block.delay) return block.delay--;
  bool ran = false;
  for (Warp& warp : block.warps) {
    if (!random_below(16)) warp.sloth = 1 << random_below(3) * 2;
    if (!every_warp && random_below(warp.sloth)) continue;
    for (u32 steps = 1 + random_below(16); steps && step(warp); --steps) ran = true;
  }
  return ran;
}

void deliver() {
  std::swap(in_flight[random_below(in_flight.size())], in_flight.back());
  const auto job = std::move(in_flight.back());
  in_flight.pop_back();
  job();
}

std::string describe_wait(const Block& block, const Thread& thread) {
  if (thread.exited) return "";
  if (!thread.awaited_barrier) return thread.awaited;
  const Barrier& barrier = block.barriers.at(thread.awaited_barrier);
  return text("phase %u of the mbarrier at offset %u, which lacks %u of %u arrivals and %d bytes", thread.value,
              thread.awaited_barrier - SHARED_START, barrier.pending, barrier.arrivals, barrier.bytes);
}

[[noreturn]] void report_deadlock() {
  failure = "deadlock";
  for (const Block& block : resident.front().blocks) {
    const auto wait_of = [&](u32 i) { return describe_wait(block, block.warps[i / WARP].lanes[i % WARP]); };
    for (u32 first = 0, last = 0; last < launch.threads; ++last) {
      if (last + 1 < launch.threads && wait_of(last + 1) == wait_of(last)) continue;
      if (!wait_of(last).empty())
        failure += text("\n  block %u, threads %u-%u wait for ", block.index, first, last) + wait_of(last);
      first = last + 1;
    }
  }
  _longjmp(abandon, 1);
}

// Clusters start in any order, a few at a time. Memory too has a changing pace, at times none until all wait.
void run_grid() {
  static std::vector<u32> waiting;
  waiting.resize(launch.blocks / launch.cluster);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::shuffle(waiting.begin(), waiting.end(), generator);
  const u32 room = 1 + random_below(launch.most_resident);
  u32 deliveries = 0;
  for (bool stalled = false; !waiting.empty() || !resident.empty();) {
    for (; !waiting.empty() && resident.size() < room; waiting.pop_back()) start_cluster(waiting.back());
    bool ran = false;
    for (Cluster& cluster : resident)
      for (Block& block : cluster.blocks) ran |= step(block, stalled);
    if (stalled && !ran && in_flight.empty()) report_deadlock();
    if (!random_below(16)) deliveries = random_below(3) * random_below(16);
    for (u32 count = stalled ? 1 + in_flight.size() / 4 : deliveries; count && !in_flight.empty(); --count) deliver();
    stalled = !ran;
    resident.remove_if([](const Cluster& cluster) { return !cluster.live; });
  }
}

void meet_at_named_barrier(u32 id, u32 warps) {
  Warp& warp = *self->warp;
  Meeting& meeting = own_block().named[id];
  converge("bar.sync", id << 8 | warps, 0, [&](const u64*) {
    warp.barrier_round = meeting.round;
    ++meeting.arrived;
    meeting.end_if(warps ? warps : own_block().live_warps);
  });
  block_while(meeting.round, warp.barrier_round, id ? "a named barrier" : "the block's barrier");
}

}  // namespace

// Returns null, or why the kernel failed.
extern "C" const char* run_kernel(const Launch* given) {
  launch = *given;
  generator.seed(launch.seed);
  elected_lane = random_below(WARP);
  if (!_setjmp(abandon)) {
    if (launch.threads > launch.kernel->most_threads) fail("%u threads exceed the launch bounds", launch.threads);
    run_grid();
    return nullptr;
  }
  for (Cluster& cluster : resident)
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps)
        for (Thread& thread : warp.lanes)
          if (thread.fiber) idle_fibers.push_back(thread.fiber);
  resident.clear(), in_flight.clear(), self = nullptr;
  return failure.c_str();
}

void fail(const char* format, ...) {
  char message[300];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  failure = (self ? text("block %u, thread %u: ", block_index(), thread_index()) : "") + message;
  _longjmp(abandon, 1);
}

u32 random_below(u32 limit) { return u64(generator()) * limit >> 32; }

static void suspend() {
  if (!_setjmp(self->fiber->resume)) _longjmp(scheduler, 1);
}

void block_while(const u32& word, u32 value, const char* awaited) {
  if (word != value) return;
  self->word = &word, self->value = value, self->awaited = awaited;
  suspend();
  self->word = nullptr;
}

void dawdle() {
  while (random_below(2)) suspend();
}

const u64* converge(const char* instruction, u64 uniform, u64 own, const std::function<void(const u64*)>& finish) {
  Warp& warp = *self->warp;
  const u32 round = warp.meeting.round;
  u64* const offered = warp.offered[round % 2];  // a lane can be one meeting ahead of those that read these
  if (!warp.meeting.arrived++) warp.instruction = instruction, warp.uniform = uniform;
  if (instruction != warp.instruction) fail("is at %s while its warp is at %s", instruction, warp.instruction);
  if (uniform != warp.uniform) fail("its warp disagrees on the operands of %s", instruction);
  if (warp.live < WARP && strcmp(instruction, "syncwarp")) fail("%s in a warp that has lost lanes", instruction);
  offered[self->index % WARP] = own;
  if (warp.meeting.arrived == warp.live && finish) finish(offered);
  warp.meeting.end_if(warp.live);
  block_while(warp.meeting.round, round, "the rest of their warp");
  return offered;
}

void send(Block& block, std::function<void()> job) {
  if (!block.live_warps) fail("signals block %u, which has exited", block.index);
  ++block.incoming;
  in_flight.push_back([&block, job = std::move(job)] { --block.incoming, job(); });
}

u32 thread_index() { return self->index; }
u32 block_index() { return own_block().index; }
u32 block_count() { return launch.blocks; }

void sync_warp() { converge("syncwarp"); }
u64 shuffle(u64 value, u32 lane) { return converge("shfl", 0, value)[lane % WARP]; }

u32 sum_lanes(u32 value) {
  const u64* const values = converge("redux or vote", 0, value);
  return std::accumulate(values, values + WARP, 0u);
}

bool elect() {
  converge("elect");
  return self->index % WARP == elected_lane;
}

void sync_block() { meet_at_named_barrier(0, 0); }

void sync_threads(u32 id, u32 count) {
  if (id == 0 || id > 15 || count == 0 || count % WARP) fail("bar.sync %u, %u is not allowed", id, count);
  meet_at_named_barrier(id, count / WARP);
}

void cluster_arrive() {
  Cluster& cluster = *own_block().cluster;
  if (self->in_cluster_barrier) fail("arrives at the cluster's barrier twice without a wait");
  self->in_cluster_barrier = true, self->cluster_round = cluster.meeting.round;
  ++cluster.meeting.arrived;
  cluster.meeting.end_if(cluster.live);
}

void cluster_wait() {
  if (!self->in_cluster_barrier) fail("waits at the cluster's barrier without having arrived");
  block_while(own_block().cluster->meeting.round, self->cluster_round, "the cluster's barrier");
  self->in_cluster_barrier = false;
}

void set_registers(u32 count, bool grow) {
  Warp& warp = *self->warp;
  u32& pool = own_block().free_registers;
  converge("setmaxnreg", count, 0, [&](const u64*) {
    if ((warp.index | 3) >= own_block().warps.size()) fail("setmaxnreg in part of a warpgroup");
    if (count < 24 || count > 256 || count % 8 || (grow ? count < warp.registers : count > warp.registers))
      fail("setmaxnreg cannot %s from %u to %u", grow ? "grow" : "shrink", warp.registers, count);
    while (pool + warp.registers < count) block_while(pool, pool, "registers that no warp has given up");
    pool += warp.registers - count;
    warp.registers = count;
  });
}

void wait_for_previous_kernel() { self->saw_previous_kernel = true; }

void require_previous_kernel() {
  if (launch.programmatic && !self->saw_previous_kernel) fail("touches global memory before the previous kernel has ended");
}

}  // namespace machine
