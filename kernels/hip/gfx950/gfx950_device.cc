#include "kernels/hip/gfx950/gfx950_device.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/hip/gfx950/code_object.h"
#include "kernels/hip/gfx950/costs.h"
#include "kernels/portable/launch.h"

namespace mla::gfx950 {

static_assert(std::ranges::all_of(kRowShapes, HasKernels),
              "a layout lacks its lines in MLA_GFX950_ATTENTION_KERNELS");

absl::StatusOr<std::unique_ptr<Gfx950Device>> Gfx950Device::Create(hip::HipApi api,
                                                                   const std::string& backend,
                                                                   const std::string& kernels) {
  if (!kernels.empty() && kernels != kTunedKernels && kernels != kPlainKernels) {
    return absl::InvalidArgumentError(absl::StrCat("kernels is \"", absl::CHexEscape(kernels),
                                                   "\", but ", backend, " has ", kTunedKernels,
                                                   " and ", kPlainKernels));
  }
  std::unique_ptr<Gfx950Device> device(new Gfx950Device(std::move(api), backend));
  device->info_.kernels = kernels.empty() ? kTunedKernels : kernels;
  MLA_RETURN_IF_ERROR(device->Start("gfx950", "MI355X, MI350X", CodeObject()));
  for (const KernelInfo& kernel : kKernels) {
    MLA_RETURN_IF_ERROR(device->AddKernel(kernel.name, kernel.threads));
  }
  return device;
}

bool Gfx950Device::FallBack(const std::string& reason) {
  if (plain()) return false;
  info_.kernels = kPlainKernels;
  info_.fallback_reason = reason;
  return true;
}

KernelModel Gfx950Device::GuessedModel(const RowLayout& layout, Precision precision,
                                       int32_t max_queries) const {
  return plain() ? PlainModel(layout, compute_units())
                 : TunedModel(ShapeFor(layout, precision, max_queries), compute_units());
}

absl::Status Gfx950Device::UpdateTable(Stream stream, const UpdateTableArgs& args) {
  return Launch(stream, Kernel::mla_update_table, (args.count - 1) / kLanes + 1, &args);
}

absl::Status Gfx950Device::CopyPages(Stream stream, const CopyPagesArgs& args) {
  return Launch(stream, Kernel::mla_copy_pages, int64_t{args.count} * args.layers, &args);
}

absl::Status Gfx950Device::WriteRows(Stream stream, const TransferArgs& args) {
  return Launch(stream, Kernel::mla_write_rows, args.count, &args);
}

absl::Status Gfx950Device::ReadRows(Stream stream, const TransferArgs& args) {
  return Launch(stream, Kernel::mla_read_rows, args.count, &args);
}

absl::Status Gfx950Device::LocateRows(Stream stream, const LocateRowsArgs& args) {
  return Launch(stream, Kernel::mla_locate_rows, args.count, &args);
}

absl::Status Gfx950Device::Attend(Stream stream, const AttendArgs& args) {
  return AttendForeign(stream, args, ForeignCache::kNone);
}

// Only the default shape of float16 rows has tuned kernels. The plain ones run any plan.
absl::Status Gfx950Device::AttendForeign(Stream stream, const AttendArgs& args, ForeignCache rows) {
  const Shape shape = ShapeFor(args.cache.layout, args.precision, args.plan.group_queries, rows);
  const Kernel kernel = !plain() && IsListed(shape) ? KernelFor(shape)
                        : shape.f16()               ? Kernel::mla_attend_plain_f16
                                                    : Kernel::mla_attend_plain;
  MLA_RETURN_IF_ERROR(Launch(stream, kernel, args.plan.worker_count, &args));
  if (args.plan.merge_count == 0) return absl::OkStatus();
  // A workgroup for each query that a group could have, and no more than an item has.
  AttendArgs reduce = args;
  reduce.plan.group_queries = std::min(args.plan.group_queries, args.plan.max_queries);
  return Launch(stream, Kernel::mla_reduce,
                int64_t{args.plan.merge_count} * reduce.plan.group_queries *
                    ReduceWaves(args.cache.layout, ReduceWays(args.plan.max_split_count)),
                &reduce);
}

absl::Status Gfx950Device::ChooseRows(Stream stream, const ChooseRowsArgs& args) {
  return portable::ChooseRows(
      *this, stream, args, portable::kGpuScoreBlocks, [&](const portable::ScoreArgs& score) {
        const Kernel kernel = plain() ? Kernel::mla_portable_ScoreKeys : IndexKernelFor(args.heads);
        return Launch(stream, kernel, score.blocks(), &score);
      });
}

absl::Status Gfx950Device::RunPortable(Stream stream, PortableKernel kernel, int32_t blocks,
                                       const void* args) {
#define MLA_PORTABLE_ENTRY(name, ...) Kernel::mla_portable_##name,
  constexpr Kernel kEntries[] = {MLA_PORTABLE_KERNELS(MLA_PORTABLE_ENTRY)};
#undef MLA_PORTABLE_ENTRY
  return Launch(stream, kEntries[static_cast<int>(kernel)], blocks, args);
}

absl::Status Gfx950Device::StreamRead(Stream stream, const void* from, size_t bytes) {
  if (bytes < kChunkBytes) return absl::OkStatus();
  const StreamArgs args = {static_cast<const uint8_t*>(from), static_cast<int64_t>(bytes)};
  return Launch(stream, Kernel::mla_stream_read, (args.bytes - 1) / kStreamBytes + 1, &args);
}

absl::Status Gfx950Device::Probe(int probe, ProbeData& data) {
  std::memset(data.results, 0, sizeof(data.results));
  MLA_ASSIGN_OR_RETURN(const Buffer buffer, Allocate(Memory::kDevice, sizeof(data)));
  MLA_RETURN_IF_ERROR(CopyToDevice(stream(), buffer.get(), &data, sizeof(data)));
  const ProbeArgs args = {reinterpret_cast<ProbeData*>(buffer.get()), probe};
  MLA_RETURN_IF_ERROR(Launch(stream(), Kernel::mla_probe, 1, &args));
  MLA_RETURN_IF_ERROR(CopyToHost(stream(), &data, buffer.get(), sizeof(data)));
  return Synchronize(stream());
}

}  // namespace mla::gfx950
