"""The shell scripts behind a sandbox that is only reached by commands. They run under dash, bash and BusyBox.

Each is given its values as variables, and starts after `PRELUDE`. It exits with one of `CODES`, or with 0.
"""

from backstay.sandbox.base import MAX_ENTRIES, MAX_FILE, MAX_FOUND_BYTES, SEARCH_SECONDS
from backstay.sandbox.output import KEPT, MAX_OUTPUT, SHELL
from backstay.sandbox.protected import SETTINGS

CODES = {
    70: "file_not_found",
    71: "is_directory",
    72: "not_a_directory",
    73: "not_a_file",
    74: "permission_denied",
    75: "invalid_path",
}
NO_ROOT = 76
IS_SETTINGS = 77
TOO_SLOW = 78

# Sets $p to $path with its links followed, and $above to the nearest folder of it that exists.
PRELUDE = f"""
cd -P "$root" || exit {NO_ROOT}
root=${{PWD%/}} p=${{PWD%/}}/$path rest= links=0 blocked= mode=
until [ -d "${{p:=/}}" ]; do
  if [ -L "$p" ]; then
    [ $((links += 1)) -le 40 ] && target=$(readlink "$p") || exit 75
    case $target in /*) p=$target;; *) p=${{p%/*}}/$target;; esac
  else rest=/${{p##*/}}$rest p=${{p%/*}}; fi
done
cd -P "$p" || exit 74
above=${{PWD%/}} p=${{PWD%/}}$rest
case $rest/ in */../*) exit 75;; esac
case $p/ in "$root"/*) ;; *) exit 75;; esac
first=${{rest#/}}; [ "$first" = "${{first%%/*}}" ] || [ ! -e "$above/${{first%%/*}}" ] || blocked=1
exists() {{ [ -z "$blocked" ] || exit 72; [ -e "${{p:-/}}" ] || exit 70; }}
is_file() {{ exists; [ ! -d "$p/" ] || exit 71; [ -f "$p" ] || exit 73; }}
is_folder() {{ exists; [ -d "$p/" ] || exit 72; [ -r "$p/" ] || exit 74; }}
may_change() {{
  case /$path/$p/ in */{SETTINGS}/*) exit {IS_SETTINGS};; esac
  [ ! "$p" -ef "$root/{SETTINGS}" ] || exit {IS_SETTINGS}
}}
"""

RESOLVE = 'printf %s "${p#"$root"}"'
_INFO = "stat -c '%f %s %Y %n//'"
STAT = f'exists; {_INFO} "${{p:-/}}"'
ENTRIES = f"is_folder; find . -mindepth 1 -maxdepth 1 -exec {_INFO} {{}} + 2>/dev/null | head -n {MAX_ENTRIES}"
READ = 'is_file; [ -r "$p" ] || exit 74; tail -c +$((start + 1)) "$p" 2>/dev/null | head -c "$size"'
DELETE = 'may_change; is_file; rm -f "$p" || exit 74'

# The data arrives in one or more pieces, and the last call puts the draft in the file's place.
WRITE = """
may_change; [ -z "$blocked" ] || exit 72
if [ -e "${p:-/}" ]; then
  is_file; mode=$(stat -c %a "$p"); [ -w "$p" ] && [ $((0$mode & 0222)) != 0 ] || exit 74
  umask 077
fi
mkdir -p "${p%/*}/" && cd "${p%/*}/" && true >>"$draft" || exit 74
trap 'rm -f "$draft"' EXIT
printf %s "$data" | base64 -d >>"$draft" || exit
[ -n "$last" ] || { trap - EXIT; exit; }
if [ -n "$mode" ]; then chown "$(stat -c %u:%g "$p")" "$draft" 2>/dev/null; chmod "$mode" "$draft" || exit; fi
sync "$draft" 2>/dev/null
mv -f "$draft" "$p"
"""
DISCARD = 'rm -f "${p%/*}/$draft"'

# grep only narrows the list. Files with a UTF-16 byte order mark stay on it, since grep cannot read them.
FIND = rf"""
is_folder; export LC_ALL=C
set -- -name ''; for name in $skipped; do set -- "$@" -o -name "$name"; done
set -- . -mindepth 1 -type d \( "$@" \) -prune -o -type f -name "$names"
[ -z "$sized" ] || set -- "$@" -size -{MAX_FILE + 1}c
bom=$(printf '^\377\376|^\376\377') list='printf "%s\0" "$@"'
each='grep -l "$flags" -e "$text" "$@" | tr "\n" "\0"'
[ -n "$text" ] && text="$text|$bom" && {{ grep "$flags" -e "$text" /dev/null 2>/dev/null; [ $? = 1 ]; }} || each=$list
export flags text; started=$(date +%s)
timeout {SEARCH_SECONDS} find "$@" -exec sh -c "$each" sh {{}} + 2>/dev/null | head -c {MAX_FOUND_BYTES}
[ $(($(date +%s) - started)) -lt {SEARCH_SECONDS} ] || exit {TOO_SLOW}
"""

