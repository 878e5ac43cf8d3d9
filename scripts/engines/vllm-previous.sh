# Recipe for scripts/engine-env: the vLLM release before the newest. It borrows the newest one's
# dependencies and CPU kernels, which saves a second compilation.

newest=$("$scripts/engine-env" vllm)
layer_over "$venv" "$newest"
install_into "$venv" --no-deps vllm==0.35.0 orjson==3.13.0
site=$(site_packages "$venv/bin/python")
cp "$(site_packages "$newest")/vllm/_C_AVX2.abi3.so" "$site/vllm/"
source "$scripts/engines/vllm.edits"
