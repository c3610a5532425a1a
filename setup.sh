#!/usr/bin/env bash
# Usage: ./setup.sh [COMMAND...]
#
# Builds or refreshes .venv, then runs the command in it. With a Poplar SDK enabled, the SDK's poptorch is installed too.
# PYTHON chooses the interpreter, and MASKWORK_VENV another place for the environment.
# Standard output belongs to the command: all that this script says goes to standard error.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=${MASKWORK_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
sdk=${POPLAR_SDK_ENABLED:+$(dirname -- "$POPLAR_SDK_ENABLED")}

# An environment is rebuilt when its foundation changes, and refreshed when anything does.
foundation="$venv, Python ${PYTHON:-default}, SDK ${sdk:-none}"
wanted="$foundation
$root
$(<"$root/requirements.txt")
$(<"$root/pyproject.toml")"

fail() {
    echo "setup.sh: $*" >&2
    exit 2
}

installed() {
    [[ -x $venv/bin/python && -f $venv/.installed ]] && echo "$(<"$venv/.installed")"
}

install() {
    local python=${PYTHON:-python3} from_sdk=()
    command -v "$python" >/dev/null || python=${PYTHON:-python}
    if [[ -n $sdk ]]; then
        from_sdk=("$sdk"/poptorch-*.whl)
        [[ -f ${from_sdk[0]} ]] || fail "the enabled SDK, $sdk, has no poptorch wheel."
        # The wheel is tied to one Python, pins torch 2.0.1, and imports pkg_resources.
        [[ -n ${PYTHON:-} || ! ${from_sdk[0]##*/} =~ -cp3([0-9]+)- ]] || python=python3.${BASH_REMATCH[1]}
        from_sdk+=("torchvision==0.15.2" "numpy<2" "setuptools<81")
    fi
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))' >&2 2>/dev/null ||
        fail "cannot run $python, or it is older than 3.8. Install it, or set PYTHON to another interpreter."

    # Without a record of success, pip may have been stopped half-way through a package: start again.
    if [[ $(installed) != "$foundation"$'\n'* ]]; then
        [[ ! -d $venv || -z $(ls -A "$venv") || -f $venv/pyvenv.cfg || -f $venv/.made-by-setup ]] ||
            fail "$venv exists and is not a virtual environment. Move it away."
        echo "setup.sh: building $venv, which takes a few minutes"
        mkdir -p "$venv" && touch "$venv/.made-by-setup"
        find "$venv/" -mindepth 1 -maxdepth 1 ! -name .made-by-setup -exec rm -rf {} +
        "$python" -m venv "$venv" || fail "$python cannot make a virtual environment. On Debian, install python3-venv."
    fi
    rm -f "$venv/.installed"
    # The pip that comes with Python 3.8 may be too old for an editable pyproject.toml project.
    "$venv/bin/python" -m pip install --quiet 'pip>=22'
    (cd "$root" && "$venv/bin/python" -m pip install ${from_sdk[@]+"${from_sdk[@]}"} -r requirements.txt -e '.[test]') ||
        fail "the installation failed. Run the same command again once the cause above is mended."
    echo "$wanted" >"$venv/.installed"
}

if [[ $(installed) != "$wanted" ]]; then
    (
        # Ranks that a launcher starts together take turns, and all but the first find the work done.
        if command -v flock >/dev/null; then flock 9 || true; fi
        [[ $(installed) == "$wanted" ]] || install
    ) 9<"$root/setup.sh" >&2 </dev/null
fi

if (($#)); then
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    exec "$@"
fi
