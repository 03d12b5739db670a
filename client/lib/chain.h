// The draft tree that needs no support.
#pragma once

namespace mla {

// Whether each token's parent is the one before it. The tokens are then causal, as without a tree.
template <typename Parents>
bool IsChain(const Parents& parents) {
  int expected = -1;
  for (const int parent : parents) {
    if (parent != expected++) return false;
  }
  return true;
}

}  // namespace mla
