# Recipe for scripts/engine-env: SGLang's own release, unedited, running on a CPU.
# Runs in a scratch folder and fills $venv.

"$project_venv/bin/python" -m venv --without-pip "$venv"
install_cpu_torch "$venv" 2.13.0
# SGLang's own requirements are CUDA packages, so sglang.txt lists the ones that a CPU run imports.
install_into "$venv" --no-deps -r "$scripts/engines/sglang.txt"
site=$("$venv/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")

# This file of the published torchvision needs a CUDA torch. `install` replaces the file, which
# matters: installed files are hard links into uv's cache.
install -m 644 /dev/null "$site/torchvision/_meta_registrations.py"
install -m 644 "$scripts/engines/sglang.py" "$site/sgl_kernel.py"
