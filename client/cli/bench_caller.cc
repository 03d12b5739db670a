#include "client/cli/bench_caller.h"

#include "client/lib/pause.h"
#include "kernels/base/status_macros.h"

namespace mla::cli {
namespace {

float Microseconds(Caller::Clock::duration duration) {
  return std::chrono::duration<float, std::micro>(duration).count();
}

}  // namespace

Caller::Caller(const Client& client, const BenchOptions& options, int layers)
    : client_(client), options_(options), layers_(layers) {
  while (std::ssize(flights_) < options.in_flight) flights_.emplace_back(client, options, layers);
}

absl::Status Caller::Prepare(const v1::GetInfoResponse& server, RandomVectors& vectors,
                             Phase& phase) {
  for (Flight& flight : flights_) {
    MLA_RETURN_IF_ERROR(flight.batch.Prepare(server, vectors, phase));
  }
  if (options_.transport != Transport::kUnary && options_.connections == 0) {
    stream_ = client_.OpenStream();
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::DecodeResponse> Caller::Decode(const BenchBatch::Request& request,
                                                  const std::stop_token& stop) {
  if (BenchDecoder* decoder = flights_[0].batch.decoder()) return decoder->Decode(*request, stop);
  return stream_ ? stream_->Decode(request, {.stop = stop})
                 : client_.Decode(request, {.stop = stop});
}

absl::StatusOr<double> Caller::CheckAnswer(const std::stop_token& stop) {
  return flights_[0].batch.CheckAnswer(
      [&](const BenchBatch::Request& request) { return Decode(request, stop); }, stop);
}

absl::Status Caller::MakeRounds(int rounds, std::chrono::milliseconds pause, Phase& phase) {
  samples_ = {};
  begin_ = end_ = Clock::now();
  const int64_t calls = int64_t{rounds} * layers_;
  for (size_t index = 0; index < flights_.size() && calls > 0; ++index) {
    flights_[index].answered = 0;
    MLA_RETURN_IF_ERROR(TakeOff(index, pause, phase.stop));
  }
  for (int64_t left = calls * options_.in_flight; left > 0; --left) {
    MLA_ASSIGN_OR_RETURN(const size_t index, Land(phase.stop));
    Flight& flight = flights_[index];
    if (++flight.answered % layers_ == 0) {
      phase.done.fetch_add(layers_, std::memory_order_relaxed);
      if (options_.tokens > 0) {
        samples_.token_us.push_back(Microseconds(end_ - flight.round_begin));
        flight.batch.NextToken();
      }
    }
    if (flight.answered < calls) MLA_RETURN_IF_ERROR(TakeOff(index, pause, phase.stop));
  }
  return absl::OkStatus();
}

absl::Status Caller::TakeOff(size_t index, std::chrono::milliseconds pause,
                             const std::stop_token& stop) {
  Flight& flight = flights_[index];
  const auto layer = static_cast<int>(flight.answered % layers_);
  if (layer == 0) {
    if (pause.count() > 0) Pause(pause, stop);
    if (BenchDecoder* decoder = flight.batch.decoder()) {
      MLA_RETURN_IF_ERROR(decoder->RollBack(*flight.batch.request(), stop));
    }
    flight.round_begin = Clock::now();
  }
  flight.batch.NextCall(layer);
  flight.call_begin = Clock::now();
  if (flights_.size() == 1) return absl::OkStatus();
  return stream_->Send(index, flight.batch.request(), {.stop = stop});
}

absl::StatusOr<size_t> Caller::Land(const std::stop_token& stop) {
  DecodeStream::Reply reply;
  if (flights_.size() == 1) {
    reply.response = Decode(flights_[0].batch.request(), stop);
  } else {
    MLA_ASSIGN_OR_RETURN(reply, stream_->Receive({.stop = stop}));
  }
  end_ = Clock::now();
  MLA_RETURN_IF_ERROR(reply.response.status());
  samples_.call_us.push_back(Microseconds(end_ - flights_.at(reply.tag).call_begin));
  const v1::CallTimes& times = reply.response->times();
  samples_.server_us.push_back(static_cast<float>(times.server_seconds() * 1e6));
  samples_.queue_us.push_back(static_cast<float>(times.queue_seconds() * 1e6));
  samples_.copy_in_us.push_back(static_cast<float>(times.copy_in_seconds() * 1e6));
  samples_.kernel_us.push_back(static_cast<float>(times.kernel_seconds() * 1e6));
  samples_.copy_out_us.push_back(static_cast<float>(times.copy_out_seconds() * 1e6));
  return reply.tag;
}

}  // namespace mla::cli
