// The store on disk, through stops, kills and damage.
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "tests/server/gated_fixture.h"
#include "tests/support/scratch_folder.h"

namespace mla {
namespace {

namespace fs = std::filesystem;

// Pages of eight tokens in two layers, of which the second has index keys.
class Stored : public WireTest {
 protected:
  static constexpr int kPageBytes = 8 * (2 * 580 + 132);
  static constexpr int kShelfBytes = 3 * 4096;

  std::vector<std::string> FlagsWith(std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"--layers=2", "--page-tokens=8", "--index-keys=1", "--prefix-cache",
                               "--park-after=1h", "--store-dir=" + folder_});
    return more;
  }
  // Kills any that is running.
  void Restart(const std::vector<std::string>& flags = {}) {
    server_.reset();
    server_ = ServerProcess::Start(FlagsWith(flags)).value();
    Dial(server_->address());
  }

  v1::SaveCacheResponse Save() {
    v1::SaveCacheRequest request;
    v1::SaveCacheResponse last;
    EXPECT_TRUE(Eventually([&] {
      last = Call(&Stub::SaveCache, request).message;
      request.set_save(last.save());
      return last.done();
    }));
    return last;
  }

  // The bytes of row `row` of `layer`, or of its key, follow from `seed`.
  static v1::Tensor Pattern(int seed, int layer, int begin, int end, int width) {
    std::string data;
    std::string scales;
    for (int row = begin; row < end; ++row) {
      for (int i = 0; i < width; ++i)
        data += static_cast<char>((seed * 37 + layer * 11 + row * 5 + i) % 100);
      scales += {'\0', '\0', static_cast<char>(row), '\x3c'};
    }
    return MakeTensor(v1::DTYPE_FP8_E4M3, data, scales);
  }
  void Fill(const std::string& id, int seed, int begin, int end, uint64_t revision = 0) {
    for (const int layer : {0, 1}) {
      auto request = FromText<v1::WriteKvRequest>(absl::StrCat(
          "sequence_id: '", id, "' layer: ", layer, " position: ", begin, " revision: ", revision));
      request.set_owner(Get(id)->owner());
      *request.mutable_rows() = Pattern(seed, layer, begin, end, 576);
      if (layer == 1) *request.mutable_index_keys() = Pattern(seed, layer, begin, end, 128);
      ASSERT_THAT(Call(&Stub::WriteKv, request), Succeeds());
    }
  }
  void ExpectRows(const std::string& id, int seed, int begin, int end) {
    for (const int layer : {0, 1}) {
      const auto read =
          Say(&Stub::ReadKv,
              absl::StrCat("sequence_id: '", id, "' layer: ", layer, " position: ", begin,
                           " count: ", end - begin, " return_index_keys: true"));
      ASSERT_THAT(read, Succeeds()) << id;
      EXPECT_TRUE(read->rows().SerializeAsString() ==
                  Pattern(seed, layer, begin, end, 576).SerializeAsString())
          << id;
      EXPECT_TRUE(layer == 0 || read->index_keys().SerializeAsString() ==
                                    Pattern(seed, layer, begin, end, 128).SerializeAsString())
          << id;
    }
  }
  v1::ResumedSequence Resume(const std::string& id, const std::string& fields = "") {
    return Say(&Stub::ResumeSequences, absl::StrCat("items {sequence_id: '", id, "' ", fields, "}"))
        ->items(0);
  }

