#!/bin/bash
# Job grpo-qwen3-8b on site sunk. It needs no rlslurm to run.
# rlslurm-inputs: {"site": "sunk", "job": "grpo-qwen3-8b"}
# rlslurm-seal: format 1, version 0.2.0, sha256 46e23950c6511ff1
#SBATCH --job-name=grpo-qwen3-8b
#SBATCH --nodes=1
#SBATCH --time=10:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=128
#SBATCH --mem=512G
#SBATCH --output=%x_%j.out
#SBATCH --open-mode=append
#SBATCH --comment=rlslurm:sunk/grpo-qwen3-8b
#SBATCH --requeue
#SBATCH --exclusive
set -euo pipefail

# ---- Settings. To change one for good, edit the site or the job and render again.
# The environment can set DATA_DIR, CHECKPOINT_DIR, CONTAINER_DIR, MODEL_DIR, RUN_DIR, RUN_SUFFIX,
# RUN_NEW_DATA and WANDB_DIR. Arguments after the script's name go to the trainer.
SITE_ROOT=.
JOB_MODEL=Qwen/Qwen3-8B
JOB_DATA=openai/gsm8k
JOB_MORE_DATA=()
JOB_COMMAND=(python3 -m verl.trainer.main_ppo)
JOB_OVERRIDES=(
  trainer.nnodes=1
  trainer.n_gpus_per_node=8
  'trainer.logger=[console,wandb]'
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=32
  actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32
  algorithm.adv_estimator=grpo
  algorithm.use_kl_in_reward=False
  data.train_batch_size=1024
  data.max_prompt_length=512
  data.max_response_length=1024
  data.filter_overlong_prompts=True
  data.truncation=error
  actor_rollout_ref.model.use_remove_padding=True
  actor_rollout_ref.model.enable_gradient_checkpointing=True
  actor_rollout_ref.actor.optim.lr=1e-06
  actor_rollout_ref.actor.ppo_mini_batch_size=256
  actor_rollout_ref.actor.use_kl_loss=True
  actor_rollout_ref.actor.kl_loss_coef=0.001
  actor_rollout_ref.actor.kl_loss_type=low_var_kl
  actor_rollout_ref.actor.entropy_coeff=0
  actor_rollout_ref.actor.fsdp_config.param_offload=False
  actor_rollout_ref.actor.fsdp_config.optimizer_offload=False
  actor_rollout_ref.rollout.name=vllm
  actor_rollout_ref.rollout.n=5
  actor_rollout_ref.rollout.tensor_model_parallel_size=2
  actor_rollout_ref.rollout.gpu_memory_utilization=0.6
  actor_rollout_ref.ref.fsdp_config.param_offload=True
  trainer.critic_warmup=0
  trainer.project_name=verl_grpo_example_gsm8k
  trainer.experiment_name=qwen3_8b_function_rm
  trainer.total_epochs=1
  trainer.test_freq=5
  trainer.save_freq=2
  trainer.max_actor_ckpt_to_keep=2
)
JOB_ENV=(
  NCCL_SOCKET_IFNAME=eth0
  NCCL_IB_HCA=ibp
  UCX_TLS=tcp
  UCX_NET_DEVICES=eth0
  OMPI_MCA_coll_hcoll_enable=0
  'PMIX_MCA_gds=^ds12'
)
IMAGE_ARGS=(VERL_VERSION=8fdc4d3f202f41461f4de9f42a637228e342668b)
IMAGE_SETUP=(
  'git clone https://github.com/verl-project/verl.git /opt/verl'
  $'git -C /opt/verl checkout "$VERL_VERSION"'
  'pip install --no-deps click==8.1.7 "typing_extensions>=4.14,<5"'
  'pip install --no-deps -e /opt/verl'
)
IMAGE_ACTIVATE=()
IMAGE_SOURCE=/opt/verl
IMAGE_REFERENCE=verlai/verl:app-verl0.5-transformers4.55.4-vllm0.10.0-mcore0.13.0-te2.2
IMAGE_RECIPE=()
IMAGE_FILE=''
JOB_NODES=1
JOB_RUN_DIR=''
JOB_RUN_PREFIX=run_
JOB_PARENT_RUN=''
JOB_SECRETS=()
JOB_WANDB=true
JOB_OFFLINE=true
JOB_REQUEUES=100
JOB_RETRIES=3
JOB_SAVE_SECONDS=''
JOB_FIRST_STEP_TIMEOUT=5400
JOB_STEP_TIMEOUT=''
JOB_REPORTS_STEPS=true
JOB_FAULTS=$'{"yes":"Failed to start the grpc server|EADDRINUSE|failed to listen on any|\\\\[Errno 98\\\\]|ZMQError: Address already|Failed to bind the IP port|caught collective operation timeout|watchdog got stuck|Timed out waiting \\\\d+ms for|EI000[26]|Notify register times out|Getting socket times out|Got completion (?:from peer|with error)|ibv_modify_qp failed|HCCS LINK ERROR","elsewhere":"uncorrectable (?:ECC|NVLink) error|GPU is lost|fallen off the bus|busy or unavailable|HW Exception by GPU|\\\\bUCE ERROR|MULTI BIT ECC","never":"Too many open files|Could not override|(?:must|should) be divisible|(?:CUDA|HIP|NPU|[Ee]rror:) out of memory|running low on memory|illegal memory access|Memory access fault|MTE instruction is out|file write failed|iostream error|No space left on|quota exceeded"}'
JOB_PROGRESS=$'\\bstep:(?P<step>\\d{1,12}) - |(?:^(?!.*\\(FullyAsync).*Total training steps|Rollouter] required_samples .* total_train_steps): (?P<total_steps>\\d{1,12})|Rollouter] (?:Total rollout steps: (?P<total_samples>\\d{1,12})|(?P<sampled_all>Streaming process completed))|(?P<saving>Force saving checkpoint)|View run .*?at:? (?P<wandb_url>https?://[!-~]{1,300})'
JOB_DATA_RECIPE='{"sources":[{}],"program":"392e1942c5c5"}'
JOB_DATA_SUBFOLDERS=(main)
JOB_MODEL_RECIPE='{"hub":"huggingface","revision":"","skip":["onnx/*","original/*","runs/*","*.onnx","*.gguf","*.h5","*.msgpack"]}'
SITE_DEVICES=8
SITE_CHECK_DEVICES=true
SITE_ARCHITECTURE=''
SITE_INTERFACE=''
SITE_TMP=/tmp
SITE_MODULES=()
SITE_VENV=''
SITE_MOUNTS=()
SITE_CONTAINER_FLAGS=()
SITE_CHECK_SHARED=true
SITE_TRUSTED_USERS=()
SITE_CACHE_TIMEOUT=14400
SITE_RAY_CPUS=128
SITE_RAY_TIMEOUT=600
SITE_RAY_FLAGS=()
SITE_DASHBOARD=false
SITE_TRUSTED_NETWORK=false
RUN_FACTS='"format":1,"site":"sunk","job":"grpo-qwen3-8b","workload":"verl","scheduler":"slurm","nodes":1,"devices":8,"total_steps":null,"signatures":"","prepare":"job","prepare_options":[]'
SHARED=(SITE_ROOT JOB_MODEL JOB_DATA JOB_MORE_DATA JOB_COMMAND JOB_OVERRIDES JOB_ENV IMAGE_ARGS IMAGE_SETUP
  IMAGE_ACTIVATE IMAGE_SOURCE IMAGE_REFERENCE IMAGE_RECIPE IMAGE_FILE JOB_NODES JOB_RUN_DIR JOB_RUN_PREFIX
  JOB_PARENT_RUN JOB_SECRETS JOB_WANDB JOB_OFFLINE JOB_REQUEUES JOB_RETRIES JOB_SAVE_SECONDS
  JOB_FIRST_STEP_TIMEOUT JOB_STEP_TIMEOUT JOB_REPORTS_STEPS JOB_FAULTS JOB_PROGRESS JOB_DATA_RECIPE
  JOB_DATA_SUBFOLDERS JOB_MODEL_RECIPE SITE_DEVICES SITE_CHECK_DEVICES SITE_ARCHITECTURE SITE_INTERFACE SITE_TMP
  SITE_MODULES SITE_VENV SITE_MOUNTS SITE_CONTAINER_FLAGS SITE_CHECK_SHARED SITE_TRUSTED_USERS
  SITE_CACHE_TIMEOUT SITE_RAY_CPUS SITE_RAY_TIMEOUT SITE_RAY_FLAGS SITE_DASHBOARD SITE_TRUSTED_NETWORK RUN_FACTS)

# ---- The log, for people, and events.jsonl, for programs.
log() { printf '[%(%F %T)T] %s\n' -1 "$*" >&2; }

# die MESSAGE [STATUS]
die() {
  FAILURE=$1
  log "error: phase $PHASE on $NODE: $1"
  exit "${2:-1}"
}

