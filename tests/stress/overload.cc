// Measures the capacity with callers that wait for their answers, then offers more than that on a
// fixed schedule. Times count from the schedule, so a sender that is held up hides nothing.
//
// Long calls go through bare gRPC, since the server must refuse those by itself. Small calls go
// through the C++ client, since only the caller can hold those back.
#include <atomic>
#include <deque>
#include <mutex>
#include <semaphore>

#include "absl/strings/match.h"
#include "tests/stress/commands.h"
#include "tests/stress/link.h"
#include "tests/stress/long_context.h"

namespace mla::stress {
namespace {

struct Traffic {
  v1::DecodeRequest request;
  int callers;  // That wait for their answers, and are enough to reach the capacity.
  int senders;  // That keep to a schedule, each on its own connection.
};

Traffic LongCalls(const Client& client) { return {LongContext(client).Decode(), 8, 4}; }

Traffic SmallCalls(const Client& client) {
  const RowPool pool(KvFormat::kFp8, /*seed=*/1);
  Prefill(client, pool, "short", 64);
  return {DecodeOf(pool, "short", /*heads=*/16), 32, 8};
}

// Answers a second.
double MeasureCapacity(const Server& server, const Traffic& traffic, Seconds length) {
  const grpc::ByteBuffer bytes = ToBuffer(traffic.request.SerializeAsString());
  std::atomic<int64_t> answered = 0;
  const Clock::time_point start = Clock::now();
  InParallel(traffic.callers, [&](int) {
    const Link link(server.address());
    while (Clock::now() - start < length) {
      RawCall call;
      call.Start(link, "Decode", bytes);
      const absl::Status status = call.Finish();
      if (IsOverload(status)) continue;
      Must(status);
      ++answered;
    }
  });
  return static_cast<double>(answered) / SecondsSince(start);
}

// Each of these two keeps `depth` calls in flight on one connection until `end`, and reports each.
using Report = std::function<void(const absl::Status&)>;

void SaturateUnary(const Link& link, const Traffic& traffic, int depth, Clock::time_point end,
                   const Report& report) {
  const grpc::ByteBuffer bytes = ToBuffer(traffic.request.SerializeAsString());
  std::deque<RawCall> calls;
  for (;;) {
    while (std::ssize(calls) < depth && Clock::now() < end) {
      calls.emplace_back().Start(link, "Decode", bytes);
    }
    if (calls.empty()) return;
    report(calls.front().Finish());
    calls.pop_front();
  }
}

void SaturateStream(const Link& link, const Traffic& traffic, int depth, Clock::time_point end,
                    const Report& report) {
  RawStream stream(link);
  std::counting_semaphore<> room(depth);
  std::jthread receiver([&] {
    for (v1::DecodeStreamResponse reply; stream.call->Read(&reply); room.release()) {
      report(StatusOf(reply));
    }
  });
  v1::DecodeStreamRequest message;
  *message.mutable_request() = traffic.request;
  while (Clock::now() < end) {
    room.acquire();
    Require(stream.call->Write(message), "the stream broke");
  }
  stream.call->WritesDone();
  receiver.join();
  Must(FromGrpc(stream.call->Finish()));
}

// Small calls cost less each when many share a connection, and less on a stream. So their peak is
// the best of several depths, on the transport that is judged, from senders with no limit of ours.
double MeasurePeak(const Server& server, const Traffic& traffic, Seconds length, bool streams) {
  double peak = MeasureCapacity(server, traffic, length / 2);
  for (const int depth : {16, 64, 256}) {
    std::atomic<int64_t> answered = 0;
    const Report count = [&](const absl::Status& status) {
      if (IsOverload(status)) return;
      Must(status);
      ++answered;
    };
    const Clock::time_point start = Clock::now();
    const Clock::time_point end = start + std::chrono::duration_cast<Clock::duration>(length / 2);
    InParallel(traffic.senders, [&](int) {
      (streams ? SaturateStream : SaturateUnary)(Link(server.address()), traffic, depth, end,
                                                 count);
    });
    peak = std::max(peak, static_cast<double>(answered) / SecondsSince(start));
  }
  return peak;
}

// On the cpu backend this rises when other threads take the device's core.
double DeviceSecondsPerCall(const Server& server, const std::function<void()>& load) {
  const double seconds = server.Metric("mla_kernel_duration_seconds_sum");
  const double calls = server.Metric("mla_batch_calls_sum");
  load();
  return (server.Metric("mla_kernel_duration_seconds_sum") - seconds) /
         (server.Metric("mla_batch_calls_sum") - calls);
}

// When each call is due, and what became of it. Any thread may call.
class Schedule {
 public:
  Schedule(double rate, Clock::time_point start, Seconds length, Seconds deadline)
      : rate_(rate),
        calls_(std::llround(rate * length.count())),
        deadline_(deadline),
        start_(start) {}

