#!/bin/sh
# usage: tool.sh DIR NAME [ARGUMENT...]
# Runs a linter, after fetching it into DIR if need be. Versions are pinned, since each judges a little differently.
set -eu
mkdir -p "$1"
tools=$(cd "$1" && pwd)
name=$2
shift 2

from_apt() { flock "$tools/.lock" "$(dirname "$0")/fetch.sh" "$tools" "$@" >&2; }

from_conda() {
    [ ! -x "$tools/$name/bin/$name" ] || return 0
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "taper: $name comes from conda-forge. Install micromamba, or put $name on PATH" >&2
        exit 1
    }
    echo "fetching $1" >&2
    flock "$tools/.lock" "$conda" create --yes --quiet --prefix "$tools/$name" --override-channels -c conda-forge "$1" >&2
}

case $name in
clang-format | clang-tidy)
    command -v "$name-14" >/dev/null && exec "$name-14" "$@"
    from_apt "$name-14"
    LD_LIBRARY_PATH="$tools/lib" exec "$tools/usr/lib/llvm-14/bin/$name" "$@"
    ;;
luacheck)
    command -v luacheck >/dev/null && exec luacheck "$@"
    from_apt luajit lua-check lua-argparse lua-filesystem
    modules=$tools/usr/share/lua/5.1
    LUA_PATH="$modules/?.lua;$modules/?/init.lua" LUA_CPATH="$tools/usr/lib/$(uname -m)-linux-gnu/lua/5.1/?.so" \
        exec "$tools/usr/bin/luajit" "$tools/usr/bin/luacheck" "$@"
    ;;
ruff) package=ruff ;;
lua-language-server) package=lua-language-server=3.17 ;;
esac
command -v "$name" >/dev/null && exec "$name" "$@"
from_conda "$package"
exec "$tools/$name/bin/$name" "$@"
