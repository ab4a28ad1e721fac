import re
import subprocess
import sys

from support import ROOT

PRIVATE_API_PATTERN = re.compile(
    r"\bray(\.\w+)*\._[a-z]|from ray\S* import _|internal_kv|iter_internal|core\.generated"
)


def test_private_ray_apis_are_used_only_in_ray_compat():
    paths = [path for path in (ROOT / "defectray").rglob("*.py") if PRIVATE_API_PATTERN.search(path.read_text())]
    assert paths == [ROOT / "defectray/distributed/ray_compat.py"]


def test_importing_ray_compat_loads_neither_ray_nor_torch():
    program = "import sys, defectray.distributed.ray_compat; print(sorted({'ray', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_jobs_without_a_torch_model_import_no_slow_library():
    """Each Ray worker imports these modules when it starts."""
    modules = ", ".join(f"defectray.distributed.jobs.{name}" for name in ("balance", "calibration", "scoring"))
    program = f"import sys, {modules}; print(sorted({{'torch', 'scipy.fft', 'scipy.cluster'}} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
