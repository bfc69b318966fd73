#!/usr/bin/env bash
# stack.sh compose|kubernetes HOPWISE: runs a package's config files as they are, and checks them.
# It must be the first process of new mount, network and PID namespaces, so all ends when it does.
set -euo pipefail
[[ $$ == 1 ]] || { echo "run this through unshare, as packages.rs does"; exit 2; }
hopwise=$2
PATH=$PATH:/usr/sbin
unset HOPWISE_ADMIN_TOKEN

ip link set lo up
mount -t tmpfs tmpfs /run
export TMPDIR=/run RESOLV_MULTI=on
echo "hosts: files" >/run/nsswitch.conf
cat >/run/hosts <<HOSTS
127.0.0.1 localhost gateway valkey hopwise-valkey
127.0.0.2 replicas hopwise-replicas
127.0.0.3 replicas hopwise-replicas
HOSTS
mount --bind /run/nsswitch.conf /etc/nsswitch.conf
mount --bind /run/hosts /etc/hosts

# await PATTERN COUNT CURL_ARGUMENTS...: until that many lines of the answer match.
await() {
    local pattern=$1 count=$2 deadline=$((SECONDS + 60))
    shift 2
    until [[ $(curl --silent --noproxy '*' --max-time 20 "$@" | grep -cE "$pattern") == "$count" ]]; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $pattern"; exit 1; }
        sleep 0.2
    done
}

valkey-server --save "" >/dev/null &
for host in 127.0.0.2 127.0.0.3; do
    "$hopwise" sim --replicas 1 --host $host --port 8000 --per-request-metrics &
done

if [[ $1 == compose ]]; then
    secrets=/run/hopwise config=config/compose/hopwise.toml
    mkdir $secrets
    config/compose/make-secrets.sh $secrets
    prometheus --config.file=config/compose/prometheus.yml --storage.tsdb.path=/run/prometheus --log.level=warn &
else
    secrets=/run/secrets config=/run/config/hopwise.toml
    mkdir $secrets /run/config
    for name in admin-token secret api-keys; do echo "the-$name" >$secrets/$name; done
    sed -n '/^  hopwise.toml: |/,/^---/s/^    //p' config/kubernetes.yaml >$config
fi
"$hopwise" serve --config $config &

chat=(gateway:8700/v1/chat/completions --json '{"model": "sim", "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}')
await '^ready$' 1 gateway:8701/readyz
await admin_token 1 gateway:8701/metrics
await '^hopwise_(store_up|replica_available.*) 1$' 3 gateway:8701/metrics --oauth2-bearer "$(cat $secrets/admin-token)"
if [[ $1 == compose ]]; then
    await '"completion_tokens":2' 1 "${chat[@]}" --header 'x-hopwise-class: interactive'
    await ',"2"]' 1 localhost:9090/api/v1/query --data 'query=sum(hopwise_replica_available)'
    await '"alerting"' 1 localhost:9090/api/v1/rules
else
    await invalid_api_key 1 "${chat[@]}"
    await '"completion_tokens":2' 1 "${chat[@]}" --oauth2-bearer the-api-keys
fi
