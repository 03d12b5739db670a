# shellcheck shell=bash
# What the scripts share: the package lists, their installation, and the build. Source this file.
#
#   MLA_BUILD_DIR   the build folder (default: build, in the checkout)
#   MLA_JOBS        compilers to run at once (default: by cores and memory)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
build_dir=$(realpath -m "${MLA_BUILD_DIR:-$root/build}")

# Debian 12 names.
build_packages=(
  g++ cmake ninja-build pkg-config
  libabsl-dev libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc grpc-proto
  prometheus-cpp-dev libcivetweb-dev libcurl4-openssl-dev libmicrohttpd-dev libssl-dev zlib1g-dev
  libcli11-dev libspdlog-dev nlohmann-json3-dev libboost-context-dev libsqlite3-dev libxxhash-dev
  libgtest-dev libgmock-dev
)
cmake_options=()

is_release() { grep -qsx "VERSION_CODENAME=$1" /etc/os-release; }

# The gfx950 kernels need HIP's headers and LLVM 20 or later. ROCm 7 has both.
if [[ $(cat /opt/rocm/.info/version 2>/dev/null) =~ ^([7-9]|[1-9][0-9])\. &&
  -x /opt/rocm/llvm/bin/amdclang++ && -d /opt/rocm/include/hip ]]; then
  cmake_options+=(-DMLA_GFX950_CLANG=/opt/rocm/llvm/bin/amdclang++)
elif is_release noble && [[ ! -x /usr/bin/clang++-22 ]]; then # Ubuntu 24.04 has no LLVM 22.
  build_packages+=(libamdhip64-dev hipcc clang-20 lld-20 llvm-20)
  cmake_options+=(-DMLA_GFX950_CLANG=/usr/bin/clang++-20)
else
  build_packages+=(libamdhip64-dev hipcc clang-22 lld-22 llvm-22)
fi

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# Prints the comment at the top of the calling script if the first argument asks for help.
help_if_asked() {
  [[ ${1:-} == -h || ${1:-} == --help ]] || return 0
  sed -n '2,/^[^#]/s/^# \?//p' "$0"
  exit 0
}

apt_options=(-o DPkg::Lock::Timeout=300)

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -q "${apt_options[@]}" "$@")
  if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi >&2
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]; }

is_offered() { [[ $(LC_ALL=C apt-cache "${apt_options[@]}" policy "$1") =~ Candidate:\ [0-9] ]]; }

# Debian 12 has LLVM 22 only in its security archive, which a minimal system does not list. Once
# some packages came from there, later ones must too, since they pin each other's versions.
lacks_security_archive() {
  is_release bookworm && { [[ $* == *-22* ]] || is_installed clang-22; } &&
    [[ -z $(apt-cache madison clang-22) ]]
}

# Adds the archive for our own apt-get calls, and leaves /etc/apt as it is.
use_security_archive() {
  local list=$build_dir/apt-sources.list
  say "LLVM 22 is in Debian's security archive. Using that for this installation only."
  mkdir -p "$build_dir"
  {
    cat /etc/apt/sources.list 2>/dev/null || true
    echo 'deb http://deb.debian.org/debian-security bookworm-security main'
  } >"$list"
  apt_options+=(-o "Dir::Etc::SourceList=$list")
  apt_get update
}

# Installs those of the named packages that are missing. Touches nothing if none is.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This system has no apt-get. Going on as if it had the equivalents of: $*"
    return
  fi
  local package missing=() unknown=()
  for package in "$@"; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]} > 0)) || return 0

  ((EUID == 0)) || command -v sudo >/dev/null ||
    die "packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}"
  say "Installing with apt-get: ${missing[*]}"
  apt_get update || say "apt-get update failed. Going on with the package lists at hand."
  ! lacks_security_archive "${missing[@]}" || use_security_archive
  for package in "${missing[@]}"; do is_offered "$package" || unknown+=("$package"); done
  ((${#unknown[@]} == 0)) || die "apt's sources do not offer: ${unknown[*]}"
  apt_get install -y --no-install-recommends "${missing[@]}"
}

# Installs what the build needs, and the named packages.
# shellcheck disable=SC2120
install_build_packages() {
  install_packages "${build_packages[@]}" "$@"
}

# Likewise, with what the C++ tests need.
# shellcheck disable=SC2120
install_test_packages() {
  install_build_packages openssl python3-numpy "$@"
}

# One job a core, but no more than one for each 2 GiB: files that include gRPC need over 1 GiB.
job_count() {
  local cores by_memory
  cores=$(nproc)
  by_memory=$(awk '/^MemTotal:/ { print int($2 / 2097152 + 0.5) }' /proc/meminfo)
  echo "${MLA_JOBS:-$((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))}"
}

# Arguments go to cmake.
# shellcheck disable=SC2120
configure() {
  local first_time=(-G Ninja "${cmake_options[@]}")
  [[ ! -f $build_dir/CMakeCache.txt ]] || first_time=()
  say "Configuring $build_dir"
  cmake -S "$root" -B "$build_dir" "${first_time[@]}" "$@" >&2
}

# Arguments go to ctest. Many tests spend their time waiting, so one more runs than there are jobs.
# shellcheck disable=SC2120
run_tests() {
  local reports=$build_dir/test-reports status=0
  rm -rf "$reports"
  mkdir "$reports"
  ctest --test-dir "$build_dir" --parallel "$(($(job_count) + 1))" --output-on-failure \
    --no-tests=error --output-junit "$reports/ctest.xml" "$@" || status=$?
  python3 -B "$root/scripts/lib/count_tests.py" "$reports"
  return "$status"
}

# Builds the named targets, or all.
build() {
  say "Building ${*:-everything}"
  cmake --build "$build_dir" --parallel "$(job_count)" --target "${@:-all}" >&2
}
