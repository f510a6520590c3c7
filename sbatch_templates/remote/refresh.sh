# Say how runs differ from their mirror: COPIED LISTED HOMES RUNS KNOWN, each with an item to a line.
# A known file is "SIZE CHANGED OFFSET PATH". Each answer is five fields: KIND PATH and three more.
shopt -s nullglob
mapfile -t copied < <(printf %s "$1")
mapfile -t listed < <(printf %s "$2")
mapfile -t homes < <(printf %s "$3")
mapfile -t runs < <(printf %s "$4")
declare -A stamps offsets seen
while read -r size changed offset file; do
  stamps[$file]="$size $changed" offsets[$file]=$offset
done < <(printf %s "$5")

for home in "${homes[@]}"; do
  found=("$home"/checkpoints/run_*) links=("$home"/.rlslurm/*)
  ((${#links[@]} == 0)) || mapfile -t -O "${#found[@]}" found < <(readlink -- "${links[@]}")
  for run in "${found[@]}"; do printf 'link\0%s\0%s\0\0\0' "$run" "$home"; done
  runs+=("${found[@]}")
done

printf -v now '%(%s)T' -1
for run in "${runs[@]}"; do
  [[ $run == /* && -z ${seen[$run]} ]] || continue
  seen[$run]=1 files=()
  [[ -f $run/run.json ]] || continue
  for pattern in "${listed[@]}"; do
    for file in "$run"/$pattern; do
      if [[ -f $file ]]; then printf 'name\0%s\0\0\0\0' "$file"; fi
    done
  done
  for pattern in "${copied[@]}"; do
    # Opening a file is what makes NFS show another node's writes.
    for file in "$run"/$pattern; do [[ -f $file ]] && true <"$file" && files+=("$file"); done
  done
  while read -r -d '' size changed file; do
    if [[ ${stamps[$file]} == "$size $changed" ]]; then
      printf 'same\0%s\0\0\0\0' "$file"
    else
      # A file that changed just now may change again within the same second.
      printf 'data\0%s\0%s\0%s\0' "$file" "$((changed < now - 2 ? changed : 0))" "${offsets[$file]:-0}"
      tail -c "+$((${offsets[$file]:-0} + 1))" -- "$file" | base64 -w0
      printf '\0'
    fi
  done < <(stat -L --printf '%s %Y %n\0' -- "${files[@]}")
done
exit 0
