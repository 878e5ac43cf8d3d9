"""One frontend linked to 256 sim ranks, beside one linked to 16. Run it on idle cores:

python -m scripts.benchmark_fleet
"""

import time

from benchmarks.support.loads import cost
from benchmarks.support.servers import cpu_s, dyn, serving
from tests.support.models import model_dir

RANKS_PER_WORKER, IDLE_S = 8, 5

if __name__ == "__main__":
    for workers in (2, 32):
        flags = f"--step-ms 0 --num-blocks 4096 -dp {RANKS_PER_WORKER} --dyn-stall-timeout 60"
        with serving(dyn(model_dir(), workers, flags)) as running:
            (frontend,), before = running.frontends, cpu_s(running.frontends)
            time.sleep(IDLE_S)
            idle = (cpu_s(running.frontends) - before) / IDLE_S
            empty_mib = frontend.memory_info().rss / 2**20
            # Enough to fill the larger fleet's caches: a million blocks.
            seconds, _, result = cost(running, "-c 16 -n 4400 --prompt-tokens 4000 --max-tokens 1")
            print(
                f"{workers * RANKS_PER_WORKER} ranks: idle {idle:.1%} of a core, "
                f"{1000 * seconds / result['requests']:.2f} ms for a 4k request, "
                f"{empty_mib:.0f} MiB empty and {frontend.memory_info().rss / 2**20:.0f} MiB full"
            )
