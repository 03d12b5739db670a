#include "tests/gfx950/interpreter/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <type_traits>
#include <utility>

#include "kernels/hip/gfx950/lanes.h"

namespace mla::gfx950::compiled {
namespace {

// As in the opcodes' names.
using U16 = uint16_t;
using I16 = int16_t;
using U32 = uint32_t;
using I32 = int32_t;
using U64 = uint64_t;
using I64 = int64_t;

// Parameters that are not a source's plain value.
struct LaneBit {
  U32 value;
};
struct Old {
  U32 value;
};
struct Control {
  int value;
};

template <typename T>
T Argument(const Inputs& inputs, size_t index) {
  if constexpr (std::is_same_v<T, Old>) {
    return {inputs.old};
  } else if constexpr (std::is_same_v<T, Control>) {
    return {inputs.control};
  } else if constexpr (std::is_same_v<T, LaneBit>) {
    return {static_cast<U32>(inputs.sources[index] >> inputs.lane & 1)};
  } else if constexpr (std::is_same_v<T, float>) {
    return FloatOf(inputs.sources[index]);
  } else {
    return static_cast<T>(inputs.sources[index]);
  }
}

class Table {
 public:
  // `name` has no "s_" or "v_" if it serves both units. The function's types say how the operands
  // are read, and its result is zero-extended.
  template <typename Result, typename... Parameters>
  void Add(const std::string& name, Result (*function)(Parameters...), Scc scc = Scc::kUnchanged) {
    const auto compute = [function](const Inputs& inputs) {
      const Result result = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        return function(Argument<Parameters>(inputs, kIndex)...);
      }(std::index_sequence_for<Parameters...>());
      U64 bits = 0;
      std::memcpy(&bits, &result, sizeof(result));
      return bits;
    };
    entries[name] = {compute, scc};
  }

