#include "server/net/refusal.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstdint>

namespace mla {
namespace {

constexpr size_t kPrefaceBytes = 24;
constexpr size_t kFrameHeaderBytes = 9;
constexpr size_t kMaxOpeningBytes = 1024;  // The first call's HEADERS begin well within this.

constexpr char kHeadersFrame = 1;
constexpr char kSettingsFrame = 4;
constexpr char kGoAwayFrame = 7;
constexpr char kEndStreamAndHeaders = 5;
constexpr uint32_t kEnhanceYourCalm = 11;

std::string Word(uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16),
          static_cast<char>(value >> 8), static_cast<char>(value)};
}

uint32_t WordAt(const std::string& bytes, size_t offset) {
  uint32_t value = 0;
  for (size_t i = 0; i < 4; ++i) value = value << 8 | static_cast<uint8_t>(bytes[offset + i]);
  return value;
}

std::string Frame(char type, char flags, uint32_t stream, const std::string& payload) {
  return Word(payload.size()).substr(1) + type + flags + Word(stream) + payload;
}

// HPACK's plainest form, for a name and a value of under 127 bytes.
std::string Header(const std::string& name, const std::string& value) {
  return std::string{0, static_cast<char>(name.size())} + name + static_cast<char>(value.size()) +
         value;
}

std::string GoAway(uint32_t last_stream, const std::string& reason) {
  return Frame(kGoAwayFrame, 0, 0, Word(last_stream) + Word(kEnhanceYourCalm) + reason);
}

}  // namespace

Refusal::Refusal(File socket, std::string reason)
    : socket_(std::move(socket)), reason_(std::move(reason)) {
  Send(Frame(kSettingsFrame, 0, 0, ""));
}

Refusal::~Refusal() {
  if (!answered_) Send(GoAway(0, reason_));
}

void Refusal::Read() {
  if (answered_) return;
  const size_t before = received_.size();
  received_.resize(kMaxOpeningBytes);
  const ssize_t got =
      recv(descriptor(), &received_[before], kMaxOpeningBytes - before, MSG_DONTWAIT);
  received_.resize(before + std::max<ssize_t>(got, 0));
  for (size_t frame = kPrefaceBytes; frame + kFrameHeaderBytes <= received_.size();
       frame += kFrameHeaderBytes + (WordAt(received_, frame) >> 8)) {
    if (received_[frame + 3] != kHeadersFrame) continue;
    const uint32_t stream = WordAt(received_, frame + 5);
    const std::string unavailable = Header(":status", "200") +
                                    Header("content-type", "application/grpc") +
                                    Header("grpc-status", "14") + Header("grpc-message", reason_);
    answered_ = true;
    return Send(Frame(kHeadersFrame, kEndStreamAndHeaders, stream, unavailable) +
                GoAway(stream, reason_));
  }
}

void Refusal::Send(const std::string& frames) const {
  send(descriptor(), frames.data(), frames.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace mla
