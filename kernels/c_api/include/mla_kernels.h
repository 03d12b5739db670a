// libmla_kernels: MLA decode attention over the caller's own memory and stream.
//
//   output = softmax(softmax_scale * query . rows^T) . rows[:, :512]
//
// Rows are 576 wide unless you give a row_width. With one of 512 or 320, read that for 576 below,
// and 512 or 256 for 512. Rows of 512 have no rotary part.
//
// Open a device once, plan once a step, and run once a layer. mla_step_* plan from lengths in
// device memory, and mla_plan_* from lengths on the host.
//
// No page number, index or length makes a kernel touch memory outside the cache that you describe.
// The item that has a wrong one, or with sparse lists the token, gets NaN for its output.
//
// Zero each struct, set struct_size to its sizeof, and fill in the rest. Later versions only add
// fields at the end, whose zero keeps today's meaning, so old programs need no rebuild.
//
// Any thread may make any call; calls on one device take turns. A call that is refused with
// MLA_INVALID_ARGUMENT has changed nothing.
#ifndef MLA_KERNELS_H_
#define MLA_KERNELS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The numbers are gRPC's.
typedef enum mla_status {
  MLA_OK = 0,
  MLA_INVALID_ARGUMENT = 3,
  MLA_RESOURCE_EXHAUSTED = 8,
  MLA_FAILED_PRECONDITION = 9,
  MLA_INTERNAL = 13,     // The device failed, and its memory can no longer be trusted.
  MLA_UNAVAILABLE = 14,  // This machine or this build lacks the backend.
} mla_status;

// Cache formats. The bytes of a row's 576 values, and its scales:
enum {
  MLA_KV_BF16 = 1,      // 1,152 bytes; none.
  MLA_KV_FP8 = 4,       // 576 OCP E4M3 codes; a float.
  MLA_KV_MXFP4 = 5,     // 288 bytes of E2M1, even index in the low nibble; 18 E8M0 bytes.
  MLA_KV_FLASHMLA = 7,  // 656 bytes: 512 E4M3 codes, a float scale for each 128, and 64 bf16.
  // 1,152 bytes; none. Only mla_step takes it. The query must be MLA_DTYPE_F16, and is not rounded.
  MLA_KV_F16 = 2,
};

// How coarsely the query and the softmax weights may be rounded.
enum {
  MLA_PRECISION_DEFAULT = 0,
  MLA_PRECISION_FP8 = 1,
  MLA_PRECISION_MXFP4 = 2,
  MLA_PRECISION_BF16 = 3,  // Between the default and fp8: the query stays as it is.
};

// Types of the output. Take float32 for results that will be merged with others.
enum { MLA_OUTPUT_BF16 = 0, MLA_OUTPUT_F32 = 1 };

// Types of queries and of new rows. Queries are rounded to bf16, which is exact for fp8.
enum { MLA_DTYPE_BF16 = 0, MLA_DTYPE_F32 = 1, MLA_DTYPE_F16 = 2, MLA_DTYPE_FP8 = 3 };

// The workspace that one head of one query token needs, if the query is not packed bf16, the output
// is not packed, or there are sinks or a prior result.
enum { MLA_STAGING_BYTES = 3216 };

enum {
  // Launches only what the current batch needs, which saves a reduce when nothing is split. A graph
  // that captured a run of such a plan must NOT be replayed after the plan's next update.
  MLA_PLAN_EXACT_LAUNCH = 1,
  // You vouch for kv_indices, which saves each run the small kernel that checks them.
  MLA_PLAN_TRUSTED_PAGES = 2,
};

enum {
  // Each query token has a list of rows, in place of its item's pages.
  MLA_STEP_SPARSE = 1,
  // Every query token sees all of its item's rows. Lists are never causal.
  MLA_STEP_NOT_CAUSAL = 2,
  // A token's output bits do not depend on the rest of the step, since its rows are split by their
  // own number alone. That is slower, and takes up to 0.4 GB of workspace.
  MLA_STEP_BATCH_INVARIANT = 4,
};

enum {
  // The log-sum-exp leaves the sinks out, as FlashMLA's does. Such a result cannot be merged.
  MLA_RUN_LSE_OMITS_SINKS = 1,
  // A log-sum-exp of minus infinity becomes plus infinity, as FlashMLA's is. Nor can this be
  // merged.
  MLA_RUN_EMPTY_LSE_IS_POSITIVE = 2,
};

typedef struct mla_device mla_device;
typedef struct mla_plan mla_plan;

