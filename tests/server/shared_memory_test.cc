// Calls whose tensors are in shared memory.
#include <sys/wait.h>

#include <csignal>

#include "tests/server/region_fixture.h"
#include "tests/server/stream_fixture.h"

namespace mla {
namespace {

TEST_F(SharedMemory, ListedRowsThatChangeOnceTheyAreCheckedCannotReachAnothersRows) {
  StartGated({kAllow, "--page-tokens=1"});
  ASSERT_THAT(Create("c"), Succeeds());
  ASSERT_THAT(Write("b", 0, FlatRows({2, 6})), Succeeds());
  ASSERT_THAT(Write("c", 0, FlatRows({NAN, NAN})), Succeeds());
  const std::unique_ptr<TestRegion> region = Register();
  v1::DecodeRequest request = MeanRequest({{"b"}});
  ListRows(request, 0, {1, -1});
  region->Share(*request.mutable_listed_rows());
  [[maybe_unused]] const Pending first = Stall();
  Pending listed = Enqueue(request);
  EXPECT_THAT(Info(), Succeeds());
  const std::array<int32_t, 2> wild = {2, 1 << 30};
  // The queue is charged just before the list is copied, so this may be in time to be refused.
  ASSERT_EQ(pwrite(region->files[0], wild.data(), sizeof wild, 0), sizeof wild);
  SetGate("open");
  const Reply<v1::DecodeResponse> reply = listed.get();
  if (reply.status.error_code() != Code::OUT_OF_RANGE) ExpectMeans(reply, {6});
}

TEST_F(SharedMemory, TakesFloat32QueriesAndOutputs) {
  Start({kAllow});
  const std::unique_ptr<TestRegion> region = Offer({MakeMemfd(1 << 20)});
  v1::DecodeRequest request = MeanRequest({{"a", 2, {1, 2}}}, 64, DType::kF32);
  request.set_output_dtype(v1::DTYPE_F32);
  request = region->Share(request);
  ExpectMeans(region->Unshare(Decode(request)), {1, 1.5}, 64);
  request.clear_output_dtype();
  EXPECT_THAT(Decode(request),
              Fails(Code::INVALID_ARGUMENT, "output_to.bytes is 262144, expected 131072"));
}

// A GPU's runtime refuses a copy that runs from one pinned range into the next, and the backend
// joins a step's tensors where they touch.
TEST_F(SharedMemory, CallsThatFillNeighbouringRegionsShareAStep) {
  constexpr int kHeads = 128;
  constexpr int kQueryBytes = kHeads * DataBytes(DType::kBf16);  // Whole pages of memory.
  StartGated({kAllow});
  ASSERT_THAT(Write("b", 0, FlatRows({2, 6})), Succeeds());
  std::vector<std::unique_ptr<TestRegion>> regions(6);
  for (std::unique_ptr<TestRegion>& region : regions) region = Register(kQueryBytes);
  // The system may map them upwards or downwards.
  for (int direction = 0; direction < 2; ++direction, std::ranges::reverse(regions)) {
    Pending first = Stall();
    std::vector<Pending> calls;
    for (const std::unique_ptr<TestRegion>& region : regions) {
      v1::DecodeRequest request = MeanRequest({{"b"}}, kHeads);
      request.mutable_query()->clear_data();
      *request.mutable_query()->mutable_shared_data() = region->Span(0, kQueryBytes);
      calls.push_back(Enqueue(request));
    }
    SetGate("open");
    ExpectMeans(first.get(), {1});
    for (Pending& call : calls) ExpectMeans(call.get(), {4}, kHeads);
    ASSERT_TRUE(Eventually([&] { return Metric("mla_queue_bytes") == 0; }));
  }
}

TEST_F(SharedMemory, RowsThatTheHostMustConvertAreLimited) {
  Start({kAllow});
  const std::unique_ptr<TestRegion> region = Register(17 << 20);
  v1::Tensor rows = MakeTensor(v1::DTYPE_FP8_E4M3_FNUZ, "", std::string(4, 0));
  *rows.mutable_shared_data() = region->Span(0, 29'128 * 576);
  EXPECT_THAT(Write("a", 0, rows), Fails(Code::INVALID_ARGUMENT, "expected at most 16777216"));
  *rows.mutable_shared_data() = region->Span(0, 3 * 576);
  EXPECT_EQ(Write("a", 0, rows)->length(), 3);
}

TEST_F(SharedMemory, ARegionNeedsTheTokenToo) {
  std::ofstream(gate_) << "secret";
  server_ = ServerProcess::Start({kAllow, "--token-file=" + gate_}).value();
  Dial(server_->address());
  EXPECT_THAT(Outcome({MakeMemfd(4096)}),
              Fails(Code::UNAUTHENTICATED, "token is missing or wrong"));
}

v1::Tensor RandomTensor(KvFormat format, int rows, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(rows * kRowValues);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return Encode(format, values);
}

TEST_F(SharedMemory, IsOffUnlessAllowed) {
  Start();
  EXPECT_EQ(Info()->limits().max_shared_bytes(), 0);
  const std::unique_ptr<TestRegion> region = Offer({MakeMemfd(1 << 20)});
  EXPECT_EQ(region->status.error_code(), Code::UNAVAILABLE);
  EXPECT_THAT(Decode(region->Share(MeanRequest({{"a", 1, {1}}}))),
              Fails(Code::FAILED_PRECONDITION, "without --allow-shared-memory"));
}

TEST_F(SharedMemory, GivesTheSameBytesAsInlineInEveryTypeAndAlignment) {
  Start({kAllow});
  const std::unique_ptr<TestRegion> region = Register(4 << 20);
  for (const KvFormat type : {KvFormat::kBf16, KvFormat::kFp8, KvFormat::kMxfp4}) {
    for (const int misalignment : {0, 1}) {
      const auto align = [&] { region->used = (region->used + 15) / 16 * 16 + misalignment; };
      v1::Tensor rows = RandomTensor(type, 40, misalignment);
      ASSERT_THAT(Write("a", 0, rows), Succeeds());
      align();
      region->Share(rows);
      EXPECT_EQ(Write("b", 0, rows)->length(), 40);

      const v1::Tensor stored = Read("a", 1, 39)->rows();
      auto read = About<v1::ReadKvRequest>("b");
      read.set_position(1);
      read.set_count(39);
      align();
      *read.mutable_data_to() = region->Take(stored.data().size());
      *read.mutable_scales_to() = region->Take(stored.scales().size());
      const v1::Tensor shared = Call(&Stub::ReadKv, read)->rows();
      EXPECT_TRUE(region->Get(shared.shared_data()) == stored.data());
      EXPECT_TRUE(region->Get(shared.shared_scales()) == stored.scales());

      v1::DecodeRequest request = MeanRequest({{"a", 2, {0, 0}, 40}, {"b", 1, {0}, 40}}, 4);
      *request.mutable_query() = RandomTensor(type, 12, 2);
      *request.mutable_new_rows() = RandomTensor(type, 3, 3);
      const Reply<v1::DecodeResponse> expected = Decode(request);
      ASSERT_THAT(expected, Succeeds());
      align();
      EXPECT_TRUE(region->Unshare(Decode(region->Share(request)))->SerializeAsString() ==
                  expected->SerializeAsString());
    }
  }
}

class Batches : public SharedMemory {
 protected:
  // The calls are in flight together, and alternate between shared memory and inline bytes.
  void ExpectOwnAnswers(int calls, int items, int heads) {
    const std::unique_ptr<TestRegion> region = Register(64 << 20);
    for (int i = 0; i < items; ++i) Create(std::to_string(i));
    // Each sequence has two rows, and each head's query picks one of them.
    const auto level = [](int call, int item, int row) {
      return (1 + call + item) * (1 - 2 * row);
    };
    const auto picked = [](int call, int item, int head) { return (call + item + head) % 3 % 2; };
    std::vector<v1::DecodeRequest> requests;
    for (int call = 0; call < calls; ++call) {
      std::vector<ItemSpec> specs;
      std::vector<float> query;
      for (int item = 0; item < items; ++item) {
        specs.push_back(
            {std::to_string(item), 1, {1.0f * level(call, item, 0), 1.0f * level(call, item, 1)}});
        for (int head = 0; head < heads; ++head) query.push_back(1 - 2 * picked(call, item, head));
      }
      v1::DecodeRequest request = MeanRequest(specs, heads);
      *request.mutable_query() = FlatRows(query);
      requests.push_back(call % 2 == 0 ? region->Share(request) : request);
    }
    BareStream stream(*stub_);
    // Its queries are already on their way to the device when it is refused.
    v1::DecodeRequest refused = requests[0];
    refused.mutable_items(items - 1)->set_sequence_id("nobody");
    stream.Send(99, refused);
    EXPECT_THAT(stream.Receive(99), Fails(Code::NOT_FOUND, "nobody"));
    for (int call = 0; call < calls; ++call) stream.Send(call, requests[call]);
    for (int call = 0; call < calls; ++call) {
      std::vector<double> means;
      means.reserve(items * heads);
      for (int i = 0; i < items * heads; ++i) {
        means.push_back(level(call, i / heads, picked(call, i / heads, i % heads)));
      }
      const Reply<v1::DecodeResponse> reply = stream.Receive(call);
      ExpectMeans(call % 2 == 0 ? region->Unshare(reply) : reply, means);
    }
  }
};

// On a GPU, the first call's queries are prefetched. The larger calls are cut into pieces, whose
// copies overlap one another's kernels.
TEST_F(Batches, EachItemAndHeadGetsItsOwnAnswer) {
  Start({kAllow, "--kv-format=bf16", "--page-tokens=1"});
  ExpectOwnAnswers(4, 40, 16);
  ExpectOwnAnswers(4, TestBackend() == "gfx950-sim" ? 33 : 100, 128);
}

// The simulator has a GPU's streams, so any machine can check how such steps are laid out.
TEST_F(Batches, SoItDoesOnTheSimulator) {
  Start({kAllow, "--kv-format=bf16", "--page-tokens=1", "--backend=gfx950-sim", "--kernels=plain"});
  ExpectOwnAnswers(2, 40, 2);
  ExpectOwnAnswers(1, 33, 128);
}

// On a GPU, a call on one batch starts during the other's attention. One on the same batch must
// not.
TEST_F(Batches, TwoInFlightEachSeeTheRowThatTheyWrote) {
  constexpr int kItems = 64;
  constexpr int kHeads = 128;
  const int rows = TestBackend() == "cuda" ? 8192 : 2;  // So that attention outlasts the copies.
  const std::string batches = TestBackend() == "gfx950-sim" ? "AB" : "ABABABAABB";
  Start({kAllow, "--kv-format=bf16", "--layers=1"});
  const std::unique_ptr<TestRegion> region = Register(192 << 20);
  Create("zeros");
  ASSERT_THAT(Write("zeros", 0, ZeroRows(rows)), Succeeds());
  for (int item = 0; item < 2 * kItems; ++item) Fork("zeros", std::to_string(item));

  std::vector<v1::DecodeRequest> requests;
  std::vector<std::vector<double>> means;
  for (const char batch : batches) {
    std::vector<ItemSpec> specs(kItems);
    means.emplace_back();
    for (int item = 0; item < kItems; ++item) {
      const auto mean = static_cast<float>(1 + item + 10 * requests.size());
      specs[item] = {std::to_string((batch - 'A') * kItems + item), 1, {mean * rows}, rows - 1u};
      means.back().push_back(mean);
    }
    requests.push_back(region->Share(MeanRequest(specs, kHeads)));
  }
  std::vector<Pending> replies;
  for (const v1::DecodeRequest& request : requests) {
    if (replies.size() >= 2) replies[replies.size() - 2].wait();
    replies.push_back(DecodeLater(request));
  }
  for (size_t call = 0; call < replies.size(); ++call) {
    ExpectMeans(region->Unshare(replies[call].get()), means[call], kHeads);
  }
}

TEST_F(SharedMemory, EverySpanIsCheckedAndARefusalWritesNothing) {
  Start({kAllow});
  constexpr uint64_t kBytes = 8192;
  const std::unique_ptr<TestRegion> region = Register(kBytes);
  v1::DecodeRequest good = MeanRequest({{"a", 1, {2}}}, 1, DType::kFp8);
  *good.mutable_new_rows() = Encode(KvFormat::kFp8, std::vector<float>(kRowValues, 2));
  good = region->Share(good);
  const std::string before = region->Get(region->Span(0, kBytes));

  using Request = v1::DecodeRequest;
  const std::pair<std::string, v1::RegionSpan* (*)(Request&)> spans[] = {
      {"query.shared_data", [](Request& r) { return r.mutable_query()->mutable_shared_data(); }},
      {"query.shared_scales",
       [](Request& r) { return r.mutable_query()->mutable_shared_scales(); }},
      {"new_rows.shared_data",
       [](Request& r) { return r.mutable_new_rows()->mutable_shared_data(); }},
      {"new_rows.shared_scales",
       [](Request& r) { return r.mutable_new_rows()->mutable_shared_scales(); }},
      {"output_to", [](Request& r) { return r.mutable_output_to(); }},
      {"lse_to", [](Request& r) { return r.mutable_lse_to(); }}};
  const auto spoiled = [&](const auto& spoil) {
    Request request = good;
    spoil(request);
    return Decode(request);
  };
  for (const auto& field : spans) {
    const std::string& name = field.first;
    const auto span = field.second;
    const uint64_t bytes = span(good)->bytes();
    for (const uint64_t offset : {kBytes - bytes + 1, uint64_t{1} << 32, -bytes, ~uint64_t{0}}) {
      EXPECT_THAT(spoiled([&](Request& r) { span(r)->set_offset(offset); }),
                  Fails(Code::OUT_OF_RANGE, absl::StrCat(name, ".offset ", offset)));
    }
    EXPECT_THAT(spoiled([&](Request& r) { span(r)->set_region_id(region->id + 1); }),
                Fails(Code::NOT_FOUND, name + ".region_id"));
    EXPECT_THAT(spoiled([&](Request& r) { span(r)->set_bytes(bytes - 1); }),
                Fails(Code::INVALID_ARGUMENT, absl::StrCat("expected ", bytes)));
    EXPECT_FALSE(spoiled([&](Request& r) { span(r)->set_bytes(~uint64_t{0}); }).status.ok());
  }
  const auto invalid = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  EXPECT_THAT(spoiled([](Request& r) { r.mutable_output_to()->set_offset(1); }),
              invalid("output_to overlaps query"));
  EXPECT_THAT(spoiled([](Request& r) { r.mutable_lse_to()->set_offset(1020); }),
              invalid("lse_to overlaps output_to"));
  EXPECT_THAT(spoiled([](Request& r) { r.mutable_query()->set_data("x"); }),
              invalid("query has both data and shared_data"));
  EXPECT_THAT(spoiled([](Request& r) { r.mutable_query()->set_scales("x"); }),
              invalid("query has both scales and shared_scales"));
  EXPECT_THAT(spoiled([](Request& r) { r.clear_return_lse(); }), invalid("return_lse is false"));
  EXPECT_THAT(spoiled([](Request& r) { r.mutable_items(0)->set_position(1); }),
              Fails(Code::FAILED_PRECONDITION, "position"));
  auto read = About<v1::ReadKvRequest>("a");
  read.set_count(1);
  *read.mutable_data_to() = region->Span(kBytes - 575, 576);
  EXPECT_THAT(Call(&Stub::ReadKv, read), Fails(Code::OUT_OF_RANGE, "data_to.offset"));
  EXPECT_TRUE(region->Get(region->Span(0, kBytes)) == before);
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0));

