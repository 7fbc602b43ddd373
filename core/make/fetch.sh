#!/bin/sh
# usage: fetch.sh DIR PACKAGE...
# Unpacks Debian packages under DIR, with the dependencies that this machine lacks. Needs no root.
set -eu
root=$1
shift
mkdir -p "$root/.unpacked"
root=$(cd "$root" && pwd)

missing=
for package; do
    [ -e "$root/.unpacked/$package" ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "taper: this system has no apt-get. Install its equivalents of these Debian packages:$missing" >&2
    exit 1
fi

echo "fetching$missing"
state=$root/../apt
mkdir -p "$state/lists/partial" "$state/archives/partial"
apt() {
    apt-get -qq -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state" -o Dir::Cache::Archives="$state/archives" \
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
[ -e "$state/updated" ] || { apt update && touch "$state/updated"; }
# shellcheck disable=SC2086
apt install --yes --download-only --reinstall --no-install-recommends $missing
for archive in "$state"/archives/*.deb; do
    dpkg -x "$archive" "$root"
    rm "$archive"
done
for package in $missing; do touch "$root/.unpacked/$package"; done
