#!/usr/bin/env bash
# Runs one engine across all of the job's nodes, with this script's arguments. The first node
# serves HTTP. `dyn` must be on the PATH of every node.
#   sbatch --nodes=2 --gpus-per-node=8 configs/slurm/several-nodes.sbatch MODEL --backend vllm \
#     --tensor-parallel-size 8 --pipeline-parallel-size 2
#   source dyn-JOB.env && dyn wait --timeout 1800 && dyn chat Hello
#   scancel --batch --signal=TERM JOB
#SBATCH --job-name=dyn
#SBATCH --output=dyn-%j.log
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
# Drain before the time limit. B: sends the signal to this script only, and not to the workers.
#SBATCH --signal=B:TERM@90
set -euo pipefail

generate_secret() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }

# Other users reach these nodes too, so the server gets secrets, and ports that depend on the job.
export DYN_API_KEY=${DYN_API_KEY:-$(generate_secret)}
export DYN_LINK_SECRET=${DYN_LINK_SECRET:-$(generate_secret)}
export DYN_HTTP_HOST=0.0.0.0 DYN_HTTP_PORT=${DYN_HTTP_PORT:-$((20000 + SLURM_JOB_ID % 5000))}
leader=$SLURMD_NODENAME leader_port=$((25000 + SLURM_JOB_ID % 5000))

url=http://$leader:$DYN_HTTP_PORT key=${DYN_API_KEY%%,*}
(umask 077 && printf 'export %s=%q\n' DYN_URL "$url" DYN_API_KEY "$key" \
  OPENAI_BASE_URL "$url/v1" OPENAI_API_KEY "$key" >"dyn-$SLURM_JOB_ID.env")

# Some releases of srun do not inherit --cpus-per-task. Each node expands SLURM_NODEID for itself.
# shellcheck disable=SC2016
srun --label --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  bash -c 'exec dyn serve --node-rank "$SLURM_NODEID" "$@"' dyn \
  --nnodes "$SLURM_JOB_NUM_NODES" --master-addr "$leader" --master-port "$leader_port" "$@" &
step=$!

# The leader drains, and then stops its followers. A signal to srun would kill them all at once.
trap 'dyn stop --port "$DYN_HTTP_PORT" || kill "$step"; wait "$step"; exit' TERM
wait "$step"