typedef struct mla_device_options {
  size_t struct_size;
  const char* backend;  // "hip", "cuda", "cpu" or "gfx950-sim". Required.
  const char* kernels;  // One of the backend's kernel sets; NULL takes the fastest.
  int64_t cpu_threads;  // 0: one for each core that the process may use.
} mla_device_options;

// What stays the same for a plan's life. max_items * max_query_tokens * heads is at most 2^20.
typedef struct mla_plan_options {
  size_t struct_size;
  int32_t kv_format;
  int32_t page_tokens;       // A power of two up to 256, or 0 for a contiguous cache.
  int32_t heads;             // 1 to 128.
  int32_t max_items;         // In a batch.
  int32_t max_query_tokens;  // Of one item, 1 to 8,192.
  int32_t precision;
  uint64_t flags;
  int64_t kv_page_stride;  // Rows from one page's start to the next; 0 means page_tokens.
  int64_t row_width;       // As in mla_step.
} mla_plan_options;

// The sizes of one step. The arrays are in HOST memory, and are not used after the call.
typedef struct mla_batch {
  size_t struct_size;
  int64_t items;
  // [items + 1], from 0: item i has query tokens [qo_indptr[i], qo_indptr[i + 1]), perhaps none.
  const int32_t* qo_indptr;
  // [items + 1]: item i's range of rows in a contiguous cache, or of kv_indices in a paged one.
  const int32_t* kv_indptr;
  // [items]: the rows in each item's last page. Not needed unless page_tokens is above 1.
  const int32_t* kv_last_page_lens;
  // [query tokens]: how many of its item's rows each token sees. NULL is causal: an item's last
  // token sees every row, the one before it one fewer, and so on.
  const int32_t* visible_rows;
} mla_batch;

// Bytes from one token to the next, and from one head to the next: multiples of 16. Both 0 means
// packed.
typedef struct mla_strides {
  int64_t token;
  int64_t head;
} mla_strides;

// The tensors of one layer, in DEVICE memory. The counts say how much is there. The output may take
// the query's place if it has the same address and size, and overlaps no other input but a prior.
typedef struct mla_run_args {
  size_t struct_size;
  const void* query;          // [query_tokens, heads, 576], 16-byte aligned.
  const float* query_scales;  // [query_tokens, heads] factors of the queries; NULL means 1.
  void* output;               // [query_tokens, heads, 512] of output_dtype, 16-byte aligned.
  float* lse;                 // [query_tokens, heads] natural log-sum-exp; may be NULL.
  int64_t query_tokens;
  const void* kv;  // [kv_rows, bytes of a row], 16-byte aligned. Page p starts at p * page stride.
  int64_t kv_rows;
  const void* kv_scales;      // Row r's scales start at byte r * kv_scale_stride. NULL for bf16.
  int64_t kv_scale_stride;    // fp8: a multiple of 4; 0 is one scale for all. MXFP4: 18 or more.
  const int32_t* kv_indices;  // Page numbers. NULL for a contiguous cache, and in mla_step_run.
  int64_t kv_indices_count;
  double softmax_scale;   // Finite and above 0.
  int64_t output_dtype;   // MLA_OUTPUT_BF16 or MLA_OUTPUT_F32.
  int64_t kv_row_stride;  // Bytes, a multiple of 16; 0 means packed.
  // [query_tokens], or NULL. Of a token that sees n rows, bit i hides row n - 1 - i, as a draft
  // tree's other branches must be.
  const uint64_t* hidden_rows;

  // Using any of the next five costs a small kernel, and MLA_STAGING_BYTES of workspace a query.
  // So does query_scales in mla_step_run.
  int64_t query_dtype;
  mla_strides query_strides;
  const void* query_rotary;  // [query_tokens, heads, 64], or NULL. With it, `query` is 512 wide.
  mla_strides query_rotary_strides;
  mla_strides output_strides;  // For mla_step_run only.

  void* workspace;  // 16-byte aligned, and the run's own until it has finished.
  size_t workspace_bytes;

  // Using either of the next two costs a small kernel, and that same workspace.
  //
  // [heads], or NULL: one more score in each softmax, which is not scaled and whose value is zero.
  // The log-sum-exp counts it, so of results that will be merged, give sinks to exactly one. Minus
  // infinity is no sink, plus infinity makes the head's output zero, and NaN makes it NaN.
  const float* sinks;
  // The packed float32 output and the log-sum-exp of the same queries over other rows, or both
  // NULL. This run's are then those of one softmax over both sets of rows, and may overwrite them
  // if they have the same address and layout.
  const float* prior_output;  // 16-byte aligned.
  const float* prior_lse;
  uint64_t flags;
} mla_run_args;

