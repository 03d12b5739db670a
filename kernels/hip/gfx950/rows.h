// The kernels that move rows: the quantising writer, the reader, the page copy, and the page
// table's update and look-up. The fallback shares them, so they use no instruction that is special
// to gfx950.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/lanes.h"
#include "kernels/rows/codec.h"

namespace mla::gfx950 {

struct CachedRow {
  uint8_t* data;
  uint8_t* scales;
};

MLA_DEVICE CachedRow RowAt(const CacheView& cache, int64_t slot) {
  return {cache.DataOf(slot), cache.ScalesOf(slot)};
}

// SlotOf, with its look-up made through Load so that the model checks it.
MLA_DEVICE int64_t FindSlot(const CacheView& cache, RowMap map, int32_t row) {
  int64_t slot = row;
  if (cache.page_table != nullptr) {
    const int32_t* entry = cache.page_table + map.table_begin + PageIndexOf(cache.layout, row);
    slot = SlotInPage(cache.layout, Load<int32_t>(entry), row);
  }
  return map.slot_base + slot;
}

MLA_DEVICE CachedRow FindRow(const CacheView& cache, RowMap map, int32_t row) {
  return RowAt(cache, FindSlot(cache, map, row));
}

// Copies `count` consecutive rows with a workgroup of `threads`.
MLA_DEVICE void CopyRows(CachedRow to, CachedRow from, const RowLayout& layout, int count,
                         int threads) {
  for (int i = ThreadIndex() * kChunkBytes; i < count * layout.data_bytes();
       i += threads * kChunkBytes) {
    Store(to.data + i, Load<Regs<4>>(from.data + i));
  }
  for (int i = ThreadIndex(); i < count * layout.scale_bytes(); i += threads) {
    Store(to.scales + i, Load<uint8_t>(from.scales + i));
  }
}

// A lane of the writer converts a run of 16 values, which is half an MXFP4 group.
inline constexpr int kRunValues = 16;
static_assert(kMaxKeyWidth <= kLanes * kRunValues);

template <DType kType>
MLA_DEVICE Floats<kRunValues> LoadRunOf(CachedRow row, int run) {
  constexpr int kBytes = DataBytes(kType, kRunValues);
  Array<Regs<2>, kBytes / 8> words;
  MLA_UNROLL
  for (int i = 0; i < kBytes / 8; ++i) words[i] = Load<Regs<2>>(row.data + run * kBytes + 8 * i);
  const auto data = __builtin_bit_cast(Array<uint8_t, kBytes>, words);
  Array<uint8_t, 4> scale = {};
  if constexpr (kType == DType::kFp8) scale = Load<Array<uint8_t, 4>>(row.scales);
  if constexpr (kType == DType::kMxfp4) scale[0] = Load<uint8_t>(row.scales + run / 2);
  Floats<kRunValues> values;
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i) values[i] = RowValue(kType, data.items, scale.items, i);
  return values;
}

// Each part of a FlashMLA row is like a row of fp8 or of bf16.
inline constexpr int kGroupRuns = kFlashMlaGroupValues / kRunValues;
inline constexpr int kCodeRuns = kFlashMlaCodes / kRunValues;

MLA_DEVICE CachedRow CodesOf(CachedRow row, int run) {
  return {row.data, row.data + kFlashMlaScalesOffset + 4 * (run / kGroupRuns)};
}
MLA_DEVICE CachedRow RotaryOf(CachedRow row) { return {row.data + kFlashMlaRotaryOffset}; }

MLA_DEVICE Floats<kRunValues> LoadRun(CachedRow row, DType dtype, int run) {
  switch (dtype) {
    case DType::kBf16:
      return LoadRunOf<DType::kBf16>(row, run);
    case DType::kF16:
      return LoadRunOf<DType::kF16>(row, run);
    case DType::kF32:
      return LoadRunOf<DType::kF32>(row, run);
    case DType::kFp8:
      return LoadRunOf<DType::kFp8>(row, run);
    case DType::kMxfp4:
      return LoadRunOf<DType::kMxfp4>(row, run);
    case DType::kFlashMla:
      return run < kCodeRuns ? LoadRunOf<DType::kFp8>(CodesOf(row, run), run)
                             : LoadRunOf<DType::kBf16>(RotaryOf(row), run - kCodeRuns);
  }
  __builtin_unreachable();
}

// SourceScale, with its loads made through Load.
MLA_DEVICE float LoadSourceScale(CachedRow row, DType dtype) {
  if (dtype != DType::kFlashMla) return dtype == DType::kFp8 ? Load<float>(row.scales) : 0;
  const auto scales = Load<Regs<kFlashMlaGroups>>(row.data + kFlashMlaScalesOffset);
  return LargestGroupScale(__builtin_bit_cast(Array<uint8_t, sizeof(scales)>, scales).items);
}

MLA_DEVICE void StoreBf16Run(CachedRow row, int run, const Floats<kRunValues>& values) {
  Array<Array<uint16_t, 8>, 2> codes;
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i) codes[i / 8][i % 8] = FloatToBf16(values[i]);
  Store(row.data + 32 * run, codes[0]);
  Store(row.data + 32 * run + 16, codes[1]);
}

