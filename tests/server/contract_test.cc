// The meaning and the status codes of each RPC.
#include <google/protobuf/text_format.h>

#include <cmath>
#include <functional>
#include <limits>

#include "absl/strings/str_join.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

constexpr uint32_t kMaxU32 = std::numeric_limits<uint32_t>::max();

class Contract : public WireTest {
 protected:
  // Ten pages.
  void SetUp() override {
    Start({"--kv-format=bf16", "--layers=2", "--page-tokens=4", "--cache-bytes=92160"});
  }
};

TEST_F(Contract, InfoDescribesTheServer) {
  ASSERT_THAT(Write("a", 0, ZeroRows(5)), Succeeds());
  const v1::GetInfoResponse info = Info().message;
  EXPECT_EQ(info.version(), MLA_VERSION);
  EXPECT_EQ(info.backend(), TestBackend());
  EXPECT_NE(info.device_name(), "");
  EXPECT_NE(info.kernels(), "");
  EXPECT_EQ(info.kv_format(), v1::DTYPE_BF16);
  EXPECT_EQ(info.layers(), 2);
  EXPECT_EQ(info.page_tokens(), 4);
  EXPECT_EQ(info.total_pages(), 10);
  EXPECT_EQ(info.free_pages(), 8);
  std::string limits;
  ASSERT_TRUE(google::protobuf::TextFormat::PrintToString(info.limits(), &limits));
  EXPECT_EQ(absl::StrJoin(Lines(limits), " "),
            "max_heads: 128 max_query_tokens: 8192 max_items: 1024 max_sequence_tokens: 1048576 "
            "max_sequences: 65536 max_message_bytes: 268435456 max_listed_rows: 4096 "
            "max_streams: 1024 max_connections: 1024 max_tree_tokens: 64 max_index_heads: 64 "
            "max_page_keys: 32768");
  Start();
  EXPECT_NE(Info()->instance_id(), info.instance_id());
}

TEST_F(Contract, SequencesComeAndGo) {
  EXPECT_THAT(Create("a"), Fails(Code::ALREADY_EXISTS, "\"a\""));
  EXPECT_THAT(Fork("a", "b"), Fails(Code::ALREADY_EXISTS, "\"b\""));
  EXPECT_THAT(Fork("a", "a"), Fails(Code::ALREADY_EXISTS, "\"a\""));
  ASSERT_THAT(Write("a", 0, ZeroRows(5)), Succeeds());
  EXPECT_THAT(Release("a"), Succeeds());
  EXPECT_THAT(Release("a"), Succeeds());
  EXPECT_EQ(Info()->free_pages(), 10);

  const auto unknown = Fails(Code::NOT_FOUND, "sequence_id \"a\"");
  EXPECT_THAT(Get("a"), unknown);
  EXPECT_THAT(Truncate("a", 0), unknown);
  EXPECT_THAT(Write("a", 0, ZeroRows(1)), unknown);
  EXPECT_THAT(Read("a", 0, 0), unknown);
  EXPECT_THAT(Fork("a", "c"), Fails(Code::NOT_FOUND, "parent_id \"a\""));
  EXPECT_THAT(Decode(MeanRequest({{"b"}, {"a"}})), Fails(Code::NOT_FOUND, "items[1].sequence_id"));
  ASSERT_THAT(Create("a"), Succeeds());
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0, 0));
}

