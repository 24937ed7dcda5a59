// What a kernel translated from PTX sees. Every register is a u64 of raw bits.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef unsigned __int128 u128;
typedef __int128 s128;

#ifdef __cplusplus
extern "C" {
#endif

// blocks.cc
extern u32 ptx_thread, ptx_threads, ptx_block[3], ptx_grid[3];
extern u32 ptx_lap;  // Counts the times that a warp's lanes have each had a turn.
extern const u64 *ptx_parameters;
extern char ptx_shared[];
void ptx_sync_block(void), ptx_sync_warp(void), ptx_trap(void);

// warps.cc
enum { shuffle_up, shuffle_down, shuffle_bfly, shuffle_idx };
enum { mma_bf16, mma_f16, mma_tf32, mma_e4m3 };
u32 ptx_shuffle(int mode, u32 value, u32 lane, u32 limits);
u32 ptx_ballot(int vote);
u32 ptx_permute(u32 low, u32 high, u32 selector);
void ptx_ldmatrix(u32 *values, u32 address, int count, int transposed);
void ptx_stmatrix(u32 *values, u32 address, int count, int transposed);
void ptx_mma(int type, u32 *a_b_c);

#ifdef __cplusplus
}
#endif

// `as_T` reads a register as a float of type T, and `from_T` gives a float's bits.
#define BIT_CAST(from, to, x) __extension__({ union { from a; to b; } u = {x}; u.b; })
// The commonest casts. Without an optimiser, a function or a union takes stack slots.
typedef float one_f32 __attribute__((vector_size(4)));
#define as_f32(bits) (((one_f32)(u32)(bits))[0])
#define from_f32(x) ((u32)(one_f32){(float)(x)})
static inline double as_f64(u64 bits) { return BIT_CAST(u64, double, bits); }
static inline u64 from_f64(double x) { return BIT_CAST(double, u64, x); }
static inline float as_f16(u16 bits) { return BIT_CAST(u16, _Float16, bits); }
static inline u16 from_f16(float x) { return BIT_CAST(_Float16, u16, (_Float16)x); }
static inline float as_bf16(u16 bits) { return as_f32((u32)bits << 16); }
static inline u16 from_bf16(float x) {
  u32 bits = from_f32(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline float as_e4m3(u8 bits) {
  return (bits & 127) == 127 ? NAN : as_f16((bits & 128) << 8 | (bits & 127) << 7) * 256;
}
// To the nearest even, and saturating, as `cvt.rn.satfinite` does.
static inline u8 from_e4m3(float x) {
  if (x != x) return 127;
  float size = fminf(fabsf(x), 448);
  u32 bits = from_f32(size);
  int code = size < 0x1p-6f ? (int)rintf(size * 512)
                            : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return code | (from_f32(x) >> 24 & 128);
}

static inline float fma_rm(float a, float b, float c) {
  double exact = (double)a * b + c;
  return (float)exact > exact ? nextafterf(exact, -INFINITY) : exact;
}
static inline float fma_rz(float a, float b, float c) {
  double exact = (double)a * b + c;
  return fabs((float)exact) > fabs(exact) ? nextafterf(exact, 0) : exact;
}
