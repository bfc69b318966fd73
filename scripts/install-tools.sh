#!/usr/bin/env bash
# Installs the programs that the checks use and this machine lacks: from apt, which needs root,
# and from conda-forge into .cache/bin.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.cache/bin:$PATH:/usr/sbin"

packages=()
need() { command -v "$1" >/dev/null || packages+=("$2"); }
need chromium chromium
need curl curl
need ip iproute2
need nginx nginx-light
need prometheus prometheus
need shellcheck shellcheck
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
if ((${#packages[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

# Only the named programs are linked, so that the environment's libraries shadow nothing.
from_conda() {
    local package=$1 prefix=$PWD/.cache/${1%%=*}
    shift
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$package"
    mkdir -p .cache/bin
    for program; do
        ln -sf "$prefix/bin/$program" .cache/bin/
    done
}

command -v etcd >/dev/null || from_conda etcd=3.4.16 etcd
command -v kube-apiserver >/dev/null || from_conda kubernetes-server=1.34.3 kube-apiserver
# Debian 12 has no Valkey, and a Node.js too old for OpenAI's SDK.
command -v valkey-server >/dev/null || from_conda valkey-server=9.1.0 valkey-server
node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null ||
    from_conda nodejs=22.12.0 node npm
