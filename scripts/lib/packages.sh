# Installing packages; sourced by the scripts next door.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
project_venv=$root/.venv

# uv reads none of pip's settings, so carry over the mirror, wheel folder and certificates.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1} UV_PYTHON_DOWNLOADS=never
if [[ -n ${PIP_INDEX_URL:-} ]]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}; fi
if [[ -n ${PIP_FIND_LINKS:-} ]]; then export UV_FIND_LINKS=${UV_FIND_LINKS:-${PIP_FIND_LINKS// /,}}; fi

# Makes the project's virtual environment, with uv in it.
ensure_venv() {
  [[ -x $project_venv/bin/uv ]] && return
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "dyn needs Python 3.11 or later, and '$python' is not that. Set PYTHON to one that is." >&2
    exit 2
  fi
  "$python" -m venv "$project_venv"
  "$project_venv/bin/python" -m pip install --quiet -c "$root/constraints.txt" uv >&2
}

# install_into VENV ARGS...
install_into() {
  "$project_venv/bin/uv" pip install --quiet --compile-bytecode --python "$1/bin/python" "${@:2}"
}

# install_cpu_torch VENV VERSION. The default Linux wheel brings several GB of CUDA libraries.
install_cpu_torch() {
  install_into "$1" "torch==$2+cpu" 2>/dev/null ||                   # a wheel folder or mirror
    install_into "$1" --torch-backend cpu "torch==$2" 2>/dev/null || # PyTorch's own index
    install_into "$1" "torch==$2"
}

# site_packages PYTHON
site_packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

# layer_over VENV PYTHON. Makes VENV, which finds whatever it lacks in PYTHON's environment.
layer_over() {
  "$project_venv/bin/python" -m venv --without-pip "$1"
  site_packages "$2" >"$(site_packages "$1/bin/python")/base.pth"
}
