"""The poprun command that starts one instance on each host."""

from __future__ import annotations

import shlex
from typing import Sequence

from maskwork.config.resolving.execution import Execution
from maskwork.core.backends.ipu.placement import reserved_ipus

# mpirun starts the other hosts' instances without the shell in which the SDK was enabled.
_FORWARDED = ("OPAL_PREFIX", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "CPATH", "POPLAR_SDK_ENABLED")
_TIMEOUT = 3600  # seconds, since making a partition takes long


def poprun_command(hosts: Sequence[str], execution: Execution, program: Sequence[str]) -> str:
    """For bash. What only the cluster knows comes from its usual variables, and the shell names any that is unset."""
    forwarded = " ".join(f"-x {name}" for name in (*_FORWARDED, f"IPUOF_VIPU_API_TIMEOUT={_TIMEOUT}"))
    interfaces = " ".join(f"--mca {layer}_tcp_if_include $TCP_IF_INCLUDE" for layer in ("oob", "btl"))
    lines = [
        f"poprun --host={shlex.quote(','.join(hosts))} --num-instances={len(hosts)}",
        f"--num-replicas={execution.batch.replicas} --ipus-per-replica={reserved_ipus(execution, 1)}",
        '--vipu-server-host="${IPUOF_VIPU_API_HOST:?}" --vipu-partition="${IPUOF_VIPU_API_PARTITION_ID:?}"',
        f'--vipu-allocation="${{VIPU_ALLOCATION_ID:?}}" --vipu-server-timeout={_TIMEOUT}',
        "--update-partition=yes --remove-partition=no",
        f"--executable-cache-path={shlex.quote(str(execution.cache_dir / 'executables'))}",
        f'${{TCP_IF_INCLUDE:+"--mpi-global-args={interfaces}"}}',
        f'--mpi-local-args="{forwarded}${{POPLAR_ENGINE_OPTIONS:+ -x POPLAR_ENGINE_OPTIONS}}"',
        shlex.join(program),
    ]
    return " \\\n  ".join(lines)