  // "a" has 20 rows, of which it has published 16. Its fork "b" has 8 of them, and 3 of its own.
  void SaveTwo() {
    Restart();
    Say(&Stub::CreateSequence, "sequence_id: 'a' owner: 7");
    Fill("a", 1, 0, 20, /*revision=*/5);
    Fork("a", "b", 8);
    Fill("b", 2, 8, 11);
    Say(&Stub::PublishPages, "sequence_id: 'a' revision: 5 page_keys: '" + keys_ + "'");
    const v1::SaveCacheResponse saved = Save();
    EXPECT_EQ(saved.error(), "");
    EXPECT_EQ(saved.sequences_done(), 2);
    EXPECT_EQ(saved.bytes_written(), 4 * kPageBytes);
  }
  void ExpectTwo() {
    EXPECT_EQ(Metric(R"(mla_store_bytes_total{direction="in"})"), 0);
    EXPECT_EQ(Get("a")->owner(), 7);
    EXPECT_EQ(Get("a")->revision(), 5);
    EXPECT_THAT(Get("b")->lengths(), ElementsAre(11, 11));
    ExpectRows("a", 1, 0, 20);
    ExpectRows("b", 1, 0, 8);
    ExpectRows("b", 2, 8, 11);
    EXPECT_EQ(Metric("mla_pages_used"), 4);
    Release("a");
    EXPECT_THAT(
        Say(&Stub::CreateSequence, "sequence_id: 'c' page_keys: '" + keys_ + "'")->lengths(),
        ElementsAre(16, 16));
    ExpectRows("c", 1, 0, 16);
  }

  static std::string Contents(const fs::path& file) {
    std::ifstream in(file);
    return {std::istreambuf_iterator<char>(in), {}};
  }
  static void Flip(const std::string& file, size_t offset) {
    std::string bytes = Contents(file);
    bytes.at(offset) ^= 1;
    std::ofstream(file) << bytes;
  }
  static std::string PagesFlag(const char* flag, int pages) {
    return absl::StrCat(flag, "=", pages * kPageBytes);
  }
  // For a call that is refused until other sequences have been parked.
  void FetchOnceOthersAreIdle(const std::string& id) {
    EXPECT_TRUE(Eventually([&] {
      return Say(&Stub::FetchSequences, "items {sequence_id: '" + id + "'}").status.ok();
    })) << id;
  }
  void LimitFiles(rlim_t bytes) {
    const rlimit limit = {bytes, RLIM_INFINITY};
    ASSERT_EQ(prlimit(server_->pid(), RLIMIT_FSIZE, &limit, nullptr), 0);
  }

  const ScratchFolder scratch_;
  const std::string folder_ = scratch_ / "store";
  const std::string pages_ = folder_ + "/mla-pages";
  const std::string directory_ = folder_ + "/mla-directory.db";
  const std::string keys_ = std::string(32, 'x') + std::string(32, 'y');
  const ::testing::Matcher<Reply<v1::GetSequenceResponse>> gone_ =
      FailsFor(v1::ERROR_REASON_SEQUENCE_NOT_FOUND);
};

TEST_F(Stored, AKilledServersSequencesAndPrefixesComeBack) {
  SaveTwo();
  EXPECT_EQ(Save().pages_written(), 0);
  Restart();
  EXPECT_FALSE(Resume("a", "revision: 5").behind());
  ExpectTwo();
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    EXPECT_EQ(file.status().permissions(), fs::perms::owner_read | fs::perms::owner_write) << file;
  }
}

// The sample is what SaveTwo left with the first release that had a store. It must never change.
TEST_F(Stored, FormatVersion1Opens) {
  fs::copy(MLA_STORE_SAMPLES "/version-1", folder_);
  Restart();
  ExpectTwo();
}

TEST_F(Stored, AServerThatIsToldToStopSavesTheRest) {
  SaveTwo();
  Fill("b", 3, 9, 30);
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(), 0);
  Restart();
  ExpectRows("b", 3, 9, 30);
}

