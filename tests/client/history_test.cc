// Random histories of mla::Decoder's calls against a plain model, while replies are lost and
// requests arrive long after they were given up.
#include <random>

#include "tests/client/relayed.h"

namespace mla {
namespace {

class ClientHistoryTest : public Relayed {
 protected:
  struct Modelled {
    TrackedSequence sequence;
    std::array<Levels, 2> layers;
  };

  uint32_t Below(size_t bound) { return generator_() % bound; }

  Levels NewLevels(size_t count) {
    Levels levels(count);
    for (float& level : levels) level = static_cast<float>(1 + Below(255));  // Exact in bf16.
    return levels;
  }

  void SometimesHarm(const char* method) {
    const uint32_t choice = Below(4);
    if (choice == 0) Delay(method);
    if (choice != 1) return;
    relay_->Inject(method, [](const Relay::Delivery& deliver) {
      deliver().IgnoreError();
      return absl::UnavailableError("the reply is lost");
    });
  }

  absl::Status Append(const Decoder& decoder, Modelled& one, uint32_t layer) {
    const Levels levels = NewLevels(1 + Below(4));
    SometimesHarm("Decode");
    const auto count = static_cast<uint32_t>(levels.size());
    absl::Status outcome = Attend(decoder, {{&one.sequence, count, count}}, levels, layer).status();
    if (outcome.ok()) std::ranges::copy(levels, std::back_inserter(one.layers[layer]));
    return outcome;
  }

  void Step(const Decoder& decoder, Modelled& one) {
    const std::array<Levels, 2> before = one.layers;
    SometimesHarm("Truncate");
    const absl::Status outcome = decoder.Step({&one.sequence}, [&] {
      const absl::Status first = Append(decoder, one, 0);
      return first.ok() ? Append(decoder, one, 1) : first;
    });
    if (!outcome.ok()) one.layers = before;
  }

  void Write(const Decoder& decoder, Modelled& one, Modelled& other) {
    const Levels levels = NewLevels(4);
    SometimesHarm("Write");
    if (!decoder.Write({{&one.sequence, 1}, {&other.sequence, 1}}, TensorRef::F32(Rows(levels)))
             .ok()) {
      return;
    }
    for (size_t i = 0; i < levels.size(); ++i)
      (i % 2 == 0 ? one : other).layers[i / 2].push_back(levels[i]);
  }

  void Truncate(const Decoder& decoder, Modelled& one) {
    Decoder::Cut cut = {&one.sequence};
    for (Levels& rows : one.layers) rows.resize(cut.lengths.emplace_back(Below(rows.size() + 1)));
    SometimesHarm("Truncate");
    decoder.Truncate({cut}).IgnoreError();
  }

  // The path always skips the tree's first token, so that rows must move.
  void Keep(const Decoder& decoder, Modelled& one) {
    const size_t longest = std::max(one.layers[0].size(), one.layers[1].size());
    if (longest < 4) return;
    const Decoder::Path path = {
        &one.sequence, static_cast<uint32_t>(longest - 4), {1 + Below(2), 3}};
    SometimesHarm("Keep");
    bool kept = decoder.Keep({path}).ok();
    while (!kept && Below(3) > 0) {
      SometimesDeliverLate();
      SometimesHarm("Keep");
      kept = decoder.Keep({path}).ok();
    }
    for (Levels& rows : one.layers) {
      const Levels before = rows;
      rows.resize(std::min<size_t>(rows.size(), path.position));
      for (const uint32_t token : path.tokens) {
        if (kept && path.position + token < before.size())
          rows.push_back(before[path.position + token]);
      }
    }
  }

  // Returns which kind it was.
  uint32_t MakeCall(const Decoder& decoder, std::array<Modelled, 2>& both) {
    const uint32_t first = Below(2);
    Modelled &one = both[first], &other = both[1 - first];
    const std::function<void()> calls[] = {
        [&] { Append(decoder, one, Below(2)).IgnoreError(); },
        [&] { Step(decoder, one); },
        [&] { Write(decoder, one, other); },
        [&] { Truncate(decoder, one); },
        [&] { Keep(decoder, one); },
        [&] { other = {one.sequence.Fork().value(), one.layers}; }};
    const uint32_t call = Below(std::size(calls));
    calls[call]();
    return call;
  }

