#!/usr/bin/env bash
# Whatever is done to the units or the package, a sandbox keeps its files, processes, limits and network.
# It installs and purges ./sandfleet.deb, so it is for the throwaway machine of check_restarts.py.
set -Eeuo pipefail
trap 'journalctl --no-pager --lines=12 --unit="sandfleet-*"; echo "line $LINENO failed: $BASH_COMMAND"' ERR
readonly timeout_seconds=180 cgroups=/sys/fs/cgroup/system.slice/sandfleet-sandboxes.service
# A sandbox's name for this machine's loopback, which is all the network that there is.
readonly page=http://198.19.0.2:8080/page

eventually() {
    local deadline=$((SECONDS + timeout_seconds))
    until "$@" >/tmp/said 2>&1; do
        ((SECONDS < deadline)) || { cat /tmp/said; echo "gave up waiting for: $*"; return 1; }
        sleep 1
    done
}
fails() { ! "$@"; }
says() { [[ $("${@:2}") == *"$1"* ]]; }
pid_of() { systemctl show --property=MainPID --value "sandfleet-$1"; }
has_new_process() { [[ $(pid_of "$1") != @(0|"$2") ]]; }

set_up() {
    dpkg --install sandfleet.deb
    sandfleet init cluster --node 127.0.0.1
    cp -r cluster/nats-* /etc/sandfleet/nats
    cp -r cluster/server-* /etc/sandfleet/server
    cp cluster/{ca.pem,worker.env} /etc/sandfleet
    systemctl enable --now sandfleet-nats sandfleet-server
    # shellcheck source=/dev/null
    . cluster/admin.env
    eventually sandfleet token list
    join_token=$(sandfleet token create --role join)
    echo "SANDFLEET_JOIN_TOKEN=$join_token" >/etc/sandfleet/agent.env
    echo SANDFLEET_ALLOW_OUTBOUND=127.0.0.1 >>/etc/sandfleet/agent.env
    mkdir site && echo a page >site/page && busybox httpd -p 127.0.0.1:8080 -h site
    systemctl enable --now sandfleet-agent
    eventually says cgroup-v2 sandfleet worker list --json
}

start_executor() {
    local folder=/etc/sandfleet/executors/ci
    install -d -m 700 $folder
    echo "SANDFLEET_TOKEN=$(sandfleet token create --role executor --pool ci)" >$folder/executor.env
    sandfleet token create --role join --pool ci >$folder/join-token
    cat >$folder/programs.toml <<'END'
create = ["sh", "-c", "echo $0 $1 booting >>~/machines", "{id}", "{group}"]
delete = ["true", "{id}"]
list = ["sh", "-c", "touch ~/machines && cat ~/machines"]
END
    sandfleet pool set ci min_machines=1 groups.small.cpu_millis=1000 groups.small.memory_mib=1024
    systemctl enable --now sandfleet-executor@ci
    eventually grep ci-small- /var/lib/sandfleet-executor/ci/machines
}

# renew_agent COMMAND...: it gives the agent a new process.
renew_agent() {
    local agent
    agent=$(pid_of agent)
    echo "== after $SECONDS s: $*"
    "$@"
    eventually has_new_process agent "$agent"
    eventually says 'connected as' journalctl "_PID=$(pid_of agent)"
}

fetches() { says 'a page' sandfleet sandbox exec "$1" -- busybox wget -qO- $page; }
is_frozen() { grep -qx 'frozen 1' "$cgroups"/sandfleet-????????????????/cgroup.events; }

# survives COMMAND...: it renews the agent, and leaves the sandbox as it was.
survives() {
    renew_agent "$@"
    eventually says 'a note' sandfleet sandbox exec kept -- cat note
    fetches kept
    [ "$(cat "$cgroup"/{cgroup.procs,memory.max,cpu.max})" = "$as_it_was" ]
    sandfleet run --cpu-millis 400 -- true
}

stop_reload_and_start() {
    systemctl stop sandfleet-agent
    systemctl daemon-reload
    systemctl start sandfleet-agent
}

