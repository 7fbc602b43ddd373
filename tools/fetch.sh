#!/bin/sh
# usage: fetch.sh DIR PACKAGE...
# Makes Debian packages available without root. Fetching starts only when one is missing. From then on they are all
# unpacked under DIR, with the dependencies that the system lacks, so that DIR can move to a machine with no network.
# Their shared libraries are linked into DIR/lib.
set -eu
mkdir -p "$1/.unpacked" "$1/lib"
root=$(cd "$1" && pwd)
shift

fail() {
    echo "taper: $*" >&2
    exit 1
}

has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }

# Without dpkg, a package counts as installed if the system has what it provides.
installed() {
    if has_apt; then
        dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
        return
    fi
    library=$(echo "$1" | sed -E 's/^zlib1g/libz/; s/-openssl//; s/[0-9]*-(dev|pthread)$|-?[0-9]+$//')
    case $1 in
    luajit | libluajit*) command -v luajit >/dev/null ;;
    node-*) ;; # only the plots of pages need it
    lua-*) luajit -e "os.exit(package.searchpath('${1#lua-}', package.path) ~= nil)" 2>/dev/null ;;
    *-dev) echo 'int main(void) { return 0; }' | ${CC:-cc} -x c - "-l${library#lib}" -o "$root/.probe" 2>/dev/null ;;
    *) PATH=$PATH:/sbin:/usr/sbin ldconfig -p | grep -q "${library}[a-z]*\.so" ;;
    esac
}

need_compiler() {
    echo '#include <stdio.h>' | ${CC:-cc} -E - >/dev/null 2>&1 && return
    has_apt && [ "$(id -u)" = 0 ] || fail "there is no C compiler. Install these packages, or their like: gcc libc6-dev"
    apt-get -qq update && apt-get -qq install --yes --no-install-recommends gcc libc6-dev
}

# Runs apt with package lists and archives of our own, so that it needs no root.
state=$(dirname "$root")/apt
apt() {
    apt-get -qq -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state" -o Dir::Cache::Archives="$state/archives" \
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
download() { apt install --yes --download-only --reinstall --no-install-recommends "$@"; }

has_lists() { ls "$state"/lists/*Release >/dev/null 2>&1; }

unpack() {
    echo "fetching $*"
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    # The lists may be absent or stale.
    { has_lists && download "$@" >/dev/null 2>&1; } || { apt update && download "$@"; } || return
    for archive in "$state"/archives/*.deb; do
        [ -e "$archive" ] || return
        # The C library must stay the system's.
        case ${archive##*/} in libc6* | libc-*) ;; *) dpkg -x "$archive" "$root" || return ;; esac
        rm "$archive"
    done
    for package; do touch "$root/.unpacked/$package"; done
}

# A package's link may be absolute, and then it means a file under the root.
link_libraries() {
    for file in "$root"/lib/*-linux-gnu/lib*.so* "$root"/usr/lib/*-linux-gnu/lib*.so* \
        "$root"/usr/lib/*-linux-gnu/openblas-pthread/libopenblas.so.*; do
        target=$(readlink "$file" || true)
        case $target in /*) target=$root$target ;; *) target=$file ;; esac
        [ ! -e "$target" ] || ln -sfr "$target" "$root/lib/${file##*/}"
    done
}

need_compiler
wanted= missing=
for package; do
    [ ! -e "$root/.unpacked/$package" ] || continue
    wanted="$wanted $package"
    installed "$package" || missing="$missing $package"
done

if ! has_apt; then
    [ -z "$missing" ] || fail "this system has no apt-get. Install its equivalents of these Debian packages:$missing"
elif [ -n "$missing" ] || { [ -n "$wanted" ] && has_lists; }; then
    # shellcheck disable=SC2086
    unpack $wanted || [ -z "$missing" ] ||
        fail "could not fetch these packages:$missing. Install them, or run make where there is a network and copy $root"
fi
link_libraries
