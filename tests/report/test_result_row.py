import os
import shutil
import subprocess
import sys
from pathlib import Path

import inspect_mrcr
from tests.report.helpers import read_csv_report, write_log
from tests.support.paths import CASES_DIRECTORY


def test_csv_has_released_columns_in_order():
    write_log("logs/a.eval", [1])
    released_header = (CASES_DIRECTORY / "format3" / "report.csv").read_text().splitlines()[0]
    assert list(read_csv_report("logs")[0]) == released_header.split(",")


def test_new_variant_field_gets_csv_column_and_plot_without_report_changes(tmp_path):
    # Add a `decoys` field to `Variant` in a copy of the package, and run the report with that copy.
    package = shutil.copytree(Path(inspect_mrcr.__file__).parent, tmp_path / "src" / "inspect_mrcr")
    options = package / "options.py"
    source = options.read_text().replace("\nCONTROL_FIELDS = (", '\nCONTROL_FIELDS = ("decoys", ')
    options.write_text(source.replace("\n    hops: ", "\n    decoys: int = 1\n    hops: ", 1))
    write_log("logs/a.eval", [1])
    write_log("logs/b.eval", [0], provenance={"decoys": 3, "official": False}, time="10:00")
    script = (
        "from inspect_mrcr import read_results, save_report\n"
        "save_report(read_results('logs'), ['x.csv', 'x.svg'])"
    )
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    header, *lines = Path("x.csv").read_text().splitlines()
    assert header.endswith(",answer_seen,decoys")
    assert lines[0].endswith(",1")
    assert lines[-1].endswith(",3")
    assert Path("x-by-decoys.svg").exists()
