// mla-bench: checks and times the attention kernels, with no server in the way.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "kernels/base/command_line.h"
#include "kernels/base/status_macros.h"
#include "kernels/bench/measure.h"
#include "kernels/measure_costs.h"
#include "kernels/open_device.h"
#include "kernels/rows/names.h"

namespace mla::bench {
namespace {

struct Flags {
  DeviceOptions device;
  std::vector<std::string> formats = {"bf16", "fp8", "mxfp4"};
  std::vector<std::string> shapes = {"4x1024",  "4x8192",  "32x1024",  "32x8192",
                                     "64x1024", "64x8192", "256x1024", "256x8192"};
  std::string precision = "default";
  std::string output_type = "bf16";
  std::string csv;
  int32_t row_width = kDefaultShape.key_width;
  bool measure_costs = false;
  MeasureOptions measure;
};

void Declare(CLI::App& app, Flags& flags) {
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", "mla-bench " MLA_VERSION);
  app.add_option("--backend", flags.device.backend, "auto, hip, gfx950-sim, cuda or cpu");
  app.add_option("--device", flags.device.index, "Which of the visible GPUs, from 0");
  app.add_option("--kernels", flags.device.kernels, "One of the backend's kernel sets");
  app.add_option("--cpu-threads", flags.device.cpu_threads, "Of the cpu backend; 0 for all cores")
      ->check(CLI::Range(0, 4096));
  app.add_option("--kv-format", flags.formats, "Cache formats")
      ->delimiter(',')
      ->check(CLI::IsMember(KvFormatsByName()));
  app.add_option("--shapes", flags.shapes,
                 "BATCHxLENGTH[xHEADS[xQUERY_TOKENS]]; a LENGTH of LOW-HIGH is log-uniform")
      ->delimiter(',');
  app.add_option("--precision", flags.precision, "How coarsely the kernels may round")
      ->check(CLI::IsMember(PrecisionsByName()));
  app.add_option("--output-dtype", flags.output_type, "The type that the kernels write")
      ->check(CLI::IsMember(OutputTypesByName()));
  app.add_option("--page-tokens", flags.measure.workload.page_tokens, "Tokens in a page")
      ->check(CLI::IsMember({1, 2, 4, 8, 16, 32, 64, 128, 256}));
  app.add_option("--row-width", flags.row_width, WidthsText());
  app.add_flag_callback(
      "--batch-invariant", [&] { flags.measure.workload.mode = PlanMode::kBatchInvariant; },
      "Plan so that no answer's bits depend on its batch");
  app.add_option("--check-every", flags.measure.check_stride, "Check only every Nth item's answer")
      ->check(CLI::Range(1, 4096));
  app.add_option("--max-seconds", flags.measure.max_seconds,
                 "Time a slow case with fewer steps, to take about this long")
      ->check(CLI::Range(0.0, 3600.0));
  app.add_option("--load-seconds", flags.measure.load_seconds,
                 "Keep the device busy with a case for this long before timing it")
      ->check(CLI::Range(0.0, 3600.0));
  app.add_flag("--stream-read", flags.measure.stream_read,
               "Also time a kernel that only reads the rows");
  app.add_flag("--copies", flags.measure.copies,
               "Also time the bus, with queries going in while outputs come out");
  app.add_flag("--measure-costs", flags.measure_costs,
               "Plan with costs measured now, and compare with the backend's built-in ones");
  app.add_option("--csv", flags.csv, "Write the results to this file");
}

// Opens its file with the first result, so that a run that cannot start leaves an old one alone.
class Csv {
 public:
  explicit Csv(std::string path) : path_(std::move(path)) {}

  absl::Status Add(const RowLayout& layout, const Shape& shape, const Measurement& result) {
    if (path_.empty()) return absl::OkStatus();
    if (!file_.is_open()) {
      file_.open(path_);
      file_ << "peer,version,kv_format,batch,kv_len,heads,q_len,median_us,kv_gb_per_s,"
               "rel_l2_error\n";
    }
    const std::string common =
        absl::StrFormat("%s,%s,%d,%d", MLA_VERSION,
                        layout.format == KvFormat::kFp8 ? "fp8_e4m3" : NameOf(layout.format),
                        shape.batch(), shape.rows() / shape.batch());
    file_ << absl::StrFormat(
        "mla-serve,%s,%d,%d,%.2f,%.4g,%.3g\n", common, shape.heads, shape.query_tokens,
        result.step_us, 1e-3 * shape.rows() * layout.row_bytes() / result.step_us, result.error);
    if (const std::optional<double> us = result.stream_read_us) {
      file_ << absl::StrFormat("stream-read,%s,,,%.2f,%.4g,\n", common, *us,
                               1e-3 * shape.rows() * layout.data_bytes() / *us);
    }
    if (result.copies_us) {
      file_ << absl::StrFormat("copies,%s,%d,%d,%.2f,,\n", common, shape.heads, shape.query_tokens,
                               *result.copies_us);
    }
    if (file_.flush()) return absl::OkStatus();
    return absl::InvalidArgumentError("cannot write --csv " + path_ + ": " + std::strerror(errno));
  }

