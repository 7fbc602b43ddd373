#!/bin/sh
# Runs the Taper that is installed around this file.
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")
modules=$prefix/share/lua/5.1
bundled=$prefix/lib/lua/5.1/taper
export LUA_PATH="$modules/?.lua;$modules/?/init.lua;$bundled/?.lua;${LUA_PATH:-;}"
export LUA_CPATH="$prefix/lib/lua/5.1/?.so;${LUA_CPATH:-;}"
luajit=$bundled/luajit
[ -x "$luajit" ] || luajit=luajit
exec "$luajit" "$modules/taper/cli/main.lua" "$@"
