#!/bin/bash
# Mounts a container's file system. pyxis.c runs this, in a private mount namespace.
set -euo pipefail
root=$1 image=$2 home=$3 mounts=$4
site=$(dirname "$root")

# The cluster's /images, /data and /runs lie in a folder, so that this machine need not have them.
on_host() {
    if [ "$1" != / ] && [ -e "$site/shared$1" ]; then found=$site/shared$1; else found=$1; fi
    [ -e "$found" ] || { echo "$1: No such file or directory" >&2; exit 1; }
}

bind() {
    local source target flags
    IFS=: read -r source target flags <<< "$1"
    on_host "$source"
    target=$root${target:-$source}
    if [ ! -e "$target" ]; then
        if [ -d "$found" ]; then mkdir -p "$target"; else install -D /dev/null "$target"; fi
    fi
    mount --no-mtab --rbind ${flags:+--options "${flags//+/,}"} "$found" "$target"
}

on_host "$image"
mount --no-mtab --types tmpfs --make-unbindable container "$root"
cp --archive "$found/." "$root"
IFS=, read -ra asked <<< "$mounts"
mapfile -t own < <(cat "$root/.mounts" "$site/mounts")
for each in "${own[@]}" ${home:+"$home"} "${asked[@]}"; do bind "$each"; done
