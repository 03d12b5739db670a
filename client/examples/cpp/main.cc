// One decode step through the C++ client. Usage: example [TARGET]
#include <mla/client.h>

#include <iostream>
#include <vector>

namespace {

constexpr int kRowValues = 576;

// Appends a row of 1s and a row of 3s. A query of zeros weighs them equally, so the output is 2.
absl::Status DecodeOnce(const mla::Client& client, const std::string& sequence_id) {
  std::vector<float> rows(kRowValues, 1.0f);
  rows.resize(2 * kRowValues, 3.0f);

  mla::v1::DecodeRequest request;
  request.set_heads(16);
  request.set_softmax_scale(0.135234f);
  *request.mutable_query() = mla::MakeTensor(std::vector<float>(request.heads() * kRowValues));
  *request.mutable_new_rows() = mla::MakeTensor(rows);
  mla::v1::DecodeItem& item = *request.add_items();
  item.set_sequence_id(sequence_id);
  item.set_query_tokens(1);
  item.set_new_rows(2);
  item.set_position(0);

  const auto response = client.Decode(request, {.timeout = std::chrono::seconds(30)});
  if (!response.ok()) return response.status();
  const auto output = mla::ToFloats(response->output());
  if (output.ok()) std::cout << output->size() << " values, the first " << output->at(0) << "\n";
  return output.status();
}

absl::Status Run(const std::string& target) {
  const auto client = mla::Client::Connect(target);
  if (!client.ok()) return client.status();
  absl::Status status = client->CreateSequence("example");
  if (!status.ok()) return status;
  status = DecodeOnce(*client, "example");
  status.Update(client->ReleaseSequence("example"));
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
