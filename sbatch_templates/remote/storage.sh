# For each path, six fields about the nearest of it and its parents that exists: its name; 0 if it is a folder;
# 0 if it is writable; its file system's blocks, free bytes and kind.
for folder; do
  until [[ -e $folder ]]; do folder=$(dirname -- "$folder"); done
  read -r total available block kind < <(stat -f -c '%b %a %S %T' -- "$folder")
  printf '%s\0' "$folder" "$([[ -d $folder ]] && echo 0)" "$([[ -w $folder && -x $folder ]] && echo 0)" \
    "${total:-0}" "$((available * block))" "$kind"
done
