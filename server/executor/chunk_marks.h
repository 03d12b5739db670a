// The events that mark a chunk's way through the device, and the times that follow from them.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "kernels/device.h"
#include "server/executor/step.h"

namespace mla {

struct ChunkMarks {
  enum Mark { kStarted, kCopiedIn, kPrepared, kComputed, kCopiedOut, kMarks };

  absl::Status Create(Device& device);
  Event& operator[](Mark mark) const { return *events[mark]; }

  // Once kComputed is done, reads the marks up to it. That takes the host microseconds, which it
  // has while the copies out run. `previous` is the last chunk's, and has been read.
  absl::Status ReadToComputed(const ChunkMarks& previous);

  std::array<std::unique_ptr<Event>, kMarks> events;
  // On the device's clock, since the start of the last chunk that found it idle.
  std::array<double, kMarks> seconds = {};
  bool follows_another = false;  // Its copies in then have a stream of their own, if there is one.
  bool copies_out_apart = false;
  // Whether kPrepared is used. It follows the row kernels, if attention waits for more than those.
  bool is_prepared = false;
};

// Shares the device's time out among chunks. A stage starts when both its chunk and the last
// chunk's same stage are ready, so no time counts twice.
class StageClock {
 public:
  // For each chunk in turn, once it has finished and has been read to kComputed.
  absl::Status AddTimes(const ChunkMarks& marks, StepTimes& times);

 private:
  double kernels_free_ = 0;
  double copies_out_free_ = 0;
};

}  // namespace mla