upgrade() {
    local nats executor server
    nats=$(pid_of nats) executor=$(pid_of executor@ci) server=$(pid_of server)
    dpkg --install sandfleet.deb
    [ "$(pid_of nats)" = "$nats" ]
    has_new_process executor@ci "$executor"
    has_new_process server "$server"
}

stays_paused_through_a_restart() {
    sandfleet sandbox pause "$1"
    eventually is_frozen
    renew_agent systemctl restart sandfleet-agent
    is_frozen
    sandfleet sandbox resume "$1"
    eventually says 'a note' sandfleet sandbox exec "$1" -- cat note
    fails is_frozen
    fetches "$1"
}

# busybox gives up root by itself, so the program that is setuid is this machine's `id`.
make_image() {
    mkdir -p image/{bin,etc}
    install -d -o 1000 image/home/user
    # shellcheck disable=SC2046 # one word for each library
    cp --dereference --parents /usr/bin/id $(ldd /usr/bin/id | grep -o '/[^ ]*') image
    chmod u+s image/usr/bin/id
    cp /bin/busybox image/bin && chroot image /bin/busybox --install -s /bin
    printf '%s\n' root:x:0:0::/:/bin/sh user:x:1000:1000::/home/user:/bin/sh >image/etc/passwd
}

run_images() {
    fails says sandfleet/images sandfleet worker list --json
    install -D -m 644 -t /etc/systemd/system/sandfleet-agent.service.d /usr/share/sandfleet/images.conf
    survives stop_reload_and_start
    eventually says sandfleet/images sandfleet worker list --json
    make_image
    sandfleet template add small --image image --driver runc --cpu-millis 400 --memory-mib 128 --disk-mib 64
    sandfleet sandbox create --id layered --ttl 1h --template small --network outbound
    sandfleet sandbox exec layered -- sh -c 'echo a note >note'
    says 'uid=1000(user) gid=1000 euid=0(root)' sandfleet sandbox exec layered -- /usr/bin/id
    # Its first packet comes only after the restart.
    stays_paused_through_a_restart layered
    sandfleet sandbox snapshot layered --name noted
    sandfleet sandbox release layered
    says 'a note' sandfleet run --template noted -- cat note
    eventually fails says loop losetup --all
}

set_up
start_executor
says sandfleet/outbound sandfleet worker list --json
says refused sh -c "sandfleet run --network outbound --deny 0.0.0.0/0 -- busybox wget $page 2>&1 || true"
sandfleet sandbox create --id kept --ttl 1h --memory-mib 128 --network outbound -- \
    sh -c 'echo a note >note; exec sleep infinity'
eventually says 'a note' sandfleet sandbox exec kept -- cat note
fetches kept
cgroup=$(echo "$cgroups"/sandfleet-????????????????)
as_it_was=$(cat "$cgroup"/{cgroup.procs,memory.max,cpu.max})
[ "$(cat "$cgroup/memory.max")" = $((128 << 20)) ]

survives systemctl restart sandfleet-agent
survives systemctl kill --signal=KILL sandfleet-agent
survives stop_reload_and_start
survives upgrade
fails systemctl restart sandfleet-sandboxes
stays_paused_through_a_restart kept
run_images

echo "== one sandbox runs out of memory"
sandfleet sandbox create --id greedy --memory-mib 64 -- tail /dev/zero
eventually says out_of_memory sandfleet sandbox get greedy --json
systemctl set-property sandfleet-sandboxes MemoryMax=1000M
survives systemctl restart sandfleet-agent
says '"memory_mib":900' sh -c 'sandfleet worker list --json | tr -d " "'

echo "== an adopted sandbox is released, and another is left for the package's removal"
sandfleet sandbox release kept
eventually test ! -e "$cgroup"
sandfleet sandbox create --id last --ttl 1h
dpkg --purge sandfleet
eventually test ! -e $cgroups
fails systemctl is-active sandfleet-{agent,executor@ci,nats,server}
test -d /var/lib/sandfleet-nats/jetstream
echo "restarts.sh has passed"
