#!/bin/bash
# Stands in for several programs in the sandbox. Launchers start what follows their options; Python notes its call.
case ${0##*/} in
  date) exec /usr/bin/date -d "@$FAKE_TIME" "$@" ;;
  ray | srun | apptainer)
    [[ ${0##*/} != ray || $1 == job ]] || exit 0
    while (($#)) && [[ $1 != python && $1 != python3 && $1 != torchrun && $1 != bash ]]; do shift; done
    exec "$@"
    ;;
esac
[[ $* != *'import torch_npu'* ]] || exec test "${FAKE_ACCELERATOR:-}" = ascend
{
  printf '%s\0' "$(($# + 1))" "${0##*/}" "$@"
  /usr/bin/env -0
  printf '\0'
} >"/tmp/call.$$"
/usr/bin/cat "/tmp/call.$$" >>/calls
