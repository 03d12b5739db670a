// The end of a lap: a team merges its members' sums through LDS, adds the earlier laps' result, and
// stores it. The sums are cut into *parts*, which are dealt to the members.
#pragma once

#include "kernels/hip/gfx950/results.h"
#include "kernels/hip/gfx950/role.h"
#include "kernels/hip/gfx950/softmax.h"
#include "kernels/hip/gfx950/values.h"

namespace mla::gfx950 {

template <Shape kShape>
class Finisher {
 public:
  using Normalisers = Array<Normaliser, kShape.panels()>;

  // If `carried`, the worker's carry holds the result of the earlier laps.
  MLA_DEVICE Finisher(const AttendArgs& args, const Split& split, Role<kShape> role, bool carried)
      : args_(args), split_(split), role_(role), carried_(carried) {}

  // Afterwards the next split may use all of the LDS.
  MLA_DEVICE void Run(const Sums<kShape>& sums, const Normalisers& normalisers) const {
    if constexpr (kMembers > 1) {
      Barrier();  // Frees the ring.
      MLA_UNROLL
      for (int p = 0; p < kShape.panels() && role_.computes(); ++p)
        HandOver(sums, p, normalisers[p]);
      Barrier();  // Publishes what was handed over.
    }
    MLA_UNROLL
    for (int p = 0; p < kShape.panels() && role_.computes(); ++p) Collect(sums, p, normalisers[p]);
    Barrier();
  }

 private:
  static constexpr int kMembers = kShape.members();
  static constexpr int kParts = 4;  // Of a panel.
  static constexpr int kPartQuads = Sums<kShape>::kOperands / kParts;
  using Part = Array<Quad, kPartQuads>;

  // The factors for the sums of the wave and its mates, and for the carry.
  struct Shares {
    Floats<kMembers> members;
    float carry;
    Mass mass;
  };

  // A narrow kernel deals out the columns, and a wide one the panels.
  MLA_DEVICE bool Owns(int panel, int part) const {
    return (kShape.narrow() ? part : panel) % kMembers == role_.member();
  }

  MLA_DEVICE void HandOver(const Sums<kShape>& sums, int panel, Normaliser normaliser) const {
    LdsStore(role_.Note(role_.wave, panel), normaliser);
    MLA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (Owns(panel, part)) continue;
      MLA_UNROLL
      for (int i = part * kPartQuads; i < (part + 1) * kPartQuads; ++i) {
        LdsStore(Handed(role_.wave, i), sums.At(panel, i));
      }
    }
  }

