version: v2
lint:
  use: [STANDARD]
  ignore_only:
    # DType's values are released as DTYPE_..., where the rule wants D_TYPE_....
    ENUM_VALUE_PREFIX: [mla/v1/decode.proto]
breaking:
  use: [FILE]
