#!/usr/bin/env bash
# Checks builds of the C++ kernel that an AVX2 machine does not run by itself.
#
#   tests/native/check.sh [avx512] [neon] [no-avx] [clang] [address] [thread]     (default: all)
#
# neon needs Debian's g++-aarch64-linux-gnu and qemu-user; no-avx needs qemu-user; clang needs clang++.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source=$here/../../quantopt/ops/csrc
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
avx2=(-mavx2 -mfma -mf16c)

build() {  # compiler, instruction set, flags
  "$1" -std=c++17 -O2 -ffp-contract=off -pthread -Wno-psabi -I"$source" -DQUANTOPT_"$2" \
    -DQUANTOPT_TABLE=rules "${@:3}" "$source/kernel.cc" "$here/kernel_check.cc" -o "$out/check"
}

agrees() {  # The output of a command must be that of the plain AVX2 build.
  "$@" >"$out/found"
  diff "$out/${expected:-expected}" "$out/found" | head
}

build c++ avx2 "${avx2[@]}" -O1
"$out/check" >"$out/expected"
[ $# -gt 0 ] || set -- avx512 neon no-avx clang address thread
for mode; do
  case $mode in
    avx512)
      build c++ avx512 "${avx2[@]}" -O1 -include "$here/avx512_emulation.h"
      agrees "$out/check" ;;
    neon)
      build aarch64-linux-gnu-g++ neon -static
      agrees qemu-aarch64 "$out/check" ;;
    no-avx)  # It has no fused multiply-add, so its last bits are its own: compare it with itself.
      build c++ sse2
      "$out/check" >"$out/native"
      expected=native agrees qemu-x86_64 -cpu qemu64 "$out/check" ;;
    clang)
      build clang++ avx2 "${avx2[@]}"
      agrees "$out/check" ;;
    address)
      build c++ avx2 "${avx2[@]}" -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
      agrees "$out/check" ;;
    thread)
      build c++ avx2 "${avx2[@]}" -O1 -fsanitize=thread
      agrees setarch -R "$out/check" ;;
    *) echo "Unknown check '$mode': choose from avx512, neon, no-avx, clang, address, thread." >&2; exit 2 ;;
  esac
  echo "$mode: $(wc -l <"$out/expected") cases agree"
done