  // Lanes that repeat a query of their own panel get the same bits, so all lanes store.
  MLA_DEVICE void Collect(const Sums<kShape>& sums, int panel, Normaliser normaliser) const {
    if (role_.FirstIndex(panel) >= split_.query_count || (!kShape.narrow() && !Owns(panel, 0)))
      return;
    const int index = role_.Index(split_, panel);
    const Shares shares = SharesOf(panel, index, normaliser);
    StoreMass(index, shares.mass);
    MLA_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (!Owns(panel, part)) continue;
      const int first = part * kPartQuads;
      Part result;
      MLA_UNROLL
      for (int i = 0; i < kPartQuads; ++i)
        result[i] = sums.At(panel, first + i) * shares.members[0];
      MLA_UNROLL
      for (int k = 1; k < kMembers; ++k) {
        Add(result, shares.members[k], [&](int i) MLA_INLINE_LAMBDA {
          return LdsLoad<Quad>(Handed(role_.Mate(k), first + i));
        });
      }
      const int column = 16 * first + 4 * place_.g;
      if (Seldom(carried_)) {
        const float* carry = PartialOutput(args_, rows_, Carry(Opaque(index))) + column;
        Add(result, shares.carry,
            [&](int i) MLA_INLINE_LAMBDA { return Load<Quad>(carry + 16 * i); });
      }
      // Rows that a query does not see may hold NaN.
      if (Seldom(Any(shares.mass.total == 0))) {
        MLA_UNROLL
        for (int i = 0; i < 4 * kPartQuads; ++i)
          result[i / 4][i % 4] = shares.mass.total == 0 ? 0 : result[i / 4][i % 4];
      }
      StorePart(index, column, result);
    }
  }

  MLA_DEVICE int Carry(int index) const {
    return FirstCarry(args_.plan, Opaque(WorkgroupIndex())) + index;
  }

  MLA_DEVICE LdsAddress Handed(int wave, int quad) const {
    return LdsAddress(wave * kShape.handed_bytes() + place_.lane * kChunkBytes) +
           quad * kLanes * kChunkBytes;
  }

  MLA_DEVICE Shares SharesOf(int panel, int index, Normaliser own) const {
    Array<Normaliser, kMembers> notes;
    const Mass earlier =
        carried_ ? Load<Mass>(PartialMass(args_, rows_, Carry(index), MassCopy())) : Mass{};
    float largest = earlier.largest;
    MLA_UNROLL
    for (int k = 0; k < kMembers; ++k) {
      notes[k] = k == 0 ? own : LdsLoad<Normaliser>(role_.Note(role_.Mate(k), panel));
      largest = Max(largest, notes[k].mass.largest);
    }
    Shares shares = {.carry = earlier.TotalAt(largest)};
    shares.mass = {largest, shares.carry};
    MLA_UNROLL
    for (int k = 0; k < kMembers; ++k) {
      shares.members[k] = notes[k].mass.TotalAt(largest);
      shares.mass.total += shares.members[k];
    }
    const float inverse = Reciprocal(shares.mass.total);
    shares.carry *= inverse;
    MLA_UNROLL
    for (int k = 0; k < kMembers; ++k)
      shares.members[k] = shares.members[k] * inverse * notes[k].factor;
    return shares;
  }

  static MLA_DEVICE void Add(Part& result, float factor, auto read) {
    Part quads;
    MLA_UNROLL
    for (int i = 0; i < kPartQuads; ++i) quads[i] = read(i);
    KeepOrder();
    MLA_UNROLL
    for (int i = 0; i < kPartQuads; ++i) result[i] = FmaQuad(quads[i], factor, result[i]);
  }

  // Members that share a query each keep a copy of its mass, so that the next lap of each reads
  // only its own stores.
  MLA_DEVICE int MassCopy() const { return kShape.narrow() ? role_.member() : 0; }

  MLA_DEVICE void StoreMass(int index, Mass mass) const {
    if (split_.partial != kUnsplit) {
      Store(PartialMass(args_, rows_, split_.partial + index, MassCopy()), mass);
    } else if (MassCopy() == 0) {
      StoreLse(args_, split_.query_begin + index, mass);
    }
  }

  // Each branch works out its own address, so that no register has to last across them.
  MLA_DEVICE void StorePart(int index, int column, const Part& result) const {
    const bool whole = split_.partial == kUnsplit;
    if (whole && args_.output_type == OutputType::kBf16) {
      uint16_t* to =
          FinalOutput<uint16_t>(args_, rows_, split_.query_begin + Opaque(index)) + column;
      MLA_UNROLL
      for (int i = 0; i < kPartQuads; ++i) Store(to + 16 * i, FloatsToBf16(ToFloats(result[i])));
    } else {
      float* first = whole ? FinalOutput<float>(args_, rows_, split_.query_begin)
                           : PartialOutput(args_, rows_, split_.partial);
      float* to =
          first + (Opaque(index) * (whole ? rows_.value_width : PartialFloats(rows_)) + column);
      MLA_UNROLL
      for (int i = 0; i < kPartQuads; ++i) Store(to + 16 * i, result[i]);
    }
  }

  const AttendArgs& args_;
  const Split& split_;
  const RowShape rows_ = ShapeOfRows<kShape.rows>();
  Role<kShape> role_;
  bool carried_;
  Place place_;
};

}  // namespace mla::gfx950
