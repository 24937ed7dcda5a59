// The PTX instructions in which the lanes of a warp exchange values.
#include "ptx.h"

// A lane reads the last lap's values while those before it have posted their next ones.
static u32 posted[2][32][10];

// Shows this lane's values to its warp, until the lane next yields.
struct Exchange {
  const int lane = ptx_thread % 32;
  u32 (*const lanes)[10] = posted[ptx_lap % 2];

  Exchange(const u32 *values, int count) {
    memcpy(lanes[lane], values, count * sizeof(u32));
    ptx_sync_warp();
  }
};

u32 ptx_shuffle(int mode, u32 value, u32 operand, u32 limits) {
  Exchange warp(&value, 1);
  int lane = warp.lane, by = operand & 31, segment = limits >> 8 & 31;
  int bound = (lane & segment) | (limits & 31 & ~segment);
  int source = mode == shuffle_up     ? lane - by
               : mode == shuffle_down ? lane + by
               : mode == shuffle_bfly ? lane ^ by
                                      : (lane & segment) | (by & ~segment);
  bool inside = mode == shuffle_up ? source >= bound : source <= bound;
  return warp.lanes[inside ? source : lane][0];
}

u32 ptx_ballot(int vote) {
  u32 bit = vote != 0, votes = 0;
  Exchange warp(&bit, 1);
  for (int lane = 0; lane < 32; lane++) votes |= warp.lanes[lane][0] << lane;
  return votes;
}

u32 ptx_permute(u32 low, u32 high, u32 selector) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    s8 byte = bytes >> 8 * (selector & 7);
    result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

// One of the two elements that this lane holds of an 8 x 8 matrix in shared memory.
static u16 &element(const Exchange &warp, int matrix, int half, bool transposed) {
  int row = warp.lane / 4, column = warp.lane % 4 * 2 + half;
  u32 address = warp.lanes[8 * matrix + (transposed ? column : row)][0];
  return ((u16 *)(ptx_shared + address))[transposed ? row : column];
}

void ptx_ldmatrix(u32 *values, u32 address, int count, int transposed) {
  Exchange warp(&address, 1);
  for (int i = 0; i < count; i++)
    values[i] = element(warp, i, 0, transposed) | (u32)element(warp, i, 1, transposed) << 16;
  ptx_sync_warp();
}

void ptx_stmatrix(u32 *values, u32 address, int count, int transposed) {
  Exchange warp(&address, 1);
  for (int i = 0; i < count; i++)
    for (int half = 0; half < 2; half++)
      element(warp, i, half, transposed) = values[i] >> 16 * half;
  ptx_sync_warp();
}

template <int type>
static float unpack(u32 word, int index) {
  if (type == mma_tf32) return as_f32(word & ~0x1fff);
  if (type == mma_e4m3) return as_e4m3(word >> 8 * index);
  return (type == mma_f16 ? as_f16 : as_bf16)(word >> 16 * index);
}

static float sums[16][8];

// m16n8, with rows of 32 bytes: four registers of A, two of B and four of C in each lane.
template <int type, int packed>
static void multiply(const u32 (*lanes)[10]) {
  float b[8][packed][8];
  for (int word = 0; word < 8; word++)
    for (int i = 0; i < packed; i++)
      for (int n = 0; n < 8; n++)
        b[word][i][n] = unpack<type>(lanes[4 * n + word % 4][4 + word / 4], i);
  for (int m = 0; m < 16; m++) {
    auto *quad = lanes + m % 8 * 4;
    float row[8];
    for (int n = 0; n < 8; n++) row[n] = as_f32(quad[n / 2][6 + m / 8 * 2 + n % 2]);
    for (int word = 0; word < 8; word++) {
      float a[packed];
      for (int i = 0; i < packed; i++)
        a[i] = unpack<type>(quad[word % 4][word / 4 * 2 + m / 8], i);
      for (int n = 0; n < 8; n++) {
        float dot = a[0] * b[word][0][n];
#pragma GCC unroll 4
        for (int i = 1; i < packed; i++) dot += a[i] * b[word][i][n];
        row[n] += dot;
      }
    }
    memcpy(sums[m], row, sizeof row);
  }
}

// The first lane computes the whole product. Each takes its part in place of C.
void ptx_mma(int type, u32 *a_b_c) {
  Exchange warp(a_b_c, 10);
  if (warp.lane == 0)
    (type == mma_bf16   ? multiply<mma_bf16, 2>
     : type == mma_f16  ? multiply<mma_f16, 2>
     : type == mma_tf32 ? multiply<mma_tf32, 1>
                        : multiply<mma_e4m3, 4>)(warp.lanes);
  for (int i = 0; i < 4; i++)
    a_b_c[6 + i] = from_f32(sums[warp.lane / 4 + i / 2 * 8][warp.lane % 4 * 2 + i % 2]);
}
