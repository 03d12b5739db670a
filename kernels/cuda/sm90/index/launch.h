// The sm90 indexer, as the host sees it. Each launch returns without waiting.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/index_args.h"

namespace mla::sm90::indexer {

// Leaves a rank in the scratch for each row of each token that needs them. Hidden rows are absent,
// and so are those that fill a token's last 16 bytes.
cudaError_t LaunchScores(cudaStream_t stream, const ChooseRowsArgs& args, int multiprocessors);

// Turns those ranks into the lists.
cudaError_t LaunchLists(cudaStream_t stream, const ChooseRowsArgs& args, int multiprocessors);

inline cudaError_t LaunchChooseRows(cudaStream_t stream, const ChooseRowsArgs& args,
                                    int multiprocessors) {
  if (args.tokens == 0) return cudaSuccess;
  const cudaError_t error =
      args.max_visible > args.top_k ? LaunchScores(stream, args, multiprocessors) : cudaSuccess;
  return error == cudaSuccess ? LaunchLists(stream, args, multiprocessors) : error;
}

}  // namespace mla::sm90::indexer