TEST_F(Contract, IdsAreAnyTextOfUpTo256Bytes) {
  const std::string odd("\"\n\0\x1b\xc3\xa9", 6);
  EXPECT_THAT(Get(odd), Fails(Code::NOT_FOUND, R"("\"\n\000\033\303\251")"));
  EXPECT_THAT(Create(odd), Succeeds());
  EXPECT_THAT(Get(odd.substr(0, 2)), Fails(Code::NOT_FOUND, ""));
  EXPECT_THAT(Create(std::string(256, 'x')), Succeeds());
  for (const std::string& id : {std::string(), std::string(257, 'x')}) {
    const std::string text = absl::StrCat("_id has ", id.size(), " bytes, expected 1 to 256");
    const auto refused = Fails(Code::INVALID_ARGUMENT, text);
    EXPECT_THAT(Create(id), refused);
    EXPECT_THAT(Get(id), refused);
    EXPECT_THAT(Fork("a", id), refused);
    EXPECT_THAT(Fork(id, "c"), refused);
    EXPECT_THAT(Truncate(id, 0), refused);
    EXPECT_THAT(Release(id), refused);
    EXPECT_THAT(Write(id, 0, {}), refused);
    EXPECT_THAT(Read(id, 0, 0), refused);
    EXPECT_THAT(Decode(MeanRequest({{id}})), refused);
  }
}

TEST_F(Contract, WritesAreAddressedByPosition) {
  EXPECT_EQ(Write("a", 0, FlatRows({1, 2, 3}))->length(), 3);
  EXPECT_EQ(Write("a", 0, FlatRows({1, 2, 3}))->length(), 3);
  EXPECT_EQ(Write("a", 1, FlatRows({5}))->length(), 2);
  EXPECT_EQ(Read("a", 0, 2)->rows().data(), FlatRows({1, 5}).data());
  EXPECT_THAT(Write("a", 3, ZeroRows(1)),
              Fails(Code::FAILED_PRECONDITION, "position is 3, past the length 2"));
  EXPECT_THAT(Write("a", kMaxU32, ZeroRows(2)), Fails(Code::FAILED_PRECONDITION, "4294967295"));
  EXPECT_THAT(Write("a", 2, ZeroRows(39)), Fails(Code::RESOURCE_EXHAUSTED, "needs 10 more pages"));
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(2, 0));
  EXPECT_EQ(Write("a", 2, ZeroRows(38))->length(), 40);
  EXPECT_EQ(Write("a", 1, {})->length(), 1);
  EXPECT_EQ(Info()->free_pages(), 9);
}

TEST_F(Contract, ReadsStayWithinTheLength) {
  ASSERT_THAT(Write("a", 0, FlatRows({1, 2, 3}), 1), Succeeds());
  EXPECT_EQ(Read("a", 1, 2, 1)->rows().data(), FlatRows({2, 3}).data());
  EXPECT_THAT(Read("a", 3, 0, 1), Succeeds());
  EXPECT_THAT(Read("a", 1, 3, 1), Fails(Code::OUT_OF_RANGE, "count is 4, past the length 3"));
  EXPECT_THAT(Read("a", 0, 1, 0), Fails(Code::OUT_OF_RANGE, "layer 0"));
  EXPECT_THAT(Read("a", kMaxU32, 2, 1), Fails(Code::OUT_OF_RANGE, "4294967297"));
  EXPECT_THAT(Read("a", 2, kMaxU32, 1), Fails(Code::OUT_OF_RANGE, "4294967297"));
  EXPECT_THAT(Read("a", 0, 0, 2), Fails(Code::INVALID_ARGUMENT, "layer is 2, expected 0 to 1"));
}

TEST_F(Contract, RevisionsFenceEachLayer) {
  ASSERT_THAT(Write("a", 0, FlatRows({1, 2}), 0, 5), Succeeds());
  EXPECT_THAT(Write("a", 0, FlatRows({1, 2}), 0, 5), Succeeds());
  EXPECT_THAT(Write("a", 9, FlatRows({9}), 0, 4),
              Fails(Code::ABORTED, "revision is 4, below the 5"));
  EXPECT_THAT(Decode(MeanRequest({{"a", 1, {9}}})), Fails(Code::ABORTED, "items[0].revision"));
  EXPECT_THAT(Write("a", 0, FlatRows({1, 2}), 1, 1), Succeeds());
  EXPECT_THAT(Truncate("a", 0, 4), Fails(Code::ABORTED, "layer 0"));
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(2, 2));
  EXPECT_THAT(Truncate("a", kMaxU32, 7), Succeeds());
  EXPECT_THAT(Write("a", 0, FlatRows({9}), 1, 6), Fails(Code::ABORTED, "below the 7"));
  ExpectMeans(Decode(MeanRequest({{"a"}})), {1.5});
  ASSERT_THAT(Fork("a", "c"), Succeeds());
  EXPECT_THAT(Write("c", 2, FlatRows({3})), Succeeds());
}

