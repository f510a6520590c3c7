# Run a scheduler's command without the variables that change what it does. The three patterns are those of `Hidden`.
# Arguments: SECONDS USUALLY BUT_NOT ALWAYS DIRECTORY INPUT COMMAND…
for name in $(compgen -e); do
  entry="$name=${!name}"
  if [[ $entry =~ ^($4) || ($entry =~ ^($2) && ! $entry =~ ^($3)) ]]; then unset "$name"; fi
done
cd "$5" 2>/dev/null || true
printf %s "$6" | timeout "$1" "${@:7}"