// Each kSharing lanes have one scale.
template <int kSharing>
MLA_DEVICE void StoreFp8Run(CachedRow row, int runs, const Floats<kRunValues>& values,
                            float source_scale) {
  uint32_t largest = 0;
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i)
    largest = portable::Max(largest, FiniteMagnitudeBits(values[i]));
  MLA_UNROLL
  for (int mask = 1; mask < kSharing; mask *= 2)
    largest = portable::Max(largest, FromPartner(largest, mask));
  if (Lane() >= runs) return;
  const float scale = Fp8Scale(largest, source_scale);
  Array<uint8_t, kRunValues> codes;
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i) codes[i] = QuantiseFp8(values[i], scale);
  Store(row.data + kRunValues * Lane(), codes);
  if (Lane() % kSharing == 0) Store(row.scales, scale);
}

MLA_DEVICE void StoreMxfp4Run(CachedRow row, int runs, const Floats<kRunValues>& values) {
  uint32_t largest = 0;
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i) largest = portable::Max(largest, MagnitudeBits(values[i]));
  const uint8_t scale = MxScale(portable::Max(largest, FromPartner(largest, 1)));
  if (Lane() >= runs) return;
  Regs<2> codes = {};
  MLA_UNROLL
  for (int i = 0; i < kRunValues; ++i) {
    codes[i / 8] |= uint32_t{QuantiseFp4(values[i], scale)} << (i % 8 * 4);
  }
  Store(row.data + kRunValues / 2 * Lane(), codes);
  if (Lane() % 2 == 0) Store(row.scales + Lane() / 2, scale);
}

MLA_DEVICE CachedRow StagedRow(const TransferArgs& args, const RowTransfer& transfer) {
  return {args.buffer + transfer.data_offset, args.buffer + transfer.scale_offset};
}

// One wave for each row.
MLA_DEVICE void WriteRow(const TransferArgs& args) {
  const RowTransfer transfer = LoadUniform(args.transfers + WorkgroupIndex());
  const CachedRow to = FindRow(args.cache, transfer.map, transfer.row);
  const CachedRow from = StagedRow(args, transfer);
  const RowLayout& layout = args.cache.layout;
  if (transfer.dtype == ToDType(layout.format)) return CopyRows(to, from, layout, 1, kLanes);

  // Spare lanes repeat the last run, so that they can take part in the shuffles.
  const int runs = layout.key_width / kRunValues;
  const Floats<kRunValues> values = LoadRun(from, transfer.dtype, portable::Min(Lane(), runs - 1));
  switch (layout.format) {
    case KvFormat::kBf16:
      if (Lane() < runs) StoreBf16Run(to, Lane(), values);
      return;
    case KvFormat::kFp8:
      return StoreFp8Run<kLanes>(to, runs, values, LoadSourceScale(from, transfer.dtype));
    case KvFormat::kMxfp4:
      return StoreMxfp4Run(to, runs, values);
    case KvFormat::kFlashMla:
      StoreFp8Run<kGroupRuns>(CodesOf(to, Lane()), kCodeRuns, values,
                              GroupSourceScale(LoadSourceScale(from, transfer.dtype)));
      if (Lane() >= kCodeRuns && Lane() < runs)
        StoreBf16Run(RotaryOf(to), Lane() - kCodeRuns, values);
      return;
  }
}

// One wave for each row.
MLA_DEVICE void ReadRow(const TransferArgs& args) {
  const RowTransfer transfer = LoadUniform(args.transfers + WorkgroupIndex());
  CopyRows(StagedRow(args, transfer), FindRow(args.cache, transfer.map, transfer.row),
           args.cache.layout, 1, kLanes);
}

// One workgroup for each layer of each page.
MLA_DEVICE void CopyPage(const CopyPagesArgs& args) {
  const PageCopy copy = LoadUniform(args.copies + WorkgroupIndex() / args.layers);
  const int64_t layer_base = int64_t{WorkgroupIndex() % args.layers} * args.layer_slots;
  const RowLayout& layout = args.cache.layout;
  CopyRows(RowAt(args.cache, layer_base + SlotInPage(layout, copy.to, 0)),
           RowAt(args.cache, layer_base + SlotInPage(layout, copy.from, 0)), layout,
           layout.page_tokens(), kCopyThreads);
}

// One lane for each entry.
MLA_DEVICE void UpdateTable(const UpdateTableArgs& args) {
  const int index = WorkgroupIndex() * kLanes + Lane();
  if (index >= args.count) return;
  const TableUpdate* update = args.updates + index;
  Store(args.page_table + Load<int32_t>(&update->entry), Load<int32_t>(&update->page));
}

// One workgroup for each list.
MLA_DEVICE void LocateRows(const LocateRowsArgs& args) {
  const RowList list = LoadUniform(args.lists + WorkgroupIndex());
  for (int i = ThreadIndex(); i < list.count; i += kCopyThreads) {
    int32_t* row = args.rows + list.first + i;
    const int64_t slot = FindSlot(args.cache, {list.table_begin, 0}, Load<int32_t>(row));
    Store(row, static_cast<int32_t>(slot));
  }
}

}  // namespace mla::gfx950