TEST_F(Gated, TheLastSaveHasAForkThatWasStillQueuedAtTheStop) {
  const ScratchFolder store;
  const std::vector<std::string> flags = {"--store-dir=" + store.path(), "--stop-save-time=30s"};
  StartGated(flags);
  std::vector<Pending> calls;
  calls.push_back(Stall());
  for (uint32_t row = 1; row < 4; ++row)
    calls.push_back(Enqueue(MeanRequest({{"a", 1, {1}, row}})));
  std::future<Reply<v1::ForkSequenceResponse>> fork;
  AwaitAccepted([&] { fork = std::async(std::launch::async, [&] { return Fork("a", "c"); }); });
  server_->Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Health() == "NOT_SERVING"; }));
  SetGate("open");
  EXPECT_THAT(fork.get(), Succeeds());
  EXPECT_EQ(server_->Wait(), 0);
  server_ = ServerProcess::Start(flags).value();
  Dial(server_->address());
  EXPECT_THAT(Get("c")->lengths(), ElementsAre(4));
}

TEST_F(WireTest, ABoundWithoutAStoreIsPointedOut) {
  Start({"--store-bytes=1GiB"});
  EXPECT_THAT(server_->Log(), HasSubstr("--store-bytes does nothing without --store-dir"));
}

TEST_F(Stored, RowsThatWereRewrittenToTheSameLengthAreNotServed) {
  SaveTwo();
  Fill("a", 3, 13, 20, /*revision=*/6);
  Fill("b", 3, 11, 12);
  Restart();
  EXPECT_THAT(Read("a", 0, 1), Fails(Code::NOT_FOUND, "call ResumeSequences"));
  EXPECT_THAT(Decode(MeanRequest({{"b"}})), Fails(Code::NOT_FOUND, "call ResumeSequences"));
  EXPECT_EQ(Resume("a", "owner: 8").reason(), v1::ERROR_REASON_NOT_OWNER);
  EXPECT_THAT(Resume("a", "owner: 7 revision: 6").lengths(), ElementsAre(13, 13));
  EXPECT_TRUE(Resume("a").behind());
  EXPECT_THAT(Write("a", 13, ZeroRows(1), 0, 5), FailsFor(v1::ERROR_REASON_STALE_REVISION));
  ExpectRows("a", 1, 0, 13);
  Save();  // Its caller may not have heard the answer.
  EXPECT_THAT(Create("b"), Succeeds());
  Restart();
  EXPECT_TRUE(Resume("a").behind());
  Truncate("a", 13, /*revision=*/7);
  Save();
  Restart();
  ExpectRows("a", 1, 0, 13);
  EXPECT_EQ(Resume("b").reason(), v1::ERROR_REASON_SEQUENCE_NOT_FOUND);
}

TEST_F(Stored, AReleaseAndATakeoverLast) {
  SaveTwo();
  Release("b");
  Say(&Stub::AttachSequence, "sequence_id: 'a' owner: 8 previous_owner: 7");
  Restart();
  EXPECT_EQ(Info()->sequences(), 1);
  EXPECT_EQ(Get("a")->owner(), 8);
}

TEST_F(Stored, AnOldCopyIsKnownByItsRevision) {
  SaveTwo();
  Restart();
  EXPECT_EQ(Resume("a", "revision: 6").reason(), v1::ERROR_REASON_ROWS_REPLACED);
}

TEST_F(Stored, ADamagedPageCostsTheRowsFromItOn) {
  SaveTwo();  // The smaller sequence was saved first, so the third shelf has a's second page.
  server_.reset();
  Flip(pages_, 2 * kShelfBytes + 100);
  Restart();
  EXPECT_THAT(Read("a", 0, 20), Fails(Code::NOT_FOUND, "call ResumeSequences"));
  EXPECT_THAT(Resume("a").lengths(), ElementsAre(8, 8));
  ExpectRows("a", 1, 0, 8);
  ExpectRows("b", 2, 8, 11);
  EXPECT_EQ(Say(&Stub::FindPages, "page_keys: '" + keys_ + "'")->pages(), 1);
  EXPECT_EQ(Metric(R"(mla_store_errors_total{kind="damage"})"), 1);
}