 private:
  const std::string path_;
  std::ofstream file_;
};

void Print(const std::string& name, const RowLayout& layout, const Shape& shape,
           const Measurement& result) {
  const double per_ns = 1e-3 * shape.rows() / result.step_us;
  absl::PrintF("%-6s %-16s %10.2f %8.1f %9.0f %8.5f %7d %6d %7.1f", NameOf(layout.format), name,
               result.step_us, per_ns * layout.row_bytes(),
               per_ns * shape.item_queries() * 2 * (layout.key_width + layout.value_width),
               result.error, result.workers, result.splits, result.plan_us);
  if (result.stream_read_us) absl::PrintF("  only reading: %.2f", *result.stream_read_us);
  if (result.copies_us) absl::PrintF("  only copying: %.2f", *result.copies_us);
  absl::PrintF("%s\n", result.shortened ? "  (fewer steps)" : "");
  std::fflush(stdout);
}

void PrintCosts(const char* source, const KernelModel& model) {
  absl::PrintF("  %-8s ns for %d queries: tile %d, memory %.2f, split %d, merge %d, partial %.1f\n",
               source, model.group_queries, model.tile_ns, model.memory_tile_ns, model.split_ns,
               model.merge_ns, model.partial_ns);
}

// Times shapes under plans from measured costs, and from the built-in ones beside them.
class CostComparison {
 public:
  CostComparison(Device& device, const RowBank& bank) : device_(device), bank_(bank) {}

  // Returns the result under the measured costs.
  absl::StatusOr<Measurement> Add(const Shape& shape, MeasureOptions options) {
    MLA_ASSIGN_OR_RETURN(const KernelModel model,
                         CostsFor(options.workload.precision, shape.item_queries()));
    MLA_ASSIGN_OR_RETURN(const Measurement built_in, Measure(device_, bank_, shape, options));
    options.workload.model = model;
    MLA_ASSIGN_OR_RETURN(const Measurement measured, Measure(device_, bank_, shape, options));
    ratios_.push_back(measured.step_us / built_in.step_us);
    return measured;
  }

  void Print() const {
    absl::PrintF("  each shape's time over that with the built-in costs:");
    double log_sum = 0;
    for (const double ratio : ratios_) {
      absl::PrintF(" %.3f", ratio);
      log_sum += std::log(ratio);
    }
    absl::PrintF("; geomean %.3f\n", std::exp(log_sum / ratios_.size()));
  }

 private:
  absl::StatusOr<KernelModel> CostsFor(Precision precision, int32_t queries) {
    const KernelModel built_in = device_.Model(bank_.layout, precision, queries);
    if (!measured_.contains(built_in.group_queries)) {
      MLA_ASSIGN_OR_RETURN(CostMeter meter, CostMeter::Create(device_, bank_.layout));
      MLA_ASSIGN_OR_RETURN(const KernelModel model, meter.Measure(precision, queries));
      PrintCosts("built-in", built_in);
      PrintCosts("measured", measured_[built_in.group_queries] = model);
    }
    return measured_[built_in.group_queries];
  }

  Device& device_;
  const RowBank& bank_;
  std::map<int32_t, KernelModel> measured_;  // By their kernels' group_queries.
  std::vector<double> ratios_;
};

absl::Status Run(Flags flags) {
  std::vector<Shape> shapes;
  for (const std::string& text : flags.shapes) {
    MLA_ASSIGN_OR_RETURN(shapes.emplace_back(), ParseShape(text));
  }
  flags.measure.workload.precision = PrecisionsByName().at(flags.precision);
  flags.measure.workload.output_type = OutputTypesByName().at(flags.output_type);
  const std::optional<RowShape> rows = ShapeOfWidth(flags.row_width);
  if (!rows) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--row-width is %d, expected %s", flags.row_width, WidthsText()));
  }
  MLA_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, OpenDevice(flags.device));
  const DeviceInfo& info = device->info();
  absl::PrintF("%s (%s kernels) on %s, %s precision, pages of %d\n", info.backend, info.kernels,
               info.device_name, flags.precision, flags.measure.workload.page_tokens);
  absl::PrintF("%-6s %-16s %10s %8s %9s %8s %7s %6s %7s\n", "format", "shape", "us", "GB/s",
               "GFLOP/s", "error", "workers", "splits", "plan us");
  Csv csv(flags.csv);
  for (const std::string& format : flags.formats) {
    const RowLayout layout = PackedLayout(KvFormatsByName().at(format), *rows);
    MLA_RETURN_IF_ERROR(CheckHasShape("--row-width", *rows, layout.format));
    const RowBank bank(layout);
    CostComparison comparison(*device, bank);
    double log_sum = 0;
    for (size_t i = 0; i < shapes.size(); ++i) {
      const absl::StatusOr<Measurement> result =
          flags.measure_costs ? comparison.Add(shapes[i], flags.measure)
                              : Measure(*device, bank, shapes[i], flags.measure);
      if (!result.ok()) {
        return {result.status().code(),
                absl::StrFormat("%s %s: %s", format, flags.shapes[i], result.status().message())};
      }
      Print(flags.shapes[i], bank.layout, shapes[i], *result);
      MLA_RETURN_IF_ERROR(csv.Add(bank.layout, shapes[i], *result));
      log_sum += std::log(result->step_us);
    }
    absl::PrintF("%-6s %-16s %10.2f\n", format, "geomean", std::exp(log_sum / shapes.size()));
    if (flags.measure_costs) comparison.Print();
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace mla::bench

int main(int argc, char** argv) {
  CLI::App app(
      "Checks the attention kernels' answers against a float64 reference, then times them.",
      "mla-bench");
  mla::bench::Flags flags;
  mla::bench::Declare(app, flags);
  try {
    mla::ParseCommandLine(app, argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  const absl::Status status = mla::bench::Run(flags);
  if (!status.ok()) std::cerr << "mla-bench: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
