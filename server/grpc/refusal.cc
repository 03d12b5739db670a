#include "server/grpc/refusal.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstdint>

#include "absl/strings/escaping.h"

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

// HPACK's string with no Huffman code. A length from 127 up goes on in groups of seven bits.
std::string Literal(const std::string& text) {
  if (text.size() < 127) return static_cast<char>(text.size()) + text;
  std::string length = "\x7f";
  size_t rest = text.size() - 127;
  for (; rest >= 128; rest /= 128) length += static_cast<char>(rest % 128 + 128);
  return length + static_cast<char>(rest) + text;
}

// In HPACK's plainest form, which uses no table.
std::string Header(const std::string& name, const std::string& value) {
  return '\0' + Literal(name) + Literal(value);
}

std::string Trailers(const grpc::Status& error) {
  return Header(":status", "200") + Header("content-type", "application/grpc") +
         Header("grpc-status", std::to_string(error.error_code())) +
         Header("grpc-message", error.error_message()) +
         Header("grpc-status-details-bin", absl::Base64Escape(error.error_details()));
}

std::string GoAway(uint32_t last_stream, const std::string& reason) {
  return Frame(kGoAwayFrame, 0, 0, Word(last_stream) + Word(kEnhanceYourCalm) + reason);
}

}  // namespace

Refusal::Refusal(File socket, const grpc::Status& error)
    : socket_(std::move(socket)), error_(error) {
  Send(Frame(kSettingsFrame, 0, 0, ""));
}

Refusal::~Refusal() {
  if (!answered_) Send(GoAway(0, error_.error_message()));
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
    answered_ = true;
    return Send(Frame(kHeadersFrame, kEndStreamAndHeaders, stream, Trailers(error_)) +
                GoAway(stream, error_.error_message()));
  }
}

void Refusal::Send(const std::string& frames) const {
  send(descriptor(), frames.data(), frames.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace mla
