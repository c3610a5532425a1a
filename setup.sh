#!/usr/bin/env bash
# Usage: ./setup.sh [COMMAND...]
#
# Builds or refreshes .venv, then runs the command in it. With a Poplar SDK enabled, its poptorch is installed too.
# PYTHON chooses the interpreter, and MASKWORK_VENV another place for the environment.
# Standard output belongs to the command: all that this script says goes to standard error.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=${MASKWORK_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
sdk=${POPLAR_SDK_ENABLED:+$(dirname -- "$POPLAR_SDK_ENABLED")}
records=$venv/.setup
native=$root/maskwork/datasets/decode/native
wanted="$root
$(<"$root/requirements.txt")
$(cat -- "$native"/*.[ch] 2>/dev/null || true)
$(<"$root/pyproject.toml")"

fail() {
    echo "setup.sh: $*" >&2
    exit 2
}

# Whether a record has that value. An empty value asks for nothing, so a shell without PYTHON or the SDK changes nothing.
recorded() {
    [[ -z $2 ]] || [[ -f $records/$1 && $(<"$records/$1") == "$2" ]]
}

# Without a record of where it was finished, the environment was moved, or pip was stopped half-way through a package.
is_sound() {
    [[ -x $venv/bin/python ]] && recorded finished "$venv" && recorded python "${PYTHON:-}" && recorded sdk "$sdk"
}

# The C kernels are built in the checkout, which may be cleaned or replaced while the environment stays.
has_kernels() {
    local file
    while read -r file; do [[ -f $native/$file ]] || return 1; done <"$records/kernels"
}

is_current() {
    is_sound && recorded wanted "$wanted" && has_kernels
}

rebuild() {
    local python=$1
    PATH=${PATH//"$venv/bin:"/}  # the environment may be active, and its interpreter is about to go
    command -v "$python" >/dev/null || [[ $python != python3 ]] || python=python
    [[ $python != "$venv"/* ]] || fail "PYTHON lies in $venv, which is to be rebuilt. Unset it, or name another."
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null ||
        fail "cannot run $python, or it is older than 3.8. Install it, or set PYTHON to another interpreter."
    echo "setup.sh: building $venv, which takes a few minutes"
    mkdir -p "$records" && touch "$records/ours" && rm -f "$records"/{finished,python,sdk}
    find "$venv/" -mindepth 1 -maxdepth 1 ! -name .setup -exec rm -rf {} +
    "$python" -m venv "$venv" || fail "$python cannot make a virtual environment. On Debian, install python3-venv."
}

install() {
    local python=${PYTHON:-python3} from_sdk=() suffix
    if [[ -n $sdk ]]; then
        from_sdk=("$sdk"/poptorch-*.whl)
        [[ -f ${from_sdk[0]} ]] || fail "the enabled SDK, $sdk, has no poptorch wheel."
        # The wheel is tied to one Python, pins torch 2.0.1, and imports pkg_resources.
        [[ -n ${PYTHON:-} || ! ${from_sdk[0]##*/} =~ -cp3([0-9]+)- ]] || python=python3.${BASH_REMATCH[1]}
        from_sdk+=("torchvision==0.15.2" "numpy<2" "setuptools<81")
    fi
    if [[ -f $records/ours || ! -e $venv || -z $(ls -A "$venv") ]]; then
        is_sound || rebuild "$python"
    elif [[ ! -f $venv/pyvenv.cfg || ! -x $venv/bin/python ]]; then  # someone else's environment is only added to
        fail "$venv exists and is not a working virtual environment. Move it away."
    fi
    mkdir -p "$records" && rm -f "$records/finished"
    cd "$root"
    # pip goes on if the kernels fail to build, and those of older sources must not be left in use then.
    suffix=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
    rm -f -- "$native/_kernels$suffix"
    # The pip that comes with Python 3.8 may be too old for an editable pyproject.toml project.
    "$venv/bin/python" -m pip install --quiet 'pip>=22' &&
        "$venv/bin/python" -m pip install ${from_sdk[@]+"${from_sdk[@]}"} -r requirements.txt -e '.[test]' ||
        fail "the installation failed. Run the same command again once the cause above is mended."
    "$venv/bin/python" -c 'import maskwork.datasets.decode.native._kernels' 2>/dev/null ||
        echo "setup.sh: the C kernels were not built, so loading will be slower. \`maskwork doctor\` has the cure."
    (cd "$native" && ls -- *.so) >"$records/kernels" 2>/dev/null || true
    [[ -z ${PYTHON:-} ]] || echo "$PYTHON" >"$records/python"
    [[ -z $sdk ]] || echo "$sdk" >"$records/sdk"
    echo "$wanted" >"$records/wanted"
    echo "$venv" >"$records/finished"
}

if ! is_current; then
    (
        # Ranks that a launcher starts together take turns, and all but the first find the work done.
        if command -v flock >/dev/null; then flock 9 || true; fi
        is_current || install
    ) 9<"$root/setup.sh" >&2 </dev/null
fi

if (($#)); then
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH MASKWORK_LAUNCHER=$0
    exec "$@"
fi
