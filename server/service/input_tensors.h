// Checks a request's rows, index keys, queries and listed rows, and puts them in the form that the
// engine takes.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/service/call_tensors.h"

namespace mla {

// How many whole rows it has. 0 if its type is not one for rows.
int64_t WholeRows(const InputTensor& tensor, RowShape shape);

// These return the bytes that the matching function below adds to the call's memory. A tensor of
// nothing may be left out altogether. Errors start with `field`.
absl::StatusOr<int64_t> CheckQuery(absl::string_view field, const InputTensor& tensor,
                                   int64_t queries, RowShape shape,
                                   v1::DType last_dtype = v1::DTYPE_MXFP4);
absl::StatusOr<int64_t> CheckRows(absl::string_view field, const InputTensor& tensor, int64_t rows,
                                  const RowLayout& stored);
// For `rows` new rows in index layers. It adds the tensor to the call, and takes no memory.
absl::Status AddKeys(const char* field, bool is_set, const v1::Tensor& tensor, int64_t rows,
                     CallTensors& tensors);
absl::StatusOr<int64_t> CheckListedRows(const v1::DecodeRequest& request,
                                        const InputTensor& tensor);

// The rest take what has passed its check.
// Queries that are not bf16 are converted here, so that the engine's thread does not have to.
QueryView QueriesFor(RowShape shape, const v1::Tensor& tensor, CallTensors& tensors);
// Rows of another engine's format are converted to `stored`.
TensorView RowsFor(const RowLayout& stored, const InputTensor& tensor, CallTensors& tensors);
TensorView KeysFor(const v1::Tensor& tensor, const CallTensors& tensors);
// Fills `tensors.listed_rows()`, without the padding. It copies them first, since a caller could
// change a list in shared memory after it had been checked.
void CopyListedRows(const v1::DecodeRequest& request, CallTensors& tensors);

}  // namespace mla
