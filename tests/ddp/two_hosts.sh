# two_hosts.sh PYTHON COMMAND...: runs the command under torchrun on two hosts, one rank on each.
# Start it in new network and process namespaces. That is the first host, and it makes the second.
set -euo pipefail
python=$1
shift

read -r second < <(unshare --net sh -c 'echo $$; exec sleep infinity')
ip link add link0 type veth peer name link1 netns "$second"

host() {
  local node=$1 inside=(nsenter --net="/proc/$2/ns/net")
  shift 2
  "${inside[@]}" ip link set lo up
  "${inside[@]}" ip address add "192.0.2.$((node + 1))/24" dev "link$node"
  "${inside[@]}" ip link set "link$node" up
  GLOO_SOCKET_IFNAME=link$node "${inside[@]}" "$python" -m torch.distributed.run \
    --nnodes=2 --node-rank="$node" --master-addr=192.0.2.1 --log-dir=/dev/null --no-python "$@"
}

host 1 "$second" "$@" &
other=$!
host 0 $$ "$@"
wait "$other"