  good.mutable_output_to()->set_offset(kBytes - 1024);
  ExpectMeans(region->Unshare(Decode(good)), {2});
}

TEST_F(SharedMemory, TakesOnlySealedMemfdsWithinItsLimitAndKeepsNoDescriptor) {
  Start({kAllow, "--shared-memory-bytes=1MiB"});
  const std::unique_ptr<TestRegion> half = Register(1 << 19);
  const int64_t open_files = OpenFiles();
  const auto invalid = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  const int ordinary = open(gate_.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  ASSERT_EQ(ftruncate(ordinary, 4096), 0);
  EXPECT_THAT(Outcome({ordinary}), invalid("expected a memfd"));
  EXPECT_THAT(Outcome({MakeMemfd(4096, F_SEAL_GROW)}), invalid("sealed with F_SEAL_SHRINK"));
  EXPECT_THAT(Outcome({MakeMemfd(4096, F_SEAL_SHRINK | F_SEAL_WRITE)}), invalid("cannot map"));
  EXPECT_THAT(Outcome({MakeMemfd(0)}), invalid("has 0 bytes"));
  EXPECT_THAT(Outcome({}), invalid("with one descriptor"));
  EXPECT_THAT(Outcome({MakeMemfd(4096), MakeMemfd(4096)}), invalid("with one descriptor"));
  EXPECT_THAT(Outcome({MakeMemfd(4096)}, "other"), Fails(Code::FAILED_PRECONDITION, "\"other\""));
  EXPECT_THAT(Outcome({MakeMemfd((1 << 19) + 1)}),
              Fails(Code::RESOURCE_EXHAUSTED, "524288 of --shared-memory-bytes=1048576"));
  EXPECT_THAT(Outcome({MakeMemfd(1 << 19)}), Succeeds());
  EXPECT_TRUE(Eventually([&] { return OpenFiles() <= open_files; }));
  half->Unregister();
  EXPECT_THAT(Outcome({MakeMemfd(1 << 20)}), Succeeds());
}

TEST_F(SharedMemory, ACallOutlivesWhateverHappensToItsRegion) {
  StartGated({kAllow, "--kv-format=bf16"});
  const std::unique_ptr<TestRegion> neighbour = Register();
  const v1::DecodeRequest neighbours_call = neighbour->Share(MeanRequest({{"a"}}, 4));
  for (const std::string fate : {"unregistered", "emptied", "orphaned"}) {
    SCOPED_TRACE(fate);
    const std::unique_ptr<TestRegion> region = Register();
    const v1::DecodeRequest request = region->Share(MeanRequest({{"b", 1, {7}}}, 4));
    [[maybe_unused]] const Pending first = Stall();
    Pending waiting = Enqueue(request);  // The device has not yet read or written any of it.
    if (fate == "orphaned") {
      const pid_t owner = fork();
      ASSERT_GE(owner, 0);
      if (owner == 0) {
        sleep(60);
        _exit(0);
      }
      region->Close();
      kill(owner, SIGKILL);
      waitpid(owner, nullptr, 0);
    } else if (fate == "emptied") {
      EXPECT_NE(ftruncate(region->files[0], 0), 0);
      EXPECT_EQ(fallocate(region->files[0], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 20),
                0);
      region->Close();
    } else {
      region->Unregister();
    }
    v1::DecodeRequest probe = request;  // Refused either way, so that it never joins the queue.
    probe.clear_return_lse();
    EXPECT_TRUE(Eventually([&] { return Decode(probe).status.error_code() == Code::NOT_FOUND; }));
    EXPECT_EQ(Metric("mla_shared_regions"), 2);

    SetGate("open");
    const Reply<v1::DecodeResponse> reply = waiting.get();
    EXPECT_THAT(reply, Succeeds());
    if (fate == "unregistered") ExpectMeans(region->Unshare(reply), {7}, 4);
    EXPECT_TRUE(Eventually([&] { return Metric("mla_shared_bytes") == 1 << 20; }));
    ExpectMeans(neighbour->Unshare(Decode(neighbours_call)), {1}, 4);
  }
}

TEST_F(SharedMemory, AUnixListenerHasItsSocketBesideItAndLeavesOtherFilesAlone) {
  const std::string path = absl::StrCat("/tmp/mla-", getpid(), ".socket");
  const std::vector<std::string> flags = {kAllow, "--listen=unix:" + path};
  std::ofstream(path + ".shm") << "precious";
  EXPECT_THAT(ServerProcess::Start(flags).status().ToString(), HasSubstr("is not a socket"));
  EXPECT_TRUE(std::filesystem::remove(path + ".shm"));

  Start(flags);
  Start(flags);  // The first was killed, and left its sockets.
  const std::unique_ptr<TestRegion> region = Register();
  ExpectMeans(region->Unshare(Decode(region->Share(MeanRequest({{"a", 1, {2}}})))), {2});
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
  EXPECT_FALSE(std::filesystem::exists(path + ".shm"));
}

}  // namespace
}  // namespace mla
