// Runs a grid block by block. A block's threads are coroutines that yield at barriers.
#include <csetjmp>
#include <csignal>

#include "mock.h"
#include "ptx.h"

u32 ptx_thread, ptx_threads, ptx_block[3], ptx_grid[3], ptx_lap;
const u64 *ptx_parameters;
alignas(1024) char ptx_shared[256 << 10];

enum Status : char { runnable, at_block_barrier, finished };
static const int MOST_THREADS = 1024, STACK_BYTES = 512 << 10;
alignas(16) static char stacks[MOST_THREADS][STACK_BYTES];
static void *stack_pointers[MOST_THREADS], *scheduler;
static Status status[MOST_THREADS];
static void (*kernel)();
static sigjmp_buf on_fault;

// swapcontext would do, but it makes a system call at each of millions of switches.
extern "C" void switch_stack(void **save, void *resume);
static const int SAVED_REGISTERS = 6;
asm(".text; .hidden switch_stack; .globl switch_stack; switch_stack:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

// A warp's lanes take turns until none can go on. Each hands over to the next directly,
// since that one resumes at the same instruction and the processor predicts the return.
static void yield(Status why) {
  u32 self = ptx_thread;
  status[self] = why;
  do {
    if (++ptx_thread % 32 == 0) ptx_thread -= 32, ptx_lap++;
  } while (status[ptx_thread] != runnable && ptx_thread != self);
  if (status[ptx_thread] != runnable)
    switch_stack(&stack_pointers[self], scheduler);
  else if (ptx_thread != self)
    switch_stack(&stack_pointers[self], stack_pointers[ptx_thread]);
}

void ptx_sync_block() { yield(at_block_barrier); }
void ptx_sync_warp() { yield(runnable); }
void ptx_trap() { siglongjmp(on_fault, 1); }

static void thread_main() {
  kernel();
  yield(finished);
}

static void run_warp_to_block_barrier(u32 first) {
  for (ptx_thread = first; ptx_thread < first + 32; ptx_thread++)
    if (status[ptx_thread] == runnable)
      return switch_stack(&scheduler, stack_pointers[ptx_thread]);
}

static void run_block() {
  for (u32 thread = 0; thread < ptx_threads; thread++) {
    // Staggered, or all stacks would compete for the same cache sets.
    auto top = (void **)(stacks[thread] + STACK_BYTES - 64 * (thread % 61)) - 2;
    *top = (void *)thread_main;
    stack_pointers[thread] = top - SAVED_REGISTERS;
    status[thread] = runnable;
  }
  for (bool alive = true; alive;) {
    // Thread 0 makes Triton's scalar stores, which other warps must not see too soon.
    for (int first = ptx_threads - 32; first >= 0; first -= 32)
      run_warp_to_block_barrier(first);
    alive = false;
    for (u32 thread = 0; thread < ptx_threads; thread++)
      if (status[thread] == at_block_barrier) status[thread] = runnable, alive = true;
  }
}

bool mock::run_grid(void (*body)(), dim3 grid, unsigned threads, const u64 *parameters) {
  static std::mutex one_at_a_time;
  std::lock_guard guard(one_at_a_time);
  kernel = body, ptx_threads = threads, ptx_parameters = parameters;
  ptx_grid[0] = grid.x, ptx_grid[1] = grid.y, ptx_grid[2] = grid.z;

  struct sigaction ours = {}, theirs;
  ours.sa_handler = [](int) { ptx_trap(); };
  ours.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &ours, &theirs);
  bool faulted = sigsetjmp(on_fault, 0);
  if (!faulted)
    for (ptx_block[2] = 0; ptx_block[2] < grid.z; ptx_block[2]++)
      for (ptx_block[1] = 0; ptx_block[1] < grid.y; ptx_block[1]++)
        for (ptx_block[0] = 0; ptx_block[0] < grid.x; ptx_block[0]++) run_block();
  sigaction(SIGSEGV, &theirs, nullptr);
  return !faulted;
}
