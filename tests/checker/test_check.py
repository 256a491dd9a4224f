"""`cubist check`, as a user runs it. The command is taken from PATH."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest

Json = dict[str, Any]

HERE = Path(__file__).parent
RIGHT = HERE / "right.cpp"
FORMS = HERE / "forms.cpp"
WRONG = HERE / "wrong.cpp"


def check(file: Path, *options: str | Path, status: int, resources: bool = False) -> str:
    words = ["cubist", "check", file, *options, *([] if resources else ["--no-resources"])]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def report_of(
    folder: Path, file: Path, *options: str, status: int, resources: bool = False
) -> Json:
    check(file, *options, "--json", folder / "report.json", status=status, resources=resources)
    report: Json = json.loads((folder / "report.json").read_text())
    return report


@pytest.fixture(scope="module")
def wrong(tmp_path_factory: pytest.TempPathFactory) -> Json:
    report = report_of(tmp_path_factory.mktemp("wrong"), WRONG, status=1)
    return {entry["name"]: entry for entry in report["results"] + report["skipped"]}


def test_right_kernels_pass_with_no_options(tmp_path: Path) -> None:
    results = report_of(tmp_path, RIGHT, status=0)["results"]
    plain_form = RIGHT.read_text().split("void cubist_exports")[1]
    assert [result["name"] for result in results] == re.findall(r'\.add\("(\w+)"', plain_form)
    assert all(result["status"] == "clean" and result["runs"] >= 4 for result in results)


@pytest.mark.parametrize(
    ("name", "hazard"),
    [
        ("no_guard", "out of bounds"),
        ("no_guard_with_count", "out of bounds"),
        ("no_guard_on_store", "out of bounds"),
        ("rows_for_columns", "out of bounds"),
        ("small_buffer", "out of bounds"),
        ("race_between_blocks", "data race"),
        ("race_on_second_trip", "data race"),
        ("race_under_a_count", "data race"),
        ("race_of_a_shift", "data race"),
        ("race_on_equal_indices", "data race"),
        ("deadlock", "deadlock"),
        ("unwritten", "unwritten data"),
    ],
)
def test_a_fault_is_found_at_its_line(wrong: Json, name: str, hazard: str) -> None:
    failure = wrong[name]["failure"]
    assert failure["hazard"] == hazard
    above = WRONG.read_text().splitlines()[: failure["site"]["lines"][-1]["line"]]
    assert re.findall(r"^void (\w+)", "\n".join(above), re.MULTILINE)[-1] == name


def test_the_printed_options_replay_a_failure() -> None:
    first = check(WRONG, "--only", "race_on_second_trip", "--seed", "5", "--seeds", "3", status=1)
    [replay] = re.findall(r"replay: +add (.*)", first)
    assert replay == "--only race_on_second_trip --seed 5"
    assert check(WRONG, *replay.split(), status=1) == first


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("scatter", "--values places=distinct"),
        ("differences", "--shape x="),
        ("wide_indices", "--values pages=0:"),
        ("shifted", "--values first=0"),
        ("short_grid", "--shape x="),
        ("no_guard", "--shape x=256 --shape y=256"),
    ],
)
def test_a_hint_gives_options_that_pass(wrong: Json, name: str, option: str) -> None:
    [hint] = wrong[name]["failure"]["hints"]
    [options] = re.findall(r"clean with (.*?);", hint)
    assert options.startswith(option)
    check(WRONG, "--only", name, *options.split(), status=0)


@pytest.mark.parametrize(
    "name", ["short_grid", "short_grid_of_bytes", "short_loop", "short_tiles", "short_flat_grid"]
)
def test_a_missing_tail_is_found(wrong: Json, name: str) -> None:
    assert wrong[name]["status"] == "tail"


def test_a_missing_tail_is_counted(wrong: Json) -> None:
    failure = wrong["short_grid"]["failure"]
    [(missing, size)] = re.findall(r"(\d+) of the (\d+) elements of y", failure["message"])
    assert int(missing) == int(size) % 128


def test_every_form_of_kernel_is_checked_or_listed(tmp_path: Path) -> None:
    report = report_of(tmp_path, FORMS, "--seeds", "1", status=1)
    found = [(result["status"], result["name"]) for result in report["results"]]
    found += [("skipped", entry["name"]) for entry in report["skipped"]]
    lines = FORMS.read_text().splitlines()
    assert sorted(found) == sorted(re.findall(r"// (\w+): (\S+)$", "\n".join(lines), re.MULTILINE))
    for entry in report["skipped"]:
        [line] = re.findall(r"forms.cpp:(\d+): .*my_kernel", entry["reason"])
        assert lines[int(line) - 1].endswith(f"// skipped: {entry['name']}")
    assert "1 clean, 2 skipped" in check(FORMS, "--only", "Ones,lambda", status=2)


def test_what_did_not_run_is_not_clean(wrong: Json) -> None:
    assert wrong["opaque"]["status"] == "incomplete"
    check(WRONG, "--only", "opaque", status=1)
    assert "x has no such length" in check(WRONG, "--only", "impossible", status=2)
    assert "no block ran" in check(WRONG, "--only", "empty_grid", status=2)
    assert "ran 0 of 1" in check(RIGHT, "--only", "one_block", "--clusters", "1", status=1)
    assert "1 clean, 1 skipped" in check(WRONG, "--only", "softmax,power", status=2)
    assert "nothing in" in check(WRONG, "--only", "power", status=2)


def test_functions_get_host_values_and_static_extents(wrong: Json) -> None:
    assert "first_of" not in wrong
    assert "--values exponent=" in wrong["power"]["reason"]
    assert "1 clean" in check(WRONG, "--only", "power", "--values", "exponent=3", status=0)
    assert wrong["softmax"]["status"] == wrong["first_half"]["status"] == "clean"
    assert "y = f32[3, 200]" in check(WRONG, "--only", "softmax", "--shape", "x=3,200", status=0)


def test_a_matrix_is_column_major_if_the_function_needs_that() -> None:
    samples = HERE.parents[1] / "samples"
    shapes = [f"--shape={name}=64,64" for name in "abd"]
    output = check(samples / "06_async_loader.cpp", "-I", samples, *shapes, status=0)
    assert "b = bf16[64, 64] with strides [1, 64]" in output


def test_shapes_and_architectures_reach_the_exports(tmp_path: Path) -> None:
    options = ["--shape", "40", "--shape", "dynamic", "--arch", "a100,90"]
    results = report_of(tmp_path, RIGHT, *options, "--only", "transpose", status=0)["results"]
    assert [(result["arch"], result["shape"]) for result in results] == [
        (arch, shape) for arch in ("sm_80", "sm_90a") for shape in ("40", "dynamic")
    ]
    assert "y = x" in check(RIGHT, "--shape", "40", "--only", "in_place", status=1)


def test_a_file_gives_a_tensor(tmp_path: Path) -> None:
    file = tmp_path / "my places.npy"
    options = ["--only", "scatter", "--inputs", f"places={file}"]
    np.save(file, np.array([2, 0, 5000], np.int32))
    check(WRONG, *options, status=0)
    np.save(file, np.array([2, 0, 2], np.int32))
    assert "y[2] is written" in check(WRONG, *options, status=1)
    np.save(file, np.array([2, 0, 1], np.int64))
    assert "must have elements of i32" in check(WRONG, *options, status=2)


def test_resources_and_warnings(tmp_path: Path) -> None:
    [result] = report_of(tmp_path, RIGHT, "--only", "histogram", status=0, resources=True)[
        "results"
    ]
    [kernel] = result["kernels"]
    assert (kernel["threads"], kernel["shared_bytes"], kernel["spill_bytes"]) == (128, 160, 0)
    assert kernel["registers"] > 0
    assert kernel["blocks_per_sm"] == 16

    spills = HERE.parent / "package/spills/spills.cpp"
    assert "bytes spilled" in check(spills, "--seeds", "1", status=0, resources=True)
    check(spills, "--seeds", "1", "--warnings-as-errors", status=1, resources=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only sum", "no export or kernel named 'sum'; there are add,"),
        ("--shape z=3", "no argument named 'z'"),
        ("--only add --shape x=3,4", "x has rank 1"),
        ("--only add --values x=1:0", "LOWEST:HIGHEST"),
        ("--only saxpy --values scalar0_i32=1.5", "expected a whole number"),
        ("--seeds 0", "--seeds: expected a whole number from 1"),
        ("--colour", "there is no option '--colour'"),
    ],
)
def test_a_bad_option_is_refused(options: str, message: str) -> None:
    assert message in check(RIGHT, *options.split(), status=2)


def test_a_report_replaces_only_a_report(tmp_path: Path) -> None:
    notes = tmp_path / "notes.json"
    notes.write_text('{"mine": 1}')
    assert "is kept" in check(RIGHT, "--only", "one_block", "--json", notes, status=2)
    assert notes.read_text() == '{"mine": 1}'
    for name in ("one_block", "transpose_fixed"):
        assert report_of(tmp_path, RIGHT, "--only", name, status=0)["results"][0]["name"] == name
