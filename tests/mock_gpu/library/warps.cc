// The PTX instructions in which the lanes of a warp exchange values.
#include "ptx.h"

static u32 posted[1024][6];

// Shows this lane's values to its warp, for as long as the object lives.
struct Exchange {
  const int lane = ptx_thread % 32;
  u32 (*const lanes)[6] = posted + ptx_thread - lane;

  Exchange(const u32 *values, int count) {
    memcpy(lanes[lane], values, count * sizeof(u32));
    ptx_sync_warp();
  }
  ~Exchange() { ptx_sync_warp(); }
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
}

void ptx_stmatrix(u32 *values, u32 address, int count, int transposed) {
  Exchange warp(&address, 1);
  for (int i = 0; i < count; i++)
    for (int half = 0; half < 2; half++)
      element(warp, i, half, transposed) = values[i] >> 16 * half;
}

static float dot(int type, u32 a, u32 b) {
  if (type == mma_tf32) return as_f32(a & ~0x1fff) * as_f32(b & ~0x1fff);
  if (type == mma_e4m3) {
    float sum = 0;
    for (int i = 0; i < 32; i += 8) sum += as_e4m3(a >> i) * as_e4m3(b >> i);
    return sum;
  }
  auto read = type == mma_f16 ? as_f16 : as_bf16;
  return read(a) * read(b) + read(a >> 16) * read(b >> 16);
}

// m16n8, with rows of 32 bytes: four registers of A, two of B, four of C and the result.
void ptx_mma(int type, u32 *a_b_c) {
  Exchange warp(a_b_c, 6);
  for (int i = 0; i < 4; i++) {
    auto *a = warp.lanes + warp.lane / 4 * 4, *b = warp.lanes + (warp.lane % 4 * 2 + i % 2) * 4;
    float sum = as_f32(a_b_c[6 + i]);
    for (int half = 0; half < 2; half++)
      for (int k = 0; k < 4; k++) sum += dot(type, a[k][2 * half + i / 2], b[k][4 + half]);
    a_b_c[6 + i] = from_f32(sum);
  }
}
