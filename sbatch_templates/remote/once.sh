# Run code at most once, and give its answer however often that is asked for: RECEIPT SECONDS CODE ARG…
# The answer goes to files, so that a broken connection cannot stop the code or lose what it said.
receipt=$1 deadline=$((SECONDS + $2)) code=$3
shift 3
mkdir -p "${receipt%/*}" || exit
if [[ -n ${RLSLURM_CLOSED:-} ]]; then # The log is made by this umask. The script returns to the user's own.
  RLSLURM_UMASK=$(umask) && export RLSLURM_UMASK && umask "$RLSLURM_CLOSED="
fi
if refusal=$(mkdir "$receipt" 2>&1); then
  (eval "$code") </dev/null >"$receipt/out" 2>"$receipt/err"
  echo $? >"$receipt/.status" && mv "$receipt/.status" "$receipt/status"
elif [[ ! -d $receipt ]]; then
  echo "$refusal" >&2 && exit 1
fi
# Listing a folder is what makes NFS show another login node's files.
until [[ $(ls "$receipt") == *status* ]]; do
  ((SECONDS < deadline)) || exit 124
  sleep 0.2
done
cat "$receipt/out"
cat "$receipt/err" >&2
exit "$(<"$receipt/status")"