// The shape of a step whose lengths are on the device. items * query_tokens * heads is at most
// 2^20.
typedef struct mla_step {
  size_t struct_size;
  int64_t items;
  int64_t query_tokens;  // Of every item, 1 to 8,192.
  int64_t heads;         // 1 to 128.
  int64_t columns;       // The pages in a row of the block table, or the entries in a list.
  int64_t kv_format;
  int64_t kv_pages;
  int64_t page_tokens;     // Any number. Multiples of 64 are the fastest.
  int64_t kv_page_stride;  // Rows from one page's start to the next; 0 means page_tokens.
  int64_t precision;
  uint64_t flags;
  int64_t row_width;  // 576, 512 or 320; 0 means 576.
} mla_step;

// A step's tables, in DEVICE memory. They are not used once mla_step_plan's kernels have run.
typedef struct mla_step_tables {
  size_t struct_size;
  // The block table [items, columns], whose entries beyond an item's length are not read. Or the
  // lists [items * query_tokens, columns] of `page * page_tokens + offset`, with -1 anywhere.
  const int32_t* indices;
  int64_t indices_stride;  // Entries from one row to the next.
  // [items]: each one's rows. Or how many entries of its lists count, and then NULL means all.
  const int32_t* lengths;
  const int32_t* visible_rows;  // As in mla_batch. NULL for lists.
} mla_step_tables;

// New rows and their cache, in DEVICE memory. The kv fields are those of mla_step and mla_run_args.
// The new rows may not lie in the slots that are written.
typedef struct mla_write_args {
  size_t struct_size;
  int64_t count;
  const void* rows;     // [count, 576], or [count, 512] if `rotary` is set. 16-byte aligned.
  const void* rotary;   // [count, 64], or NULL.
  int64_t rows_dtype;   // Of both. Not fp8.
  int64_t rows_stride;  // Bytes, a multiple of 16; 0 means packed.
  int64_t rotary_stride;
  const void* slots;   // [count] of `page * page_tokens + offset`, all different but for -1.
  int64_t slot_bytes;  // 4 or 8: the slots are int32 or int64.
  int32_t* skipped;    // Set to 1 if a slot other than -1 is outside the cache. May be NULL.
  int64_t kv_format;
  int64_t kv_pages;
  int64_t page_tokens;
  int64_t kv_page_stride;
  void* kv;
  int64_t kv_row_stride;
  void* kv_scales;  // One scale for all fp8 rows is read, and not written. Values saturate.
  int64_t kv_scale_stride;
  int64_t row_width;  // As in mla_step, or 128 for index keys, whose format is MLA_KV_FP8.
  // Bytes from one page's rows to the next's, and likewise its scales, for pages that are not a
  // whole number of rows apart: see mla_choose_args. 0 follows kv_page_stride.
  int64_t kv_page_bytes;
  int64_t scale_page_bytes;
} mla_write_args;

// DeepSeek-V3.2's indexer, over your cache of index keys. For a query token, a row scores
//
//   the sum over the index heads h of weights[h] * max(0, query[h] . the row's key)
//
// in float32, and the top_k best of the rows that it sees are listed. Ties go to the lower
// position, and NaN ranks last. The pointers are to DEVICE memory.
typedef struct mla_choose_args {
  size_t struct_size;
  // mla_choose_measure uses only these six. The first four are as in mla_step.
  int64_t items;
  int64_t query_tokens;
  int64_t heads;  // 1 to 64.
  int64_t columns;
  int64_t page_tokens;  // A power of two.
  int64_t top_k;        // 1 to 4,096.

  // A key is 128 E4M3 codes times a float scale. A page's codes have no gaps, and nor have its
  // scales. DeepGEMM's pages hold both: its key_scales is keys + 128 * page_tokens bytes, and both
  // strides are 132 * page_tokens.
  int64_t key_pages;
  const void* keys;        // 16-byte aligned.
  int64_t key_page_bytes;  // From one page to the next, a multiple of 16; 0 means packed.
  const float* key_scales;
  int64_t scale_page_bytes;  // Likewise, and a multiple of 4.

  const void* query;  // [items * query_tokens, heads, 128], 16-byte aligned.
  int64_t query_dtype;
  mla_strides query_strides;
  const float* weights;         // [items * query_tokens, heads], times an fp8 query's scales.
  const uint64_t* hidden_rows;  // As in mla_run_args.
  uint64_t flags;               // 0 or MLA_STEP_NOT_CAUSAL.

  // Each is [items * query_tokens, top_k], and one may be NULL: the chosen rows in rising position,
  // and then -1. An item with a wrong page or length gets -2 throughout, which a sparse step
  // answers with NaN.
  int32_t* positions;  // In the item.
  int32_t* slots;      // `page * page_tokens + offset`, as a sparse step takes them.

  void* workspace;  // 16-byte aligned, and the call's own until it has finished.
  size_t workspace_bytes;
} mla_choose_args;

