#include "server/engine/call_order.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"

namespace mla {
namespace {

std::span<const uint64_t> LinesOf(Request& request) {
  auto& lines = request.place.lines;
  if (lines.empty()) {
    ForEachSequence(request.operation,
                    [&](SequenceId id) { lines.push_back(absl::Hash<SequenceId>()(id)); });
  }
  return lines;
}

}  // namespace

CallOrder::LineLength CallOrder::Ahead(Request& request) {
  PlaceLone();
  LineLength longest;
  if (lines_.empty()) return longest;
  for (const uint64_t key : LinesOf(request)) {
    if (const auto line = lines_.find(key); line != lines_.end()) {
      longest.calls = std::max(longest.calls, line->second.length.calls);
      longest.work = std::max(longest.work, line->second.length.work);
    }
  }
  return longest;
}

bool CallOrder::Enter(Request& request) {
  PlaceLone();
  if (!lines_.empty()) return JoinLines(request);
  lone_ = &request;
  return true;
}

void CallOrder::PlaceLone() {
  if (lone_ != nullptr) JoinLines(*std::exchange(lone_, nullptr));
}

bool CallOrder::JoinLines(Request& request) {
  Place& place = request.place;
  place.work = request.work;
  auto next = LinesOf(request).begin();
  size_t joined = 0;
  ForEachSequence(request.operation, [&](SequenceId id) {
    const uint64_t key = *next++;
    Line& line = lines_[key];
    if (line.last == &request) return;  // It names this sequence twice.
    if (line.last != nullptr) {
      line.last->place.followers.push_back(&request);
      ++place.lines_not_led;
    }
    line = {{line.length.calls + 1, line.length.work + place.work}, &request, id};
    place.lines[joined++] = key;
  });
  place.lines.resize(joined);
  if (place.lines_not_led > 0) behind_.insert(&request);
  return place.lines_not_led == 0;
}

void CallOrder::Leave(Request& request, absl::FunctionRef<void(Request&)> on_ready) {
  if (lone_ == &request) lone_ = nullptr;
  if (lines_.empty()) return;  // It was alone, or the lines have been dissolved.
  Place& place = request.place;
  for (const uint64_t key : place.lines) {
    const auto line = lines_.find(key);
    line->second.length.work -= place.work;
    if (--line->second.length.calls == 0) lines_.erase(line);
  }
  for (Request* follower : place.followers) {
    if (--follower->place.lines_not_led > 0) continue;
    behind_.erase(follower);
    on_ready(*follower);
  }
  place.lines.clear();
  place.followers.clear();
}

std::vector<Request*> CallOrder::Dissolve() {
  std::vector<Request*> behind(behind_.begin(), behind_.end());
  *this = {};
  return behind;
}

void CallOrder::ForEachNamedSequence(absl::FunctionRef<void(SequenceId)> visit) const {
  if (lone_ != nullptr) ForEachSequence(lone_->operation, visit);
  for (const auto& [key, line] : lines_) visit(line.id);
}

}  // namespace mla
