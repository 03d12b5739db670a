// Turns Ctrl-C into a request to stop, so that a command can release its sequences first.
#pragma once

#include <stop_token>

namespace mla::cli {

// From now on the first SIGINT, SIGTERM or SIGHUP stops the token, and a second SIGINT ends the
// process at once. Call it before any other thread starts.
std::stop_token StopOnInterrupt();

// If one of those signals arrived, dies of it, which is how a calling shell learns of it.
void DieIfInterrupted();

}  // namespace mla::cli
