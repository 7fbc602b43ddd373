#!/bin/sh
# Runs Taper from a checkout, with the packages unpacked under build/deps ahead of the system's.
build=$(dirname "$(dirname "$(readlink -f "$0")")")
deps=$build/deps/usr
LUA_PATH="$build/../lua/?.lua;$build/../lua/?/init.lua;$build/lua/?.lua;$deps/share/lua/5.1/?.lua;$deps/share/lua/5.1/?/init.lua;$deps/share/luajit-2.1/?.lua;$deps/share/luajit-2.1.0-beta3/?.lua;${LUA_PATH:-;}"
LUA_CPATH="$build/lib/?.so;$deps/lib/$(uname -m)-linux-gnu/lua/5.1/?.so;${LUA_CPATH:-;}"
export LUA_PATH LUA_CPATH
luajit=$deps/bin/luajit
[ -x "$luajit" ] || luajit=luajit
# TAPER_UNDER is a command to run under, such as "gdb --args" or "compute-sanitizer".
exec ${TAPER_UNDER:-} "$luajit" "$build/../lua/taper/cli/main.lua" "$@"
