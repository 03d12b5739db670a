// The seam between the engine and the hardware: one whole step at a time. The backend owns the
// pool, the page table and all staging memory; the engine owns what pages and entries mean.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/args.h"
#include "kernels/device.h"

namespace mla {

// Rows or queries of 576 values in host memory, with no alignment requirement.
//
// Here and below, *pinned* data is 16-byte aligned and lies in memory from Backend::Pin. The device
// moves it with no copy by the host. Scales and log-sum-exps, which are small, are always staged.
struct TensorView {
  DType dtype = DType::kBf16;
  const uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;
  int32_t scale_stride = 0;  // ScaleBytes(dtype), or 0 when one fp8 scale serves every row.
  bool pinned = false;       // Of `data`.

  // The same tensor from row `row` on.
  TensorView From(int64_t row) const {
    return {dtype, data + row * DataBytes(dtype), scales + row * scale_stride, scale_stride,
            pinned};
  }
};

// One layer of a sequence whose pages are listed in the page table from `table_begin` on.
struct SequenceLayer {
  int32_t table_begin;
  int32_t layer;
};

struct RowWrite {
  SequenceLayer where;
  int32_t position;
  int32_t count;
  TensorView rows;
};

struct RowRead {
  SequenceLayer where;
  int32_t position;
  int32_t count;
  uint8_t* data;        // [count, DataBytes(format)]
  uint8_t* scales;      // [count, ScaleBytes(format)]
  bool pinned = false;  // Of `data`.
};

struct AttendItem {
  SequenceLayer where;
  int32_t query_tokens;
  std::array<int32_t, kMaxQueryTokens> visible;  // Token i sees rows [0, visible[i]).
  TensorView query;                              // [query_tokens, heads, 576]
  uint8_t* output;                               // bf16 [query_tokens, heads, 512]
  uint8_t* lse;                                  // float32 [query_tokens, heads], or null.
  bool output_pinned = false;
  // In a sparse item, which has one token: the visible[0] positions that it sees, each below the
  // length. They are readable up to the next multiple of 16 bytes.
  bool listed_pinned = false;
  const int32_t* listed = nullptr;
};

// The lists run in the order in which they are declared. The entries of one list run in no order,
// so they must not depend on one another. Any list may be empty, and of any length.
struct Step {
  std::vector<TableUpdate> table_updates;
  std::vector<PageCopy> page_copies;
  std::vector<RowWrite> writes;
  std::vector<RowRead> reads;
  std::vector<AttendItem> items;
  std::vector<AttendItem> sparse_items;

  bool attends() const { return !items.empty() || !sparse_items.empty(); }

  // Common to the items, which may differ in layer, query type and query tokens.
  int32_t heads = 0;
  float softmax_scale = 0;
  Precision precision = Precision::kDefault;
};

// Times on the device's clock. Those of a step that passes in pieces overlap one another.
struct StepTimes {
  double copy_in_seconds = 0;
  double kernel_seconds = 0;
  double copy_out_seconds = 0;
};

struct BackendOptions {
  KvFormat format = KvFormat::kFp8;
  int32_t layers = 1;
  int32_t page_tokens = 64;   // A power of two, up to kMaxPageTokens.
  int32_t pages = 0;          // layers * pages * page_tokens must be below 2^31.
  int32_t table_entries = 0;  // The size of the page table, which all sequences share.
  // Of each staging buffer; at least 2 MiB. A step that needs more passes through in pieces.
  int64_t staging_bytes = int64_t{32} << 20;
};

// Steps run in the order of their submission, each after the last has finished with the cache. So
// a page or a table entry may be given a new use in the step after the last one that names it.
// The backend trusts its steps: validation is the caller's job. One thread at a time.
// After an error the cache is lost, and every later call returns that same error.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  // As Device::Model, for the cache's rows.
  virtual KernelModel Model(Precision precision, int32_t queries) const = 0;

  // As Device::Pin, and like it open to any thread. The result must outlive the steps that use it.
  // No two pinned ranges may touch: tensors that do are moved by one copy, and a GPU's runtime
  // refuses a copy that leaves the range in which it starts.
  virtual absl::StatusOr<Buffer> Pin(std::span<uint8_t> /*memory*/) {
    return absl::UnimplementedError("this backend cannot pin memory");
  }

  // A hint that the next step's first queries are these, in pinned bf16, so that their copy can run
  // while the step is being made. That step must then be submitted, even if it is empty.
  virtual void Prefetch(std::span<const uint8_t> /*queries*/) {}

  // Has read `step` and its unpinned inputs when it returns; all other tensors must stay valid
  // until Poll reports the step. Blocks while staging is full, and for the whole step on a host
  // device.
  virtual absl::Status Submit(const Step& step) = 0;

  // If the oldest unreported step has finished, completes its outputs and returns its times.
  // Does not block. Unpinned outputs are written only inside this call and Submit.
  virtual absl::StatusOr<std::optional<StepTimes>> Poll() = 0;
};

// Allocates all that the backend will ever use.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(std::unique_ptr<Device> device,
                                                       const BackendOptions& options);

}  // namespace mla