TEST_F(Contract, ForksShareUntilOneOfThemWrites) {
  ASSERT_THAT(Write("a", 0, FlatRows({1, 1, 1, 1, 6, 8})), Succeeds());
  ASSERT_THAT(Write("a", 0, ZeroRows(5), 1), Succeeds());
  EXPECT_THAT(Fork("a", "c", 6), Fails(Code::OUT_OF_RANGE, "length is 6, past the length 5"));
  ASSERT_THAT(Fork("a", "whole"), Succeeds());
  ASSERT_THAT(Fork("a", "prefix", 5), Succeeds());
  ASSERT_THAT(Fork("a", "none", 0), Succeeds());
  EXPECT_THAT(Get("whole")->lengths(), ElementsAre(6, 5));
  EXPECT_THAT(Get("prefix")->lengths(), ElementsAre(5, 5));
  EXPECT_THAT(Get("none")->lengths(), ElementsAre(0, 0));
  EXPECT_EQ(Info()->free_pages(), 8);
  ExpectMeans(Decode(MeanRequest({{"prefix", 1, {14}, 5}, {"a"}})), {4, 3});
  EXPECT_EQ(Info()->free_pages(), 7);
  ASSERT_THAT(Release("a"), Succeeds());
  ExpectMeans(Decode(MeanRequest({{"whole"}})), {3});
}

TEST_F(Contract, VisibleRowsReplaceTheCausalRule) {
  v1::DecodeRequest request = MeanRequest({{"a", 3, {2, 4, 9}}});
  for (const uint32_t rows : {3, 0, 2}) request.mutable_items(0)->add_visible_rows(rows);
  ExpectMeans(Decode(request), {5, 0, 3});
  request.mutable_items(0)->set_visible_rows(1, 4);
  EXPECT_THAT(Decode(request), Fails(Code::OUT_OF_RANGE, "items[0].visible_rows[1] is 4"));
  ExpectMeans(Decode(MeanRequest({{"a", 5}})), {0, 0, 2, 3, 5});
}

TEST_F(Contract, AnItemWithNoNewRowsOnlyReads) {
  ASSERT_THAT(Write("a", 0, FlatRows({2, 4}), 0, 5), Succeeds());
  v1::DecodeRequest request = MeanRequest({{"a"}, {"a", 2}});
  request.mutable_items(0)->set_position(0);
  request.set_return_lse(false);
  const Reply<v1::DecodeResponse> reply = Decode(request);
  ExpectMeans(reply, {3, 2, 3});
  EXPECT_FALSE(reply->has_lse());
}

TEST_F(Contract, AMalformedDecodeIsNamedAndChangesNothing) {
  using Request = v1::DecodeRequest;
  const auto item = [](Request& r) { return r.mutable_items(1); };
  const std::vector<std::pair<std::string, std::function<void(Request&)>>> cases = {
      {"layer is 4294967295, expected 0 to 1", [](Request& r) { r.set_layer(kMaxU32); }},
      {"heads is 0, expected 1 to 128", [](Request& r) { r.set_heads(0); }},
      {"heads is 129, expected 1 to 128 (max_heads)", [](Request& r) { r.set_heads(129); }},
      {"softmax_scale is 0,", [](Request& r) { r.clear_softmax_scale(); }},
      {"softmax_scale is -1,", [](Request& r) { r.set_softmax_scale(-1); }},
      {"softmax_scale is inf,", [](Request& r) { r.set_softmax_scale(INFINITY); }},
      {"softmax_scale is nan,", [](Request& r) { r.set_softmax_scale(NAN); }},
      {"sinks has 9 entries, expected 0 or", [](Request& r) { r.mutable_sinks()->Resize(9, 0); }},
      {"sinks[0] is nan,", [](Request& r) { r.mutable_sinks()->Resize(r.heads(), NAN); }},
      {"sinks[0] is inf,", [](Request& r) { r.mutable_sinks()->Resize(r.heads(), INFINITY); }},
      {"row_width is 512, but this server's rows are 576",
       [](Request& r) { r.set_row_width(512); }},
      {"precision is 4,", [](Request& r) { r.set_precision(static_cast<v1::Precision>(4)); }},
      {"output_dtype is 2, expected 1 (DTYPE_BF16) or 3",
       [](Request& r) { r.set_output_dtype(v1::DTYPE_F16); }},
      {"number of items is 0,", [](Request& r) { r.clear_items(); }},
      {"items is 1025, expected 1 to 1024 (max_items)",
       [](Request& r) {
         while (r.items_size() < 1025) r.add_items();
       }},
      {"items[1].query_tokens is 0,", [&](Request& r) { item(r)->set_query_tokens(0); }},
      {"items[1].query_tokens is 8193, expected 1 to 8192 (max_query_tokens)",
       [&](Request& r) { item(r)->set_query_tokens(8193); }},
      {"items[1].position is unset", [&](Request& r) { item(r)->set_new_rows(1); }},
      {"items[1].visible_rows has 1 entries, expected 0 or 2",
       [&](Request& r) { item(r)->add_visible_rows(0); }},
      {"is also in items[0]", [&](Request& r) { item(r)->set_sequence_id("a"); }},
      {"query.dtype is 0,", [](Request& r) { r.clear_query(); }},
      {"query.dtype is 6,",
       [](Request& r) { r.mutable_query()->set_dtype(static_cast<v1::DType>(6)); }},
      {"query.data has 1000 bytes, expected 3456",
       [](Request& r) { r.mutable_query()->mutable_data()->resize(1000); }},
      {"query.scales has 1 bytes, expected 0",
       [](Request& r) { r.mutable_query()->set_scales("x"); }},
      {"query.scales has 8 bytes, expected 4 or 12",
       [](Request& r) {
         *r.mutable_query() = ZeroRows(3, DType::kFp8);
         r.mutable_query()->mutable_scales()->resize(8);
       }},
      {"new_rows.data has 2304 bytes, expected 1152",
       [](Request& r) { *r.mutable_new_rows() = ZeroRows(2); }},
      {"new_rows.data has 1152 bytes, expected 0",
       [](Request& r) { r.mutable_items(0)->set_new_rows(0); }},
      {"for [4294967297, 576]",  // A sum in 32 bits would be 1, which the tensor matches.
       [&](Request& r) {
         r.mutable_items(0)->set_new_rows(2);
         item(r)->set_position(0);
         item(r)->set_new_rows(kMaxU32);
       }}};
  const Request good = MeanRequest({{"a", 1, {3}}, {"b", 2}});
  for (const auto& [text, spoil] : cases) {
    Request request = good;
    spoil(request);
    EXPECT_THAT(Decode(request), Fails(Code::INVALID_ARGUMENT, text));
  }
  EXPECT_THAT(Get("a")->lengths(), ElementsAre(0, 0));
  ExpectMeans(Decode(good), {3, 0, 0});
}

