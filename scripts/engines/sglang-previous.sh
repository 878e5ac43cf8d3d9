# Recipe for scripts/engine-env: the SGLang release before the newest, over the newest one's
# dependencies.

layer_over "$venv" "$("$scripts/engine-env" sglang)"
install_into "$venv" --no-deps sglang==0.5.23 orjson==3.13.0
