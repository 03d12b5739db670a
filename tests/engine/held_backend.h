// The real cpu backend, wrapped so that a test can hold its steps, fail it and see what it is sent.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "kernels/open_device.h"
#include "server/executor/backend.h"

namespace mla {

// Also fails the test on a step that breaks the contract, which one device might forgive.
class HeldBackend final : public Backend {
 public:
  explicit HeldBackend(const BackendOptions& layout)
      : layout_(layout),
        table_(layout.table_entries, -1),
        real_(CreateBackend(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(), layout)
                  .value()) {}

  const DeviceInfo& info() const override { return real_->info(); }
  KernelModel Model(Precision precision, int32_t queries) const override {
    return real_->Model(precision, queries);
  }

  std::span<uint8_t> docks() override { return real_->docks(); }

  absl::Status Submit(const Step& step) override {
    if (!fault.ok()) return fault;
    CheckContract(step);
    steps.push_back(step);
    EXPECT_LE(++unreported, 2);
    // Entries run in no order, so the engine may not count on theirs.
    Step reversed = step;
    std::ranges::reverse(reversed.pages_out);
    std::ranges::reverse(reversed.pages_in);
    std::ranges::reverse(reversed.table_updates);
    std::ranges::reverse(reversed.page_copies);
    std::ranges::reverse(reversed.writes);
    return real_->Submit(reversed);
  }

  // Left alone, the real one moves a page only when a step needs it, which is the harder case.
  absl::StatusOr<PageBacklog> MovePages() override { return backlog; }

  absl::StatusOr<std::optional<StepTimes>> Poll() override {
    if (!fault.ok()) return fault;
    if (allowed == 0) return std::nullopt;
    --allowed;
    --unreported;
    absl::StatusOr<std::optional<StepTimes>> times = real_->Poll();
    if (kernel_seconds && times.ok() && *times) (*times)->kernel_seconds = *kernel_seconds;
    return times;
  }

  static constexpr int kAll = 1 << 30;
  int allowed = kAll;  // How many more steps Poll may report.
  absl::Status fault;
  std::optional<double> kernel_seconds;  // To report in place of the real time.
  PageBacklog backlog;                   // To report.
  int unreported = 0;
  std::vector<Step> steps;  // Their pointers dangle.

 private:
  using Slot = std::array<int32_t, 4>;  // Pool, layer, page and row.

  void CheckContract(const Step& step) {
    std::set<int32_t> berths;
    for (const PageMove& move : step.pages_out) {
      EXPECT_TRUE(berths.insert(move.berth).second) << "two pages to one berth";
    }
    std::set<int32_t> entries;
    for (const TableUpdate& update : step.table_updates) {
      EXPECT_TRUE(entries.insert(update.entry).second) << "two updates of one entry";
      table_.at(update.entry) = update.page;
    }
    std::set<int32_t> frames;
    for (const PageMove& move : step.pages_in) {
      EXPECT_TRUE(frames.insert(move.frame).second) << "two pages to one frame";
    }
    std::set<int32_t> destinations;
    for (const PageCopy& copy : step.page_copies) {
      EXPECT_TRUE(destinations.insert(copy.to).second) << "two copies to one page";
    }
    for (const PageCopy& copy : step.page_copies) {
      EXPECT_FALSE(destinations.contains(copy.from)) << "chained copies";
    }
    std::set<Slot> slots;
    const auto slot_of = [&](SequenceLayer where, int32_t row) {
      return std::array{where.pool, where.layer,
                        table_.at(where.table_begin + row / layout_.page_tokens),
                        row % layout_.page_tokens};
    };
    for (const RowMove& move : step.moves) {
      EXPECT_FALSE(slots.contains(slot_of(move.where, move.from))) << "chained moves";
      EXPECT_TRUE(slots.insert(slot_of(move.where, move.to)).second) << "two moves to one slot";
    }
    for (const RowWrite& write : step.writes) {
      for (int32_t row = write.position; row < write.position + write.count; ++row) {
        EXPECT_TRUE(slots.insert(slot_of(write.where, row)).second) << "two writes to one slot";
      }
    }
    if (step.spares_last_attention) {
      EXPECT_TRUE(entries.empty() && frames.empty() && destinations.empty());
      for (const Slot& slot : slots) EXPECT_FALSE(attended_.contains(slot)) << "a row not spared";
    }
    if (step.attends()) attended_.clear();
    for (const AttendItem& item : step.items) {
      for (int32_t row = std::ranges::max(step.VisibleTo(item)); row-- > 0;) {
        attended_.insert(slot_of(item.where, row));
      }
    }
  }

  const BackendOptions layout_;
  std::vector<int32_t> table_;
  std::set<Slot> attended_;  // By the dense items of the last step that attends.
  const std::unique_ptr<Backend> real_;
};

}  // namespace mla