// The library's version, such as "1.2.3".
const char* mla_version(void);

// Why this thread's latest failed call failed. Valid until its next failure.
const char* mla_last_error(void);

// A GPU backend takes this thread's current GPU, which must be current in all later calls too.
mla_status mla_device_open(const mla_device_options* options, mla_device** device);

// Accepts NULL. The device's plans stay usable.
void mla_device_close(mla_device* device);

// Uninitialised device memory, 256-byte aligned, for a caller with no allocator of its own. The
// gfx950-sim backend takes tensors in no other memory. There and on cpu, the host may use it too.
// It is freed by mla_device_free, or else once the device is closed and its plans are destroyed.
mla_status mla_device_allocate(mla_device* device, size_t bytes, void** address);

// Accepts a NULL address. Work that uses the memory must have finished.
mla_status mla_device_free(mla_device* device, void* address);

// Allocates all the device memory that the plan will ever use. A GPU's first plan of each
// format also checks the kernels against a reference, and gives MLA_INTERNAL if they are wrong.
mla_status mla_plan_create(mla_device* device, const mla_plan_options* options, mla_plan** plan);

// Accepts NULL. The plan's runs must have finished, and its graphs may not be replayed. The
// streams of its updates must still exist: HIP looks at an event's stream when it waits for it.
void mla_plan_destroy(mla_plan* plan);

// Below, `stream` is a cudaStream_t or hipStream_t. The cpu backend ignores it and finishes before
// it returns. An mla_plan has one workspace, so its updates and runs must be ordered: on one
// stream, or by events.

// Plans `batch` and queues the plan's upload. Later runs follow it, and so do later replays of
// runs captured earlier, whose tensors must be large enough for it. Refuses to be captured.
// Blocks only while the update before the last one is still queued.
mla_status mla_plan_update(mla_plan* plan, const mla_batch* batch, void* stream);

// Queues attention for the latest batch, without allocating, copying or synchronising. A token
// that sees no row gets zeros and a log-sum-exp of minus infinity, or of its sink. Outputs beyond
// the batch's tokens are left alone. An item that has had a wrong page gives NaN until the next
// update.
mla_status mla_plan_run(mla_plan* plan, const mla_run_args* args, void* stream);

// The calls below use only your memory. They neither allocate nor synchronise, so they can be
// captured. The exceptions are a GPU's first mla_step_measure of each format and its first
// mla_choose_measure, which check the kernels as mla_plan_create does, and must precede any
// capture.
//
// On cuda, a run that is not being captured is queued as a graph, which takes the host less time
// than its launches. The device keeps the last 64 that it made.

// Gives the bytes of the step's plan, which grow linearly with its items and with its columns, and
// those of a run's workspace, to which any staging adds.
mla_status mla_step_measure(mla_device* device, const mla_step* step, size_t* plan_bytes,
                            size_t* workspace_bytes);

// Queues the kernels that write the step's plan to `plan`, which is 16-byte aligned device memory.
mla_status mla_step_plan(mla_device* device, const mla_step* step, const mla_step_tables* tables,
                         void* plan, size_t plan_bytes, void* stream);

// Queues attention, as mla_plan_run does. `plan` must have been made for an equal `step`.
mla_status mla_step_run(mla_device* device, const mla_step* step, const void* plan,
                        size_t plan_bytes, const mla_run_args* args, void* stream);

// Does both of those, in less of the host's time.
mla_status mla_step_plan_and_run(mla_device* device, const mla_step* step,
                                 const mla_step_tables* tables, void* plan, size_t plan_bytes,
                                 const mla_run_args* args, void* stream);

// Queues a kernel that rounds rows to the cache's format. It skips slots outside the cache.
mla_status mla_write_rows(mla_device* device, const mla_write_args* args, void* stream);

// Gives the bytes of the workspace, most of which is 4 to 8 for each query token and each row that
// its row of the block table could name.
mla_status mla_choose_measure(mla_device* device, const mla_choose_args* args,
                              size_t* workspace_bytes);

// Queues the indexer. `tables` has a block table, as for a dense step.
mla_status mla_choose_rows(mla_device* device, const mla_choose_args* args,
                           const mla_step_tables* tables, void* stream);

#ifdef __cplusplus
}
#endif

#endif  // MLA_KERNELS_H_
