# shellcheck shell=bash
# Tools that the checks need and that are installed inside the checkout. Source setup.sh first.
# shellcheck disable=SC2154  # setup.sh sets root and apt_options.

# install_venv FOLDER REQUIREMENTS: a Python environment with those packages. One that has them and
# more is kept.
install_venv() {
  local wanted
  wanted=$(<"$2")
  [[ ! -f $1/installed.txt ]] || grep -qvxFf "$1/installed.txt" <<<"$wanted" || return 0
  say "Installing with pip, into $1: $(xargs <<<"$wanted")"
  /usr/bin/python3 -m venv --clear "$1"
  xargs "$1/bin/pip" install --quiet --no-compile --no-cache-dir <<<"$wanted"
  echo "$wanted" >"$1/installed.txt"
}

# Debian 12 has none of these. The chart's tests match the words of this helm's errors.
conda_tools=(buf=1 docker-compose etcd kubernetes-client=1.34 kubernetes-helm=4.2 kubernetes-server=1.34)

install_conda_tools() {
  local tools=$root/.tools
  [[ $(cat "$tools/installed.txt" 2>/dev/null) != "${conda_tools[*]}" ]] || return 0
  if ! command -v micromamba >/dev/null; then
    say "There is no micromamba. Tests that need these are skipped unless they are on PATH: ${conda_tools[*]}"
    return
  fi
  say "Installing from conda-forge, into $tools: ${conda_tools[*]}"
  rm -rf "$tools"
  micromamba create --quiet --yes --prefix "$tools" --channel conda-forge "${conda_tools[@]}" >&2
  echo "${conda_tools[*]}" >"$tools/installed.txt"
}

# install_current_grpc FOLDER: conda-forge's newest gRPC, with its protobuf and Abseil.
install_current_grpc() {
  [[ ! -x $1/bin/grpc_cpp_plugin ]] || return 0
  command -v micromamba >/dev/null || die "gRPC from conda-forge needs micromamba on PATH"
  say "Installing from conda-forge, into $1: libgrpc"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge libgrpc >&2
}

# Unpacked and not installed, which would start a service.
install_prometheus() {
  local tools=$root/.tools scratch
  if [[ -x $tools/bin/promtool ]] || ! command -v apt-get >/dev/null; then return; fi
  say "Unpacking Debian's prometheus into $tools"
  scratch=$(mktemp -d)
  (
    cd "$scratch" || exit
    download() { apt-get -q "${apt_options[@]}" -o APT::Sandbox::User=root download prometheus >&2; }
    download || { apt_get update && download; }
    dpkg -x prometheus_*.deb .
    install -D -t "$tools/bin" usr/bin/prometheus usr/bin/promtool
  )
  rm -rf "$scratch"
}
