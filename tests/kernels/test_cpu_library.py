"""Compiling and keeping the C++ library. A tiny source stands in for the real ones, to keep the tests short."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlcore.kernels import cases, passes
from rlcore.kernels.cpu import library
from rlcore.kernels.fusing import fuse_passes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (sources := tmp_path / "sources").mkdir()
    (sources / "lanes.cpp").write_text('extern "C" int lanes() { return LANES; }')
    monkeypatch.setattr(library, "_SOURCES", sources)
    monkeypatch.setattr(library, "library", library.library.__wrapped__)  # each call is like a new process
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rlcore" / f"kernels-{os.getuid()}"


def lanes_of(lanes=4):
    return library.library(torch.float32, library.Instructions(lanes)).lanes()


def test_a_kept_library_needs_no_compiler(monkeypatch):
    assert lanes_of() == 4
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert lanes_of() == 4


def test_other_cpus_and_other_sources_get_their_own_library(cache):
    assert (lanes_of(4), lanes_of(8)) == (4, 8)
    (library._SOURCES / "lanes.cpp").write_text('extern "C" int lanes() { return -LANES; }')
    assert lanes_of(4) == -4 and len(list(cache.iterdir())) == 3


def test_several_ranks_compile_at_once(cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lanes_of, [4] * 4)) == [4] * 4
    assert [file.suffix for file in cache.iterdir()] == [".so"]


def test_a_file_that_does_not_load_is_replaced(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", os.stat)  # so that the process does not have the library open
        library.library(torch.float32, library.Instructions(4))
    (file,) = cache.iterdir()
    file.write_text("damaged")
    assert lanes_of() == 4 and file.stat().st_size > 1000


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file, in which not even root can make a folder")
    assert lanes_of() == 4


def test_a_folder_that_others_can_write_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert lanes_of() == 4 and not list(cache.iterdir())


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-compiler", "cannot run no-such-compiler"), ("c++ -fno-such-option", "c++ failed: c++: error: ")],
)
def test_without_a_working_compiler_the_plain_forms_run(cache, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setitem(passes.IN_USE, "cpu", passes.PLAIN)
    fusion = fuse_passes([cases.Norm(1234)], torch.float32, torch.device("cpu"))
    assert reason in fusion.obstacle and passes.IN_USE["cpu"] is passes.PLAIN and not list(cache.iterdir())