  void SometimesDeliverLate() {
    if (!late_.empty() && Below(2) == 0)
      late_[late_.size() - 1 - Below(std::min<size_t>(3, late_.size()))]().IgnoreError();
  }

  static void ExpectHeld(const Decoder& decoder, Modelled& one) {
    for (const uint32_t layer : {0, 1}) {
      const absl::StatusOr<v1::Tensor> rows =
          decoder.Read({{&one.sequence, 0, one.sequence.lengths()[layer]}}, {layer});
      ASSERT_EQ(rows.status(), absl::OkStatus());
      ASSERT_EQ(LevelsOf(rows), one.layers[layer]);
    }
  }

  std::mt19937 generator_{static_cast<uint32_t>(GetParam())};
};

TEST_P(ClientHistoryTest, TheServerHoldsWhatTheModelDoes) {
  for (const int retry_ms : {0, 60'000}) {
    const Decoder decoder =
        Decoder::Open(Client::Connect(relay_->address()).value(),
                      {.transport = GetParam(), .retry_time = std::chrono::milliseconds(retry_ms)})
            .value();
    std::array<Modelled, 2> both = {{{decoder.Create().value()}, {decoder.Create().value()}}};
    for (int round = 0; round < 150 && !HasFailure(); ++round) {
      const uint32_t call = MakeCall(decoder, both);
      SCOPED_TRACE(testing::Message() << "round " << round << ", call " << call);
      SometimesDeliverLate();
      for (Modelled& one : both) ExpectHeld(decoder, one);
    }
  }
  EXPECT_GT(late_.size(), 20);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientHistoryTest, EachTransport(), NameOfTransport);

class StoredClientHistoryTest : public ClientHistoryTest {
 protected:
  std::vector<std::string> ServerFlags() const override {
    std::vector<std::string> flags = Relayed::ServerFlags();
    flags.emplace_back("--store-dir=store");
    return flags;
  }

  // Cuts the model to what the decoder says is left. Returns whether that is some of its rows.
  static bool Recover(const Decoder& decoder, Modelled& one) {
    const absl::Status outcome = decoder.Fetch({&one.sequence});
    if (outcome.ok()) return false;
    EXPECT_EQ(KindOf(outcome), FailureKind::kSequenceLost) << outcome;
    if (GoodLengths(outcome).empty()) {
      one = {decoder.Create().value()};
      return false;
    }
    const std::vector<uint32_t> good = GoodLengths(outcome).at(one.sequence.id());
    decoder.Truncate({{&one.sequence, good}}).IgnoreError();
    for (const uint32_t layer : {0, 1}) one.layers[layer].resize(good[layer]);
    return true;
  }
};

TEST_P(StoredClientHistoryTest, WhatIsLeftAfterAKillIsTheModelsFirstRows) {
  const Decoder decoder = WithoutRetries();
  const Client watcher = Client::Connect(relay_->address()).value();
  std::array<Modelled, 2> both = {{{decoder.Create().value()}, {decoder.Create().value()}}};
  int shortened = 0;
  for (int kill = 0; kill < 12 && !HasFailure(); ++kill) {
    for (int round = 0; round < 12; ++round) {
      if (Below(3) == 0) SaveCache();
      MakeCall(decoder, both);
      SometimesDeliverLate();
    }
    StartServer();
    ASSERT_TRUE(Eventually([&] { return watcher.GetInfo().ok(); }));
    relay_->Inject("Resume", [&](const Relay::Delivery& deliver) {
      absl::Status outcome = deliver();
      SometimesDeliverLate();
      return outcome;
    });
    for (Modelled& one : both) {
      shortened += Recover(decoder, one) ? 1 : 0;
      ExpectHeld(decoder, one);
    }
  }
  EXPECT_GT(shortened, 0);
}

INSTANTIATE_TEST_SUITE_P(Each, StoredClientHistoryTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
