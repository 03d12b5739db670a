#include "kernels/bench/measure.h"

#include <algorithm>
#include <chrono>

#include "kernels/base/status_macros.h"

namespace mla::bench {
namespace {

constexpr int32_t kMinSteps = 20;
constexpr int32_t kReplays = 15;
constexpr int32_t kShortReplays = 3;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The median time of `work` over `replays` runs that are queued back to back.
absl::StatusOr<double> MedianSeconds(Device& device, const Device::Work& work, int32_t replays) {
  std::vector<std::unique_ptr<Event>> marks(replays + 1);
  for (std::unique_ptr<Event>& mark : marks) {
    MLA_ASSIGN_OR_RETURN(mark, device.CreateEvent());
  }
  MLA_RETURN_IF_ERROR(marks[0]->Record(device.stream()));
  for (int32_t i = 1; i <= replays; ++i) {
    MLA_RETURN_IF_ERROR(work());
    MLA_RETURN_IF_ERROR(marks[i]->Record(device.stream()));
  }
  MLA_RETURN_IF_ERROR(marks.back()->Wait());
  std::vector<double> seconds(replays);
  for (int32_t i = 0; i < replays; ++i) {
    MLA_ASSIGN_OR_RETURN(seconds[i], marks[i + 1]->SecondsSince(*marks[i]));
  }
  return Median(seconds);
}

// The bus's time for a step, where steps' queries go in while others' outputs come out.
absl::StatusOr<double> CopiesMicroseconds(Device& device, size_t in_bytes, size_t out_bytes) {
  MLA_ASSIGN_OR_RETURN(const Buffer host, device.Allocate(Memory::kPinned, in_bytes + out_bytes));
  MLA_ASSIGN_OR_RETURN(const Buffer own, AllocatePoisoned(device, in_bytes + out_bytes));
  MLA_ASSIGN_OR_RETURN(const std::unique_ptr<Event> mark, device.CreateUntimedEvent());
  std::fill_n(host.get(), in_bytes, 0);
  const Stream first = device.stream();
  const auto [in, out] = device.copy_streams().value_or(CopyStreams{first, first});
  const auto order = [&](Stream earlier, Stream later) {
    MLA_RETURN_IF_ERROR(mark->Record(earlier));
    return mark->Precede(later);
  };
  const auto all_steps = [&] {
    for (const Stream stream : {in, out}) MLA_RETURN_IF_ERROR(order(first, stream));
    for (int32_t i = 0; i < kMinSteps; ++i) {
      MLA_RETURN_IF_ERROR(device.CopyToDevice(in, own.get(), host.get(), in_bytes));
      MLA_RETURN_IF_ERROR(
          device.CopyToHost(out, host.get() + in_bytes, own.get() + in_bytes, out_bytes));
    }
    for (const Stream stream : {in, out}) MLA_RETURN_IF_ERROR(order(stream, first));
    return absl::OkStatus();
  };
  MLA_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(device, all_steps, kReplays));
  return seconds * 1e6 / kMinSteps;
}

double PlanMicroseconds(Workload& workload) {
  std::vector<double> times(101);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    workload.Replan();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  return Median(times);
}

}  // namespace

absl::StatusOr<Measurement> Measure(Device& device, const RowBank& bank, const Shape& shape,
                                    const MeasureOptions& options) {
  MLA_ASSIGN_OR_RETURN(const std::unique_ptr<Workload> workload,
                       Workload::Create(device, bank, shape, options.workload));
  const auto first_copy = [&] { return workload->Attend(0); };
  MLA_RETURN_IF_ERROR(first_copy());
  MLA_ASSIGN_OR_RETURN(const double error, workload->Check(options.check_stride));

  // Whole rounds of the copies, so that a replay starts with the coldest.
  const int32_t copies = workload->copies();
  int32_t steps = (kMinSteps + copies - 1) / copies * copies;
  int32_t replays = kReplays;
  MLA_ASSIGN_OR_RETURN(const double trial_seconds, MedianSeconds(device, first_copy, 1));
  const bool shortened = trial_seconds * steps * replays > options.max_seconds;
  if (shortened) {
    replays = kShortReplays;
    steps = std::clamp<double>(options.max_seconds / trial_seconds / replays, 1, steps);
  }
  for (int32_t copy = 1; copy < std::min(copies, steps); ++copy) {
    MLA_RETURN_IF_ERROR(workload->FillCopy(copy));
  }

  const auto step_us = [&](absl::Status (Workload::*step)(int32_t)) -> absl::StatusOr<double> {
    const auto all_steps = [&] {
      absl::Status status;
      for (int32_t i = 0; i < steps && status.ok(); ++i) status = (*workload.*step)(i % copies);
      return status;
    };
    MLA_ASSIGN_OR_RETURN(const Device::Work replay, device.Capture(device.stream(), all_steps));
    if (!shortened) MLA_RETURN_IF_ERROR(replay());  // Warms up.
    for (double loaded = 0; loaded < options.load_seconds;) {
      MLA_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(device, replay, replays));
      loaded += seconds * replays;
    }
    MLA_ASSIGN_OR_RETURN(const double seconds, MedianSeconds(device, replay, replays));
    return seconds * 1e6 / steps;
  };
  Measurement result{.plan_us = PlanMicroseconds(*workload),
                     .error = error,
                     .workers = workload->launches()[0].worker_count,
                     .shortened = shortened};
  for (const Plan& plan : workload->launches()) result.splits += std::ssize(plan.splits);
  MLA_RETURN_IF_ERROR(workload->PoisonOutput());
  MLA_ASSIGN_OR_RETURN(result.step_us, step_us(&Workload::Attend));
  // The timed steps must have been right too.
  MLA_RETURN_IF_ERROR(workload->Check(shape.batch()).status());
  if (options.stream_read) {
    MLA_ASSIGN_OR_RETURN(result.stream_read_us, step_us(&Workload::StreamRead));
  }
  if (options.copies) {
    MLA_ASSIGN_OR_RETURN(result.copies_us, CopiesMicroseconds(device, workload->query_bytes(),
                                                              workload->output_bytes()));
  }
  return result;
}

}  // namespace mla::bench