  int64_t calls() const { return calls_; }
  Seconds deadline() const { return deadline_; }
  Clock::time_point Due(int64_t call) const {
    return start_ +
           std::chrono::duration_cast<Clock::duration>(Seconds(static_cast<double>(call) / rate_));
  }

  // Sleeps until the call is due, and returns the time left for it. With none left, it is late.
  std::optional<std::chrono::milliseconds> Await(int64_t call) {
    std::this_thread::sleep_until(Due(call));
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(Due(call) + deadline_ - Clock::now());
    if (left.count() > 0) return left;
    Record(call, absl::DeadlineExceededError("its sender was held up"));
    return std::nullopt;
  }

  void Record(int64_t call, const absl::Status& status) {
    const double seconds = SecondsSince(Due(call));
    const std::lock_guard lock(mutex_);
    if (absl::StartsWith(status.message(), "the queue is full")) return refused.push_back(seconds);
    if (!absl::IsDeadlineExceeded(status)) Must(status);
    if (!status.ok() || seconds > deadline_.count()) {
      ++late;
      return;
    }
    useful.push_back(seconds);
    last_useful_ = Clock::now();
  }

  // Over the schedule's length, or longer if the last answer came after it.
  double UsefulRate() const {
    const Seconds length = std::max(last_useful_, Due(calls_)) - start_;
    return static_cast<double>(useful.size()) / length.count();
  }

  // For when all calls have been recorded.
  std::vector<double> useful;
  std::vector<double> refused;
  int64_t late = 0;

