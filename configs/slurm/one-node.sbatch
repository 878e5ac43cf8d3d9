#!/usr/bin/env bash
# Runs `dyn serve` on one node, with this script's arguments. `dyn` must be on the PATH.
#   sbatch --gpus-per-node=4 configs/slurm/one-node.sbatch MODEL --backend vllm --dyn-workers 4
#   source dyn-JOB.env && dyn wait --timeout 1800 && dyn chat Hello
#   scancel --batch --signal=TERM JOB
#SBATCH --job-name=dyn
#SBATCH --output=dyn-%j.log
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
# Drain before the time limit. B: sends the signal to the launcher only, and not to its workers.
#SBATCH --signal=B:TERM@90
set -euo pipefail

# Other users reach this node too, so the server gets a key, and a port that depends on the job.
export DYN_API_KEY=${DYN_API_KEY:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
export DYN_HTTP_HOST=0.0.0.0 DYN_HTTP_PORT=${DYN_HTTP_PORT:-$((20000 + SLURM_JOB_ID % 5000))}

url=http://$SLURMD_NODENAME:$DYN_HTTP_PORT key=${DYN_API_KEY%%,*}
(umask 077 && printf 'export %s=%q\n' DYN_URL "$url" DYN_API_KEY "$key" \
  OPENAI_BASE_URL "$url/v1" OPENAI_API_KEY "$key" >"dyn-$SLURM_JOB_ID.env")

exec dyn serve "$@"
