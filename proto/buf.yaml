version: v2
modules:
  - path: .
    # These copy Google's messages, and are no part of our contract.
    excludes: [mla/rpc]
lint:
  use: [STANDARD]
  ignore_only:
    # DType's values are released as DTYPE_..., where the rule wants D_TYPE_....
    ENUM_VALUE_PREFIX: [mla/v1/decode.proto]
breaking:
  use: [FILE]