 private:
  const double rate_;
  const int64_t calls_;
  const Seconds deadline_;
  const Clock::time_point start_;
  std::mutex mutex_;
  Clock::time_point last_useful_;
};

// Each of these four sends call `first`, and every `traffic.senders`th after it.
void OfferUnary(const Server& server, const Traffic& traffic, Schedule& schedule, int first) {
  struct Call {
    int64_t number;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::ByteBuffer reply;
    grpc::Status status;
  };
  const grpc::ByteBuffer bytes = ToBuffer(traffic.request.SerializeAsString());
  const Link link(server.address());
  Waiter answers;
  const std::jthread receiver([&] {
    for (int64_t left = schedule.calls() - first; left > 0; left -= traffic.senders) {
      void* tag = nullptr;
      bool ok = false;
      answers.queue()->Next(&tag, &ok);
      const std::unique_ptr<Call> call(static_cast<Call*>(tag));
      schedule.Record(call->number, FromGrpc(call->status));
    }
  });
  for (int64_t number = first; number < schedule.calls(); number += traffic.senders) {
    std::this_thread::sleep_until(schedule.Due(number));
    auto* call = new Call{number};
    SetTimeout(call->context, schedule.Due(number) + schedule.deadline() - Clock::now());
    call->reader = grpc::GenericStub(link.channel())
                       .PrepareUnaryCall(&call->context, PathOf("Decode"), bytes, answers.queue());
    call->reader->StartCall();
    call->reader->Finish(&call->reply, &call->status, call);
  }
}

void OfferOnStream(const Server& server, const Traffic& traffic, Schedule& schedule, int first) {
  const Link link(server.address());
  RawStream stream(link);
  std::jthread receiver([&] {
    for (v1::DecodeStreamResponse reply; stream.call->Read(&reply);) {
      schedule.Record(static_cast<int64_t>(reply.tag()), StatusOf(reply));
    }
  });
  v1::DecodeStreamRequest message;
  *message.mutable_request() = traffic.request;
  for (int64_t number = first; number < schedule.calls(); number += traffic.senders) {
    std::this_thread::sleep_until(schedule.Due(number));
    message.set_tag(number);
    Require(stream.call->Write(message), "the stream broke");
  }
  stream.call->WritesDone();
  receiver.join();
  Must(FromGrpc(stream.call->Finish()));
}

// The client's calls block, so each needs a thread. There are so many that without the client's
// limit the calls would queue past their deadlines.
void OfferUnaryThroughClient(const Server& server, const Traffic& traffic, Schedule& schedule,
                             int first) {
  constexpr int kThreads = 384;
  const Client client = server.Connect();
  std::atomic<int64_t> next = first;
  InParallel(kThreads, [&](int) {
    for (int64_t number = 0; (number = next.fetch_add(traffic.senders)) < schedule.calls();) {
      const auto left = schedule.Await(number);
      if (left) schedule.Record(number, client.Decode(traffic.request, {.timeout = left}).status());
    }
  });
}

void OfferOnStreamThroughClient(const Server& server, const Traffic& traffic, Schedule& schedule,
                                int first) {
  DecodeStream stream = server.Connect().OpenStream();
  std::atomic<int64_t> sent = 0;
  std::counting_semaphore<> news(0);  // Released for each request that is sent, and at the end.
  const std::jthread receiver([&] {
    for (int64_t received = 0; news.acquire(), received < sent; ++received) {
      const DecodeStream::Reply reply = Must(stream.Receive());
      schedule.Record(static_cast<int64_t>(reply.tag), reply.response.status());
    }
  });
  for (int64_t number = first; number < schedule.calls(); number += traffic.senders) {
    const auto left = schedule.Await(number);
    if (!left) continue;
    const absl::Status outcome = stream.Send(number, traffic.request, {.reply_within = left});
    if (!outcome.ok()) {
      schedule.Record(number, outcome);
      continue;
    }
    ++sent;
    news.release();
  }
  news.release();
}

// A stream's requests have no deadlines of their own, and a refusal waits for the replies before
// it.
void Overload(const OverloadOptions& options, bool streams) {
  const Seconds deadline(options.deadline_ms / 1e3);
  const Seconds length(options.seconds);
  std::vector<std::string> flags = LongContext::Flags();
  if (options.small_calls) flags.emplace_back("--rpc-threads=2");
  if (streams) flags.push_back(absl::StrFormat("--max-queue-wait=%.0fms", options.deadline_ms / 2));
  Print("%s", streams ? "streams, with " + flags.back() : "unary calls, with deadlines");
  Server server(flags);
  const Traffic traffic = (options.small_calls ? SmallCalls : LongCalls)(server.Connect());
  const auto offer = options.small_calls
                         ? (streams ? OfferOnStreamThroughClient : OfferUnaryThroughClient)
                         : (streams ? OfferOnStream : OfferUnary);
  // For the senders to connect and to start their threads.
  const std::chrono::milliseconds preparation(options.small_calls ? 1'500 : 20);
  const double least_share = options.least_share > 0 ? options.least_share
                             : options.small_calls   ? 0.8
                                                     : 0.9;
  std::vector<double> shares;
  std::vector<double> refusals;
  std::vector<double> late_shares;
  Print("  capacity/s  offered/s  useful/s  share  by device time  refused  late  %s",
        "useful ms p50/p99  refusal ms p50/p99");
  for (int round = 0; round < options.rounds; ++round) {
    double capacity = 0;
    const double peak_cost = DeviceSecondsPerCall(server, [&] {
      capacity = options.small_calls ? MeasurePeak(server, traffic, length, streams)
                                     : MeasureCapacity(server, traffic, length);
    });
    Schedule schedule(options.load * capacity, Clock::now() + preparation, length, deadline);
    const double cost = DeviceSecondsPerCall(server, [&] {
      InParallel(traffic.senders, [&](int first) { offer(server, traffic, schedule, first); });
    });
    Require(std::ssize(schedule.useful) + std::ssize(schedule.refused) + schedule.late ==
                schedule.calls(),
            "not every call was answered once");
    const double share = schedule.UsefulRate() / capacity;
    const double device_share = share * cost / peak_cost;
    shares.push_back(options.by_device_time ? device_share : share);
    late_shares.push_back(static_cast<double>(schedule.late) /
                          static_cast<double>(schedule.calls()));
    refusals.insert(refusals.end(), schedule.refused.begin(), schedule.refused.end());
    const auto times = [](const std::vector<double>& seconds) {
      if (seconds.empty()) return std::string("none");
      return absl::StrFormat("%.1f/%.1f", Quantile(seconds, 0.5) * 1e3,
                             Quantile(seconds, 0.99) * 1e3);
    };
    Print("  %10.0f  %9.0f  %8.0f  %5.2f  %14.2f  %7d  %4d  %17s  %18s", capacity,
          options.load * capacity, schedule.UsefulRate(), share, device_share,
          schedule.refused.size(), schedule.late, times(schedule.useful), times(schedule.refused));
    server.AwaitMetric("mla_queue_bytes", 0);
  }
  Promise(Quantile(shares, 0.5) >= least_share, "too little of the capacity was kept");
  Promise(Quantile(late_shares, 0.5) <= 1 - least_share, "calls were late, not refused");
  Promise(!refusals.empty() && Quantile(refusals, 0.5) <= deadline.count() / (streams ? 1 : 5),
          "refusals were not prompt");
  server.Stop();
}

}  // namespace

void RunOverload(const OverloadOptions& options) {
  Overload(options, /*streams=*/false);
  Overload(options, /*streams=*/true);
}

}  // namespace mla::stress
