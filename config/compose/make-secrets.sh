#!/bin/sh
# make-secrets.sh FOLDER [--show]: makes the stack's secrets, once, and with --show prints them.
set -eu
for name in admin-token grafana-password secret; do
    if [ ! -s "$1/$name" ]; then
        od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$1/$name"
        # Each container that mounts the volume runs as a different user.
        chmod 644 "$1/$name"
    fi
    if [ "${2:-}" = --show ]; then
        echo "$name: $(cat "$1/$name")"
    fi
done