TEST_F(Contract, MalformedRowsAreNamed) {
  const auto refused = [](const char* text) { return Fails(Code::INVALID_ARGUMENT, text); };
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_F32, std::string(1152, 0))),
              refused("rows.data has 1152 bytes, expected a multiple of 2304"));
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_UNSPECIFIED, "x")), refused("rows.dtype is 0"));
  EXPECT_THAT(Write("a", 0, MakeTensor(static_cast<v1::DType>(-1), "")), refused("dtype is -1"));
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_FP8_E4M3, std::string(576, 0))),
              refused("rows.scales has 0 bytes, expected 4"));
  EXPECT_THAT(Write("a", 0, MakeTensor(v1::DTYPE_MXFP4, std::string(576, 0), std::string(18, 0))),
              refused("rows.scales has 18 bytes, expected 36"));
  EXPECT_THAT(Write("a", 0, ZeroRows(1), 2), refused("layer is 2"));
}

TEST_F(Contract, BytesThatAreNoMessageAreRefused) {
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/CreateSequence", "\x0a\x01\xff"),
              Fails(Code::INVALID_ARGUMENT, "UTF-8"));
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/Decode", "\x2a\x7f"),
              Fails(Code::INVALID_ARGUMENT, "not a valid mla.v1.DecodeRequest"));
  const std::string padding = "\xfa\x07\x80\x80\x01" + std::string(16 << 10, ' ');
  for (const std::string& too_long : {std::string("\x88\x80\x80\x80\x80\x00\x00", 7),     // A tag.
                                      std::string("\x2a\x80\x80\x80\x80\x80\x00", 7)}) {  // A size.
    EXPECT_THAT(RawCall("/mla.v1.DecodeService/Decode", padding + too_long),
                Fails(Code::INVALID_ARGUMENT, "not a valid"));
  }
  std::string empty_items;
  for (int i = 0; i < 100000; ++i) empty_items.append("\x22\x00", 2);
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/Decode", empty_items),
              Fails(Code::INVALID_ARGUMENT, "items is 100000"));
  EXPECT_THAT(RawCall("/mla.v1.DecodeService/Unknown", ""), Fails(Code::UNIMPLEMENTED, ""));
}

// The server takes the tensors out of a long request itself, and must read it as protobuf would.
// This unknown field of 32 KiB makes any request long.
const std::string kPadding = "\x9a\x06\x80\x80\x02" + std::string(1 << 15, ' ');