  std::map<std::string, Arithmetic> entries;
};

// An entry: its name, result type, parameters, value, and what it does to the condition code.
#define MLA_OP(name, Result, parameters, value, ...) \
  table.Add(name, +[] parameters -> Result { return value; } __VA_OPT__(, Scc::__VA_ARGS__))

U32 Bits(U32 value, U32 shift, U32 count) { return value >> (shift & 31) & ((1u << count) - 1); }
I32 SignedBits(U32 value, U32 shift, U32 count) {
  return count == 0 ? 0
                    : static_cast<I32>(Bits(value, shift, count) << (32 - count)) >> (32 - count);
}
U32 U24(U32 value) { return Bits(value, 0, 24); }
I64 I24(U32 value) { return SignedBits(value, 0, 24); }

U32 ByTruthTable(U32 a, U32 b, U32 c, int truth) {
  U32 result = 0;
  for (int i = 0; i < 8; ++i) {
    if (truth >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

void AddLogic(Table& table) {
  for (const std::string width : {"_b32", "_b64"}) {
    MLA_OP("mov" + width, U64, (U64 a), a);
    MLA_OP("not" + width, U64, (U64 a), ~a, kNonZero);
    MLA_OP("and" + width, U64, (U64 a, U64 b), a & b, kNonZero);
    MLA_OP("or" + width, U64, (U64 a, U64 b), a | b, kNonZero);
    MLA_OP("xor" + width, U64, (U64 a, U64 b), a ^ b, kNonZero);
    MLA_OP("nor" + width, U64, (U64 a, U64 b), ~(a | b), kNonZero);
    MLA_OP("xnor" + width, U64, (U64 a, U64 b), ~(a ^ b), kNonZero);
    MLA_OP("andn2" + width, U64, (U64 a, U64 b), a & ~b, kNonZero);
    MLA_OP("orn2" + width, U64, (U64 a, U64 b), a | ~b, kNonZero);
    MLA_OP("s_cselect" + width, U64, (U64 a, U64 b, U32 scc), scc ? a : b);
  }
  for (const char* name :
       {"s_mov_i32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"}) {
    MLA_OP(name, U32, (U32 a), a);
  }
  MLA_OP("v_cndmask_b32", U32, (U32 a, U32 b, LaneBit c), c.value ? b : a);
  MLA_OP("v_or3_b32", U32, (U32 a, U32 b, U32 c), a | b | c);
  MLA_OP("v_and_or_b32", U32, (U32 a, U32 b, U32 c), (a & b) | c);
  MLA_OP("v_bfi_b32", U32, (U32 a, U32 b, U32 c), (a & b) | (~a & c));
  MLA_OP("v_bitop3_b32", U32, (U32 a, U32 b, U32 c, Control t), ByTruthTable(a, b, c, t.value));
  MLA_OP("v_bitop3_b16", U16, (U32 a, U32 b, U32 c, Control t), ByTruthTable(a, b, c, t.value));
  MLA_OP("v_perm_b32", U32, (U32 a, U32 b, U32 c), PickBytes(a, b, c));
  MLA_OP("v_bfrev_b32", U32, (U32 a), Reversed(a));
  MLA_OP("s_brev_b32", U32, (U32 a), Reversed(a));
  MLA_OP("s_bitcmp0_b32", bool, (U32 a, U32 b), Bits(a, b, 1) == 0, kNonZero);
  MLA_OP("s_bitcmp1_b32", bool, (U32 a, U32 b), Bits(a, b, 1) == 1, kNonZero);
  MLA_OP("s_bitset0_b32", U32, (U32 a, U32 b), a & ~(1u << (b & 31)));
  MLA_OP("s_bitset1_b32", U32, (U32 a, U32 b), a | 1u << (b & 31));
  MLA_OP("s_ff1_i32_b32", I32, (U32 a), a == 0 ? -1 : std::countr_zero(a));
}

void AddShifts(Table& table) {
  MLA_OP("s_lshl_b32", U32, (U32 a, U32 b), a << (b & 31), kNonZero);
  MLA_OP("s_lshl_b64", U64, (U64 a, U32 b), a << (b & 63), kNonZero);
  MLA_OP("s_lshr_b32", U32, (U32 a, U32 b), a >> (b & 31), kNonZero);
  MLA_OP("s_lshr_b64", U64, (U64 a, U32 b), a >> (b & 63), kNonZero);
  MLA_OP("s_ashr_i32", I32, (I32 a, U32 b), a >> (b & 31), kNonZero);
  MLA_OP("s_bfe_u32", U32, (U32 a, U32 b), Bits(a, b, b >> 16 & 31), kNonZero);
  MLA_OP("s_bfe_i32", I32, (U32 a, U32 b), SignedBits(a, b, b >> 16 & 31), kNonZero);
  MLA_OP("s_bfm_b64", U64, (U32 a, U32 b), ((U64{1} << (a & 63)) - 1) << (b & 63));
  MLA_OP("s_lshl1_add_u32", U32, (U32 a, U32 b), 2 * a + b, kNotModelled);
  MLA_OP("s_lshl2_add_u32", U32, (U32 a, U32 b), 4 * a + b, kNotModelled);
  MLA_OP("s_lshl3_add_u32", U32, (U32 a, U32 b), 8 * a + b, kNotModelled);
  MLA_OP("s_lshl4_add_u32", U32, (U32 a, U32 b), 16 * a + b, kNotModelled);
  MLA_OP("v_lshlrev_b16", U16, (U32 a, U16 b), b << (a & 15));
  MLA_OP("v_lshlrev_b32", U32, (U32 a, U32 b), b << (a & 31));
  MLA_OP("v_lshlrev_b64", U64, (U32 a, U64 b), b << (a & 63));
  MLA_OP("v_lshrrev_b16", U16, (U32 a, U16 b), b >> (a & 15));
  MLA_OP("v_lshrrev_b32", U32, (U32 a, U32 b), b >> (a & 31));
  MLA_OP("v_lshrrev_b64", U64, (U32 a, U64 b), b >> (a & 63));
  MLA_OP("v_ashrrev_i32", I32, (U32 a, I32 b), b >> (a & 31));
  MLA_OP("v_ashrrev_i64", I64, (U32 a, I64 b), b >> (a & 63));
  MLA_OP("v_bfe_u32", U32, (U32 a, U32 b, U32 c), Bits(a, b, c & 31));
  MLA_OP("v_bfe_i32", I32, (U32 a, U32 b, U32 c), SignedBits(a, b, c & 31));
  MLA_OP("v_alignbit_b32", U32, (U32 a, U32 b, U32 c), (U64{a} << 32 | b) >> (c & 31));
  MLA_OP("v_lshl_or_b32", U32, (U32 a, U32 b, U32 c), a << (b & 31) | c);
  MLA_OP("v_lshl_add_u32", U32, (U32 a, U32 b, U32 c), (a << (b & 31)) + c);
  MLA_OP("v_lshl_add_u64", U64, (U64 a, U32 b, U64 c), (a << (b & 7)) + c);
  MLA_OP("v_add_lshl_u32", U32, (U32 a, U32 b, U32 c), (a + b) << (c & 31));
}

void AddIntegers(Table& table) {
  MLA_OP("s_add_i32", U32, (U32 a, U32 b), a + b, kNotModelled);
  MLA_OP("s_sub_i32", U32, (U32 a, U32 b), a - b, kNotModelled);
  MLA_OP("s_abs_i32", U32, (I32 a), std::abs(I64{a}), kNonZero);
  MLA_OP("s_mul_i32", U32, (U32 a, U32 b), (a * b));
  for (const char* name : {"add_u32", "v_add_co_u32"}) {
    MLA_OP(name, U64, (U32 a, U32 b), U64{a} + b, kCarry);
  }
  for (const char* name : {"sub_u32", "v_sub_co_u32"}) {
    MLA_OP(name, U64, (U32 a, U32 b), U64{a} - b, kCarry);
  }
  for (const char* name : {"s_addc_u32", "v_addc_co_u32"}) {
    MLA_OP(name, U64, (U32 a, U32 b, LaneBit c), U64{a} + b + c.value, kCarry);
  }
  for (const char* name : {"s_subb_u32", "v_subb_co_u32"}) {
    MLA_OP(name, U64, (U32 a, U32 b, LaneBit c), U64{a} - b - c.value, kCarry);
  }
  MLA_OP("v_subrev_u32", U32, (U32 a, U32 b), b - a);
  MLA_OP("v_add3_u32", U32, (U32 a, U32 b, U32 c), a + b + c);
  MLA_OP("v_xad_u32", U32, (U32 a, U32 b, U32 c), (a ^ b) + c);
  MLA_OP("v_add_u16", U16, (U32 a, U32 b), a + b);
  MLA_OP("v_sub_u16", U16, (U32 a, U32 b), a - b);
  MLA_OP("v_sub_u16 clamp", U16, (U16 a, U16 b), a > b ? a - b : 0);
  MLA_OP("v_sub_u32 clamp", U32, (U32 a, U32 b), a > b ? a - b : 0);
  MLA_OP("min_i32", I32, (I32 a, I32 b), std::min(a, b), kNotModelled);
  MLA_OP("max_i32", I32, (I32 a, I32 b), std::max(a, b), kNotModelled);
  MLA_OP("min_u32", U32, (U32 a, U32 b), std::min(a, b), kNotModelled);
  MLA_OP("max_u32", U32, (U32 a, U32 b), std::max(a, b), kNotModelled);
  MLA_OP("v_max3_u32", U32, (U32 a, U32 b, U32 c), std::max(std::max(a, b), c));
  MLA_OP("v_min3_i32", I32, (I32 a, I32 b, I32 c), std::min(std::min(a, b), c));
  MLA_OP("mul_hi_u32", U32, (U32 a, U32 b), U64{a} * b >> 32);
  MLA_OP("mul_hi_i32", I32, (I32 a, I32 b), I64{a} * b >> 32);
  MLA_OP("v_mul_lo_u16", U16, (U32 a, U32 b), (a * b));
  MLA_OP("v_mul_lo_u32", U32, (U32 a, U32 b), (a * b));
  MLA_OP("v_mul_u32_u24", U32, (U32 a, U32 b), U24(a) * U24(b));
  MLA_OP("v_mul_i32_i24", U32, (U32 a, U32 b), I24(a) * I24(b));
  MLA_OP("v_mad_u32_u24", U32, (U32 a, U32 b, U32 c), U24(a) * U24(b) + c);
  MLA_OP("v_mad_i32_i24", U32, (U32 a, U32 b, U32 c), I24(a) * I24(b) + c);
  MLA_OP("v_mad_u64_u32", U64, (U32 a, U32 b, U64 c), U64{a} * b + c);
  MLA_OP("v_mad_i64_i32", U64, (I32 a, I32 b, U64 c), I64{a} * b + c);
}

template <int kCount>
Floats<2> Pair(Floats<kCount> values, Control pick) {
  return {values[2 * pick.value], values[2 * pick.value + 1]};
}

void AddFloats(Table& table) {
  MLA_OP("v_add_f32", float, (float a, float b), a + b);
  MLA_OP("v_sub_f32", float, (float a, float b), a - b);
  MLA_OP("v_subrev_f32", float, (float a, float b), b - a);
  MLA_OP("v_mul_f32", float, (float a, float b), (a * b));
  MLA_OP("v_max_f32", float, (float a, float b), Max(a, b));
  MLA_OP("v_max3_f32", float, (float a, float b, float c), Max(Max(a, b), c));
  MLA_OP("v_min_f32", float, (float a, float b), std::fmin(a, b));
  MLA_OP("v_min3_f32", float, (float a, float b, float c), std::fmin(std::fmin(a, b), c));
  for (const char* name : {"v_fma_f32", "v_fmac_f32", "v_div_fmas_f32"}) {
    MLA_OP(name, float, (float a, float b, float c), std::fma(a, b, c));
  }
  // A division is a fixed sequence that rounds correctly, so its last step stands for all of it.
  MLA_OP("v_div_scale_f32", float, (float a), a);
  MLA_OP("v_div_fixup_f32", float, (float, float b, float c), c / b);
  MLA_OP("v_exp_f32", float, (float a), Exp2(a));
  MLA_OP("v_log_f32", float, (float a), Log2(a));
  MLA_OP("v_rcp_f32", float, (float a), Reciprocal(a));
  MLA_OP("v_rcp_iflag_f32", float, (float a), Reciprocal(a));

  MLA_OP("v_cvt_f32_u32", float, (U32 a), a);
  MLA_OP("v_cvt_f32_ubyte0", float, (U32 a), a & 0xff);
  MLA_OP("v_cvt_u32_f32", U32, (float a), a > 0 ? std::min<double>(a, UINT32_MAX) : 0);
  MLA_OP("v_cvt_pk_bf16_f32", U32, (float a, float b), PackBf16(a, b));
  MLA_OP("v_cvt_pk_f16_f32", U32, (float a, float b), PackF16(a, b));
  MLA_OP("v_cvt_scalef32_pk_f16_fp8", U32, (U32 a, float b, Control i), Fp8ToF16(a, b)[i.value]);
  MLA_OP("v_cvt_scalef32_pk_f16_fp4", U32, (U32 a, float b, Control i), Fp4ToF16(a, b)[i.value]);
  MLA_OP("v_cvt_pk_fp8_f32", U32, (float a, float b, Old old, Control half),
         half.value ? PackFp8<true>(a, b, old.value) : PackFp8<false>(a, b, old.value));
  MLA_OP("v_cvt_scalef32_pk_bf16_fp4", U32, (U32 a, float b, Control i), Fp4ToBf16(a, b)[i.value]);
  MLA_OP("v_cvt_scalef32_pk_bf16_fp8", U32, (U32 a, float b, Control i), Fp8ToBf16(a, b)[i.value]);
  MLA_OP("v_cvt_scalef32_pk_f32_fp8", Floats<2>, (U32 a, float b, Control i),
         Pair(Fp8ToFloats(a, b), i));
}

template <typename T>
void AddComparisons(Table& table, const std::string& type) {
  const auto name = [&](const char* relation) { return "cmp_" + (relation + type); };
  MLA_OP(name("eq"), bool, (T a, T b), a == b, kNonZero);
  MLA_OP(name("lt"), bool, (T a, T b), a < b, kNonZero);
  MLA_OP(name("le"), bool, (T a, T b), a <= b, kNonZero);
  MLA_OP(name("gt"), bool, (T a, T b), a > b, kNonZero);
  MLA_OP(name("ge"), bool, (T a, T b), a >= b, kNonZero);
  MLA_OP(name("lg"), bool, (T a, T b), a<b || a> b, kNonZero);
  MLA_OP(name(std::is_integral_v<T> ? "ne" : "neq"), bool, (T a, T b), a != b);
  if constexpr (std::is_floating_point_v<T>) {
    MLA_OP(name("nlt"), bool, (T a, T b), !(a < b));
    MLA_OP(name("nle"), bool, (T a, T b), !(a <= b));
    MLA_OP(name("ngt"), bool, (T a, T b), !(a > b));
    MLA_OP(name("nge"), bool, (T a, T b), !(a >= b));
    MLA_OP(name("u"), bool, (T a, T b), std::isunordered(a, b));
    MLA_OP(name("o"), bool, (T a, T b), !std::isunordered(a, b));
  }
}

#undef MLA_OP

Table MakeTable() {
  Table table;
  AddLogic(table);
  AddShifts(table);
  AddIntegers(table);
  AddFloats(table);
  AddComparisons<U16>(table, "_u16");
  AddComparisons<I16>(table, "_i16");
  AddComparisons<U32>(table, "_u32");
  AddComparisons<I32>(table, "_i32");
  AddComparisons<U64>(table, "_u64");
  AddComparisons<I64>(table, "_i64");
  AddComparisons<float>(table, "_f32");
  return table;
}

}  // namespace

std::optional<Arithmetic> FindArithmetic(const std::string& opcode) {
  static const Table table = MakeTable();
  std::string name = opcode;
  if (name.starts_with("v_pk_")) name.erase(1, 3);
  if (const size_t at = name.find("_saveexec"); at != std::string::npos) name.erase(at, 9);
  auto found = table.entries.find(name);
  if (found == table.entries.end()) found = table.entries.find(name.substr(2));
  if (found == table.entries.end()) return std::nullopt;
  return found->second;
}

}  // namespace mla::gfx950::compiled
