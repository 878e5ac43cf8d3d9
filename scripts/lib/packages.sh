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
  # pip warns about its own configuration, which matters only if the installation fails.
  local output
  if ! output=$("$project_venv/bin/python" -m pip install --quiet -c "$root/constraints.txt" uv 2>&1); then
    echo "$output" >&2
    echo "pip could not install uv into $project_venv. Check the network and pip's settings." >&2
    exit 1
  fi
}

# install_into VENV ARGS... uv is quiet, unless shows_progress is set. It compiles all bytecode,
# unless UV_COMPILE_BYTECODE is 0.
install_into() {
  local quiet=--quiet
  [[ -z ${shows_progress:-} ]] || quiet=
  UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1} \
    "$project_venv/bin/uv" pip install $quiet --python "$1/bin/python" "${@:2}"
}

# install_cpu_torch VENV VERSION. The default Linux wheel brings several GB of CUDA libraries.
install_cpu_torch() {
  if can_install "$1" "torch==$2+cpu"; then # from a wheel folder or a mirror
    install_into "$1" "torch==$2+cpu"
  elif can_install "$1" --torch-backend cpu "torch==$2"; then # from PyTorch's own index
    install_into "$1" --torch-backend cpu "torch==$2"
  else
    install_into "$1" "torch==$2"
  fi
}

# can_install VENV ARGS... Asking first keeps a failed attempt's errors off the screen.
can_install() { install_into "$1" --dry-run "${@:2}" >/dev/null 2>&1; }

# site_packages PYTHON
site_packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

# layer_over VENV PYTHON. Makes VENV, which finds whatever it lacks in PYTHON's environment.
layer_over() {
  "$project_venv/bin/python" -m venv --without-pip "$1"
  site_packages "$2" >"$(site_packages "$1/bin/python")/base.pth"
}
