// What happens to the caller's own process: forks, signals and stops.
#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "client/lib/forks.h"
#include "tests/client/decoding.h"

// LeakSanitizer asks this at exit. A child frees nothing of its parent's, on purpose.
extern "C" int __lsan_is_turned_off() { return mla::InForkedChild() ? 1 : 0; }

namespace mla {
namespace {

using ClientProcessTest = Decoding;

// The child ends with exit(), and so runs the static destructors. Returns what `child` wrote.
std::string InChild(const std::function<void(std::ostream&)>& child) {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid == 0) {
    alarm(60);
    {
      std::ofstream report("child");
      child(report);
    }
    std::exit(EXIT_SUCCESS);
  }
  int status = 0;
  EXPECT_EQ(waitpid(pid, &status, 0), pid);
  EXPECT_EQ(status, 0) << "the child hung or crashed";
  std::ifstream report("child");
  return {std::istreambuf_iterator<char>(report), {}};
}

TEST_P(ClientProcessTest, AForkedChildGetsErrorsAndItsParentNoticesNothing) {
  std::optional<Client> client = Client::Connect(server_->address()).value();
  std::optional<Decoder> decoder = Decoder::Open(*client, {.transport = GetParam()}).value();
  std::optional<TrackedSequence> kept = Filled(*decoder, {2});
  std::optional<TrackedSequence> released = Filled(*decoder, {3});
  std::optional<DecodeStream> stream = client->OpenStream();
  std::optional<SharedRegion> region = client->RegisterRegion(4096).value();
  std::optional<SharedBuffer> buffer = region->Allocate(kRowValues * sizeof(float)).value();
  std::ranges::fill(buffer->as<float>(), 7.0f);

  // The forks catch this thread with the library's locks held, and in the middle of calls.
  const std::jthread busy([decoder = *decoder](const std::stop_token& stop) {
    TrackedSequence own = Filled(decoder, {5});
    while (!stop.stop_requested()) ASSERT_TRUE(Saw(Attend(decoder, {{&own}}), {{1, 5}}));
  });
  const auto misbehave = [&](std::ostream& report) {
    const v1::DecodeRequest request;
    int number = 0;
    for (const absl::Status& status :
         {Attend(*decoder, {{&*kept, 1, 1}}, {50}).status(),
          decoder->Create().status(),
          decoder->Attach(kept->id()).status(),
          decoder->RenewLeases(),
          Decoder::Open(*client).status(),
          kept->Prefill(0, TensorRef::F32(Rows({50}))),
          kept->Truncate(0),
          kept->Reserve(100),
          kept->Fork().status(),
          released->Release(),
          decoder->Create(2).status(),
          decoder->Read({{&*kept, 0, 1}}).status(),
          decoder->Write({{&*kept, 1}}, TensorRef::F32(Rows({50, 50}))),
          decoder->Keep({{&*kept, 0}}),
          decoder->Step({&*kept}, [] { return absl::OkStatus(); }),
          decoder->Readers({}).status(),
          kept->Share().status(),
          client->GetInfo().status(),
          client->ReleaseSequence(kept->id()),
          client->Decode(request, {std::chrono::seconds(1)}).status(),
          client->RegisterRegion(1).status(),
          client->OpenStream().Decode(request).status(),
          stream->Send(0, request),
          stream->Receive().status(),
          region->Allocate(1).status(),
          region->Unregister(),
          Client::Connect(server_->address()).status()}) {
      if (!testing::Value(status, FailsWith(absl::StatusCode::kFailedPrecondition, "forked"))) {
        report << number << ": " << status << "\n";
      }
      ++number;
    }
    report << buffer->as<float>()[0];
    std::ranges::fill(buffer->as<float>(), 50.0f);
    kept.reset();
    released.reset();
    stream.reset();
    buffer.reset();
    region.reset();
    decoder.reset();
    client.reset();
  };
  for (int forks = 1; forks <= 5; ++forks) {
    EXPECT_EQ(InChild(misbehave), "7");
    EXPECT_TRUE(
        Saw(Attend(*decoder, {{&*kept, 1, 1}, {&*released}}, {2}), {{1 + forks, 2}, {1, 3}}));
  }

  // The stream still works, and the region is still registered and holds what the parent wrote.
  v1::DecodeRequest request;
  request.set_heads(1);
  request.set_softmax_scale(1);
  request.add_items()->set_sequence_id(released->id());
  request.mutable_items(0)->set_query_tokens(1);
  *request.mutable_query() = MakeTensor(v1::DTYPE_F32, *buffer);
  EXPECT_EQ(stream->Decode(request).status(), absl::OkStatus());
  EXPECT_THAT(std::vector(buffer->as<float>().begin(), buffer->as<float>().end()),
              testing::Each(7));
}

// Each round is cut short at a random moment, by a signal that restarts no system call and then by
// a stop. The Decoder never retries, so any harm that a round leaves behind fails the next.
TEST_P(ClientProcessTest, AThousandInterruptsLeaveItUsable) {
  struct sigaction action = {};
  action.sa_handler = [](int) {};
  struct sigaction previous = {};
  ASSERT_EQ(sigaction(SIGUSR1, &action, &previous), 0);
  const Decoder decoder = Open(server_->address(), /*retry_ms=*/0);
  TrackedSequence sequence = Filled(decoder, {2});
  const auto work = [&](const CallOptions& options) {
    absl::Status outcome = Attend(decoder, {{&sequence, 1, 1}}, {50}, 0, {}, options).status();
    if (outcome.ok()) outcome = sequence.Prefill(0, TensorRef::F32(Rows({50, 50, 50})), options);
    if (outcome.ok()) outcome = sequence.Fork(1, options).status();
    if (outcome.ok()) outcome = sequence.Truncate(1, options);
    return outcome;
  };
  std::mt19937 generator(1);
  for (int round = 0; round < 1000; ++round) {
    std::stop_source source;
    std::jthread interrupter([&source, caller = pthread_self(), before_signal = generator() % 1500,
                              before_stop = generator() % 300] {
      std::this_thread::sleep_for(std::chrono::microseconds(before_signal));
      pthread_kill(caller, SIGUSR1);
      std::this_thread::sleep_for(std::chrono::microseconds(before_stop));
      source.request_stop();
    });
    absl::Status outcome;
    while (outcome.ok()) outcome = work({.stop = source.get_token()});
    interrupter.join();
    ASSERT_EQ(KindOf(outcome), FailureKind::kStopped) << outcome;
    ASSERT_EQ(sequence.Truncate(1), absl::OkStatus());
    ASSERT_TRUE(Saw(Attend(decoder, {{&sequence, 1, 1}}, {4}), {{2, 3}})) << round;
  }
  sigaction(SIGUSR1, &previous, nullptr);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientProcessTest, EachTransport(), NameOfTransport);

}  // namespace
}  // namespace mla
