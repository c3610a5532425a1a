import re
import subprocess
import sys

import pytest

from maskwork import threads
from tests import runs


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
@pytest.mark.parametrize(("own", "spins"), [({}, threads.SPINS), ({"OMP_WAIT_POLICY": "passive"}, 0)])
def test_openmp_spins_briefly_unless_the_user_has_chosen(own, spins):
    environment = {"OMP_DISPLAY_ENV": "verbose", "PYTHONPATH": str(runs.ROOT), **own}
    shown = subprocess.run([sys.executable, "-c", "import maskwork, torch"], env=environment, capture_output=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown.stderr.decode())) == {str(spins)}