# The files are $@. Each is sent as a line of base64, until there is enough for one reply.
READ_SOME = f"""
room={MAX_FILE // 4}
for file; do
  size=0; [ -f "$file" ] && [ ! -L "$file" ] && size=$(stat -c %s "$file") && head -c {MAX_FILE} "$file" | base64
  echo .; [ $((room -= ${{size:-0}})) -gt 0 ] || break
done 2>/dev/null
"""

# A command keeps its output and its state in a folder, where other calls can read the one and ask it to stop.
_JOB = 'job=${TMPDIR:-/tmp}; [ -w "$job" ] || job=/dev/shm; job=$job/backstay-$token\n'
STOP = _JOB + 'mkdir -p -m 700 "$job"; true >"$job/stop"'
PEEK = f"""{_JOB}
size=$(stat -c %s "$job/out" 2>/dev/null) || size=$start
[ $((size - start)) -le {KEPT} ] || start=$((size - {KEPT}))
echo "$size"; tail -c +$((start + 1)) "$job/out" 2>/dev/null | head -c $((size - start))
"""

# A watcher enforces the limits. It also ends the command if it can no longer fork, or if the caller has died. The
# caller counts as dead when nobody reads the spaces that the watcher writes to its output (descriptor 4), or when a
# `held` input (descriptor 5) ends. An exceeded limit is recorded as an empty file, which works even on a full disk.
EXECUTE = f"""{_JOB}
mkdir -m 700 "$job" && mkfifo "$job/pipe" && true >"$job/out" || {{ rm -rf "$job"; exit 1; }}
exec 3>&1 >/dev/null 2>&1
marked() {{ grep -l "BACKSTAY_COMMAND_$token=" /proc/[0-9]*/environ; }}
end() {{
  read -r leader <"$job/pid" && kill -9 "-$leader" "$leader"
  for round in 1 2 3 4 5 6 7 8 9 10; do
    found=$(marked); [ -n "$found" ] || break
    for one in $found; do one=${{one#/proc/}}; kill -9 "${{one%/*}}"; done
  done
}}
lifeline=; [ -z "$held" ] || {{ (read -r _ <&5; true >"$job/stop") 3>&- 4>&- & lifeline=$!; }}
exec 5<&-
(
  exec <"$job/pipe"; trap '' XFSZ; ulimit -f {MAX_OUTPUT // 512}
  cat >>"$job/out" || {{ true >"$job/output"; end; }}
) 3>&- 4>&- &
reader=$!
(
  why=processes; trap 'true >"$job/$why"; end' EXIT; trap '' PIPE
  while sleep 0.1 4>&-; do
    printf ' ' >&4 || true >"$job/stop"
    [ $((ticks -= 1)) -gt 0 ] && [ ! -e "$job/stop" ] || [ ! -s "$job/pid" ] || {{ why=timeout; break; }}
    set -- /proc/[0-9]*; [ $# -le "$processes" ] || [ "$(marked | wc -l)" -le "$processes" ] || break
    [ -d "$job" ] || break
  done
) 3>&- &
watcher=$!
start='echo $$ >"$2" || exit 125; {SHELL}'
read -r began _ </proc/uptime
(exec env "BACKSTAY_COMMAND_$token=1" $(command -v setsid) sh -c "$start" sh "$command" "$job/pid") \\
  >"$job/pipe" 2>&1 3>&- 4>&-
code=$?
read -r ended _ </proc/uptime
kill -9 $watcher $lifeline; end
ticks=200; while kill -0 $reader && [ $((ticks -= 1)) -gt 0 ]; do sleep 0.01; done
for why in processes timeout output; do [ ! -e "$job/$why" ] || code=$why; done
size=$(stat -c %s "$job/out")
rest=$((${{size:=0}} - {KEPT})); [ $rest -le {KEPT} ] || rest={KEPT}
{{ echo "$code $size $began $ended"; head -c {KEPT} "$job/out"; [ $rest -le 0 ] || tail -c $rest "$job/out"; }} >&3
rm -rf "$job"
"""
