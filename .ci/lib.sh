# What the checks share. Sourcing it moves to the top of the checkout, and makes $scratch.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scratch=$(mktemp -d)
passed=0
finish() {
  local status=$?
  jobs -p | xargs -r kill 2>/dev/null || true
  if ((status != 0)) && declare -F show_logs >/dev/null; then show_logs || true; fi
  rm -rf "$scratch"
  echo "$(basename "$0"): $passed passed, $((status != 0)) failed"
}
trap finish EXIT

# check FUNCTION: runs it, and stops the script at its first failing command.
check() {
  echo "--- ${1//_/ }"
  "$1"
  passed=$((passed + 1))
}

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

must() { "$@" || fail "$*"; }

must_not() { if "$@"; then fail "should have failed: $*"; fi; }

# eventually COMMAND...: the deadline is long, since only a failure ever waits for it.
eventually() {
  local deadline=$((SECONDS + 90))
  until "$@" 2>"$scratch/attempt"; do
    ((SECONDS < deadline)) || fail "never came true: $* $(cat "$scratch/attempt")"
    sleep 0.1
  done
}

# is TEXT COMMAND...: whether COMMAND prints just TEXT.
is() {
  local printed
  printed=$("${@:2}") && [[ $printed == "$1" ]] || { echo "got: $printed" >&2; return 1; }
}

# shows PATTERN COMMAND...: whether a line of COMMAND's output matches.
shows() { grep -Eq -- "$1" <<<"$("${@:2}" 2>&1)"; }

# echoes PORT: whether a line sent to that TCP port of loopback comes back.
echoes() (
  exec 3<>"/dev/tcp/127.0.0.1/$1" && echo "ping $1" >&3 && read -r -t 60 reply <&3 &&
    [[ $reply == "ping $1" ]]
)

refuses() { shows 'Connection refused' env LC_ALL=C bash -c ": <>/dev/tcp/127.0.0.1/$1"; }

# carries PORT BYTES: whether that many random bytes, and their end, come back from an echo.
carries() {
  head -c "$2" /dev/urandom >"$scratch/sent"
  socat -t 60 -T 60 - "TCP:127.0.0.1:$1" <"$scratch/sent" >"$scratch/received" &&
    cmp "$scratch/sent" "$scratch/received"
}

# Answers for by-dns.test, and for nothing else, on loopback. Only for a network of the check's own.
start_dns() {
  dnsmasq --keep-in-foreground --conf-file=/dev/null --pid-file= --no-resolv --no-hosts \
    --bind-interfaces --listen-address=127.0.0.1 --local=/#/ --host-record=by-dns.test,127.0.0.1 &
  eventually is 127.0.0.1 dig +short @127.0.0.1 by-dns.test
}

# relay_config [SPOOL OPTION]: relays lines from port 5514 to port 6514, through a spool.
relay_config() {
  cat <<TOML
[listener.relay]
bind = "127.0.0.1:5514"
pipeline = ["line", { type = "forward", to = "collectors", per = "frame" }]

[upstream.collectors]
servers = ["127.0.0.1:6514"]
spool = { size = "16MiB"${1:+, $1} }
TOML
}

# spool_lines COMMAND...: sends lines to that relay, whose server is down. COMMAND runs pipewright.
spool_lines() {
  seq -f 'line %g' 1000 >"$scratch/lines"
  must refuses 6514
  eventually socat -u "$scratch/lines" TCP:127.0.0.1:5514
  eventually is 1000 spooled_frames "$@"
}
spooled_frames() {
  "$@" status --json | python3 -c 'import json, sys; print(json.load(sys.stdin)["upstreams"][0]["spool"]["frames"])'
}

# collect_lines COMMAND...: is that relay's server until the lines have come, in order and once.
collect_lines() {
  : >"$scratch/collected"
  socat -u TCP-LISTEN:6514,bind=127.0.0.1,reuseaddr,fork "OPEN:$scratch/collected,append" &
  local server=$!
  eventually is 0 spooled_frames "$@"
  eventually cmp "$scratch/lines" "$scratch/collected"
  kill $server
  wait $server || true
}

# For use under rigs/with-systemd.
inside() { $INSIDE "$@"; }
property() { inside systemctl show --value --property "$1" pipewright.service; }
journal() { inside journalctl --no-pager --unit pipewright.service "$@"; }
