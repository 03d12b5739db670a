# Installs the library's component, checks what it exports, and builds and runs a program against it.
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output ECHO_OUTPUT_VARIABLE
                  COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE "${WORK}")
run("${CMAKE_COMMAND}" --install "${BUILD}" --component mla-kernels --prefix "${WORK}/prefix")

file(READ "${WORK}/prefix/include/mla_kernels.h" header)
string(REGEX MATCHALL "mla_[a-z_]+\\(" declared "${header}")
list(TRANSFORM declared REPLACE "\\(" "")
list(SORT declared)
file(GLOB_RECURSE library "${WORK}/prefix/libmla_kernels.so")
run("${NM}" --dynamic --defined-only --just-symbols ${library})
string(REGEX REPLACE "@*MLA_KERNELS_[0-9]+" "" output "${output}")
string(REGEX MATCHALL "[^\n]+" exported "${output}")
list(SORT exported)
if(NOT exported STREQUAL declared)
  message(FATAL_ERROR "The library exports ${exported}, but its header declares ${declared}")
endif()

run("${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_LIST_DIR}/installed" -B "${WORK}/build" -G "${GENERATOR}"
    "-DCMAKE_PREFIX_PATH=${WORK}/prefix" "-DCMAKE_C_FLAGS=${C_FLAGS}")
run("${CMAKE_COMMAND}" --build "${WORK}/build")
run("${WORK}/build/mean" cpu)
run("${WORK}/build/mean" gfx950-sim)
