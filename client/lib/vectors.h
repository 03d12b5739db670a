// Counts and cuts tensors of 576-wide vectors, which are rows or queries.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "mla/tensor_ref.h"

namespace mla {

// Of one vector's data. 0 for a dtype that vectors cannot have.
size_t VectorBytes(v1::DType dtype);

// How many vectors a well-formed tensor has. Errors call it `field`.
absl::StatusOr<size_t> CountVectors(absl::string_view field, const TensorRef& tensor);

// Fails unless it has `expected`. For 0, an empty tensor of any dtype will do.
absl::Status CheckVectors(absl::string_view field, const TensorRef& tensor, size_t expected);

// Of a tensor that has been counted.
TensorRef SomeVectors(const TensorRef& tensor, size_t first, size_t count);

}  // namespace mla
