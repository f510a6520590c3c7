# Look at and write another host's files. Arguments: a function's name, and its own. Each answer ends in a NUL.
real() { realpath -mz -- "$@"; }

existing() { for path; do [[ ! -e $path ]] || printf '%s\0' "$path"; done; }

unwritable() {
  for path; do
    nearest=$path
    until [[ -e $nearest ]]; do nearest=$(dirname -- "$nearest"); done
    [[ -w $nearest && (! -d $nearest || -x $nearest) ]] || printf '%s\0' "$path"
  done
}

# folders MASK FOLDER…
# shellcheck disable=SC2174 # Their parents are to stay open.
folders() {
  if (($1)); then mkdir -p -m "$(printf %o $((0777 & ~$(umask) & ~$1)))" -- "${@:2}"; else mkdir -p -- "${@:2}"; fi
}

# create FILE TEXT: write the file unless it exists. Answer with its text, and its age in seconds.
create() {
  mkdir -p "${1%/*}" || return
  (set -C && printf %s "$2" >"$1") || [[ -e $1 ]] || return
  printf '%s\0' "$(cat "$1")" $(($(date +%s) - $(stat -c %Y "$1" || date +%s)))
}

# publish MASK [link|text PATH CONTENT]…: make each, unless it exists.
publish() {
  set -e
  (($1 == 0)) || umask go=
  shift
  while (($#)); do
    mkdir -p "${2%/*}"
    if [[ $1 == link ]]; then
      [[ -e $2 ]] || ln -sfT "$3" "$2"
    elif [[ ! -e $2 ]]; then
      printf %s "$3" >"${2%/*}/.draft.$$" && mv "${2%/*}/.draft.$$" "$2"
    fi
    shift 3
  done
}

# outline FOLDER: the kind, the time of change and the name of all that it holds, except links to folders.
outline() { cd "$1" && { find . \( -type d -o -xtype f \) -printf '%y\0%T@\0%p\0' || true; }; }

# ends FOLDER: each file's last 22 bytes, which is the length of a zip archive's last record.
ends() { cd "$1" && { find . -xtype f -exec tail -vc 22 {} + || true; }; }

# stats FOLDER NAME…: the mode, the size, the time of change and the name of each file that exists.
stats() {
  cd "$1" && shift || return 0
  for ((i = 1; i <= $#; i += 500)); do stat --printf '%a %s %Y %n\0' -- "${@:i:500}" || true; done
}

# digest FOLDER NAME…
digest() { cd "$1" && shift && printf '%s\0' "$@" | xargs -0 cat -- | sha256sum; }

# unpack FOLDER BYTES: tar takes an archive that a broken connection has cut between two files for a whole one.
unpack() {
  mkdir -p "$1" && cd "$1" && archive=$(mktemp .upload.XXXXXX) || return
  trap 'rm -f "$archive"' EXIT
  head -c "$2" >"$archive" && (($(wc -c <"$archive") == $2)) && tar -xf "$archive" --no-same-owner
}

"$@"
