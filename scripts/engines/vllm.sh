# Recipe for scripts/engine-env: vLLM's own release, running on an x86 CPU with AVX2.
# Runs in a scratch folder and fills $venv. Needs g++.
#
# The published wheel has no CPU kernels, so they are compiled from the source release. oneDNN and
# triton-cpu are in no package registry and are left out; the edits that allow it fit this version.
version=0.36.0

# `pip download` would install the source release's build requirements, so follow the link instead.
"$project_venv/bin/python" - "$version" <<'PY'
import os, re, sys, urllib.parse, urllib.request
from pip._internal.models.index import PyPI

page = os.environ.get("PIP_INDEX_URL", PyPI.simple_url).rstrip("/") + "/vllm/"
listing = urllib.request.urlopen(page).read().decode()
link = re.search(rf'href="([^"#]*vllm-{re.escape(sys.argv[1])}\.tar\.gz)', listing)
urllib.request.urlretrieve(urllib.parse.urljoin(page, link[1]), "source.tar.gz")
PY
tar xzf source.tar.gz
src=$PWD/vllm-$version

"$project_venv/bin/python" -m venv --without-pip "$venv"
install_cpu_torch "$venv" 2.13.0
install_into "$venv" -c "$scripts/engines/vllm.txt" numba -r "$src/requirements/common.txt"
install_into "$venv" --no-deps "vllm==$version" nixl==1.5.1 nixl-cu12==1.5.1
python_path() { "$venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
site=$(python_path purelib)

(cd "$src/csrc/cpu" && "$venv/bin/python" generate_cpu_attn_dispatch.py >/dev/null)
sed -i 's/^#if !defined(__x86_64__) && !defined(_M_X64)$/#if 1/' "$src/csrc/cpu/torch_bindings.cpp"
flags=(
  -std=c++20 -O2 -DNDEBUG -w -fPIC -fopenmp -mavx2 -mf16c
  -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
  -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2
  -I"$src/csrc" -I"$site/torch/include" -I"$site/torch/include/torch/csrc/api/include"
  -I"$(python_path include)"
)
echo '#include <torch/all.h>' >torch.h
g++ "${flags[@]}" -x c++-header torch.h
{
  sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/p' "$src/cmake/cpu_extension.cmake" |
    grep -o 'csrc/[^"]*' | grep -v dnnl | sed "s#^#$src/#"
  printf '%s\n' "$src"/csrc/cpu/{block_table,input_batch,topk_topp_sampler}.cpp
  echo "$scripts/engines/vllm.cpp"
} | xargs -P "$(nproc)" -n 1 g++ "${flags[@]}" -include torch.h -c
g++ -shared -fopenmp ./*.o -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 -o "$site/vllm/_C_AVX2.abi3.so"

source "$scripts/engines/vllm.edits"