TEST_F(Stored, ACutOffFileCostsWhatItLacks) {
  SaveTwo();
  server_.reset();
  fs::resize_file(pages_, 4 * kShelfBytes - 1);
  Restart();
  EXPECT_THAT(Read("a", 0, 20), Fails(Code::NOT_FOUND, "call ResumeSequences"));
  EXPECT_THAT(Resume("a").lengths(), ElementsAre(16, 16));
  ExpectRows("a", 1, 0, 16);
}

TEST_F(Stored, ADamagedRecordCostsItsSequence) {
  SaveTwo();
  server_.reset();
  Flip(directory_, Contents(directory_).find("sequence/a") + 19);
  for (int start = 0; start < 2; ++start) {
    Restart();
    EXPECT_THAT(Get("a"), gone_);
    ExpectRows("b", 2, 8, 11);
    EXPECT_EQ(Metric(R"(mla_store_errors_total{kind="damage"})"), 1 - start);
  }
}

TEST_F(Stored, AForeignOrCutOffDirectoryIsSetAside) {
  SaveTwo();
  server_.reset();
  for (const std::string& bytes : {Contents(directory_).substr(0, 4096), std::string(5000, 'z')}) {
    server_.reset();
    std::ofstream(directory_) << bytes;
    Restart();
    EXPECT_EQ(Info()->sequences(), 0);
    EXPECT_TRUE(Contents(directory_ + ".damaged") == bytes);
  }
}

TEST_F(Stored, AStoreInUseOrOfAnotherKindIsRefusedAndLeftAsItIs) {
  SaveTwo();
  ExpectNoStart(FlagsWith(), 1, "is in use by another server");
  server_.reset();
  const std::string before = Contents(directory_) + Contents(pages_);
  ExpectNoStart(FlagsWith({"--layers=3"}), 2,
                "written with --kv-format=fp8 --row-width=576 --layers=2");
  constexpr size_t kVersionByte = 63;  // In SQLite's header.
  Flip(directory_, kVersionByte - 1);
  ExpectNoStart(FlagsWith(), 2, "has format version 257, and this server reads 1");
  Flip(directory_, kVersionByte - 1);
  EXPECT_TRUE(Contents(directory_) + Contents(pages_) == before);
}

TEST_F(Stored, SequencesTakeThePlaceOfPrefixesWithinTheBound) {
  SaveTwo();
  Restart({absl::StrCat("--store-bytes=", 4 * kShelfBytes)});
  Release("a");
  Create("c");
  Fill("c", 3, 0, 16);
  Create("d");
  Fill("d", 4, 0, 24);
  EXPECT_THAT(Save().error(),
              HasSubstr("1 of 3 sequences do not fit in the 4 pages of --store-bytes"));
  EXPECT_EQ(fs::file_size(pages_), 4 * kShelfBytes);
  Restart();
  ExpectRows("c", 3, 0, 16);
  EXPECT_THAT(Get("d"), gone_);
  EXPECT_EQ(Say(&Stub::FindPages, "page_keys: '" + keys_ + "'")->pages(), 1);
}

TEST_F(Stored, RewrittenPagesNeedNoRoomBesideTheirOldCopies) {
  Restart({absl::StrCat("--store-bytes=", 5 * kShelfBytes)});
  Create("a");
  Fill("a", 1, 0, 32);
  Save();
  Fill("a", 2, 3, 32, /*revision=*/1);
  EXPECT_EQ(Save().error(), "");
  Restart();
  ExpectRows("a", 1, 0, 3);
  ExpectRows("a", 2, 3, 32);
}

TEST_F(Stored, SavedSequencesTakeTurnsInASmallerMemory) {
  Restart();
  for (int i = 0; i < 4; ++i) {
    Create(absl::StrCat(i));
    Fill(absl::StrCat(i), i, 0, 32);
  }
  Save();
  for (const int host_pages : {0, 3}) {
    Restart({PagesFlag("--cache-bytes", 4), PagesFlag("--host-cache-bytes", host_pages),
             "--park-after=1ms"});
    for (int turn = 0; turn < 8; ++turn) {
      FetchOnceOthersAreIdle(absl::StrCat(turn % 4));
      ExpectRows(absl::StrCat(turn % 4), turn % 4, 0, 32);
    }
  }
}