TEST_F(Contract, RepeatedAndUnknownFieldsMergeAsInProtobuf) {
  const v1::DecodeRequest first = MeanRequest({{"a", 1, {3}}});
  v1::DecodeRequest later;
  later.mutable_new_rows()->set_data(FlatRows({5}).data());  // Replaces the data, not the dtype.
  // Field 99 as a varint, 8 bytes, 2 bytes with a length, a group and 4 bytes; then heads as bytes.
  const std::string unknown =
      "\x98\x06\x01"
      "\x99\x06"
      "12345678"
      "\x9a\x06\x02xy"
      "\x9b\x06\x08\x01\x9c\x06"
      "\x9d\x06"
      "1234"
      "\x12\x01x";
  const Reply<std::string> raw =
      RawCall("/mla.v1.DecodeService/Decode",
              kPadding + first.SerializeAsString() + unknown + later.SerializeAsString());
  Reply<v1::DecodeResponse> reply = {raw.status};
  ASSERT_TRUE(reply.message.ParseFromString(raw.message));
  ExpectMeans(reply, {5});
}

TEST_F(Contract, ARequestIsRefusedAsCorruptExactlyWhenProtobufWouldRefuseIt) {
  v1::DecodeRequest request = MeanRequest({{"a", 1}, {"b", 2}});
  *request.mutable_query() = MakeTensor(v1::DTYPE_FP8_E4M3, "data", "scales");
  request.mutable_new_rows()->mutable_shared_data()->set_offset(300);
  const std::string whole = request.SerializeAsString();
  std::mt19937 random(1);
  for (size_t i = 0; i < 8 * whole.size(); ++i) {
    std::string bytes = i < whole.size() ? whole.substr(0, i) : whole;
    if (i >= whole.size()) bytes[i % whole.size()] = static_cast<char>(random());
    SCOPED_TRACE(::testing::PrintToString(bytes));
    const auto error_of = [&](const std::string& message) {
      return RawCall("/mla.v1.DecodeService/Decode", message).status.error_message();
    };
    const std::string error = error_of(kPadding + bytes);
    EXPECT_EQ(error.find("is not a valid") == std::string::npos, request.ParseFromString(bytes));
    EXPECT_EQ(error, error_of(bytes));
  }
}

TEST_F(Contract, ALargeTensorArrivesByteForByteWhereverItStarts) {
  Start({"--kv-format=bf16"});
  std::mt19937 random(1);
  v1::Tensor rows = ZeroRows(5000);  // Three steps' worth.
  for (const int id_bytes : {2, 15, 64}) {
    for (char& byte : *rows.mutable_data()) byte = static_cast<char>(random());
    const std::string id(id_bytes, 'x');
    ASSERT_THAT(Create(id), Succeeds());
    EXPECT_EQ(Write(id, 0, rows)->length(), 5000);
    EXPECT_TRUE(Read(id, 0, 5000)->rows().data() == rows.data());
  }
}

TEST_F(Contract, RepliesCarryTheirTimesOnRequest) {
  v1::DecodeRequest request = MeanRequest({{"a", 1, {1}}});
  EXPECT_FALSE(Decode(request)->has_times());
  request.set_return_times(true);
  const char* const kernels = "mla_kernel_duration_seconds_sum";
  const double before = Metric(kernels);
  const auto begin = std::chrono::steady_clock::now();
  const v1::CallTimes times = Decode(request)->times();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - begin;
  EXPECT_NEAR(times.kernel_seconds(), Metric(kernels) - before, 1e-9);
  for (const double part : {times.queue_seconds(), times.copy_in_seconds(), times.kernel_seconds(),
                            times.copy_out_seconds()}) {
    EXPECT_GT(part, 0);
    EXPECT_LT(part, times.server_seconds());
  }
  EXPECT_LT(times.server_seconds(), elapsed.count());
}

TEST_F(Contract, HealthAndReflectionAnswer) {
  EXPECT_THAT(RawCall("/grpc.health.v1.Health/Check", "\x0a\x01x"), Fails(Code::NOT_FOUND, ""));
  EXPECT_EQ(Health(), "SERVING");
  EXPECT_EQ(Health("mla.v1.DecodeService"), "SERVING");
  // Field 7 of the request lists the services; field 4 asks for the file that holds a symbol.
  const std::string reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  EXPECT_THAT(RawCall(reflect, "\x3a\x01*").message, HasSubstr("mla.v1.DecodeService"));
  EXPECT_THAT(RawCall(reflect, "\x22\x14mla.v1.DecodeService").message, HasSubstr("softmax_scale"));
}

}  // namespace
}  // namespace mla
