#include "server/engine/call_order.h"

#include <algorithm>
#include <utility>

namespace mla {

CallOrder::LineLength CallOrder::Ahead(const Operation& operation) {
  PlaceLone();
  LineLength longest;
  if (lines_.empty()) return longest;
  ForEachSequence(operation, [&](SequenceId id) {
    if (const auto line = lines_.find(id); line != lines_.end()) {
      longest.calls = std::max(longest.calls, line->second.length.calls);
      longest.work = std::max(longest.work, line->second.length.work);
    }
  });
  return longest;
}

bool CallOrder::Enter(Request& request) {
  PlaceLone();
  if (!places_.empty()) return JoinLines(request);
  lone_ = &request;
  return true;
}

void CallOrder::PlaceLone() {
  if (lone_ != nullptr) JoinLines(*std::exchange(lone_, nullptr));
}

bool CallOrder::JoinLines(Request& request) {
  Place& place = places_[&request];
  place.work = request.work;
  ForEachSequence(request.operation, [&](SequenceId id) {
    Lines::value_type& entry = *lines_.try_emplace(id).first;
    Line& line = entry.second;
    if (line.last == &request) return;  // It names this sequence twice.
    if (line.last != nullptr) {
      places_.at(line.last).followers.push_back(&request);
      ++place.lines_not_led;
    }
    line = {{line.length.calls + 1, line.length.work + place.work}, &request};
    place.lines.push_back(&entry);
  });
  return place.lines_not_led == 0;
}

void CallOrder::Leave(Request& request, absl::FunctionRef<void(Request&)> on_ready) {
  if (lone_ == &request) lone_ = nullptr;
  const auto left = places_.extract(&request);
  if (left.empty()) return;
  for (Lines::value_type* entry : left.mapped().lines) {
    LineLength& length = entry->second.length;
    length.work -= left.mapped().work;
    if (--length.calls == 0) lines_.erase(lines_.find(entry->first));
  }
  for (Request* follower : left.mapped().followers) {
    if (--places_.at(follower).lines_not_led == 0) on_ready(*follower);
  }
}

std::vector<Request*> CallOrder::Dissolve() {
  std::vector<Request*> behind;
  for (const auto& [request, place] : places_) {
    if (place.lines_not_led > 0) behind.push_back(request);
  }
  *this = {};
  return behind;
}

void CallOrder::ForEachNamedSequence(absl::FunctionRef<void(SequenceId)> visit) const {
  if (lone_ != nullptr) ForEachSequence(lone_->operation, visit);
  for (const auto& [id, line] : lines_) visit(id);
}

}  // namespace mla