# json TEXT…: JSON strings, with commas between them.
json() {
  local text all=
  for text; do
    text=${text//\\/\\\\} text=${text//\"/\\\"} text=${text//$'\n'/\\n} text=${text//$'\t'/\\t}
    all+=,\"${text//[[:cntrl:]]/ }\"
  done
  printf %s "${all#,}"
}

# event KIND [MEMBERS]. A full disk must not hide the failure that it causes, so this never fails.
event() {
  [[ -n $ATTEMPT ]] || return 0
  printf '{"time":%s,"attempt":%s,"job_id":"%s","event":"%s","phase":"%s"%s}\n' \
    "$(date +%s.%3N)" "$ATTEMPT" "$JOB_ID" "$1" "$PHASE" "${2:+,$2}" >>"$RUN_DIR/events.jsonl" || true
}

phase() {
  PHASE=$1
  log "phase $PHASE"
  event phase
  "${@:2}"
}

# ---- One attempt of a run: its directory, its record and its exit status.
run::begin() {
  RUN_ARGS=("$@") SUBMIT_DIR=$PWD PHASE=start NODE=${SLURMD_NODENAME:-$HOSTNAME}
  ATTEMPT='' FAILURE='' SIGNAL='' FAULT='' REQUEUE='' CLEANUPS=() MOUNTS=() SRUN_FLAGS=()
  trap run::end EXIT
  trap 'run::interrupt TERM' TERM HUP
  trap 'run::interrupt INT' INT
  trap : PIPE
  umask o-w
  share RUN_ARGS SUBMIT_DIR PHASE ATTEMPT JOB_ID NODE NODES MOUNTS END_TIME
  scheduler::begin
  local name given=''
  for name in DATA_DIR CHECKPOINT_DIR CONTAINER_DIR MODEL_DIR WANDB_DIR CODE_DIR VERL_TAG VERL_VERSION; do
    [[ -z ${!name:-} ]] || given+=,\"$name\":$(json "${!name}")
  done
  RUN_IS_NAMED=${RUN_DIR:-}${RUN_SUFFIX:-}$JOB_RUN_DIR
  storage::name
  storage::create
  experiment::check
  run::record "${given#,}"
  optional workload::begin
  credentials::load
  modules::load
  optional code::begin
}

# NFSv3 keeps a dead node's locks. So where the run's last job has ended, or is this one, a new file takes the lock's place.
run::lock() {
  local -r file=$RUN_DIR/.lock
  local lock status=0 last=
  exec {lock}>>"$file"
  flock -w 10 -E 200 "$lock" 2>/dev/null || status=$?
  ((status == 200)) || return 0
  last=$(sed -n '/"event":"start"/h; $ { g; p; }' "$RUN_DIR/events.jsonl" 2>/dev/null) || true
  # Of several jobs that get this far, only one can make the link. A job's id means nothing on another cluster.
  { [[ $last != *'"slurm_cluster":'* || $last == *"\"slurm_cluster\":$(json "${SLURM_CLUSTER_NAME:-}"),"* ]] &&
    [[ $last =~ \"job_id\":\"([^\"]+) ]] && scheduler::has_left "${BASH_REMATCH[1]}" &&
    ln "$file" "$file.$(stat -Lc %i "/dev/fd/$lock")" 2>/dev/null && exec {lock}>>"$file.new" && flock -n "$lock" &&
    mv "$file.new" "$file"; } || die "another job is writing to $RUN_DIR; give this one its own RUN_SUFFIX"
  log "took over the run's lock, which an attempt that has ended still held"
}

run::record() {
  local -r log_file=$(readlink "/proc/$$/fd/2") stat=$(<"/proc/$$/stat")
  local fields mode path tracked found=0
  run::lock
  optional scheduler::claim
  touch "$RUN_DIR/events.jsonl"
  # A new job that is named by its id must not take over the run of an older job with the same id.
  [[ ! -s $RUN_DIR/events.jsonl || -n $RUN_IS_NAMED ]] || ((${SLURM_RESTART_COUNT:-0})) ||
    die "$RUN_DIR is an earlier job's with the same id; give this one a RUN_SUFFIX or a --name"
  ATTEMPT=$(($(grep -c '"event":"start"' "$RUN_DIR/events.jsonl" || true) + 1))
  if ! cmp -s "$0" "$RUN_DIR/job.sbatch"; then
    # Slurm's copy is private. Whoever could read the run's earlier script can read this one.
    mode=$(stat -c %a "$RUN_DIR/job.sbatch" 2>/dev/null) || mode=
    cp --backup=numbered "$0" "$RUN_DIR/job.sbatch"
    [[ -z $mode ]] || chmod "$(printf %o $((8#$mode & ~$(umask))))" "$RUN_DIR/job.sbatch"
  fi
  if [[ ! -s $RUN_DIR/run.json ]]; then
    printf '{%s,"job_id":"%s","created":%(%s)T}\n' "$RUN_FACTS" "$JOB_ID" -1 >"$RUN_DIR/.run.json"
    mv "$RUN_DIR/.run.json" "$RUN_DIR/run.json"
  fi
  RUN_ID=$(cache::key "$(<"$RUN_DIR/run.json")") && share RUN_ID
  # `rlslurm status` follows these links to runs that are stored elsewhere.
  [[ $RUN_DIR == "$SUBMIT_DIR"/checkpoints/run_* || $JOB_RUN_PREFIX == tasks/* ]] ||
    { mkdir -p .rlslurm && ln -sfT "$RUN_DIR" ".rlslurm/$JOB_ID"; } 2>/dev/null || true
  # The first attempt's number tells which checkpoints this run did not make.
  tracked=$(grep -sxE '[0-9]+' "$RUN_DIR/latest_checkpointed_iteration.txt" || echo '*')
  for path in "$RUN_DIR"/{global_step_*/data.pt,global_step_$tracked/actor,*/checkpoints/global_step_*/actor}; do
    if [[ $path =~ .*/global_step_([1-9][0-9]{0,11})/ && -e $path ]] && ((BASH_REMATCH[1] > found)); then found=${BASH_REMATCH[1]}; fi
  done
  read -ra fields <<<"${stat##*) }"
  event start "\"nodes\":[$(json "${NODES[@]}")],\"log\":$(json "$log_file"),\"dir\":$(json "$PWD"),\
\"slurm_cluster\":$(json "${SLURM_CLUSTER_NAME:-}"),\"run_dir\":$(json "$RUN_DIR"),\"found\":$found,\
\"env\":{$1},\"args\":[$(json "${RUN_ARGS[@]}")],\"process\":\"$$:${fields[19]}\",\"queued\":${SUBMIT_TIME:-null}"
  log "job $JOB_ID, attempt $ATTEMPT, on ${NODES[*]}, in $RUN_DIR"
}

run::interrupt() {
  trap '' TERM HUP INT
  SIGNAL=$1
  exit $((128 + $(kill -l "$1")))
}

run::end() {
  local status=$? cleanup
  trap '' TERM HUP INT
  set +e
  if [[ -n $SIGNAL ]]; then
    log "stopped by SIG$SIGNAL in phase $PHASE"
  elif ((status)) && [[ -z $FAILURE ]]; then
    FAILURE="a command failed with status $status"
    log "error: phase $PHASE on $NODE: $FAILURE"
  fi
  for cleanup in "${CLEANUPS[@]}"; do "$cleanup"; done
  [[ -z $FAULT || -n $SIGNAL ]] || retry::after_fault
  [[ -z $REQUEUE ]] || retry::requeue || status=$((status ? status : 1))
  event exit "\"status\":$status,\"signal\":\"$SIGNAL\",\"node\":\"$NODE\",\"message\":$(json "$FAILURE"),\
\"requeue\":\"$REQUEUE\""
  if [[ -n $REQUEUE ]]; then log "requeued after attempt $ATTEMPT"
  elif ((status)); then log "ended in phase $PHASE with status $status"
  else log finished; fi
  exit "$status"
}

# ---- Scheduler: Slurm.
slurm::is_busy() { [[ $1 =~ timed\ out|Unable\ to\ contact|Zero\ Bytes|temporarily ]]; }

# slurm::ask COMMAND…: a busy controller is asked up to four times.
slurm::ask() {
  local pause said
  for pause in 2 5 10 ''; do
    { said=$("$@" 2>&1 >&4); } 4>&1 && return 0 # In a trap, a bare return gives the status from before the trap.
    log "${said:-Slurm timed out}"
    { [[ -n $pause ]] && slurm::is_busy "${said:-timed out}"; } || return 1
    sleep "$pause"
  done
}

# A profile, or the job from which this one was submitted, can leave variables that srun and squeue take for options.
slurm::forget() {
  local own
  unset "${!SQUEUE_@}" "${!SINFO_@}" "${!SCONTROL_@}" "${!SRUN_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" \
    SLURM_{JWT,CLUSTERS,WORKING_CLUSTER,HET_SIZE,HOSTFILE,ARBITRARY_NODELIST,DISTRIBUTION,CONSTRAINT,EXCLUSIVE,OVERCOMMIT} \
    SLURM_{MEM_PER_{CPU,GPU},NTASKS_PER_{GPU,TRES,CORE},CPUS_PER_GPU,GPUS,GPUS_PER_{TASK,SOCKET},GPU_BIND} \
    SLURM_{GRES,STEP_GRES,GRES_FLAGS,TRES_{BIND,PER_TASK},LABELIO,STD{IN,OUT,ERR}MODE,EXIT_ERROR,TIMELIMIT,SIGNAL} \
    SLURM_{REMOTE_CWD,WORKING_DIR,BCAST,SRUN_MULTI,TEST_EXEC}
  for own in MEM_PER_NODE=mem GPUS_PER_NODE=gpus-per-node CPUS_PER_TASK=cpus-per-task; do
    grep -q "^#SBATCH --${own#*=}=" "$0" || unset "SLURM_${own%=*}"
  done
}

scheduler::begin() {
  local listed
  [[ -n ${SLURM_JOB_ID:-} ]] || die "this script needs an allocation: submit it with sbatch"
  slurm::forget
  mapfile -t NODES < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  ((${#NODES[@]} == JOB_NODES)) ||
    die "this script was made for $JOB_NODES node(s) and got ${#NODES[@]}; render it again with --nodes"
  # SLURM_JOB_END_TIME is too new to rely on. A job without a limit has a word in place of its end.
  read -r listed SUBMIT_TIME END_TIME < <(SLURM_TIME_FORMAT=%s slurm::ask timeout 60 squeue -h -j "$SLURM_JOB_ID" \
    -o '%A %i %V %e' | sed -n "s/^$SLURM_JOB_ID //p") || true
  # To Slurm's commands, the plain id of an array's last element means the whole array.
  JOB_ID=$SLURM_JOB_ID
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || JOB_ID=${listed:-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  [[ ${SUBMIT_TIME:-} =~ ^[0-9]+$ ]] || SUBMIT_TIME=
  [[ ${END_TIME:-} =~ ^[0-9]+$ ]] || END_TIME=${SLURM_JOB_END_TIME:-}
  [[ -n $SUBMIT_TIME$END_TIME ]] || log "warning: Slurm did not say when this job ends, so it cannot save in time"
}

# scheduler::launch head|all COMMAND…
scheduler::launch() {
  local where=(--nodes="${#NODES[@]}" --ntasks="${#NODES[@]}") status said tries=20
  [[ $1 == all ]] || where=(--nodes=1 --ntasks=1 --nodelist="${NODES[0]}" --input=none)
  # Since Slurm 22.05 a step no longer inherits the job's CPUs per task.
  until timeout --foreground "${STEP_TIMEOUT:-0}" srun --job-name="$PHASE" "${where[@]}" --ntasks-per-node=1 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}" --overlap --export=ALL \
    --kill-on-bad-exit=1 --wait=0 --mpi=none "${SRUN_FLAGS[@]}" "${@:2}"; do
    status=$?
    # The end of the log tells whether the step never began, for want of a controller. One that has just restarted
    # blames memory until it has heard from the node in --nodelist.
    { ((--tries)) && [[ -f /dev/fd/2 ]] && said=$(tail -n 2 /dev/fd/2 | grep -aE 'Unable to (confirm allocation|create step)') &&
      { slurm::is_busy "$said" || [[ $1 == head && $said == *'Memory required by task'* ]]; }; } || return "$status"
    log "waiting for Slurm's controller"
    sleep 5
  done
}

# scheduler::has_left JOB: whether it is certain that JOB runs nowhere else. Where Slurm does not answer, it is not.
scheduler::has_left() {
  local said
  [[ $1 != "$JOB_ID" ]] || return $((${SLURM_RESTART_COUNT:-0} == 0)) # Unless requeued, it is a script beside this one.
  [[ $1 =~ ^[0-9]+(_[0-9]+)?$ ]] || return 1
  if said=$(timeout 60 squeue -h -j "$1" -t pending,configuring,running,suspended,stopped,completing -o %T 2>&1); then
    [[ -z $said ]]
  else
    [[ $said == *'Invalid job id'* ]]
  fi
}

# Where locks do not reach across nodes, a numbered link does: only one job can make the next.
scheduler::claim() {
  local -r here=" ${SLURM_CLUSTER_NAME:-} $RUN_DIR" stem=$RUN_DIR/.job-
  local n=1 last=
  while [[ -L $stem$n ]]; do last=$(readlink "$stem$n") n=$((n + 1)); done
  last=${last%"$here"}
  if [[ $last =~ ^[0-9_]+$ && $last != "$JOB_ID" && $(tail -n 1 "$RUN_DIR/events.jsonl" 2>&1) != *\""$last"'","event":"exit"'* &&
    $(timeout 60 squeue -h -j "$last" -t running,suspended -o %T 2>/dev/null) ]] ||
    { ! ln -sT "$JOB_ID$here" "$stem$n" 2>/dev/null && [[ -L $stem$n ]]; }; then
    die "another job is writing to $RUN_DIR; give this one its own RUN_SUFFIX"
  fi
}

scheduler::identify() { NODE=$SLURMD_NODENAME RANK=$SLURM_PROCID; }

scheduler::activate() { :; }

# scheduler::requeue [NODE…]: start this job again, on none of these nodes.
scheduler::requeue() {
  local excluded='' all
  if (($#)); then
    excluded=$(slurm::ask squeue -h -j "$JOB_ID" -o %x) && excluded=${excluded:+$excluded,}$(IFS=, && echo "$*")
    # Slurm would keep a job that can never fit in the queue for ever.
    ! all=$(slurm::ask sinfo -h -N -p "$SLURM_JOB_PARTITION" -o %N) ||
      (($(sort -u <<<"$all" | grep -cvxFf <(scontrol show hostnames "$excluded")) >= JOB_NODES)) ||
      { log "not retrying: without $excluded the partition has too few nodes" && return 1; }
  fi
  # Slurm may have done it, though its answer was lost.
  slurm::ask scontrol requeue "$JOB_ID" || [[ $(slurm::ask squeue -h -j "$JOB_ID" -o %T) =~ PENDING|COMPLETING|REQUEUE ]] ||
    { log "not retrying: Slurm refused to requeue the job" && return 1; }
  # Only a pending job can be changed, which it now is.
  [[ -z $excluded ]] || slurm::ask scontrol update JobId="$JOB_ID" ExcNodeList="$excluded" || log "could not exclude $excluded"
}

# ---- Secrets travel in the environment alone. A container has no home, so saved logins are read here.
credentials::load() {
  local -r token=${HF_TOKEN_PATH:-${HF_HOME:-${HOME:-}/.cache/huggingface}/token} netrc=${NETRC:-${HOME:-}/.netrc}
  local host=${WANDB_BASE_URL:-api.wandb.ai} name
  [[ -n ${HF_TOKEN:-} || ! -r $token ]] || HF_TOKEN=$(<"$token")
  host=${host#*://}
  [[ -n ${WANDB_API_KEY:-} || ! -r $netrc ]] || WANDB_API_KEY=$(tr -s '[:space:]' '\n' <"$netrc" | awk -v host="${host%%/*}" \
    'last == "machine" { here = $0 == host } here && last == "password" { print } { last = $0 }' | tail -n 1)
  PASSED=(RLSLURM_CODE RLSLURM_PROGRAMS)
  for name in "${JOB_SECRETS[@]}" "${!WANDB_@}" HF_TOKEN HF_ENDPOINT {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do
    if [[ -n ${!name:-} ]]; then export "${name?}" && PASSED+=("$name"); else unset "$name"; fi
  done
  share PASSED
}

# One run keeps one W&B run through all its attempts.
wandb::activate() {
  export WANDB_DIR WANDB_RESUME=${WANDB_RESUME:-allow} WANDB_RUN_ID=${WANDB_RUN_ID:-$RUN_ID}
  [[ -z ${WANDB_API_KEY:-}${WANDB_MODE:-} ]] || return 0
  export WANDB_MODE=offline
  ((RANK)) || [[ $JOB_WANDB == false ]] || log "no WANDB_API_KEY: W&B logs offline, to $WANDB_DIR/wandb"
}

# ---- Environment modules. Steps inherit what they set.
modules::load() {
  ((${#SITE_MODULES[@]})) || return 0
  set +eu # Profiles and module files expect neither.
  local -r given_path=$PATH # Debian's profile starts PATH afresh.
  # shellcheck source=/dev/null
  type module &>/dev/null || { source /etc/profile; PATH=$given_path:$PATH; }
  module load "${SITE_MODULES[@]}" || die "could not load the modules ${SITE_MODULES[*]}"
  set -eu
}

# ---- Steps: a function of this script, run on nodes, inside the image. Functions and settings
# travel in the environment, so that no node waits for a file to appear on shared storage.
share() { SHARED+=("$@"); }

# optional FUNCTION: call it, if this script has it.
optional() { if declare -F "$1" >/dev/null; then "$1"; fi; }

# step::run head|all FUNCTION [ARG…]
step::run() {
  STEP_DIR=$SITE_TMP/rl-$(od -An -N3 -tx1 /dev/urandom | tr -d ' ') STEP_NODES=$1
  # shellcheck disable=SC2034 # Only Slurm reads it.
  local SRUN_FLAGS=()
  runtime::flags
  step::launch "$1" step::enter "${@:2}"
}

# step::launch head|all FUNCTION [ARG…]: the same outside the image, unless SRUN_FLAGS name one.
step::launch() {
  # shellcheck disable=SC2016 # The step's own shell expands this.
  STEP_SHELL=(bash -c 'set -euo pipefail; eval "$RLSLURM_CODE"; "$@"' rlslurm)
  # In two variables, since one holds 128 KB at most.
  RLSLURM_CODE=$(declare -p SHARED STEP_SHELL STEP_DIR STEP_NODES "${SHARED[@]}" 2>/dev/null || true
    unset -f programs::write && declare -f) RLSLURM_PROGRAMS=$(declare -f programs::write) \
    scheduler::launch "$1" "${STEP_SHELL[@]}" "${@:2}"
}

step::enter() {
  scheduler::identify
  runtime::enter step::main "$NODE" "$RANK" "$@"
}

step::main() {
  NODE=$1 RANK=$2
  exec 3>&1 >&2 # Descriptor 3 reaches the batch script; all else goes to the log.
  mkdir -m 700 "$STEP_DIR" || die "cannot create $STEP_DIR; set node.tmp to a local directory"
  trap step::clean EXIT
  trap 'exit 143' TERM HUP INT
  (cd "$STEP_DIR" && eval "$RLSLURM_PROGRAMS" && programs::write)
  export -n RLSLURM_PROGRAMS
  ulimit -Sn "$(ulimit -Hn)" -Su "$(ulimit -Hu)" || true
  # Variables are set here, not in the batch script, where an image's own values would beat them.
  export RLSLURM_STEP=$STEP_DIR TMPDIR=$STEP_DIR PYTHONUNBUFFERED=1 RUN_DIR
  export SPT_NOENV=1 # Or Ray writes its processes' titles over the variable by which step::clean finds them.
  # Ranks that share a compiler cache over NFS corrupt it.
  export TRITON_CACHE_DIR=$STEP_DIR/triton TORCHINDUCTOR_CACHE_DIR=$STEP_DIR/inductor
  export VLLM_CACHE_ROOT=$STEP_DIR/vllm HF_DATASETS_CACHE=$STEP_DIR/datasets
  # An image may name a hub mirror of its own, which would be sent the user's token.
  [[ " ${PASSED[*]} " == *' HF_ENDPOINT '* ]] || unset HF_ENDPOINT
  set +u # Vendors' set-up scripts read unset variables.
  accelerator::activate
  runtime::activate
  eval "$(printf '%s\n' "${IMAGE_ACTIVATE[@]}")"
  scheduler::activate
  ((${#JOB_ENV[@]} == 0)) || export "${JOB_ENV[@]}"
  [[ ! -d $STEP_DIR/plugins ]] || export PYTHONPATH=$STEP_DIR/plugins${PYTHONPATH:+:$PYTHONPATH}
  set -u
  optional packages::activate
  optional code::activate
  "${@:3}"
}

step::clean() {
  local environ
  export -n RLSLURM_STEP
  while read -r environ; do
    kill -KILL "${environ//[^0-9]/}" 2>/dev/null || true
  done < <(grep -lzxsF "RLSLURM_STEP=$STEP_DIR" /proc/[0-9]*/environ)
  rm -rf "$STEP_DIR"
}

program() { python3 "$STEP_DIR/programs/$1" "${@:2}"; }

# ---- What is made from private files is private too.
# access::closed FOLDER DEPTH PATH…: print o or go, as chmod names those who can enter FOLDER but not read each PATH.
access::closed() {
  local -r folder=$(realpath -m -- "$1")
  local path group=${GROUPS[0]}
  [[ ! -g $folder ]] || group=$(stat -c %g "$folder")
  for path in "${@:3}"; do # Less the cache's own entries, and files that are 0600 whatever their owner wants.
    [[ $path != /* ]] || find -L "$path" -maxdepth "$2" -type d -path "$folder/*-*" ! -path "$path" -prune -o \
      ! -name '*.safetensors' -exec realpath -qe {} + 2>/dev/null || true
  done | while read -r path; do
    while [[ $path == /?* && $folder/ != "$path"/* ]]; do echo "$path" && path=${path%/*}; done
  done | sort -u | xargs -rd '\n' stat -c %A%g | sed -E "/^(d.{5}[xs]..[xt]|-...r..r)/d
    s/^(d.{5}[xs]|-...r..)...$group\$/o/; t; s/.*/go/" | sort -u | tr -d '\n' || true
}

# `submit` says to whom the run is closed. It has narrowed the umask for the log, and the shared cache needs the user's.
access::begin() {
  local who
  umask "${RLSLURM_UMASK:-$(umask)}" && umask o-w
  mkdir -p "${RUN_DIR%/*}" 2>/dev/null || true
  who=${RLSLURM_CLOSED-$(access::closed "${RUN_DIR%/*}" 0 "$PWD")}
  unset RLSLURM_CLOSED RLSLURM_UMASK
  [[ -n $who ]] || return 0
  find -L /proc/$$/fd/[12] -maxdepth 0 -type f -exec chmod -f "$who=" {} + || true
  if mkdir "$RUN_DIR" 2>/dev/null; then chmod "$who=" "$RUN_DIR"; fi
  # A folder that was there before stays open, so each new file is closed instead.
  [[ -z $(find -H "$RUN_DIR" -maxdepth 0 -perm "/$who=x") ]] || umask "$who="
}

# ---- Where things are kept, and whether every node can reach them.
storage::name() {
  local name text
  : "${DATA_DIR:=$SITE_ROOT/data}" "${MODEL_DIR:=$SITE_ROOT/models}" "${CONTAINER_DIR:=$SITE_ROOT/images}"
  : "${CHECKPOINT_DIR:=$SITE_ROOT/checkpoints}"
  : "${RUN_DIR:=${JOB_RUN_DIR:-$CHECKPOINT_DIR/$JOB_RUN_PREFIX${RUN_SUFFIX:-$JOB_ID}}}" "${WANDB_DIR:=$RUN_DIR}"
  STORES=(RUN_DIR WANDB_DIR DATA_DIR MODEL_DIR CONTAINER_DIR)
  for name in "${STORES[@]}"; do
    # Slurm, enroot or Hydra would read these as syntax. Only ASCII counts, as in `submit`, whatever the node's locale.
    text=${!name}$PWD
    [[ ${text//[![:ascii:]]/} != *[[:cntrl:]\\]* && $text != *\$\{* ]] ||
      die "$name or the working directory has a control character, a backslash or \${ in it"
    printf -v "$name" %s "$(realpath -ms -- "${!name}")"
    MOUNTS+=("${!name}")
  done
  share "${STORES[@]}"
}

# storage::trust PATH…: refuse a file or folder that any user could have put there, above or behind one of these.
storage::trust() {
  local path owner
  while read -r path; do
    while [[ $path == /?* && $PWD/ != "$path"/* ]]; do
      if [[ -L $path || -e $path && ! -O $path ]] && owner=$(stat -c '%U %u' -- "$path") &&
        owner=${owner#UNKNOWN } owner=${owner% *} &&
        [[ " root $UID $(id -un) ${SITE_TRUSTED_USERS[*]} " != *" $owner "* && $(stat -Lc %A -- "${path%/*}/") == *w? ]]; then
        die "$path is $owner's, in a folder where anyone can write. Store elsewhere, or add $owner to storage.trusted_users"
      fi
      [[ ! -L $path || ! -e $path ]] || storage::trust "$(cd -P -- "${path%/*}/" && realpath -ms -- "$(readlink -- "$path")")"
      path=${path%/*}
    done
  done < <(realpath -ms -- "$@" && realpath -m -- "$@")
}

storage::create() {
  local name
  storage::trust "${MOUNTS[@]}" "$MODEL_DIR/huggingface" ${CODE_DIR:+"$CODE_DIR"}
  access::begin
  for name in "${STORES[@]}"; do
    [[ -d ${!name} ]] || mkdir -p "${!name}" || die "cannot create $name, ${!name}"
  done
  mkdir -p "$RUN_DIR/metrics" || die "cannot write to RUN_DIR, $RUN_DIR"
}

storage::check() {
  local name kind
  for name in "${STORES[@]}"; do
    kind=$(stat -f -c %T "${!name}")
    # Local kinds are the short list: stat has no name for several shared ones, such as Weka.
    if [[ $SITE_CHECK_SHARED == true && $kind =~ ^(ext[234]|xfs|btrfs|zfs|f2fs|tmpfs|ramfs|overlay) ]]; then
      die "$name, ${!name}, is on $kind, which other nodes cannot see. Put storage.root on shared \
storage, or set storage.check_shared = false"
    fi
  done
  { echo >"$RUN_DIR/.probe" && rm "$RUN_DIR/.probe"; } || die "cannot write to $RUN_DIR; is the disk full?"
}

# storage::expose PATH [SUBFOLDER…]: let containers read a file or folder, and whatever its links point to.
storage::expose() {
  local folders depth=16
  mapfile -t folders < <(find -H "$@" -maxdepth 1 -type l -exec realpath -q {} + | sed 's|/[^/]*$||' | sort -u)
  # A command line has no room for thousands of mounts, so the folders above them stand in.
  while ((${#folders[@]} > 16 && --depth > 1)); do
    mapfile -t folders < <(printf '%s\n' "${folders[@]}" | cut -d/ -f"-$depth" | sort -u)
  done
  MOUNTS+=("$1:ro" "${folders[@]/%/:ro}")
}

# ---- The cache. An entry is built once, under a lock and a temporary name, and renamed when whole.
cache::key() { printf '%s\0' "$@" | sha256sum | cut -c1-12; }

# cache::stamp PATH: changes whenever a file at or under PATH does.
cache::stamp() { find -L "$1" -name .git -prune -o -type f -printf '%p %s %T@\n' | LC_ALL=C sort; }

# cache::ensure ENTRY COMMAND…: unless ENTRY exists, run COMMAND with a path at which to make it.
cache::ensure() {
  local -r entry=$1
  local lock status=0
  event cache "\"path\":$(json "$entry")"
  # `rlslurm cache` takes this file's time for the last use, and deletes nothing while a job holds its lock.
  [[ ${entry%/*} != @("$CONTAINER_DIR"|"$DATA_DIR"|"$MODEL_DIR") ]] ||
    { touch "$entry.$UID.lock" && exec {lock}<"$entry.$UID.lock" && flock -s -w 10 "$lock"; } 2>/dev/null || true
  if [[ ! -e $entry ]]; then
    # Another user's lock can still be read. NFS then grants only a shared lock, which is enough to wait with.
    { exec {lock}>>"$entry.lock" || exec {lock}<"$entry.lock"; } 2>/dev/null || die "cannot write to ${entry%/*}"
    cache::lock -x || status=$?
    ((status)) || [[ -e $entry ]] || rm -rf "$entry".partial.* 2>/dev/null || true
    ((status != 2)) || cache::lock -s || (($? == 1)) || log "this file system has no locks, so another job may build $entry too"
    # Writing to the directory also drops NFS's cached answer that the entry is missing.
    PARTIAL=$(mktemp -d "$entry.partial.job${JOB_ID}_XXXXXX") || die "cannot write to ${entry%/*}"
    touch "$PARTIAL/mine"
    CLEANUPS+=(cache::discard)
    [[ -e $entry ]] || { cache::build "$@"; status=built; }
    cache::discard
    exec {lock}>&-
  fi
  storage::trust "$entry"
  [[ -r $entry ]] || die "$entry is closed to you; use a cache of your own"
  [[ $status == built ]] || log "using $entry"
}

# cache::lock MODE: wait for the entry's lock. This gives 2 if the file system refuses, and 1 if waiting is pointless.
cache::lock() {
  local -r deadline=$((SECONDS + SITE_CACHE_TIMEOUT))
  local pause=0
  until flock "$1" -w "$pause" -E 200 "$lock" 2>/dev/null; do
    (($? == 200)) || return 2
    ((pause)) || log "waiting for another job to build $entry"
    [[ ! -e $entry ]] || return 1
    ((pause == 0)) || cache::has_builder || { log "the job that holds $entry.lock has ended" && return 1; }
    ((SECONDS < deadline)) || die "another job has held $entry.lock for $SITE_CACHE_TIMEOUT s"
    pause=$((pause ? 30 : 10)) && pause=$((pause < SITE_CACHE_TIMEOUT ? pause : SITE_CACHE_TIMEOUT))
  done
}

# NFSv3 keeps a dead node's locks, so each build's folder names its job.
cache::has_builder() {
  local partial
  for partial in "$entry".partial.*; do
    { [[ $partial =~ \.job([0-9_]+)_[[:alnum:]]+$ ]] && scheduler::has_left "${BASH_REMATCH[1]}"; } || return 0
  done
  return 1
}

cache::build() {
  local status=0 who
  log "building $1"
  STEP_TIMEOUT=$SITE_CACHE_TIMEOUT "${@:2}" "$PARTIAL/new" || status=$?
  ((status != 124)) || die "building $1 took more than $SITE_CACHE_TIMEOUT s (storage.cache_timeout)"
  ((status == 0)) || [[ -e $1 ]] || die "building $1 failed with status $status"
  who=$(access::closed "${1%/*}" 2 "${@:2}" "$([[ $1 != "${IMAGE:-}" ]] || echo "${IMAGE_FILE:-}")")
  [[ -z $who ]] || chmod -f "$who=" "$PARTIAL/new" || [[ -e $1 ]] || die "cannot close $1 to other users"
  # Where locks do not reach across nodes, another job may have swept this build away.
  { [[ -e $PARTIAL/mine ]] && mv -nT "$PARTIAL/new" "$1"; } || [[ -e $1 ]] || die "the build left no $1"
}

cache::discard() { rm -rf "$PARTIAL"; }

# ---- One run is one experiment. Once it has trained it keeps its model and its data, which its inputs/ records.
# A task, such as an evaluation, has the run that it works for in JOB_PARENT_RUN.
experiment::has_trained() {
  local -r run=${JOB_PARENT_RUN:-$RUN_DIR}
  [[ -e $run/latest_checkpointed_iteration.txt || -n $(find "$run/metrics" -name 'attempt-*.log' 2>/dev/null) ]]
}

experiment::has_begun() {
  [[ $JOB_REPORTS_STEPS == false ]] || ((${SLURM_RESTART_COUNT:-0})) || experiment::has_trained
}

# experiment::given KEY_PATTERN: the value of the last override of such a key.
experiment::given() {
  local word value=
  for word in "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}"; do
    if [[ $word =~ ^\+*($1)=[\'\"]?(.*[^\'\"])[\'\"]?$ ]]; then value=${BASH_REMATCH[2]}; fi
  done
  printf '%s\n' "$value"
}

# Three lines: the model's name; and, once it is on disk, its folder and a hash of samples of its files.
experiment::model() {
  local name folder file size part revision=
  name=$(experiment::given 'actor_rollout_ref.model.path|actor.model.model_path')
  folder=${name:-${MODEL_PATH:-$JOB_MODEL}}
  if [[ $JOB_MODEL_RECIPE =~ \"revision\":\"([^\"]*) ]]; then revision=${BASH_REMATCH[1]}; fi
  printf '%s\n' "${name:-$JOB_MODEL}@$revision"
  if [[ ! -f $folder/config.json ]]; then printf '\n\n' && return; fi
  realpath -- "$folder"
  {
    cat -- "$folder/config.json"
    find -L "$folder/" -maxdepth 1 -type f \( -name '*.safetensors' -o -name '*.bin' \) -printf '%s %f\n' |
      LC_ALL=C sort -k2 | sed -n 1,8p | while read -r size file; do
      for part in 0 1 2 3; do dd if="$folder/$file" iflag=skip_bytes skip=$((size * part / 4)) bs=16K count=1 status=none; done
    done
  } | sha256sum
}

# A model whose files are the same may have moved, or been downloaded again.
experiment::check_model() {
  local was now
  if [[ ! -s $RUN_DIR/inputs/model ]]; then
    if experiment::has_trained && (($(grep -hs ^JOB_MODEL= "$0" "$RUN_DIR/job.sbatch" | uniq | wc -l) > 1)); then
      die "the run in $RUN_DIR has trained another model; start a new run for $JOB_MODEL"
    fi
    return 0
  fi
  mapfile -t was <"$RUN_DIR/inputs/model"
  mapfile -t now < <(experiment::model)
  if [[ -n ${was[2]} && -n ${now[2]} ]]; then
    [[ ${was[2]} == "${now[2]}" || ${was[0]%@*} != "${now[0]%@*}" ]] ||
      die "the run in $RUN_DIR has trained another model: the files of ${now[0]%@} have changed; restore them, or start a new run"
    [[ ${was[2]} == "${now[2]}" && (${was[0]} == "${now[0]}" || ${was[1]} == "${now[1]}" || ! -e ${was[1]}) ]]
  else
    [[ ${was[0]} == "${now[0]}" || (${was[0]%@*} == "${now[0]%@*}" && ! -e ${was[1]}) ]]
  fi || die "the run in $RUN_DIR has trained another model, ${was[0]%@}; start a new run for ${now[0]%@}"
}

# What the job says of its data, but for the converter's version.
experiment::data() {
  printf '%s\n' "$JOB_DATA" "${JOB_MORE_DATA[@]}" "${JOB_DATA_RECIPE/\"program\":\"????????????\"/}"
  experiment::given data.train_files
  experiment::given data.val_files
}

# RUN_NEW_DATA asks for the data to be read again, once in a job.
experiment::keeps_data() {
  experiment::has_begun &&
    [[ -z ${RUN_NEW_DATA:-} || $(head -n 1 "${JOB_PARENT_RUN:-$RUN_DIR}/inputs/source" 2>/dev/null) == "$JOB_ID" ]]
}

experiment::check() {
  [[ -z $JOB_PARENT_RUN ]] && experiment::has_begun || return 0
  experiment::check_model
  if [[ -s $RUN_DIR/inputs/source ]] && experiment::keeps_data &&
    [[ $(tail -n +2 "$RUN_DIR/inputs/source") != "$(experiment::data)" ]]; then
    die "the run in $RUN_DIR has trained on other data; to change it, give resume --new-data, or sbatch RUN_NEW_DATA=1"
  fi
}

# Set DATA_PATH to the data that the run has had so far, or fail. A run without inputs/ has it only in the cache.
experiment::find_data() {
  local -r run=${JOB_PARENT_RUN:-$RUN_DIR}
  local path=
  experiment::keeps_data || return 1
  if [[ -s $run/inputs/source ]]; then
    path=$run/inputs/data
  elif experiment::has_trained; then
    path=$(sed -n 's/.*"event":"cache","phase":"data","path":"\(.*\)"}$/\1/p' "$run/events.jsonl" 2>/dev/null | tail -n 1)
  fi
  [[ -d $path ]] || return 1
  DATA_PATH=$path
  share DATA_PATH
  log "the run keeps its data, $path; resume --new-data, or RUN_NEW_DATA=1, reads the source again"
}

experiment::record_model() {
  if experiment::has_begun; then experiment::check_model; fi
  mkdir -p "$RUN_DIR/inputs"
  experiment::model >"$RUN_DIR/inputs/.model"
  mv "$RUN_DIR/inputs/.model" "$RUN_DIR/inputs/model"
}

# experiment::close COPY SOURCE…: close a copy to those who cannot read its sources, or to all if one is not found.
experiment::close() {
  local text found who=go
  if text=$(realpath -qe -- "${@:2}"); then
    mapfile -t found <<<"$text"
    who=$(access::closed "${1%/*}" 0 "${found[@]}")
  fi
  [[ -z $who ]] || chmod "$who=" "$1"
}

# Before training. The cache's files are never changed, so links to them serve as a copy.
experiment::record() {
  local -r inputs=$RUN_DIR/inputs
  local name files
  if [[ -n $JOB_PARENT_RUN ]]; then return; fi
  experiment::record_model
  if [[ -s $inputs/source ]] && experiment::keeps_data; then return; fi
  for name in source data files; do
    if [[ -e $inputs/$name ]]; then mkdir -p "$inputs/before-$ATTEMPT" && mv "$inputs/$name" "$inputs/before-$ATTEMPT"; fi
  done
  if [[ -v DATA_PATH ]]; then
    rm -rf "$inputs/.data"
    cp -al "$DATA_PATH" "$inputs/.data" 2>/dev/null || cp -aT --remove-destination "$DATA_PATH" "$inputs/.data"
    experiment::close "$inputs/.data" "$DATA_PATH"
    mv "$inputs/.data" "$inputs/data"
  fi
  mapfile -t files < <({ experiment::given data.train_files && experiment::given data.val_files; } |
    tr "[],'\"" '\n' | sed -E 's/^ +| +$//g; /^$/d')
  if ((${#files[@]})); then mkdir "$inputs/files" && experiment::close "$inputs/files" "${files[@]/#\~/"${HOME:-}"}"; fi
  { echo "$JOB_ID" && experiment::data; } >"$inputs/.source" && mv "$inputs/.source" "$inputs/source"
}

# ---- The site's set-up commands, as a script that stops at the first failure.
setup::script() {
  printf 'set -eo pipefail\n'
  ((${#IMAGE_ARGS[@]} == 0)) || printf 'export %q\n' "${IMAGE_ARGS[@]}"
  printf '%s\n' "${IMAGE_SETUP[@]}"
}

# ---- What all container runtimes share: the image's place in the cache, its mounts and its start.
# container::ensure SUFFIX: set IMAGE, building it with runtime::build where that is needed.
container::ensure() {
  container::image "$1"
  optional packages::ensure
}

container::image() {
  local stamp='' name
  workload::image
  share IMAGE
  if [[ -n $IMAGE_FILE ]]; then
    [[ -e $IMAGE_FILE ]] || die "the image $IMAGE_FILE does not exist"
    IMAGE_FILE=$(realpath -- "$IMAGE_FILE") IMAGE=$IMAGE_FILE
    # Only Docker and Podman can run an archive as it is.
    ((${#IMAGE_SETUP[@]})) || [[ $IMAGE == *.tar && $1 != tar ]] || { log "using $IMAGE" && return; }
    stamp=$(cache::stamp "$IMAGE_FILE")
  fi
  name=${IMAGE_REFERENCE:-${IMAGE_FILE:-${IMAGE_RECIPE[0]%.git}}} name=${name##*/}
  IMAGE=$CONTAINER_DIR/${name//[^[:alnum:]._-]/_}-$(cache::key "$IMAGE_REFERENCE" "${IMAGE_RECIPE[@]}" "$stamp" \
    "$(setup::script)" "$(uname -m)").$1
  cache::ensure "$IMAGE" runtime::build
}

# container::needs RUNTIME: set BINDS (SOURCE:TARGET[:ro]), and what the accelerator asks of the runtime.
# shellcheck disable=SC2034 # Each runtime reads those that it has a use for.
container::needs() {
  local mount path
  local -A seen=()
  BINDS=("${SITE_MOUNTS[@]}") DEVICE_MOUNTS=() DEVICE_FLAGS=() DEVICE_FILES=() DEVICE_GROUPS=() DEVICE_LISTS=()
  accelerator::needs "$1"
  [[ $STEP_NODES == all ]] || DEVICE_FLAGS=() DEVICE_FILES=() # Other steps may run where there are no devices.
  for mount in "${SITE_MOUNTS[@]}"; do path=${mount#*:} && seen[${path%%:*}]=1; done
  for mount in "$SITE_TMP" "$SUBMIT_DIR" "${MOUNTS[@]}" "${DEVICE_MOUNTS[@]/%/:ro}"; do
    path=${mount%:ro}
    [[ $path != *[,:\$\`\"]* ]] || die "a container cannot mount $path: it has one of , : \$ \` \" in it"
    [[ -n ${seen[$path]:-} || ! -e $path ]] || BINDS+=("$path:$mount")
    seen[$path]=1
  done
  # A folder comes before those in it, which it would otherwise hide or make read-only.
  mapfile -t BINDS < <(printf '%s\n' "${BINDS[@]}" | LC_ALL=C sort -s -t: -k2,2)
}

# For a runtime that passes on the job's variables: these describe the host's Python, or would bring it back.
container::forget_python() { unset PYTHON{PATH,HOME} VIRTUAL_ENV "${!CONDA_@}" BASH_ENV; }

runtime::activate() {
  export PYTHONNOUSERSITE=1 HF_HOME=$MODEL_DIR/huggingface HOME=$STEP_DIR
  # Even with usage statistics off, Ray asks the cloud metadata addresses unless its home has this file.
  echo {} >"$HOME/ray_bootstrap_config.yaml"
}

# ---- Runtime: Pyxis and enroot. An image is cached as a squashfs file.
runtime::prepare() { container::ensure sqsh; }

pyxis::environment() {
  container::forget_python
  # By default enroot starts a login shell, and Debian's profile replaces the image's PATH.
  export ENROOT_LOGIN_SHELL=no
  # A requeued job's steps have their old names, and Slurm often kills Pyxis before it has removed those containers.
  export ENROOT_FORCE_OVERRIDE=yes
}

# Pyxis saves on every node, in place, even after a failure: so one node, and the cache's temporary name.
runtime::build() {
  local base=${IMAGE_FILE:-docker://$IMAGE_REFERENCE}
  # Enroot sets a registry apart with #; without it, older versions ask Docker Hub.
  [[ ! $IMAGE_REFERENCE =~ ^([^/]*[.:][^/]*|localhost)/(.*) ]] || base=docker://${BASH_REMATCH[1]}#${BASH_REMATCH[2]}
  ((${#IMAGE_RECIPE[@]} == 0)) || { base=${1%/*}/base.sqsh && step::launch head pyxis::import "$base"; } || return
  local -r SRUN_FLAGS=(--container-image="$base" --container-save="$1" --container-writable --container-remap-root
    --no-container-mount-home)
  pyxis::environment
  # Enroot's hook would look for a driver that this node may not have.
  NVIDIA_VISIBLE_DEVICES=void scheduler::launch head env HOME=/root bash -c "$(setup::script)" || return
  # A save that fails does not fail srun. A listing reads the file's end, which is written last.
  unsquashfs -l "$1" >/dev/null || die "Pyxis did not save the image whole; the lines above say why"
}

pyxis::import() {
  dockerfile::build "${1%/*}"
  enroot import --output "$1" "${ENGINE/docker/dockerd}://$BUILT"
}

# Pyxis before 0.24 cannot mount a path with a space. Where that is in a run's name, the folder of all runs will do.
runtime::mounts() {
  local i
  for i in "${!MOUNTS[@]}"; do [[ ! ${MOUNTS[i]} =~ ^([^ ]+)/run_[^/]*\  ]] || MOUNTS[i]=${BASH_REMATCH[1]}; done
  for i in "$SITE_TMP" "$SUBMIT_DIR" "${MOUNTS[@]}" "${SITE_MOUNTS[@]}"; do
    [[ $i != *' '* ]] || die "Pyxis cannot mount ${i%%:*}, which has a space in it; rename it"
  done
}

runtime::flags() {
  local name lists=()
  runtime::mounts
  container::needs pyxis
  # Enroot reads what --container-env names as a file of lines, each of which sets a variable. So only the device
  # lists, which Slurm sets in the step, go that way. The other values are put over the image's own by runtime::enter.
  for name in "${DEVICE_LISTS[@]}"; do [[ ${!name:-} == *$'\n'* ]] || lists+=("$name"); done
  RLSLURM_PASSED=$(for name in "${PASSED[@]}" RAY_AUTH_{TOKEN,MODE}; do
    [[ $name == RLSLURM_@(CODE|PROGRAMS) || ! -v $name ]] || printf 'export %q\n' "$name=${!name}"
  done)
  export RLSLURM_PASSED
  pyxis::environment
  local -r IFS=,
  SRUN_FLAGS=(--container-image="$IMAGE" --container-mounts="${BINDS[*]}" --container-workdir="$SUBMIT_DIR"
    --no-container-mount-home ${lists:+"--container-env=${lists[*]}"} "${SITE_CONTAINER_FLAGS[@]}")
}

runtime::enter() {
  eval "$RLSLURM_PASSED"
  # In an image with PYTORCH_VERSION, Pyxis and enroot's hook make each node look like one rank of a training job.
  export -n RLSLURM_PASSED RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT
  "$@"
}

# ---- The data set, as the parquet files that the trainer reads.
data::ensure() {
  local name places origin origins=() stamp=
  if experiment::find_data; then return; fi
  for origin in "$JOB_DATA" "${JOB_MORE_DATA[@]}"; do
    if [[ -e $origin && $origin != generated ]]; then
      origin=$(realpath -- "$origin") places=("$origin")
      for name in "${JOB_DATA_SUBFOLDERS[@]}"; do [[ ! -d $origin/$name ]] || places+=("$origin/$name"); done
      stamp+=$(data::stamp "${places[@]}")
      storage::expose "${places[@]}"
    elif [[ $origin =~ ^[/.]|\.(csv|tsv|jsonl?|parquet)$ ]]; then
      die "the data, $origin, does not exist"
    fi
    origins+=("$origin")
  done
  DATA_PATH=$DATA_DIR/$(basename -- "${origins[0]}")-$(cache::key "${origins[@]}" "$stamp" "$JOB_DATA_RECIPE")
  share DATA_PATH
  cache::ensure "$DATA_PATH" step::run head program dataset.py "$JOB_DATA_RECIPE" "${origins[@]}"
}

# Only of files that may be read, since the folder may hold the cache too. No program can set a file's ctime back.
data::stamp() {
  find -L "$@" -maxdepth 1 -type f -regextype posix-extended -iregex '.*\.([ct]sv|(nd)?jsonl?|parquet)' \
    -printf '%p %s %T@ %C@\n' | LC_ALL=C sort | sha256sum
}

# ---- The model: a folder as it is, or a hub's copy in the cache.
model::ensure() {
  if [[ -e $JOB_MODEL || $JOB_MODEL == [/.]* ]]; then
    [[ -f $JOB_MODEL/config.json ]] || die "the model $JOB_MODEL is not a folder with a config.json in it"
    MODEL_PATH=$(realpath -- "$JOB_MODEL")
    storage::expose "$MODEL_PATH"
  else
    MODEL_PATH=$MODEL_DIR/${JOB_MODEL//\//--}-$(cache::key "$JOB_MODEL" "$JOB_MODEL_RECIPE")
    cache::ensure "$MODEL_PATH" step::run head program download.py "$JOB_MODEL" "$JOB_MODEL_RECIPE"
  fi
  share MODEL_PATH
}

# ---- One step holds an agent on every node. Orders go down its stdin and answers come up its
# stdout. When stdin closes, however this script ends, each agent kills all that it started.
nodes::start() {
  declare -gA ANSWERS=()
  coproc AGENTS {
    # An empty line each second wakes the reader. `read -t` can lose a line, and crash bash 5.2.
    local -r self=$BASHPID
    while sleep 1 >/dev/null && kill -0 "$self" 2>/dev/null; do echo; done &
    trap 'kill $! 2>/dev/null' EXIT
    step::run all nodes::serve
  }
  exec {FROM_NODES}<&"${AGENTS[0]}" {TO_NODES}>&"${AGENTS[1]}"
  eval "exec ${AGENTS[1]}>&-"
  CLEANUPS+=(nodes::close) LATE=()
}

nodes::serve() {
  [[ -w $RUN_DIR ]] || die "this node cannot write to $RUN_DIR; is it on shared storage?"
  ((RANK)) || printf '%s\n' "$RLSLURM_CODE" "$RLSLURM_PROGRAMS" >"$RUN_DIR/.step" # For `rlslurm shell`.
  nodes::activate
  program agent.py "$NODE" "$RANK" "${NODE_INTERFACE:-$SITE_INTERFACE}" "$SITE_TRUSTED_NETWORK" "${STEP_SHELL[@]}" &&
    return
  local -r status=$?
  ray::keep_logs
  # The step outlives one agent, so its end must be reported. After a hang-up nobody listens, and the write may fail.
  (nodes::say lost "the script's agent died with status $status") 2>/dev/null || true
}

nodes::activate() {
  RLSLURM_CODE+=$'\n'$(declare -p NODE RANK IMAGE_SOURCE)
  [[ $JOB_OFFLINE == false ]] || export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
  export RLSLURM_STOP_FILE=$STEP_DIR/stop
  workload::activate
}

# nodes::say KIND [TEXT]: from a node to the batch script.
nodes::say() { echo "@rlslurm $NODE $*" >&3; }

# nodes::call head|all FUNCTION [WORD…]: each node answers with the function's name and status.
nodes::call() { echo "$*" 2>/dev/null 1>&"$TO_NODES" || true; }

# Take one answer, or wait a second for it. This fails once the step has ended.
nodes::listen() {
  local line node kind value
  IFS= read -r -u "$FROM_NODES" line || return 1
  [[ -n $line ]] || return 0
  [[ $line == *'@rlslurm '* ]] || { printf '%s\n' "$line" >&2 || true; return 0; }
  read -r node kind value <<<"${line#*@rlslurm }"
  [[ ${ANSWERS[$kind $node]-none} != "$value" ]] || return 0
  ANSWERS[$kind $node]=$value
  case $kind in
    stopped) run::interrupt TERM ;;
    unfit) NODE=$node FAULT=elsewhere && die "$value" ;;
    flaky) NODE=$node FAULT=yes && die "$value" ;;
    lost) NODE=$node && die "$value" ;;
    ray::start_node) ((value == 0)) || { NODE=$node && die "ray start ended with status $value"; } ;;
    total_steps | total_samples | from_step | wandb_url | warning) event note "\"$kind\":$value" ;;
  esac
}

# nodes::gather DEADLINE ANSWER NODE…: listen until each node has given ANSWER, or fail with the rest in LATE:
# with status 1 if the step has ended, and 2 if time is up.
nodes::gather() {
  local node status=0
  LATE=()
  for node in "${@:3}"; do
    while [[ -z ${ANSWERS[$2 $node]:-} ]] && ((status == 0)); do
      nodes::listen || status=1
      ((status || SECONDS < $1)) || status=2
    done
    [[ -n ${ANSWERS[$2 $node]:-} ]] || LATE+=("$node")
  done
  ((${#LATE[@]} == 0)) || return "$status"
}

nodes::stop() {
  nodes::call all stop
  nodes::close
}

nodes::close() {
  local status=0
  [[ -n $TO_NODES ]] || return 0
  exec {TO_NODES}>&-
  TO_NODES=
  timeout "$((${#LATE[@]} ? 5 : 20))" sed '/@rlslurm /d; /^$/d' <&"$FROM_NODES" >&2 || status=$?
  ((status == 0)) || log "a node is slow to stop; the scheduler will end it"
}

# ---- The device check. It runs on every node, inside the image, while Ray starts.
# devices::check BACKEND: BACKEND is torch's module for these devices.
devices::check() {
  local listing verdict status=0
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  # The vendor's tool runs first, or it would list this check among the processes that hold devices.
  listing=${DEVICE_LISTING:-$(devices::list)}
  verdict=$(timeout 180 python3 "$STEP_DIR/programs/devices.py" "$NODE" "$1" "$SITE_DEVICES" "$SITE_ARCHITECTURE" \
    "$JOB_FAULTS" <<<"$listing") || status=$?
  ((status)) || return 0
  verdict=${verdict##*$'\n'} # Drivers write to stdout too.
  [[ $status == @(3|124) && $verdict == @(unfit|lost|doubt|suspect)\ * ]] || verdict="doubt it hung or crashed, with status $status"
  nodes::say "$verdict"
  return "$status"
}

# A failure that the image or the site's settings could cause is the node's only if another node has passed.
devices::judge() {
  local node passed='' failed=() why
  nodes::gather "$deadline" accelerator::check "${NODES[@]}" || return 0
  for node in "${NODES[@]}"; do
    if [[ ${ANSWERS[accelerator::check $node]} == 0 ]]; then passed=$node; else failed+=("$node"); fi
  done
  ((${#failed[@]})) || return 0
  NODE=${failed[*]} node=${failed[0]}
  why=${ANSWERS[doubt $node]:-}${ANSWERS[suspect $node]:-}
  [[ -z $passed ]] || { FAULT=elsewhere && die "the device check failed: $why; $passed passed"; }
  if ((${#NODES[@]} == 1)); then
    [[ -z ${ANSWERS[suspect $node]:-} ]] || { FAULT=elsewhere && die "the device check failed: $why"; }
    FAULT=yes
  fi
  die "no node passed the device check: $why"
}

# On a bad node the vendor's tool can hang beyond the reach of any signal, so nothing waits for it.
devices::list() {
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  timeout 20 cat < <(set +e && exec </dev/null 2>/dev/null 3>&- && accelerator::list) ||
    echo "health the vendor's tool gave no answer in 20 s"
}

# ---- Accelerator: NVIDIA GPUs.
# accelerator::needs RUNTIME: outside the container, say what it must be given.
# shellcheck disable=SC2034 # Each runtime reads those that it has a use for.
accelerator::needs() {
  DEVICE_LISTS=(CUDA_VISIBLE_DEVICES)
  case $1 in
    apptainer) DEVICE_FLAGS=(--nv) ;;
    docker) DEVICE_FLAGS=(--gpus=all) ;;
    podman) DEVICE_FLAGS=(--device=nvidia.com/gpu=all) ;;
  esac
  # Enroot adds the driver if, and only if, this asks for devices.
  export NVIDIA_VISIBLE_DEVICES=void NVIDIA_DRIVER_CAPABILITIES=compute,utility
  [[ $STEP_NODES != all ]] || NVIDIA_VISIBLE_DEVICES=all
}

accelerator::activate() {
  export RAY_RESOURCE=GPU
  # Slurm sets AMD's list on NVIDIA nodes too, and verl refuses to see both.
  unset ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
}

accelerator::check() { devices::check cuda; }

accelerator::list() {
  nvidia-smi -L | sed -n 's/^GPU [0-9]*: \(.*\) (UUID.*/device \1/p'
  nvidia-smi --query-compute-apps=pid,process_name,used_gpu_memory --format=csv |
    awk -F', ' 'NR > 1 && NF > 2 { print "process", $(NF - 2), $(NF - 1), $NF }'
}

# ---- Ray.
ray::start() {
  local -r deadline=$((SECONDS + SITE_RAY_TIMEOUT)) head=${NODES[0]}
  # Ray lets in only those who hold the token, or the TLS key that ray_access.py makes from it.
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
  retry::prepare
  nodes::start
  nodes::call all accelerator::check
  ray::await hello "the node did not answer" "$head"
  RAY_HEAD=${ANSWERS[hello $head]}
  nodes::call all ray::start_node "$RAY_HEAD"
  nodes::call head ray::count "$RAY_HEAD"
  optional devices::judge
  # Ray shows a node seconds before its `ray start` returns, so that is awaited only to learn what went wrong.
  if ! nodes::gather "$deadline" ray::count "$head" || [[ ${ANSWERS[ray::count $head]} != 0 ]]; then
    ray::await ray::start_node "Ray's head did not start" "$head"
    ray::await ray::start_node "the node did not join Ray" "${NODES[@]}"
  fi
  ray::await accelerator::check "the device check did not end" "${NODES[@]}"
  ray::await ray::count "Ray did not show every node and device" "$head"
  log "Ray is up at $RAY_HEAD: ${#NODES[@]} node(s) with $SITE_DEVICES device(s) each"
  ray::vet true
  log "nodes:$(for node in "${NODES[@]}"; do printf ' %s' "$node=${ANSWERS[hello $node]%:*}"; done)"
  [[ $SITE_DASHBOARD == false ]] || log "for Ray's dashboard at http://localhost:8265, run: ssh -N -L \
8265:127.0.0.1:$((${RAY_HEAD##*:} + 1)) ${SLURM_SUBMIT_HOST:+-J $(id -un)@$SLURM_SUBMIT_HOST }$(id -un)@$head"
}

# ray::vet COMMAND…: unless it is known that this image's Ray can be closed to other users, let COMMAND show it.
# `rlslurm submit` sends an image without this mark through the prepare job, so that it is refused before the queue.
ray::vet() {
  local -r mark=$(ray::mark)
  [[ -n $mark && ! -e $mark ]] || return 0
  "$@" || die "Ray cannot start in this image; the lines above say why"
  { mkdir -p "${mark%/*}" && touch "$mark"; } 2>/dev/null || true
}

ray::mark() {
  local -r image=${IMAGE:-}
  local stamp=
  [[ $SITE_TRUSTED_NETWORK == false && (-n $image || -z $(command -v openssl)) ]] || return 0
  [[ $image != "${IMAGE_FILE:-}" || ! -f $image ]] || stamp=$(cache::stamp "$image")
  # Not beside the image, which may be in another user's cache.
  realpath -ms -- "$CHECKPOINT_DIR/.images/ray-check-$(cache::key "$image$stamp" "${SITE_VENV:-}" "${PACKAGES:-}" \
    "${IMAGE_ACTIVATE[@]}")"
}

# ray::await ANSWER COMPLAINT NODE…
ray::await() {
  local node status=0
  nodes::gather "$deadline" "$1" "${@:3}" || status=$?
  ((status != 1)) || { NODE=${LATE[*]} && die "$2 before its step ended; the lines above say why"; }
  ((status == 0)) || { NODE=${LATE[*]} && die "$2 within $SITE_RAY_TIMEOUT s (ray.timeout)"; }
  for node in "${@:3}"; do
    [[ $1 == hello || ${ANSWERS[$1 $node]} == 0 ]] || { NODE=$node && die "$2 (status ${ANSWERS[$1 $node]})"; }
  done
}

# The agent has claimed the thousand ports from NODE_PORT on.
ray::start_node() {
  local -r port=$NODE_PORT log=$STEP_DIR/ray-start.log
  local flags=(--address="$1") verdict=lost name session=("RAY_ADDRESS=$1")
  # For `rlslurm shell`, in a directory that only the user can open.
  for name in NODE_IP NODE_PORT "${!RAY_AUTH_@}" "${!RAY_TLS_@}" "${!RAY_USE_TLS@}"; do session+=("$name=${!name}"); done
  printf 'export %q\n' "${session[@]}" >"$STEP_DIR/session"
  # Ray rejects these on a worker. It opens its directory to every user, so that lies inside the step's private one.
  ((RANK)) || flags=(--head --port=$((port + 1)) --include-dashboard="$SITE_DASHBOARD" --temp-dir="$STEP_DIR/r"
    --dashboard-port=$((port + 2)))
  # With gRPC, Ray starts its client server, by default on a port that is not ours. Without, it refuses this flag.
  [[ $RANK != 0 || $NODE_HAS_GRPC == False ]] || flags+=(--ray-client-server-port=$((port + 3)))
  if [[ $RAY_RESOURCE == GPU ]]; then
    flags+=(--num-gpus="$SITE_DEVICES")
  else
    flags+=(--resources="{\"$RAY_RESOURCE\": $SITE_DEVICES}")
  fi
  # Ray reports even that its usage statistics are off, unless the address is no URL.
  until RAY_USAGE_STATS_REPORT_URL=disabled ray start "${flags[@]}" --node-ip-address="$NODE_IP" --disable-usage-stats \
    --num-cpus="${SITE_RAY_CPUS:-${SLURM_CPUS_ON_NODE:-$(nproc)}}" \
    --node-manager-port=$((port + 4)) --object-manager-port=$((port + 5)) \
    --dashboard-agent-listen-port=$((port + 6)) --dashboard-agent-grpc-port=$((port + 7)) \
    --runtime-env-agent-port=$((port + 8)) --metrics-export-port=$((port + 9)) \
    --min-worker-port=$((port + 20)) --max-worker-port=$((port + 999)) "${SITE_RAY_FLAGS[@]}" \
    >"$log" 2>&1; do
    # Workers start beside the head, and Ray gives a slow one only 40 s.
    ! grep -q 'No node info found for head node' "$log" || continue
    cat "$log"
    ! grep -qE 'timed out during startup|Failed to start the grpc server' "$log" || verdict=flaky
    nodes::say "$verdict" "ray start failed; the lines above say why"
    return 1
  done
  touch "$STEP_DIR/started"
}

ray::count() { RAY_ADDRESS=$1 program ready.py "${#NODES[@]}" "$RAY_RESOURCE" "$SITE_DEVICES"; }

# Ray's logs are on the node's own disk, where nobody can read them once the job is gone.
ray::keep_logs() {
  local -r kept=$RUN_DIR/ray-logs/attempt-$ATTEMPT/$NODE
  local file
  for file in "$STEP_DIR"/{ray-start.log,r/session_2*/logs/{gcs_server.out,raylet.out,*agent.log,*.err}}; do
    [[ ! -s $file ]] || { mkdir -p "$kept" && tail -c 1M "$file" >"$kept/${file##*/}"; } || true
  done
}

# ---- When a job goes back into the queue. Slurm itself requeues it after preemption or a node's failure.
retry::prepare() {
  # For the last save and any validation: a twentieth of the time limit, within reason.
  local -r share=$(((${END_TIME:-0} - $(date +%s)) / 20))
  SAVE_SECONDS=${JOB_SAVE_SECONDS:-$((share > 600 ? 600 : share < 20 ? 20 : share))}
  share SAVE_SECONDS
  ((JOB_REQUEUES)) || END_TIME=
}

retry::count() { grep -c "\"job_id\":\"$JOB_ID\".*\"requeue\":\"$1\"" "$RUN_DIR/events.jsonl" || true; }

retry::made_progress() { [[ -v FROM_STEP ]] && (($(workload::saved) > FROM_STEP)); }

# Requeue, or return and let the trainer use what time is left.
retry::at_deadline() {
  END_TIME=
  if ! retry::made_progress; then
    log "not retrying: this attempt saved no new checkpoint before the time limit"
  elif (($(retry::count deadline) >= JOB_REQUEUES)); then
    log "not retrying: the job has been requeued $JOB_REQUEUES times (recovery.requeues)"
  else
    log "stopping before the time limit, with step $(workload::saved) saved"
    REQUEUE=deadline
    nodes::stop
    exit 0
  fi
}

# After the trainer has failed, set FAULT if the cause may pass, and NODE to where it lies.
retry::find_fault() {
  local node address
  nodes::call all true
  if ! nodes::gather $((SECONDS + 15)) true "${NODES[@]}"; then
    NODE=${LATE[*]} FAULT=elsewhere
    log "$NODE no longer answers"
    return
  fi
  read -r FAULT address <<<"${ANSWERS[fault ${NODES[0]}]:-}"
  for node in "${NODES[@]}"; do [[ ${ANSWERS[hello $node]} != "$address":* ]] || NODE=$node; done
}

retry::after_fault() {
  [[ $FAULT != never ]] || return 0
  if (($(retry::count fault) >= JOB_RETRIES)); then
    log "not retrying: the job has had its $JOB_RETRIES retries (recovery.retries)"
  elif [[ $(grep '"event":"exit"' "$RUN_DIR/events.jsonl" | tail -n 1) == *'"requeue":"fault"'* ]] && ! retry::made_progress; then
    log "not retrying: this attempt was a retry, and saved no new checkpoint"
  else
    REQUEUE=fault
  fi
}

retry::requeue() {
  local unfit=()
  [[ $FAULT != elsewhere ]] || read -ra unfit <<<"$NODE"
  scheduler::requeue "${unfit[@]}" && return 0
  REQUEUE='' FAILURE=${FAILURE:-the time limit was near, and the job could not be requeued}
  return 1
}

# ---- The watchdog: a trainer that makes no progress is examined and stopped.
# watchdog::check LAST_STEP QUIET_SECONDS LONGEST_SECONDS
watchdog::check() {
  local limit=$JOB_FIRST_STEP_TIMEOUT
  # Unless the job sets a limit: half an hour, or three times the slowest step so far.
  ((${1:-0} <= FROM_STEP)) || limit=${JOB_STEP_TIMEOUT:-$((3 * $3 > 1800 ? 3 * $3 : 1800))}
  ((limit && $2 >= limit)) || return 0
  mkdir -p "$RUN_DIR/stacks/attempt-$ATTEMPT"
  nodes::call all watchdog::dump
  FAULT=yes
  nodes::gather $((SECONDS + 90)) watchdog::dump "${NODES[@]}" || NODE=${LATE[*]} FAULT=elsewhere
  die "silent-hang: no progress for $limit s; stacks are in $RUN_DIR/stacks/attempt-$ATTEMPT"
}

watchdog::dump() { program stacks.py "$PPID" >"$RUN_DIR/stacks/attempt-$ATTEMPT/$NODE.txt"; }

# ---- Training, with an eye on the clock and on progress.
train::run() {
  local -r head=${NODES[0]}
  local step='' since=$SECONDS quiet longest=0 asked='' leave=''
  if ((${SLURM_RESTART_COUNT:-0})) && train::is_done; then return; fi
  experiment::record
  FROM_STEP=$(workload::saved)
  nodes::call head train::drive "$RAY_HEAD"
  until [[ -n ${ANSWERS[train::drive $head]:-} ]]; do
    nodes::listen || die "the step that held Ray has ended; the lines above say why"
    FROM_STEP=${ANSWERS[from_step $head]:-$FROM_STEP}
    quiet=$((SECONDS - since))
    if [[ ${ANSWERS[step $head]:-} != "$step" ]]; then
      step=${ANSWERS[step $head]} since=$SECONDS longest=$((quiet > longest ? quiet : longest)) quiet=0
      # A step is logged after its save. The wait lets a trainer leave by itself, and W&B send the step.
      [[ -z ${ANSWERS[saving $head]:-} ]] || leave=${leave:-$((SECONDS + 15))}
    fi
    watchdog::check "$step" "$quiet" "$longest"
    [[ -n $END_TIME ]] || continue
    if [[ -z $asked ]] && train::left_under $(((quiet > longest ? quiet : longest) + SAVE_SECONDS)); then
      asked=1 && nodes::call all train::ask_to_stop
    fi
    if train::left_under 10 || ((SECONDS >= ${leave:-SECONDS + 1})); then
      ((${step:-0} != FROM_STEP + 1)) || retry::made_progress || optional workload::lost_only_step
      train::is_done || retry::at_deadline
    fi
  done
  train::judge "${ANSWERS[train::drive $head]}" "$step" "${ANSWERS[total_steps $head]:-0}" "$asked$leave"
}

# train::judge STATUS LAST_STEP TOTAL_STEPS WAS_STOPPING. Trainers can exit 0 with steps left to do.
train::judge() {
  local -r saved=$(workload::saved)
  local reached=$((${2:-0} > saved ? ${2:-0} : saved))
  if (($1)); then
    retry::find_fault
    die "the trainer exited with status $1" "$1"
  fi
  # verl's fully asynchronous trainer ends with its samples. It loses some to a restart or a full queue.
  if [[ -n ${ANSWERS[sampled_all ${NODES[0]}]:-} ]]; then
    ((reached)) || die "the samples ran out before the first training step; raise rollout.total_rollout_steps"
    ((reached >= $3)) || log "every sample was generated; those that reached the trainer made $reached of $3 steps"
    return
  fi
  # A wrapper script can hide that the trainer crashed as it began.
  if [[ $JOB_REPORTS_STEPS == true && -z $2 && $3 == 0 && -n ${ANSWERS[crashed ${NODES[0]}]:-} ]] && ((saved == FROM_STEP)); then
    die "the trainer printed an error, and exited with status 0 before it logged a training step"
  fi
  [[ -z $4 ]] || ((reached >= $3)) || retry::at_deadline
  # Ray can drop an actor's last line. Without checkpoints, nothing else would tell of that step.
  [[ -z $2 || -n $4 ]] || ((saved)) || reached=$((reached + 1))
  if [[ $JOB_REPORTS_STEPS == true ]] && ((reached < $3)); then
    retry::find_fault
    die "the trainer exited with status 0 at step $reached of $3; its epochs may have run out"
  fi
}

# train::total [samples]: the number of steps, or of samples, that this job's trainer has announced, if it has.
# shellcheck disable=SC2120
train::total() { sed -n "s/.*\"job_id\":\"$JOB_ID\".*\"total_${1:-steps}\":\([0-9]*\).*/\1/p" "$RUN_DIR/events.jsonl" | tail -n 1; }

train::is_done() {
  local -r total=$(train::total)
  [[ -n $total ]] && (($(workload::saved) >= total))
}

train::left_under() { (($(printf '%(%s)T' -1) + $1 >= END_TIME)); }

train::ask_to_stop() { touch "$RLSLURM_STOP_FILE"; }

train::drive() {
  export RAY_ADDRESS=$1 PYTHONFAULTHANDLER=1
  workload::train
}

# ray::watch COMMAND…: run the trainer, and report its progress to the batch script.
ray::watch() {
  TRAINER=("$@")
  optional ray_jobs::wrap
  program watch.py "$NODE" "$RUN_DIR/metrics/attempt-$ATTEMPT.log" "$JOB_PROGRESS" "$JOB_FAULTS" "${TRAINER[@]}"
}

# The step of the last checkpoint, by verl's convention. A workload with another redefines this.
# shellcheck disable=SC2317,SC2329
workload::saved() {
  touch "$RUN_DIR/.probe" && rm "$RUN_DIR/.probe" # Drops NFS's cached answer that the file is missing.
  grep -sxE '[1-9][0-9]{0,11}' "$RUN_DIR/latest_checkpointed_iteration.txt" || echo 0
}

# ---- Hydra's syntax. hydra::set KEY TEXT adds an override to HYDRA, quoted so that TEXT stays text.
hydra::set() {
  local -r quote=\\\'
  HYDRA+=("$1='${2//\'/"$quote"}'")
}

# ---- Workload: verl.
workload::image() {
  local i
  [[ -z ${VERL_TAG:-} || ! $IMAGE_REFERENCE =~ ^(.*/)?[^/:@]+ ]] || IMAGE_REFERENCE=${BASH_REMATCH[0]}:$VERL_TAG
  for i in "${!IMAGE_ARGS[@]}"; do
    [[ -z ${VERL_VERSION:-} || ${IMAGE_ARGS[i]} != VERL_VERSION=* ]] || IMAGE_ARGS[i]=VERL_VERSION=$VERL_VERSION
  done
}

workload::activate() {
  wandb::activate
  optional accelerator::let_actors_choose
  # verl empties this file whenever it starts.
  export VERL_FILE_LOGGER_PATH=$RUN_DIR/metrics/attempt-$ATTEMPT.jsonl
  # Near this time, the trainers before V1 save after every step. With its MLP_ twin, they never save their first.
  [[ -z $END_TIME ]] || export SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP=$END_TIME
}

# verl learns how long a step takes only after it has chosen not to save the first.
workload::lost_only_step() {
  [[ " ${JOB_OVERRIDES[*]} ${RUN_ARGS[*]}" =~ .*trainer\.save_freq=(-?[0-9]+) ]] && ((BASH_REMATCH[1] > 1)) &&
    mkdir "$RUN_DIR/.save-all-$JOB_ID" 2>/dev/null || return 0
  log "the time limit holds only one training step, and it was not saved: trying again with trainer.save_freq=1"
  FROM_STEP=-1 # Or the job would not be requeued.
}

# Arguments that name a starting point count once in a job; .started-by holds that job and the run's W&B id.
# W&B ignores steps that it has had, so a run that goes back gets a new id.
workload::begin() {
  local job='' id=''
  [[ ! -s $RUN_DIR/.started-by ]] || read -r job id <"$RUN_DIR/.started-by"
  if [[ $job != "$JOB_ID" && ${RUN_ARGS[*]} =~ trainer\.resume_(mode=[dr]|from_path=) ]] && experiment::has_trained; then
    id=$RUN_ID-$ATTEMPT
  fi
  RUN_ID=${id:-$RUN_ID}
}

# verl::ask PROGRAM ARG…: set ANSWER to what a program prints. If it fails, that is the reason.
verl::ask() {
  if ANSWER=$(program "$@"); then return; fi
  nodes::say lost "${ANSWER:=$1 failed}"
  die "$ANSWER"
}

workload::train() {
  local old=("${JOB_OVERRIDES[@]}") new=("${RUN_ARGS[@]}") copies=() own step back_to total use=keep
  if grep -qs "^$JOB_ID " "$RUN_DIR/.started-by"; then old+=("${RUN_ARGS[@]}") new=("${SHELL_ARGS[@]}"); fi
  [[ -z $JOB_PARENT_RUN ]] || use='read'
  verl::ask given_files.py "${JOB_PARENT_RUN:-$RUN_DIR}/inputs/files" "$use" "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}"
  [[ -z $ANSWER ]] || mapfile -t copies <<<"$ANSWER"
  verl::ask checkpoints.py "$RUN_DIR" "${old[@]}" -- "${new[@]}"
  read -r own step back_to <<<"$ANSWER"
  [[ -z $back_to ]] || event note "\"back_to\":$back_to"
  echo "$JOB_ID $RUN_ID" >"$RUN_DIR/.started-by"
  nodes::say from_step "$step"
  HYDRA=()
  if [[ -n $END_TIME ]]; then
    hydra::set ++trainer.checkpoint_callback_class verl_deadline.SaveThenLeave
    HYDRA+=(++trainer.esi_redundant_time="$SAVE_SECONDS")
  fi
  hydra::set trainer.default_local_dir "$RUN_DIR"
  hydra::set hydra.run.dir "$RUN_DIR/hydra/attempt-$ATTEMPT"
  [[ ! -v MODEL_PATH ]] || hydra::set actor_rollout_ref.model.path "$MODEL_PATH"
  [[ ! -v DATA_PATH ]] || hydra::set data.train_files "$DATA_PATH/train.parquet"
  [[ ! -v DATA_PATH ]] || hydra::set data.val_files "$DATA_PATH/test.parquet"
  optional reward::set
  HYDRA+=("${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}" "${copies[@]}")
  # The tracker now names the checkpoint to go on from.
  ((own == 0)) || HYDRA+=(++trainer.resume_mode=auto)
  [[ ! -e $RUN_DIR/.save-all-$JOB_ID ]] || HYDRA+=(++trainer.save_freq=1)
  if ((own)) && total=$(train::total) && [[ -n $total ]]; then
    # verl 0.7 skips an epoch when it resumes at the end of one, so the steps alone are to end the run.
    HYDRA+=(++trainer.total_training_steps="$total" ++trainer.total_epochs=$((total + 1)))
    # The fully asynchronous trainer is ended by its samples instead.
    total=$(train::total samples)
    [[ -z $total ]] || HYDRA+=(++rollout.total_rollout_steps="$total" ++trainer.total_epochs=$((total + 1)))
  fi
  ray::watch "${JOB_COMMAND[@]}" "${HYDRA[@]}"
}

# ---- Programs. Each step writes them into its own temporary directory.
programs::write() {
  mkdir -p plugins programs programs/converter programs/ray_guard
  cat >programs/dataset.py <<'PYTHON'
"""Turn data into a trainer's parquet files: dataset.py RECIPE SOURCE… FOLDER."""

import json
import sys
from pathlib import Path

from converter.split import Split
from converter.table import Table

recipe, folder = json.loads(sys.argv[1]), Path(sys.argv[-1])
folder.mkdir()
test = "validation" if recipe.get("layout") == "skyrl" else "test"
tables = {"train": Table(folder / "train.parquet"), "test": Table(folder / f"{test}.parquet")}
for name, row in (split := Split(recipe, sys.argv[2:-1])).rows():
    tables[name].add(row)
print(*split.notes, sep="\n")
for table in tables.values():
    table.write()
PYTHON
  cat >programs/download.py <<'PYTHON'
"""Download a model from a hub into a folder: download.py ID RECIPE FOLDER."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

model, recipe, folder = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
if recipe["hub"] == "modelscope" and not importlib.util.find_spec("modelscope"):
    sys.path.append(tempfile.mkdtemp())
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", sys.path[-1], "modelscope"], check=True
    )
sys.modules["torch"] = None  # type: ignore[assignment]  # ModelScope imports it, and torch_npu fails without a driver.
# The two clients take the same arguments.
client = importlib.import_module("modelscope" if recipe["hub"] == "modelscope" else "huggingface_hub")
client.snapshot_download(model, revision=recipe["revision"] or None, local_dir=folder, ignore_patterns=recipe["skip"])
if not Path(folder, "config.json").is_file():
    sys.exit(f"{model} has no config.json: it is not a model that transformers can load")
PYTHON
  cat >programs/agent.py <<'PYTHON'
"""Claim ports on one node, run the batch script's orders there, and leave no process behind."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import ray_access

NODE, RANK, INTERFACE, TRUSTED_NETWORK, *SHELL = sys.argv[1:]


def say(*words: object) -> None:
    with contextlib.suppress(OSError):
        os.write(3, " ".join(map(str, ("@rlslurm", NODE, *words, "\n"))).encode())


def own_address() -> str:
    if not INTERFACE:
        return socket.gethostbyname(socket.gethostname())
    with socket.socket() as probe:  # 0x8915 is SIOCGIFADDR.
        return socket.inet_ntoa(fcntl.ioctl(probe, 0x8915, INTERFACE.encode().ljust(40, b"\0"))[20:24])


def claim_ports() -> socket.socket:
    """Hold the first port of a free block of 1,000, below those that the kernel hands out."""
    for first in range(11000, 32000, 1000):
        with contextlib.suppress(OSError):
            held = [socket.create_server(("127.0.0.1", first))]
            held += [socket.create_server(("", port)) for port in range(first + 1, first + 20)]
            return held[0]
        held = []
    raise OSError("every block of ports from 11000 to 31999 is in use")


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def serve() -> int:
    """Take orders until told to stop (0) or until the batch script hangs up (1)."""
    orders, calls = os.fdopen(0, "rb", buffering=0), {}
    daemons: list[int] | None = None  # Known once `ray start` has returned. The job may start another Ray later.
    dead = ""
    while True:
        if select.select([orders], [], [], 0.05)[0]:
            who, *call = orders.readline().decode().split() or ["all"]
            if call in ([], ["stop"]):
                return 0 if call else 1
            if who == "all" or RANK == "0":
                child = subprocess.Popen([*SHELL, *call], stdin=subprocess.DEVNULL, pass_fds=[3])
                calls[child.pid] = call[0], child
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid, name = ended.si_pid, ""
                with contextlib.suppress(OSError):
                    name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                status = status if status >= 0 else 128 - status
                if pid in calls:
                    say(function := calls.pop(pid)[0], status)
                    daemons = children() if function == "ray::start_node" else daemons
                elif name in ("raylet", "gcs_server") and (daemons is None or pid in daemons):
                    dead = dead or f"Ray's {name} died with status {status}"
        if daemons is not None and dead:  # Until then, `ray start` may give a better reason.
            say("lost", dead)
            dead = ""


def stop(*_: object) -> None:
    say("stopped")
    sys.exit(1)


# As a subreaper (36), this process adopts Ray's daemons: it hears of their deaths and can find them all.
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT
for number in SIGNALS:
    signal.signal(number, stop)
try:
    claim, address = claim_ports(), own_address()
    first, has_grpc = claim.getsockname()[1], bool(importlib.util.find_spec("grpc"))
    os.environ.update(NODE_IP=address, NODE_PORT=str(first), NODE_HAS_GRPC=str(has_grpc))
    if TRUSTED_NETWORK == "false":
        os.environ.update(ray_access.variables(address))
    say("hello", f"{address}:{first + 1}")
    sys.exit(serve())
except OSError as error:
    say("lost", f"no address or ports on {INTERFACE or socket.gethostname()} (node.interface): {error}")
    sys.exit(1)
except RuntimeError as error:
    say("lost", error)
    sys.exit(1)
finally:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    while left := children():
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        for pid in left:
            os.waitpid(pid, 0)
PYTHON
  cat >programs/ray_access.py <<'PYTHON'
"""Close Ray to other users, whatever its version. As a program, this only checks that it can be done."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Certificates are dated far back, so that the nodes' clocks need not agree.
CONFIG = """[req]
distinguished_name = name
[name]
commonName = supplied
[authority]
basicConstraints = critical, CA:true
[node]
subjectAltName = IP:{address}, IP:127.0.0.1, DNS:localhost
[job]
database = index
serial = serial
policy = name
default_md = sha256
default_startdate = 200101000000Z
default_enddate = 491231000000Z
"""


def asks_for_token(server: str) -> bool:
    """Whether one of Ray's servers does. A nightly build's version would not tell."""
    if not (ray := importlib.util.find_spec("ray")) or not ray.origin:
        raise RuntimeError("python3: No module named 'ray'")
    source = Path(ray.origin).parent / server
    return source.is_file() and b"get_token_auth_middleware" in source.read_bytes()


def needs_tls() -> bool:
    """Ray before 2.52 ignores the token."""
    if asks_for_token("_private/runtime_env/agent/main.py"):
        return False
    if not shutil.which("openssl"):
        raise RuntimeError(
            "Ray would be open to other users: it is older than 2.52, and there is no openssl to make it a key. "
            "Add either to the image, or set ray.trusted_network = true in the site"
        )
    return True


def certify(folder: Path, address: str) -> dict[str, str]:
    """Every node makes the same key from the job's token, and with it the same authority and its own certificate."""

    def openssl(words: str, data: bytes = b"") -> bytes:
        done = subprocess.run(["openssl", *words.split()], input=data, cwd=folder, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"openssl made no key for Ray: {' '.join(done.stderr.decode(errors='replace').split())}")
        return done.stdout

    folder.mkdir()
    (folder / "config").write_text(CONFIG.format(address=address))
    (folder / "index").touch()
    secret = hashlib.sha256(os.environ["RAY_AUTH_TOKEN"].encode()).hexdigest()
    # A private key on the curve P-256, in the form of RFC 5915.
    openssl("ec -inform DER -out key", bytes.fromhex(f"30310201010420{secret}a00a06082a8648ce3d030107"))
    for name, signer in (("authority", "-selfsign"), ("node", "-cert authority")):
        openssl(f"req -new -config config -key key -subj /CN={name} -out request")
        common = "ca -batch -config config -name job -keyfile key -create_serial -outdir . -notext -in request"
        openssl(f"{common} {signer} -extensions {name} -out {name}")
    files = {"SERVER_KEY": "key", "SERVER_CERT": "node", "CA_CERT": "authority"}
    return {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": str(folder / file) for name, file in files.items()}


def variables(address: str) -> dict[str, str]:
    """What each of Ray's processes on this node must have in its environment."""
    step, found = Path(os.environ["RLSLURM_STEP"]), {"RAY_AUTH_MODE": "token"}
    if needs_tls():
        found |= certify(step / "tls", address)
        # Ray would swap this address for another, which the certificate does not name.
        found |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == "127.0.0.1" else {}
    # TLS covers only gRPC, and before 2.54 the token does not cover each node's job server.
    if not asks_for_token("dashboard/http_server_agent.py"):
        found["PYTHONPATH"] = ":".join(filter(None, (f"{step}/programs/ray_guard", os.environ.get("PYTHONPATH"))))
    return found


if __name__ == "__main__":
    os.environ["RAY_AUTH_TOKEN"] = "a trial"
    try:
        variables("127.0.0.1")
    except RuntimeError as error:
        sys.exit(f"error: {error}")
PYTHON
  cat >programs/ray_guard/sitecustomize.py <<'PYTHON'
"""Make the HTTP servers of Ray's agents and dashboard, which run any job they are sent, hang up on other users."""

import contextlib
import importlib
import os
import re
import socket
import struct
import sys
from pathlib import Path
from typing import Any

accept = socket.socket.accept


def spelling(family: int, address: Any) -> str:
    """An address and port as a pattern for /proc/net/tcp and tcp6."""
    words = struct.iter_unpack("I", socket.inet_pton(family, address[0]))
    return f"(?:0{{16}}FFFF0000)?{''.join(f'{word:08X}' for (word,) in words)}:{address[1]:04X}"


def accept_own(server: socket.socket) -> tuple[socket.socket, Any]:
    """Accept a connection only if the kernel lists its other end as open (01), on this host, and this user's."""
    client, peer = accept(server)
    if server.family == socket.AF_UNIX:
        return client, peer
    ends = f" {spelling(server.family, peer)} {spelling(server.family, client.getsockname())}"
    for table in ("tcp", "tcp6") * 2:  # A reading can miss a row while others change.
        with contextlib.suppress(OSError):
            if re.search(rf"{ends} 01 \S+ \S+ \S+ +{os.getuid()} ", Path("/proc/net", table).read_text()):
                return client, peer
    client.close()
    raise ConnectionAbortedError


if re.search(
    rb"ray/dashboard/|runtime_env/agent/", b" ".join(Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:3])
):
    socket.socket.accept = accept_own  # type: ignore[method-assign, assignment]
# The image may have a module of this name too.
sys.path[:], this = [path for path in sys.path if path != os.path.dirname(__file__)], sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError:
    sys.modules[__name__] = this
PYTHON
  cat >programs/devices.py <<'PYTHON'
"""Check a node's devices. Stdin has the vendor tool's "device NAME" and "process …" lines; stdout gets any fault.

A fault's first word says whose it is: the node's (unfit), the image's (lost), either's (doubt), or the node's
unless other nodes have it too (suspect).
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import re
import sys
from typing import NoReturn

NODE, BACKEND, WANTED, ARCHITECTURES = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
HARDWARE = json.loads(sys.argv[5])["elsewhere"]
UNFIT = "unfit the device check failed:"


def tell(text: str) -> None:
    print(f"devices on {NODE}: {text}", file=sys.stderr)


def fail(verdict: str, error: object) -> NoReturn:
    name = "" if isinstance(error, str | RuntimeError) else f"{type(error).__name__}: "
    print(f"{verdict} {name}{' '.join(str(error).split()):.400}")
    sys.exit(3)


def tested_devices() -> list[str]:
    """The names of the devices that torch sees, each of which has run a kernel."""
    try:
        import torch

        if not hasattr(torch, BACKEND):
            importlib.import_module(f"torch_{BACKEND}")
    except Exception as error:
        fail("lost the image's torch does not load:", error)
    # This stays the last line if the check hangs.
    print("suspect" if "health" in dict(listing) else "doubt", "the driver gave no answer", flush=True)
    backend, names = getattr(torch, BACKEND), list[str]()
    for index in range(min(backend.device_count(), WANTED)):
        try:
            found = getattr(backend.get_device_properties(index), "gcnArchName", "").partition(":")[0]
            if ARCHITECTURES and found.startswith("gfx") and found not in ARCHITECTURES.split(";"):
                raise RuntimeError(f"it is a {found}, and the site's node.architecture is {ARCHITECTURES}")
            ones = torch.ones(8, 8, device=f"{BACKEND}:{index}")
            total = (ones @ ones).sum().item()
        except Exception as error:
            # Once one device has worked, the image is known to.
            fail(f"{UNFIT if names or re.search(HARDWARE, str(error)) else 'doubt'} device {index}:", error)
        if total != 512:
            fail(UNFIT, f"device {index}: it computed {total} in place of 512")
        names.append(backend.get_device_name(index))
    return names


listing = [line.strip().partition(" ")[::2] for line in sys.stdin]
for kind, text in dict.fromkeys(listing):
    if kind in ("process", "health"):
        tell(f"warning: another process holds a device: {text}" if kind == "process" else f"warning: {text}")
has_torch = importlib.util.find_spec("torch")
# Partitioned and virtual devices confuse the vendors' tools, so torch has the last word where there is one.
try:
    names = tested_devices() if has_torch else [text for kind, text in listing if kind == "device"]
except Exception as error:
    fail("doubt", error)
if len(names) < WANTED:
    fail("suspect" if names else "doubt", f"found {len(names)} of {WANTED} devices (node.devices)")
versions = []
for package in ("torch", "torch_npu", "vllm", "ray", "verl"):
    with contextlib.suppress(ImportError):
        versions.append(f"{package} {importlib.metadata.version(package)}")
kernels = "each ran a kernel" if has_torch else "no kernel was run, as python3 has no torch"
tell(f"{len(names)} x {' and '.join(sorted(set(names)))}; {kernels}; {', '.join(versions)}".rstrip("; "))
PYTHON
  cat >programs/ready.py <<'PYTHON'
"""Wait until Ray shows every node, each with its devices. The batch script keeps the deadline."""

import contextlib
import os
import sys
import time
import zlib

import ray

count, resource, devices = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
# This starts beside `ray start`. Ray gives a driver little time to find the raylet, so first wait for a sign of it.
signs = [f"{os.environ['RLSLURM_STEP']}/{name}" for name in ("r/session_latest/sockets/raylet", "started")]
while not any(map(os.path.exists, signs)):
    time.sleep(0.02)
ray.init(logging_level="ERROR", log_to_driver=False)
# verl sends weights to vLLM through a socket in /tmp that it names after Ray's job id, and every cluster counts those
# from 1. So skip some: by the head's block of ports, and with several nodes also by its address.
# This takes up to half a second, so it is done while the other nodes join.
with contextlib.suppress(Exception):  # The call is private to Ray.
    host, port = os.environ["RAY_ADDRESS"].rsplit(":", 1)
    for _ in range(int(port) // 1000 + (count > 1) * 21 * (1 + zlib.crc32(host.encode()) % 50)):
        ray._private.state.next_job_id()
while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < count:
    time.sleep(0.05)
for node in nodes:
    if (found := node["Resources"].get(resource, 0)) < devices:
        sys.exit(f"Ray counts {found:g} of {devices} {resource}s on {node['NodeManagerHostname']}")
os._exit(0)  # Ray sleeps for half a second in an orderly exit.
PYTHON
  cat >programs/stacks.py <<'PYTHON'
"""Print where each Python process under the agent is stuck: stacks.py AGENT_PID. The processes may not survive it."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ray  # noqa: F401  It brings psutil.

# isort: split
import psutil

step, aborted = Path(os.environ["RLSLURM_STEP"]), []
for process in psutil.Process(int(sys.argv[1])).children(recursive=True):
    with contextlib.suppress(psutil.Error, OSError, subprocess.SubprocessError):
        title = " ".join(process.cmdline()).strip()
        helper = re.search(r"/programs/(watch|stacks|ray_jobs)\.py|/ray/|ray::IDLE", title)
        if "python" in process.exe() and not helper:
            print(f"==== {process.pid} ({process.status()}): {title:.200}", flush=True)
            spy = ["py-spy", "dump", "--pid", str(process.pid)]
            if not shutil.which(spy[0]) or subprocess.run(spy, timeout=20, stderr=subprocess.STDOUT).returncode:
                # py-spy needs ptrace, which many clusters forbid. Python prints its own stack as it aborts.
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                aborted.append(process)
psutil.wait_procs(aborted, timeout=10)
time.sleep(0.5)  # For the trainer's last words to pass through its pipe.
for file in (step / "trainer-output", *step.glob("r/session_2*/logs/worker-*.err")):
    with contextlib.suppress(OSError, ValueError):
        text = file.read_bytes()[-200_000:].decode(errors="replace")
        print(f"==== {file.name}\n{text[text.index('Fatal Python error') :]}")
PYTHON
  cat >programs/watch.py <<'PYTHON'
"""Run the trainer, pass its output on, keep its step lines, and tell the batch script how it fares."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time

NODE, STEP_LINES, PROGRESS, FAULTS, *COMMAND = sys.argv[1:]
faults: dict[str, str] = json.loads(FAULTS)
nan_steps, aborted, total = 0, False, 0
STEP = os.environ["RLSLURM_STEP"]


def say(kind: str, value: object) -> None:
    os.write(3, f"@rlslurm {NODE} {kind} {value}\n".encode())


def keep(path: str, text: str) -> None:
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
        print(text, file=file)


def read(line: str) -> None:
    """Each named group of the progress pattern is a fact about the run."""
    global nan_steps, aborted, total
    stepped = False
    for match in re.finditer(PROGRESS, line):
        facts = {key: int(text) if text.isdecimal() else text for key, text in match.groupdict().items() if text}
        for kind, value in facts.items():
            say(kind, json.dumps(value))
        total = int(facts.get("total_steps", total))
        if "step" in facts:
            stepped = True
            keep(f"{STEP}/{'done' if 0 < total <= int(facts['step']) else 'stepped'}", "")
            keep(STEP_LINES, f"{time.time():.1f} {line[match.start() :]}")
            if norm := re.search(r"grad_norm[:=](?:\w[\w.]*\()?(-?\w+)", line):
                nan_steps = nan_steps + 1 if norm[1] in ("nan", "inf") else 0
                if nan_steps == 3:
                    print(warning := "warning: nan-gradients: the gradient norm was not finite three steps running")
                    say("warning", json.dumps(warning.partition(": ")[2]))
    # The first fault decides whether to retry: what follows it is its consequence. A step shows that it passed.
    if kind := next((kind for kind, pattern in faults.items() if re.search(pattern, line)), ""):
        say("fault", f"{kind} {(re.findall(r'ip=([0-9.]+)', line) or [''])[0]}")
        faults.clear()
    elif stepped and not faults:
        faults.update(json.loads(FAULTS))
        say("fault", "")
    if re.search(r"^Traceback \(most recent call|: No module named |: command not found$", line):
        say("crashed", True)
    if aborted := aborted or "Fatal Python error" in line:
        keep(f"{STEP}/trainer-output", line)


try:
    trainer = subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
except OSError as error:
    print(f"cannot run {COMMAND[0]}: {error.strerror}")
    sys.exit(127)
assert trainer.stdout
pending, rounds_left = b"", 20
# The trainer's children may keep the pipe open after it has gone, so its exit ends the loop too.
while rounds_left:
    rounds_left -= trainer.poll() is not None
    if select.select([trainer.stdout], [], [], 0.1 if trainer.returncode is None else 0)[0]:
        if not (chunk := os.read(trainer.stdout.fileno(), 65536)):
            break
        with contextlib.suppress(OSError):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
        *lines, pending = (pending[-65536:] + chunk).split(b"\n")
        for line in lines:
            read(re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line.decode(errors="replace")))
sys.exit(status if (status := trainer.wait()) >= 0 else 128 - status)
PYTHON
  cat >programs/checkpoints.py <<'PYTHON'
"""Choose where verl starts, and make the run's directory agree: checkpoints.py RUN_DIR OVERRIDE… -- NEW_OVERRIDE….

The new overrides may ask to go back. It prints the step of the run's own checkpoint to load, the step to start from,
and, if it went back, the last step that it kept. Or it prints why it cannot start, and fails.
"""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

TRACKER = "latest_checkpointed_iteration.txt"
MODE, PATH = "trainer.resume_mode", "trainer.resume_from_path"


class CannotStart(Exception):
    pass


class Start(NamedTuple):
    own: int
    """The step of the run's checkpoint that verl loads; 0 if it loads none of them."""
    step: int
    goes_back: bool
    displaced: list[int]
    """The later checkpoints, which verl would overwrite or mix with its new ones."""


def given(words: list[str], key: str) -> str:
    values = [word.partition("=")[2] for word in words if word.lstrip("+").startswith(f"{key}=")]
    value = re.sub(r"""^(['"])(.*)\1$""", r"\2", values[-1]).replace("\\'", "'") if values else ""
    return "" if value == "null" else value


def folders(run: Path) -> list[int]:
    names = (folder.name.removeprefix("global_step_") for folder in run.glob("global_step_*"))
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def has_all_files(folder: Path) -> bool:
    """verl writes data.pt after the shards. FSDP's shards say in their names how many there must be."""
    shards = [
        shard.name.partition("_rank_")[0] + shard.parent.name for shard in folder.glob("*/*_world_size_*_rank_*.pt")
    ]
    complete = all(re.search(rf"_world_size_{shards.count(kind)}\D", kind) for kind in set(shards))
    if not shards and (folder / "actor/fsdp_config.json").exists():
        return False
    return complete and any(folder.glob("actor/*")) and (folder / "data.pt").is_file()


def is_readable(folder: Path) -> bool:
    """torch's files are zip archives, whose index is written last. So is the metadata of Megatron's shards."""
    ended = all(any(shard.parent.glob("*metadata*")) for shard in folder.glob("**/*.distcp"))
    return ended and all(map(zipfile.is_zipfile, folder.glob("**/*.pt")))


def tracked(run: Path) -> int | None:
    try:
        return int((run / TRACKER).read_text())
    except (OSError, ValueError):  # A kill can leave it empty.
        return None


def saved_steps(run: Path) -> list[int]:
    """verl writes its tracker last, so a later folder may be half written."""
    latest = tracked(run)
    steps = [step for step in folders(run) if latest is None or step <= latest]
    return [step for step in steps if has_all_files(run / f"global_step_{step}")]


def found_before(run: Path) -> int:
    """Checkpoints up to this step were in the folder before the run was."""
    events = (run / "events.jsonl").read_bytes() if (run / "events.jsonl").exists() else b""
    if first := re.search(rb'"(?:found|from_step)": ?(\d+)', events):
        return int(first[1])
    made = (run / "run.json").stat().st_mtime if (run / "run.json").exists() else float("inf")
    return max((n for n in folders(run) if (run / f"global_step_{n}").lstat().st_mtime < made), default=0)


def named(run: Path, text: str, home: Path, look_inside: bool) -> tuple[int, int]:
    """The checkpoint's step if it is the run's own, or else 0; and its step."""
    folder = home / text.replace("${trainer.default_local_dir}", str(run))
    if not (match := re.search(r"global_step_(\d+)$", folder.name)):
        raise CannotStart(f"{PATH} must name a global_step_N folder")
    if folder.resolve() == (run / match[0]).resolve():
        if not has_all_files(folder) or (look_inside and not is_readable(folder)):
            raise CannotStart(f"{match[0]} is not a whole checkpoint; take one of the steps {saved_steps(run)}")
        return int(match[1]), int(match[1])
    if look_inside and folders(run) and not any(folder.glob("actor/*")):
        raise CannotStart(f"the checkpoint {folder}/actor does not exist")
    return 0, int(match[1])


def choose(run: Path, words: list[str], new: list[str], home: Path, look_inside: bool = True) -> Start:
    """Once a run has a checkpoint of its own making, only a new override takes it anywhere else."""
    steps, found, mode = saved_steps(run), found_before(run), given(words + new, MODE)
    while look_inside and steps and not is_readable(run / f"global_step_{steps[-1]}"):
        steps.pop()
    own = step = max(steps, default=0)
    if given(new, PATH) and mode != "resume_path":
        raise CannotStart(f"verl would ignore {PATH}; add {MODE}=resume_path")
    asked = mode in ("disable", "resume_path") and bool(given(new, MODE) or given(new, PATH))
    if mode == "disable" and (asked or own <= found):
        own = step = 0
    elif mode == "resume_path" and (asked or own <= found):
        own, step = named(run, given(words + new, PATH), home, look_inside)
    # Only a save that was cut short may be overwritten. verl itself can load a checkpoint without its data.pt.
    last = max(found, tracked(run) or 0)
    later = [n for n in folders(run) if n > own and (asked or n <= last or (run / f"global_step_{n}/data.pt").exists())]
    if others := [n for n in later if n <= found]:
        raise CannotStart(
            f"starting from step {step} would replace global_step_{others[-1]}, which this run did not make; "
            f"start a run in another folder, with {MODE}=resume_path and {PATH}"
        )
    return Start(own, step, asked, later)


def set_aside(run: Path, start: Start, again: bool) -> bool:
    """Move all that came after the starting point to a folder in abandoned/, and say whether there was any."""
    cuts = {}
    for file in run.glob("metrics/attempt-*") if start.goes_back or again else ():
        with file.open("rb") as lines:
            size = 0
            for line in lines:
                step = re.search(rb'^\S+ step:(\d+)|"step": ?(\d+)', line)
                if not start.own or (step and int(step[1] or step[2]) > start.own):
                    cuts[file] = size
                    break
                size += len(line)
    merged = [folder / f"global_step_{n}" for folder in [run / "merged"] for n in folders(folder) if n > start.own]
    moved = [run / f"global_step_{n}" for n in start.displaced] + (merged if start.goes_back else [])
    if not (moved or cuts):
        return False
    aside = run / "abandoned" / f"{len(list(run.glob('abandoned/*'))) + 1}-after-step-{start.own}"
    for path in (*moved, *cuts):
        (target := aside / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        if path in cuts:
            shutil.copy(path, target)
            with path.open("r+b") as stream:
                stream.truncate(cuts[path])
        else:
            path.rename(target)
        print(f"set {path.relative_to(run)} aside after step {start.own}, in {aside}", file=sys.stderr)
    return True


def apply_retention(run: Path, words: list[str], step: int) -> None:
    """verl forgets the checkpoints of earlier attempts, so they would pile up. One that the run went back to stays."""
    forks, found = {path.name.rpartition("-")[2] for path in run.glob("abandoned/*")}, found_before(run)
    steps = [n for n in saved_steps(run) if found < n <= step]
    for role in ("actor", "critic"):
        keep = given(words, key := f"trainer.max_{role}_ckpt_to_keep")
        for old in steps[: -int(keep)] if keep.isdecimal() else []:
            if str(old) not in forks and (folder := run / f"global_step_{old}" / role).is_dir():
                print(f"deleting {folder}, as {key}={keep} asks", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)


def main(run: Path, words: list[str], new: list[str], again: bool = False) -> str:
    """`again` is for an interactive job, where one attempt's files of metrics serve several starts."""
    start, latest = choose(run, words, new, Path.cwd()), tracked(run)
    if latest and latest > start.own and not start.goes_back:
        goal = f"global_step_{start.own}" if start.own else "the start"
        print(f"checkpoint global_step_{latest} is not whole; going back to {goal}", file=sys.stderr)
    if start.own and not start.goes_back and given(words, MODE) in ("disable", "resume_path"):
        print(f"going on from the run's own step {start.own}, whatever {MODE} started it", file=sys.stderr)
    # The tracker first, so that a kill at any later moment leaves the run at its new starting point.
    if start.own != latest and (latest is not None or folders(run)):
        (run / TRACKER).write_text(str(start.own))
    went_back = set_aside(run, start, again)
    if not start.own:
        (run / TRACKER).unlink(missing_ok=True)
    if not start.goes_back:
        apply_retention(run, words, start.own)
    return f"{start.own} {start.step} {start.own if went_back else ''}"


if __name__ == "__main__":
    split = len(sys.argv) - 1 - sys.argv[::-1].index("--")
    try:
        print(main(Path(sys.argv[1]), sys.argv[2:split], sys.argv[split + 1 :], "RLSLURM_BY_HAND" in os.environ))
    except CannotStart as error:
        print(error)
        sys.exit(1)
PYTHON
  cat >programs/given_files.py <<'PYTHON'
"""Keep the data files that verl is given by name: given_files.py FOLDER keep|read OVERRIDE….

For a key whose files have changed since they were kept, it prints an override that names the copies.
"""

import filecmp
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path

LARGEST_COPY = 1 << 30


def ending(file: Path) -> str:
    """Its size, and a hash of its end, where parquet lists the place and the range of each block."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - (1 << 20), 0))
        return f"{size} {hashlib.sha256(stream.read()).hexdigest()}"


def kept(text: str, folder: Path, keep: bool, copy_it: bool) -> str:
    file = Path(text).expanduser()
    copy = folder / f"{hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}-{file.name}"
    note = copy.with_name(f"{copy.name}.ending")
    if copy.exists() and not (file.is_file() and filecmp.cmp(file, copy, shallow=False)):
        print(f"{text} has changed, and the run keeps its data, {copy}", file=sys.stderr)
        return str(copy)
    if note.exists() and file.is_file() and note.read_text() != ending(file):
        print(f"{text} has changed, and was too large to keep: restore it, or give resume --new-data")
        sys.exit(1)
    if keep and file.is_file() and not (copy.exists() or note.exists()):
        folder.mkdir(exist_ok=True)
        draft = folder / ".draft"
        shutil.copy(file, draft) if copy_it else draft.write_text(ending(file))
        draft.rename(copy if copy_it else note)
    return text


def main(folder: Path, keep: bool, words: list[str]) -> list[str]:
    overrides = []
    for key in ("data.train_files", "data.val_files"):
        value = ["", *(word.partition("=")[2] for word in words if word.lstrip("+").startswith(f"{key}="))][-1]
        items = re.findall(r"""'((?:\\'|[^'])*)'|"([^"]*)"|([^][,'"\s]+)""", value)
        names = ["".join(item).replace("\\'", "'") for item in items]
        size = sum(os.path.getsize(file) for file in map(os.path.expanduser, names) if os.path.isfile(file))
        if (now := [kept(name, folder, keep, size <= LARGEST_COPY) for name in names]) != names:
            quoted = ",".join("'" + name.replace("'", "\\'") + "'" for name in now)
            overrides.append(f"{key}=[{quoted}]" if value.startswith("[") else f"{key}={quoted}")
    return overrides


if __name__ == "__main__":
    print(*main(Path(sys.argv[1]), sys.argv[2] == "keep", sys.argv[3:]), sep="\n")
PYTHON
  cat >programs/converter/__init__.py <<'PYTHON'
"""The parts of dataset.py. A script holds only the readers that its sources need."""
PYTHON
  cat >programs/converter/mapping.py <<'PYTHON'
"""Map a row's own columns to verl's."""

import hashlib
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
MAX_ROW = 1 << 26
GSM8K = "openai/gsm8k"
GSM8K_PROMPT = '{question} Let\'s think step by step and output the final answer after "####".'
# {column}; {{word}} and {{{column}}} keep one pair. Other braces, as in \boxed{} or JSON, are text.
FIELD = re.compile(r"\{\{(?P<word>[^{}]*)\}\}|(?P<braced>\{\{)?\{(?P<column>\w[\w ()#?/.-]*)\}(?(braced)\}\})")
MEDIA = {"image": "images", "video": "videos", "audio": "audios"}


def text(value: Any, inner: bool = False) -> str:
    """A number stays as JSON had it, and otherwise has no exponent and no .0 at its end."""
    if isinstance(value, str) and not inner:
        return value
    if isinstance(value, (float, Decimal)):
        return getattr(value, "written", "") or f"{Decimal(str(value).removesuffix('.0')):f}"
    if isinstance(value, list):
        return f"[{', '.join(text(item, True) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{text(key, True)}: {text(item, True)}' for key, item in value.items())}}}"
    if isinstance(value, int) or inner:
        return json.dumps(value, ensure_ascii=False, default=text)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _is_plain(value: Any) -> bool:
    if value is None or isinstance(value, (str, int, float, Decimal)):
        return True
    return isinstance(value, (list, dict)) and all(map(_is_plain, value.values() if isinstance(value, dict) else value))


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value != value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value
    )


def _boxed(answer: str) -> str | None:
    """What the last \\boxed holds. TeX takes one without braces too."""
    _, found, rest = answer.replace("\\fbox", "\\boxed").rpartition("\\boxed")
    depth, rest = 0, rest.lstrip()
    if found and rest[:1] != "{":
        return rest.partition("$")[0].strip() if "$" in rest else None
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[1 : brace.start()].strip()
    return None


def _fields(template: str) -> list[str]:
    return [match["column"] for match in FIELD.finditer(template) if match["column"]]


class Mapping:
    def __init__(self, spec: Row, media: dict[str, str]) -> None:
        prompt = spec.get("prompt", GSM8K_PROMPT)
        self.spec, self.prompt = spec, prompt if "{" in prompt else f"{{{prompt}}}"  # Or the name of a column.
        self.asked, self.answer = _fields(self.prompt), spec.get("answer", "answer")
        others = _fields(f"{spec.get('system', '')} {spec.get('reference', '')}")
        self.columns = [name for name in (*self.asked, *others, self.answer) if name]
        self.media = MEDIA | media
        self.left_out: set[str] = set()
        if not self.asked:
            sys.exit("data.prompt has no {column} in it, so every prompt would be the same")

    def is_ready(self, row: Row) -> bool:
        """Whether the row is in a trainer's form already, and the job does not map its columns."""
        ready = "prompt" in row and ("reward_model" in row or "reward_spec" in row)
        if ready and self.spec.get("inherited") and not set(self.columns) <= set(row):
            return True
        return ready and "prompt" not in self.spec and "answer" not in self.spec

    def _fill(self, template: str, row: Row) -> str:
        def fill(match: re.Match[str]) -> str:
            name = match["column"]
            value = row.get(name) if name else match["word"]
            value = "" if value is None or value != value else text(value)
            return value if name and not match["braced"] else f"{{{value}}}"

        return FIELD.sub(fill, template) if template else ""

    def _chat(self, row: Row) -> Any:
        if self.is_ready(row):
            return row["prompt"]
        if self.prompt == f"{{{self.asked[0]}}}" and _is_chat(chat := row.get(self.asked[0])):
            # A last turn of the assistant's would give the answer away.
            return chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat
        return None

    def hashes(self, row: Row) -> Iterator[int]:
        """What makes two rows the same prompt: the values that fill it, or its whole text; with its images."""
        media = b""
        for item in (item for name in self.media.values() if name in row for item in _as_list(row[name])):
            content = item.get("bytes") or item if isinstance(item, dict) else item
            media += content if isinstance(content, bytes) else text(content).encode()
        if (chat := self._chat(row)) is None:
            yield _prompt_hash([row.get(name) for name in self.asked], media)
            yield _prompt_hash([self._fill(self.prompt, row)], media)
        elif _is_chat(chat):
            yield _prompt_hash([turn["content"] for turn in chat if turn["role"] != "system"], media)
        else:
            yield _prompt_hash([chat], media)

    def _truth(self, value: Any, where: str) -> Any:
        whole, pattern = text(value), self.spec.get("answer_pattern")
        way = self.spec.get("extract", "" if "answer" in self.spec else "gsm8k")
        if pattern:
            last = [*re.finditer(pattern, whole)][-1:]
            found, wanted = last[0][last[0].lastindex or 0] if last else None, f"match {pattern} (data.answer_pattern)"
        elif way == "boxed":
            found, wanted = _boxed(whole), "have a whole \\boxed{…} (data.extract)"
        elif way:
            line = whole.rpartition("####")[2].strip().partition("\n")[0].strip() if "####" in whole else ""
            number = re.fullmatch(r"(-?([1-9]\d{0,2}(,\d{3})+|\d+|(?=\.\d))(\.\d+)?)\.?", line)
            found = number[1].replace(",", "") if number else None
            wanted = "end in #### and a plain number (GSM8K's form; data.answer takes any column)"
        else:
            return value if isinstance(value, (list, dict)) else whole.strip()
        if found is None:
            sys.exit(f"{where}: the answer {whole[-200:]!r} does not {wanted}")
        return found

    def convert(self, row: Row, where: str) -> Row:
        spec = self.spec
        if self.is_ready(row):
            if "system" in spec and not spec.get("inherited"):
                sys.exit(f"{where} is in verl's form, so data.system would not be used: put it in the rows")
            return row | ({"data_source": spec["name"]} if "name" in spec else {})
        if lacking := [name for name in self.columns if name not in row]:
            sys.exit(
                f"{where} has no column {lacking[0]!r}; it has: {', '.join(row):.500}. "
                "Name yours in data.prompt and data.answer; in a template, {{word}} keeps its braces"
            )
        empty = [name for name in self.columns if _is_empty(row[name])]
        if self.answer in empty or (empty and set(self.asked) <= set(empty)):
            sys.exit(f"{where} has nothing in the column {self.answer if self.answer in empty else self.asked[0]!r}")
        chat = self._chat(row) or [{"role": "user", "content": self._fill(self.prompt, row)}]
        system, answer = self._fill(spec.get("system", ""), row), row[self.answer] if self.answer else ""
        kept = {name: _as_list(row[name]) for name in self.media.values() if name in row}
        extra = {name: value for name, value in row.items() if _is_plain(value)}
        self.left_out |= row.keys() - extra.keys() - kept.keys()
        for kind, name in self.media.items() if len(extra) < len(row) or kept or MEDIA.keys() & row else ():
            if (marks := text(chat).count(f"<{kind}>")) != len(kept.get(name, [])):
                sys.exit(
                    f"{where} has {marks} <{kind}> in its prompt and {len(kept.get(name, []))} in the column {name!r}: "
                    f"data.prompt needs one for each, and the override data.{kind}_key names the column"
                )
        if isinstance(row.get("extra_info"), dict):  # verl looks there for tools_kwargs.
            extra |= extra.pop("extra_info", {})
        if "answer" in spec or "reference" in spec:
            extra["reference_response"] = self._fill(spec.get("reference", ""), row) or text(answer)
        return {
            "data_source": spec.get("name", GSM8K),
            "prompt": [*([{"role": "system", "content": system}] if system else []), *chat],
            **({} if "answer" in spec else {"ability": "math"}),
            "reward_model": {"style": "rule", "ground_truth": self._truth(answer, where)},
            "extra_info": extra,
            **kept,
            **{name: row[name] for name in ("agent_name", "env_class") if name in row},
        }


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _prompt_hash(parts: list[Any], media: bytes) -> int:
    """White space, and the two ways to write an accent, make no difference."""
    return digest(unicodedata.normalize("NFC", "\0".join([" ".join(text(part).split()) for part in parts])), media)


def digest(words: str, tail: bytes = b"") -> int:
    return int.from_bytes(hashlib.sha256(words.encode(errors="replace") + tail).digest()[:8], "big")
PYTHON
  cat >programs/converter/sources.py <<'PYTHON'
"""Read the rows of a file, a folder or a hub's data set, a few at a time."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .mapping import Row, Rows

Reader = Callable[[], Rows]
READERS = {".parquet": "arrow", ".csv": "sheet", ".tsv": "sheet"} | dict.fromkeys(
    (".json", ".jsonl", ".ndjson"), "objects"
)


def read(files: list[Path], spec: Row) -> Rows:
    """The loaders of `datasets` guess types, and would turn the answer 007 into 7."""
    for file in files:
        if not (reader := READERS.get(file.suffix.lower())):
            sys.exit(f"{file} is not a .parquet, .jsonl, .json, .csv or .tsv file")
        try:
            yield from importlib.import_module(f".{reader}", __package__).read(file, spec)
        except UnicodeError as error:
            sys.exit(f"{file} is not UTF-8 text ({error}); save it as UTF-8")
        except (OSError, ValueError, ImportError) as error:
            sys.exit(f"{file} cannot be read as {file.suffix[1:]}: {error}")


def data_files(path: Path, spec: Row) -> list[Path]:
    """The file itself, or those of a folder."""
    if not path.is_dir():
        return [path]
    folder = path / spec.get("config", "main" if (path / "socratic").is_dir() else "")
    return sorted(
        file for file in (folder if folder.is_dir() else path).glob("[!.]*") if file.suffix.lower() in READERS
    )


def of_split(files: list[Path], name: str) -> list[Path]:
    """One file, or several parts. A copy or an older version among them would be trained on too."""
    found = [file for file in files if re.match(rf"(?i){re.escape(name)}([.-]|_?\d)", file.name)]
    parts = {file.stem[len(name) :].lower() for file in found}
    numbered = {bool(re.fullmatch(r"[._-]?\d+(-of-\d+.*)?", part)) for part in parts}
    totals = {total for part in parts for total in re.findall(r"-of-(\d+)", part)}
    versions = any(re.fullmatch(r"([._-](v\d+|old|new|bak|backup|copy|orig|final))?", part) for part in parts)
    if len(found) > 1 and (versions or len(parts) < len(found) or len(numbered) > 1 or len(totals) > 1):
        sys.exit(f"{listed(found)} could each be the {name} rows: move the others away, or name one file as the source")
    return found


def listed(files: list[Path]) -> str:
    more = f" and {len(files) - 5:,} more" if files[5:] else ""
    return f"{files[0].parent}/{', '.join(file.name for file in files[:5])}{more}"


def find(source: str, spec: Row, names: list[str], seen: dict[Path, bool]) -> tuple[str, Reader] | None:
    """The first of these splits that the source has, and what to call it. A single file is the split "train".

    `seen` gets each file that the source has, and whether it is read.
    """
    if source == "generated":
        from word_problems import generate

        rows = generate("train", 2000) if names[0] == "train" else generate("test", 200)
        return source, lambda: ((source, row) for row in rows)
    if not (path := Path(source)).is_absolute():
        from .arrow import from_hub, numbered

        splits = from_hub(source, spec)
        name = next((name for name in names if name in splits), "")
        place = f"{source}, split {name}"
        return (place, lambda: numbered(place, splits[name].with_format("arrow").iter(128))) if name else None
    files = data_files(path, spec)
    seen |= {file: seen.get(file, False) for file in files}
    for name in names:
        if found := of_split(files, name) if path.is_dir() else files * (name == "train"):
            seen |= dict.fromkeys(found, True)
            return listed(found), partial(read, found, spec)
    return None
PYTHON
  cat >programs/converter/split.py <<'PYTHON'
"""Divide the rows of all sources between training and validation, so that no prompt is in both."""

import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path

from .mapping import Mapping, Row, Rows, digest, text
from .sources import Reader, find, listed

TESTS = ["test", "validation", "val", "valid", "dev"]


class Split:
    def __init__(self, recipe: Row, paths: list[str]) -> None:
        self.recipe, self.paths = recipe, iter(paths)
        self.notes: list[str] = []
        self.files: dict[Path, bool] = {}
        self.tested: set[int] = set()
        self.is_set: dict[str, bool] = {}
        """For each name of scores, whether it is a validation set's, and not that of a source's own test rows."""
        self.counts, self.dropped = Counter[str](), 0

    def _find(self, source: str, spec: Row, names: list[str], needed: object) -> tuple[str, Reader] | None:
        found = find(source, spec, names, self.files)
        if found and next(found[1](), None):
            return found
        if found or needed:
            sys.exit(f"{found[0] if found else source} has no rows in a split or file named {' or '.join(names)}")
        return None

    def _hold_out(self, name: str, read: Reader, mapping: Mapping) -> tuple[Reader, Reader]:
        """The prompts with the lowest hashes, so that other columns, the order and repeats change nothing."""

        def place(row: Row) -> int:
            prompt = text(row) if self.recipe.get("allow_overlap") else next(mapping.hashes(row))
            return digest(f"{mapping.spec.get('seed', 0)} {prompt}")

        mapping.convert(*next(read())[::-1])  # A wrong column would look like too few prompts.
        places = array("Q", (place(row) for _, row in read()))
        piles = [array("Q") for _ in range(256)]  # One set of them all would take ten times the memory.
        for number in places:
            piles[number >> 56].append(number)
        total, share = sum(len(set(pile)) for pile in piles), mapping.spec.get("held_out", 0.05)
        if (count := math.ceil(share if share >= 1 else round(share * total, 6)) or 1) >= total:
            sys.exit(f"{name} has {total} different prompt(s), too few to hold out {count} (data.held_out)")
        last = next(islice((number for pile in piles for number in sorted(set(pile))), count - 1, None))
        return (
            lambda: compress(read(), (number > last for number in places)),
            lambda: compress(read(), (number <= last for number in places)),
        )

    def _parts(self, spec: Row) -> Iterator[tuple[str, str, Reader, Mapping]]:
        source, mapping = next(self.paths), Mapping(spec, self.recipe.get("media", {}))
        other, alone = next(self.paths) if "test_source" in spec else "", "label" in spec
        tests = [spec["test_split"]] if "test_split" in spec else TESTS + ["train"] * bool(other or alone)
        train = None if alone else self._find(source, spec, [spec.get("train_split", "train")], True)
        # Another hub data set need not have the config and revision of the first.
        borrowed = {"borrowed": other and source[0] != "/" and source != "generated"}
        needed = other or alone or "test_split" in spec
        test = None if tests == ["none"] else self._find(other or source, spec | borrowed, tests, needed)
        if train and not test and spec.get("held_out") != 0:
            kept, held = self._hold_out(*train, mapping)
            train, test = (train[0], kept), (f"{train[0]}, held out", held)
        yield from ((split, *part, mapping) for split, part in (("train", train), ("test", test)) if part)

    def _take(self, split: str, name: str, read: Reader, mapping: Mapping, scorer: str) -> Rows:
        spec, taken, dropped, empty = mapping.spec, 0, 0, 0
        label = spec.get("label")
        # A file may hold several sets, which have names already.
        names = {str(row.get("data_source")) for _, row in read() if mapping.is_ready(row)} if label else ()
        for where, given in read():
            hashes = [] if self.recipe.get("allow_overlap") else [*mapping.hashes(given)]
            if split == "test":
                self.tested.update(hashes)
            elif not self.tested.isdisjoint(hashes):
                dropped += 1
                continue
            row, ready = mapping.convert(given, where), mapping.is_ready(given)
            if not ready:
                if "extract" in spec and row["reward_model"]["ground_truth"] == "":
                    empty += 1
                    continue
                row["extra_info"] |= {"split": split, "index": self.counts[split]}
            if label:
                own = spec.get("scorer") or (ready and given.get("data_source")) or scorer
                row["extra_info"] = (row.get("extra_info") or {}) | {"rlslurm_scorer": own}
                row |= {"data_source": label} if "name" in spec or len(names) < 2 else {}
            heading = str(row.get("data_source"))
            if split == "test" and self.is_set.setdefault(heading, bool(label)) != bool(label):
                sys.exit(
                    f"a validation set and a source's test rows are both called {heading}, so their scores would be "
                    "mixed: give the set another name, and pick its reward with scorer"
                )
            if self.recipe.get("layout") == "skyrl" and "reward_spec" not in row:
                reward = {"method": "rule", "ground_truth": row.pop("reward_model")["ground_truth"]}
                row = {"env_class": "gsm8k"} | row | {"reward_spec": reward}
            yield split, row
            self.counts[split] += 1
            if (taken := taken + 1) == spec.get(f"max_{split}_rows"):
                break
        self.dropped += dropped
        note = f"{split}: {taken:,} rows from {name}"
        note += f"; {dropped:,} dropped, whose prompts are also in validation" if dropped else ""
        note += f"; {empty:,} left out, whose \\boxed{{}} is empty" if empty else ""
        note += f"; without the columns {sorted(mapping.left_out)}" if mapping.left_out else ""
        self.notes.append(note)

    def rows(self) -> Rows:
        """Each row in the trainer's form, after "test" or "train". The test rows come first."""
        parts = [part for spec in self.recipe["sources"] for part in self._parts(spec)]
        firsts = (mapping.convert(*next(read())[::-1]) for split, _, read, mapping in parts if split == "train")
        scorer = next(firsts, self.recipe).get("data_source", "")
        for part in sorted(parts, key=lambda part: part[0]):
            yield from self._take(*part, scorer)
        if self.dropped and not self.counts["train"]:
            sys.exit(
                f"all {self.dropped:,} training rows have a prompt that is also in validation. "
                "Put data that is only for validation in [[data.validation]], or set data.allow_overlap = true"
            )
        if unread := [file for file, is_read in self.files.items() if not is_read]:
            self.notes.append(f"not read: {listed(unread)}")
PYTHON
  cat >programs/converter/table.py <<'PYTHON'
"""Write rows as parquet, which has one type for a column. They wait on disk until all their types are known."""

import io
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from .mapping import Row, text

BATCH_BYTES = 4 << 20
TABLES = ("extra_info", "reward_model")


def _cells(row: Row) -> Iterator[tuple[tuple[str, ...], Row]]:
    """The path of each value, and the dict that holds it."""
    for name, value in row.items():
        if name in TABLES and isinstance(value, dict):
            yield from (((name, key), value) for key in value)
        elif value is not None or name not in TABLES:
            yield (name,), row


def _numbers(value: Any) -> set[type]:
    if isinstance(value, (list, dict)):
        return set().union(*map(_numbers, value.values() if isinstance(value, dict) else value))
    return {float} if isinstance(value, float) else {int} if type(value) is int else set()


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return list(map(_spelled, value)) if isinstance(value, list) else text(value) if _numbers(value) else value


class Table:
    def __init__(self, file: Path) -> None:
        self.file, self.count = file, 0
        self.waiting = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115
        self.numbers: set[type] = set()
        """The kinds of number in the answers. Beside fractions, parquet would make 4 into 4.0."""

    def add(self, row: Row) -> None:
        if isinstance(reward := row.get("reward_model"), dict):
            self.numbers |= _numbers(reward.get("ground_truth"))
        self.waiting.write(pickle.dumps(row))
        self.count += 1

    def _batches(self) -> Iterator[list[Row]]:
        self.waiting.seek(0)
        while self.waiting.peek(1):
            rows, end = [], self.waiting.tell() + BATCH_BYTES
            while self.waiting.tell() < end and self.waiting.peek(1):
                rows.append(pickle.load(self.waiting))
            for row in rows if len(self.numbers) > 1 else ():
                if isinstance(reward := row.get("reward_model"), dict):
                    reward["ground_truth"] = _spelled(reward.get("ground_truth"))
            yield rows

    def _types(self) -> dict[tuple[str, ...], Any]:
        """None where the rows disagree, or parquet has no such type."""
        types: dict[tuple[str, ...], Any] = {}
        for rows in self._batches():
            columns: dict[tuple[str, ...], list[Any]] = {}
            for path, holder in (cell for row in rows for cell in _cells(row)):
                columns.setdefault(path, []).append(holder[path[-1]])
            for path, values in columns.items():
                try:
                    both = [pa.schema({"x": kind}) for kind in (types.get(path, pa.null()), pa.array(values).type)]
                    types[path] = (schema := pa.unify_schemas(both, promote_options="permissive"))[0].type
                    parquet.write_table(schema.empty_table(), io.BytesIO())
                except (pa.ArrowException, OverflowError, TypeError):
                    types[path] = None
                except UnicodeError as error:
                    sys.exit(f"{path[-1]} has half of a character, which UTF-8 cannot hold: {error.args[1]!a:.200}")
        return types

    def write(self) -> None:
        if not self.count:
            return
        if len(self.numbers) > 1:
            print("the answers have both whole numbers and fractions, so the trainer gets each number as text")
        types = self._types()
        mixed, fields = [path for path, kind in types.items() if kind is None], dict[str, Any]()
        for (name, *key), kind in types.items():
            if (name == "prompt" and kind is None) or (name in fields and (name,) in types):
                sys.exit(f"the rows have different types in {name}, which one file cannot hold")
            if kind is None:
                print(f"{[name, *key][-1]} has values of several types, so the trainer gets them as text or JSON")
            kind = pa.string() if kind is None else kind
            fields[name] = pa.struct([*fields.get(name, ()), (key[0], kind)]) if key else kind
        with parquet.ParquetWriter(self.file, pa.schema(fields)) as writer:
            for rows in self._batches():
                for path, holder in (cell for row in rows for cell in _cells(row)) if mixed else ():
                    if path in mixed and holder[path[-1]] is not None:
                        holder[path[-1]] = text(holder[path[-1]])
                writer.write_table(pa.Table.from_pylist(rows, writer.schema))
        print(f"{self.file.name}: {self.count} rows")
PYTHON
  cat >programs/converter/arrow.py <<'PYTHON'
"""Read parquet files and the hub's data sets."""

import re
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from .mapping import GSM8K, Row, Rows


def _with_floats_as(kind: Any, new: Any) -> Any:
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_with_floats_as(field.type, new)) for field in kind])
    if isinstance(kind, (pa.ListType, pa.LargeListType)):
        return pa.list_(_with_floats_as(kind.value_type, new))
    return new if kind == pa.float32() else kind


def numbered(name: object, batches: Any) -> Rows:
    """A float32 goes through its shortest text, or 0.1 would be 0.10000000149. Images stay bytes."""
    number = 0
    for batch in batches:
        text, wide = (_with_floats_as(pa.struct(batch.schema), new) for new in (pa.string(), pa.float64()))
        for row in (batch if text == wide else batch.cast(pa.schema(text)).cast(pa.schema(wide))).to_pylist():
            yield f"{name}, row {(number := number + 1)}", row


def read(file: Path, spec: Row) -> Rows:
    with ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
        yield from numbered(file, parquet.iter_batches(128, use_threads=False))


def from_hub(source: str, spec: Row) -> Any:
    import datasets

    datasets.disable_progress_bars()
    source = GSM8K if source.lower() in ("gsm8k", GSM8K) else source
    config, revision = spec.get("config"), spec.get("revision")
    if spec.get("borrowed"):
        from huggingface_hub import revision_exists

        revision = revision if revision and revision_exists(source, revision, repo_type="dataset") else None
        config = config if config in datasets.get_dataset_config_names(source, revision) else None
    config = config or ("main" if source == GSM8K else None)  # Its card names no default.
    try:
        return datasets.load_dataset(source, config, revision=revision)
    except ValueError as error:
        if choices := re.search(r"(available configs|Available): (.*)", str(error)):
            sys.exit(f"{source} has no {config or 'default'} config: set data.config to one of {choices[2]}")
        raise
PYTHON
  cat >plugins/verl_deadline.py <<'PYTHON'
"""For verl's V1 trainer, from 0.9.1: once the batch script asks, save after the running step and leave."""

import os
import threading
import time
from typing import Any


class SaveThenLeave:
    def __init__(self, config: Any) -> None:
        self.asked = False
        threading.Thread(target=self.await_request, args=[config.trainer], daemon=True).start()

    def await_request(self, settings: Any) -> None:
        while not os.path.exists(os.environ["RLSLURM_STOP_FILE"]):
            time.sleep(0.2)
        if settings.save_freq > 0:  # Otherwise the user wants no checkpoints.
            self.asked, settings.save_freq = True, 1

    def on_save(self, trainer: Any, global_step: int, async_save: bool = False, **_: Any) -> None:
        if self.asked and not async_save:
            print(
                "Force saving checkpoint: the time limit is near."
            )  # The older trainers' words, which the script knows.
            trainer.total_training_steps = global_step
PYTHON
}

main() {
  run::begin "$@"
  phase storage storage::check
  phase image runtime::prepare
  phase data data::ensure
  phase model model::ensure
  phase ray ray::start
  phase train train::run
  phase teardown nodes::stop
}

main "$@"
