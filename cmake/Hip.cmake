# Looks for the tools of the hip backend.
find_program(MLA_GFX950_CLANG NAMES clang++-22 amdclang++ clang++
             PATHS /opt/rocm/llvm/bin /opt/rocm/bin
             DOC "A clang that targets gfx950: version 20 or later, or ROCm 7's")
find_path(MLA_HIP_INCLUDE_DIR hip/hip_runtime_api.h PATHS /opt/rocm/include)
