/* The sizes that follow from a design, and where things lie in shared memory: the stages; WARP_BYTES of slots for each
 * consumer warp, inputs first; the relayed sums; the scales; the barriers. */
constexpr int ROW_BYTES = 128, PANEL_BYTES = 64 * ROW_BYTES;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N, WARPS = 4 * GROUPS;
constexpr int BLOCKS = GROUP_M / 64, SUMS = TILE_N / 2, PATCHES = BLOCKS * WIDTH / PATCH_N;
constexpr int SCALE_BYTES = B_BLOCK_ROWS ? 4 * (TILE_M + TILE_N) : 0;
constexpr int SLOTS_AT = STAGES * STAGE_BYTES, RELAY_AT = SLOTS_AT + WARPS * WARP_BYTES;
constexpr int SCALES_AT = RELAY_AT + (RELAYS ? 2 * TILE_M * TILE_N : 0);
constexpr int BARRIERS_AT = SCALES_AT + STAGES * SCALE_BYTES;
constexpr bool STAGED_INPUTS = INPUT_DEPTH > 0, STAGED_OUTPUTS = OUTPUT_DEPTH > 0;

using Sums = float[BLOCKS][SUMS];

TP_INLINE unsigned turn_barrier(int group) { return shared_address(BARRIERS_AT + 8 * group); }
TP_INLINE unsigned full_barrier(int stage) { return shared_address(BARRIERS_AT + 16 + 16 * stage); }
TP_INLINE unsigned empty_barrier(int stage) { return full_barrier(stage) + 8; }
TP_INLINE unsigned input_barrier(int warp, int slot) { return full_barrier(STAGES) + 8 * (warp * INPUT_DEPTH + slot); }
TP_INLINE unsigned relay_full_barrier(int group) { return input_barrier(WARPS, 2 * group); }
TP_INLINE unsigned relay_empty_barrier(int group) { return relay_full_barrier(group) + 8; }

TP_INLINE int worker() { return blockIdx.x / CLUSTER; }
TP_INLINE int cluster_rank() { return blockIdx.x % CLUSTER; }

using Cursor = RingCursor<STAGES>;
