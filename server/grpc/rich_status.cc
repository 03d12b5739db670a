#include "server/grpc/rich_status.h"

#include "absl/strings/strip.h"
#include "mla/rpc/status.pb.h"
#include "mla/v1/decode.pb.h"
#include "server/base/errors.h"

namespace mla {

grpc::Status ToGrpc(const absl::Status& status, const std::string& instance_id) {
  if (status.ok()) return grpc::Status::OK;
  const auto reason = static_cast<v1::ErrorReason>(ReasonOf(status));
  rpc::ErrorInfo info;
  info.set_reason(std::string(absl::StripPrefix(v1::ErrorReason_Name(reason), "ERROR_REASON_")));
  info.set_domain("mla-serve");
  (*info.mutable_metadata())["instance_id"] = instance_id;

  rpc::Status details;
  details.set_code(status.raw_code());  // The two libraries number their codes alike.
  details.set_message(std::string(status.message()));
  rpc::Detail& detail = *details.add_details();
  detail.set_type_url("type.googleapis.com/google.rpc.ErrorInfo");
  detail.set_value(info.SerializeAsString());
  return {static_cast<grpc::StatusCode>(details.code()), details.message(),
          details.SerializeAsString()};
}

}  // namespace mla
