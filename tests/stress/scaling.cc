// Time and memory at one size and at ten times that, each on a fresh server.
#include <map>

#include "tests/stress/commands.h"
#include "tests/stress/witness.h"

namespace mla::stress {
namespace {

constexpr int kGrowth = 10;
// Between linear growth's 10 and quadratic growth's 100, with room for caches that stop fitting.
constexpr double kMostTimeGrowth = 40;
constexpr double kTimeNoiseMs = 2;
constexpr double kMostMemoryGrowth = 12;
constexpr double kMemoryNoiseMiB = 8;
constexpr int kScalingHeads = 16;

class Figures {
 public:
  // Keeps the best of the times under `name`.
  void Time(const std::string& name, const std::function<void()>& work) {
    const Clock::time_point start = Clock::now();
    work();
    double& best = milliseconds.try_emplace(name, INFINITY).first->second;
    best = std::min(best, SecondsSince(start) * 1e3);
  }

  // The first time, before freed memory can be used again.
  void NoteMemory(const Server& server, int64_t idle_bytes) {
    if (pages > 0) return;
    pages = server.Metric("mla_pages_used");
    resident_mib = static_cast<double>(server.ResidentBytes() - idle_bytes) / kMiB;
  }

  std::map<std::string, double> milliseconds;
  double pages = 0;
  double resident_mib = 0;
};

std::string CacheFor(int64_t rows) {
  return absl::StrCat("--cache-bytes=", rows * RowBytes(KvFormat::kFp8) + kMiB);
}

Figures MeasureRows(const RowPool& pool, int rows, int repeats) {
  const Server server({CacheFor(rows)});
  const Client client = server.Connect();
  const int64_t idle_bytes = server.ResidentBytes();
  const v1::DecodeRequest decode = DecodeOf(pool, "long", kScalingHeads);
  v1::ReadKvRequest read;
  read.set_sequence_id("long");
  read.set_count(rows);
  const Rows written = CountingRows(rows);
  Figures figures;
  v1::DecodeResponse answer;
  v1::ReadKvResponse stored;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    figures.Time("write", [&] { Prefill(client, pool, "long", rows); });
    figures.NoteMemory(server, idle_bytes);
    figures.Time("decode", [&] { answer = Must(client.Decode(decode)); });
    figures.Time("read", [&] { stored = Must(client.ReadKv(read)); });
    figures.Time("fork", [&] { Must(client.ForkSequence("long", "fork")); });
    figures.Time("release", [&] { Must(client.ReleaseSequence("fork")); });
    Must(client.ReleaseSequence("long"));
  }
  Require(stored.rows().data() == pool.Stored(written).data(), "ReadKv gave the wrong rows");
  const auto first_head = BytesOf(answer.output().data()).first(kLatentValues * sizeof(uint16_t));
  Require(pool.Attends(CountingRows(1), written, kSoftmaxScale, first_head, {}), "wrong attention");
  return figures;
}

Figures MeasureSequences(const RowPool& pool, int sequences, int repeats) {
  constexpr int kRows = 4;
  constexpr int kBatch = 250;
  const Server server(
      {CacheFor(int64_t{sequences} * kRows), absl::StrCat("--page-tokens=", kRows)});
  const Client client = server.Connect();
  const int64_t idle_bytes = server.ResidentBytes();
  const auto for_each_id = [&](const std::function<absl::Status(const std::string&)>& call) {
    for (int i = 0; i < sequences; ++i) Must(call(absl::StrCat(i)));
  };
  const auto decode_all = [&] {
    for (int first = 0; first < sequences; first += kBatch) {
      const int items = std::min(kBatch, sequences - first);
      v1::DecodeRequest request = DecodeOf(pool, "", /*heads=*/1, items);
      *request.mutable_new_rows() = pool.Stored(CountingRows(items * kRows));
      for (int i = 0; i < items; ++i) {
        request.mutable_items(i)->set_sequence_id(absl::StrCat(first + i));
        request.mutable_items(i)->set_position(0);
        request.mutable_items(i)->set_new_rows(kRows);
      }
      Must(client.Decode(request));
    }
  };
  const auto list_all = [&] {
    int listed = 0;
    v1::ListSequencesRequest request;
    do {
      const v1::ListSequencesResponse page = Must(client.ListSequences(request));
      listed += page.sequences_size();
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    Require(listed == sequences, "the listing has ", listed, " of ", sequences, " sequences");
  };
  Figures figures;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    figures.Time("create",
                 [&] { for_each_id([&](auto& id) { return client.CreateSequence(id); }); });
    figures.Time("decode", decode_all);
    figures.NoteMemory(server, idle_bytes);
    figures.Time("list", list_all);
    figures.Time("release",
                 [&] { for_each_id([&](auto& id) { return client.ReleaseSequence(id); }); });
  }
  return figures;
}

void Compare(const char* what, int size, const std::function<Figures(int)>& measure) {
  const Figures small = measure(size);
  const Figures large = measure(kGrowth * size);
  const auto row = [&](const std::string& name, double before, double after, double most) {
    Print("  %-14s %9.2f %9.2f  x %.1f", name, before, after, after / before);
    Promise(after <= most, absl::StrCat(name, " grows faster than the ", what));
  };
  Print("%-16s %9d %9d", what, size, kGrowth * size);
  for (const auto& [name, time] : small.milliseconds) {
    row(name + " ms", time, large.milliseconds.at(name), kMostTimeGrowth * time + kTimeNoiseMs);
  }
  row("pages", small.pages, large.pages, kGrowth * small.pages);
  row("resident MiB", small.resident_mib, large.resident_mib,
      kMostMemoryGrowth * small.resident_mib + kMemoryNoiseMiB);
}

}  // namespace

void RunScaling(const ScalingOptions& options) {
  const RowPool pool(KvFormat::kFp8, /*seed=*/1);
  Compare("rows", options.rows, [&](int rows) { return MeasureRows(pool, rows, options.repeats); });
  Compare("sequences", options.sequences,
          [&](int sequences) { return MeasureSequences(pool, sequences, options.repeats); });
}

}  // namespace mla::stress
