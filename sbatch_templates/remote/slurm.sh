# One of Slurm's commands, without the variables that change what it does: SECONDS DROPPED KEPT DIRECTORY INPUT COMMAND…
for name in $(compgen -e); do
  [[ ! $name =~ ^($2) || $name =~ ^($3)$ ]] || unset "$name"
done
[[ $6 == sbatch || ! ${SLURM_CLUSTERS:-} =~ ,|^all$ ]] || unset SLURM_CLUSTERS
cd "$4" 2>/dev/null || true
printf %s "$5" | timeout "$1" "${@:6}"
