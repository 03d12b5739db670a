// mla-client save, against real servers.
#include "tests/client/served.h"

namespace mla {
namespace {

using testing::HasSubstr;

class SaveCommandTest : public Served {
 protected:
  std::vector<std::string> ServerFlags() const override { return flags_; }

  void TearDown() override {
    for (const char* id : {"short", "long"}) client_->ReleaseSequence(id).IgnoreError();
    Served::TearDown();
  }

  // They hold one page and three.
  void AddSequences() const {
    for (const auto& [id, rows] : {std::pair("short", 10), std::pair("long", 130)}) {
      ASSERT_EQ(client_->CreateSequence(id), absl::OkStatus());
      v1::WriteKvRequest write;
      write.set_sequence_id(id);
      *write.mutable_rows() = MakeTensor(std::vector<float>(rows * size_t{576}, 1));
      ASSERT_EQ(client_->WriteKv(write).status(), absl::OkStatus());
    }
  }

  Outcome Save(const std::vector<std::string>& words = {"save"}) const {
    return Finish(Spawn(Command(server_->address(), words)));
  }

  std::vector<std::string> flags_ = {"--layers=1", "--store-dir=store"};
};

TEST_F(SaveCommandTest, WritesWhatIsNotYetStoredAndThatOutlastsAKill) {
  AddSequences();
  const Outcome first = Save({"save", "--json"});
  EXPECT_EQ(first.exit_code, 0) << first.err;
  EXPECT_EQ(first.out, R"({"sequences":2,"pages_written":4,"bytes_written":294912,"error":""})"
                       "\n");
  EXPECT_THAT(first.err, testing::MatchesRegex("(saving: [^\r\n]* MiB written\n)*"));

  StartServer();
  EXPECT_THAT(client_->GetSequence("long").value().lengths(), testing::ElementsAre(130));
  const Outcome second = Save();
  EXPECT_EQ(second.exit_code, 0) << second.err;
  EXPECT_THAT(second.out, testing::ContainsRegex("sequences +2\npages_written +0\n"));
}

TEST_F(SaveCommandTest, FailsIfItLeftASequenceOut) {
  flags_.emplace_back("--store-bytes=150KiB");
  StartServer();
  AddSequences();
  const Outcome outcome = Save();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.out, testing::ContainsRegex("pages_written +1\n"));
  EXPECT_THAT(outcome.err, HasSubstr("1 of 2 sequences do not fit"));
}

TEST_F(SaveCommandTest, FailsWithoutAStore) {
  flags_.pop_back();
  StartServer();
  const Outcome outcome = Save();
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.out, "");
  EXPECT_THAT(outcome.err, HasSubstr("started without --store-dir"));

  Relay older(*client_);
  older.imitates_first_release = true;
  EXPECT_THAT(Finish(Spawn(Command(older.address(), {"save"}))).err, HasSubstr("FEATURE_STORE"));
}

}  // namespace
}  // namespace mla
