// Counts and cuts tensors of vectors, which are rows or queries of one shape.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "kernels/rows/format.h"
#include "mla/tensor_ref.h"

namespace mla {

// Of index keys and index queries.
inline constexpr RowShape kIndexVectorShape = {128, 128};

// Of one vector's data. 0 for a dtype that vectors cannot have.
size_t VectorBytes(RowShape shape, v1::DType dtype);

// How many vectors a well-formed tensor has. Errors call it `field`.
absl::StatusOr<size_t> CountVectors(RowShape shape, absl::string_view field,
                                    const TensorRef& tensor);

// Fails unless it has `expected`. For 0, an empty tensor of any dtype will do.
absl::Status CheckVectors(RowShape shape, absl::string_view field, const TensorRef& tensor,
                          size_t expected);

// Of a tensor that has been counted.
TensorRef SomeVectors(RowShape shape, const TensorRef& tensor, size_t first, size_t count);
// The same for index keys or queries, of which there may be none at all.
TensorRef SomeIndexVectors(const TensorRef& tensor, size_t first, size_t count);

}  // namespace mla