TEST_F(Stored, SavedPagesGiveWayToNewOnesWhileTheStoreCouldHoldAll) {
  Restart({PagesFlag("--cache-bytes", 4), absl::StrCat("--store-bytes=", 10 * kShelfBytes),
           "--park-after=1ms"});
  const auto expect_resting = [&](int free_pages) {
    EXPECT_TRUE(
        Eventually([&] { return Metric(R"(mla_resting_pages{kind="held",tier="device"})") == 4; }));
    EXPECT_EQ(Info()->free_pages(), free_pages);
  };
  Create("a");
  Fill("a", 1, 0, 32);
  expect_resting(0);
  Save();
  expect_resting(4);
  Create("b");
  Fill("b", 2, 0, 32);
  expect_resting(0);
  EXPECT_THAT(Read("a", 0, 1), Fails(Code::RESOURCE_EXHAUSTED, "have not been saved"));
  Save();
  expect_resting(1);  // They hold eight of the nine that leave an eighth of the store free.
  ExpectRows("a", 1, 0, 32);
  FetchOnceOthersAreIdle("b");
  ExpectRows("b", 2, 0, 32);
}

TEST_F(Stored, PagesLeaveTheDirectoryRoomOnAFullDisk) {
  fs::create_directory(folder_);
  if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("", folder_.c_str(), "tmpfs", 0, "size=1m") != 0) {
    GTEST_SKIP() << "this needs the right to mount";
  }
  const absl::Cleanup unmount = [&] { umount2(folder_.c_str(), MNT_DETACH); };
  SaveTwo();
  Fill("b", 2, 11, 12);
  constexpr int kForks = 200;
  for (int i = 0; i < kForks; ++i) Fork("b", absl::StrCat(i), 12);
  Create("large");
  Fill("large", 3, 0, 800);
  EXPECT_THAT(Save().error(), HasSubstr("the disk is full"));
  Restart();
  EXPECT_EQ(Info()->sequences(), 2 + kForks);
  ExpectRows("a", 1, 0, 20);
  ExpectRows("b", 2, 8, 12);
}

TEST_F(Stored, AFullDiskCostsWhatDidNotFit) {
  SaveTwo();
  LimitFiles(6 * kShelfBytes);
  Create("c");
  Fill("c", 3, 0, 40);
  EXPECT_THAT(Save().error(), HasSubstr("cannot write"));
  Restart();
  EXPECT_THAT(Get("c"), gone_);
  ExpectTwo();
}

TEST_F(Stored, ASaveGoesOnOnceTheDiskHasRoom) {
  SaveTwo();
  LimitFiles(6 * kShelfBytes);
  Fill("b", 3, 11, 40);
  EXPECT_NE(Save().error(), "");
  LimitFiles(RLIM_INFINITY);
  EXPECT_EQ(Save().error(), "");
  Restart();
  ExpectRows("b", 3, 11, 40);
}

TEST_F(Stored, ADirectoryThatMissedAChangeIsNotTrusted) {
  SaveTwo();
  LimitFiles(0);
  Fill("a", 3, 13, 20, /*revision=*/6);
  Restart();
  EXPECT_EQ(Info()->sequences(), 0);
  EXPECT_EQ(Say(&Stub::FindPages, "page_keys: '" + keys_ + "'")->pages(), 2);
}

TEST_F(Stored, ASaveNeedsAStoreAndItsOwnNumber) {
  Restart();
  EXPECT_THAT(Say(&Stub::SaveCache, "save: 1"), Fails(Code::INVALID_ARGUMENT, "save is 1"));
  Start();
  EXPECT_THAT(Call(&Stub::SaveCache, {}), Fails(Code::UNIMPLEMENTED, "--store-dir"));
}

}  // namespace
}  // namespace mla
