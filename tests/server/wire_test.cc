// The wire reader, on a shape of request that the contract does not have.
#include "server/grpc/wire.h"

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/text_format.h>

#include "kernels/open_device.h"
#include "server/cache/cache_layout.h"
#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

namespace protobuf = google::protobuf;

class RepeatedTensors : public ::testing::Test {
 protected:
  void SetUp() override {
    protobuf::FileDescriptorProto file;
    ASSERT_TRUE(protobuf::TextFormat::ParseFromString(R"(
        name: "many.proto" syntax: "proto3" dependency: "mla/v1/decode.proto"
        message_type {
          name: "Many"
          field { name: "tensors" number: 1 label: LABEL_REPEATED type_name: ".mla.v1.Tensor" }
        })",
                                                      &file));
    factory_.SetDelegateToGeneratedFactory(true);
    const protobuf::Descriptor* many = types_.BuildFile(file)->message_type(0);
    field_ = many->field(0);
    sent_.reset(factory_.GetPrototype(many)->New());
    parsed_.reset(sent_->New());
  }

  void Add(const v1::Tensor& tensor) {
    sent_->GetReflection()->AddMessage(sent_.get(), field_)->CopyFrom(tensor);
  }

  absl::Status Parse() {
    const grpc::Slice slice(sent_->SerializeAsString());
    grpc::ByteBuffer serialised(&slice, 1);
    return ParseRequest(serialised, *parsed_, tensors_);
  }

  protobuf::DescriptorPool types_{protobuf::DescriptorPool::generated_pool()};
  protobuf::DynamicMessageFactory factory_;
  const protobuf::FieldDescriptor* field_ = nullptr;
  std::unique_ptr<protobuf::Message> sent_;
  std::unique_ptr<protobuf::Message> parsed_;
  const std::unique_ptr<Backend> backend_ =
      CreateBackend(OpenDevice({.backend = "cpu", .cpu_threads = 1}).value(),
                    LayOutCache({KvFormat::kBf16, 1, 1}, 1 << 20).value())
          .value();
  BufferPool buffers_{Mapping::Create(*backend_, -1, 1 << 20).value()};
  CallTensors tensors_{buffers_, nullptr};
};

TEST_F(RepeatedTensors, EachKeepsItsOwnData) {
  const std::vector<std::string> sent = {std::string(20'000, 'a'), "b", std::string(30'000, 'c')};
  for (const std::string& data : sent) Add(MakeTensor(v1::DTYPE_BF16, data));
  ASSERT_TRUE(Parse().ok());
  ASSERT_EQ(parsed_->GetReflection()->FieldSize(*parsed_, field_), 3);
  for (int i = 0; i < 3; ++i) {
    const auto& tensor = static_cast<const v1::Tensor&>(
        parsed_->GetReflection()->GetRepeatedMessage(*parsed_, field_, i));
    const InputTensor input = tensors_.AddInput("tensors", tensor).value();
    EXPECT_EQ(input.dtype, v1::DTYPE_BF16);
    EXPECT_TRUE(std::ranges::equal(input.data, Bytes(sent[i])));
  }
}

TEST_F(RepeatedTensors, TooManyAreRefused) {
  for (int i = 0; i < 10'000; ++i) Add({});
  EXPECT_THAT(std::string(Parse().message()), HasSubstr("bytes of fields"));
}

}  // namespace
}  // namespace mla
