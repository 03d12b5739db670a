// A wave's part in its workgroup.
#pragma once

#include "kernels/args.h"
#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950 {

template <Shape kShape>
struct Role {
  static constexpr int kMembers = kShape.members();

  MLA_DEVICE int member() const { return wave % kMembers; }
  // Of the `k`th member after this one, going round its team.
  MLA_DEVICE int Mate(int k) const { return wave - member() + (member() + k) % kMembers; }
  // Otherwise it only loads.
  MLA_DEVICE bool computes() const { return wave < kShape.teams() * kMembers; }

  // Of a panel's first query in the split's group, which may have fewer.
  MLA_DEVICE int FirstIndex(int panel) const {
    return wave / kMembers * kShape.wave_queries() + panel * kPanelQueries;
  }
  // Of the lane's. Lanes beyond the group's queries repeat the last one.
  MLA_DEVICE int Index(const Split& split, int panel) const {
    return portable::Min(FirstIndex(panel) + Place().r, split.query_count - 1);
  }

  // 16 bytes for that query, which belong to wave `owner`.
  static MLA_DEVICE LdsAddress Note(int owner, int panel) {
    const int query = owner * kShape.wave_queries() + panel * kPanelQueries + Place().r;
    return kShape.notes_offset() + query * kChunkBytes;
  }

  uint32_t wave;
};

}  // namespace mla::gfx950
