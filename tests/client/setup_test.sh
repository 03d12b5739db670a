#!/usr/bin/env bash
# The scripts install exactly what is missing. Stand-ins play the package tools.
set -euo pipefail
setup=$(realpath "$(dirname "$0")/../../scripts/lib/setup.sh")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

stand_in() {
  printf '#!/bin/sh\n%s\n' "$2" >"$1"
  chmod +x "$1"
}
stand_in dpkg-query 'case "$*" in *present) echo installed ;; *removed) echo config-files ;; esac'
stand_in apt-cache 'case "$*" in *unheard-of) ;; *) echo "  Candidate: 1.0" ;; esac'
stand_in apt-get 'echo "$*" >>calls'
stand_in sudo 'exec "$@"'

install() {
  rm -f calls
  # shellcheck disable=SC2016  # The inner shell expands these.
  PATH=$scratch:$PATH bash -euc 'source "$0"; install_packages "$@"' "$setup" "$@" 2>said
}

set -x
install present
[[ ! -e calls && ! -s said ]]

install present absent removed
grep -q 'Installing with apt-get: absent removed$' said
grep -q 'install -y --no-install-recommends absent removed$' calls

if install absent unheard-of; then exit 1; fi
grep -q 'do not offer: unheard-of$' said
[[ $(<calls) != *install* ]]

# On a Debian 12 that lists no security archive, an installed LLVM 22 does not stand in for it.
stand_in dpkg-query 'case "$*" in *clang-22) echo installed ;; esac'
stand_in apt-cache 'case "$*" in *SourceList* | *policy\ clang-22) echo "  Candidate: 1.0" ;; esac'
stand_in grep 'case "$*" in *=bookworm*) ;; *) exit 1 ;; esac'
MLA_BUILD_DIR=$scratch install clang-tidy-22
grep -q 'SourceList=.* install -y --no-install-recommends clang-tidy-22$' calls
