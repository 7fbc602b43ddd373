#!/bin/sh
# usage: bundle.sh DEPS TARGET
# Copies what an installed Taper needs from the packages unpacked under DEPS, where the system lacks it.
set -eu
mkdir -p "$2"
system=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p)

for library in "$1"/lib/lib*.so.*; do
    name=${library##*/}
    case $name in liblua* | *.so.*.*) continue ;; esac
    [ ! -e "$library" ] || echo "$system" | grep -qF "$name " || cp -L "$library" "$2/"
done
[ ! -e "$1/usr/bin/luajit" ] || command -v luajit >/dev/null || cp -L "$1/usr/bin/luajit" "$2/"
[ ! -e "$1/usr/share/lua/5.1/argparse.lua" ] || cp -L "$1/usr/share/lua/5.1/argparse.lua" "$2/"
