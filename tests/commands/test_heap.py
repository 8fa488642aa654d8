"""Freezing the heap is undone, and never hides a command's own garbage."""

import gc
import sys
import weakref

import pytest

from rmkit.heap import frozen_heap, imported


class Cycle:
    def __init__(self):
        self.itself = self


def test_what_a_command_makes_is_collected_also_inside_an_inner_block():
    older = Cycle()
    watched = weakref.ref(older)
    with frozen_heap():
        del older
        newer = Cycle()
        with frozen_heap():
            newer = weakref.ref(newer)
            gc.collect()
            assert newer() is None
        gc.collect()
        assert watched() is not None
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("had_torch", [False, True])
def test_a_callers_garbage_stays_within_reach_if_it_may_hold_tensors(monkeypatch, had_torch):
    garbage = Cycle()
    watched = weakref.ref(garbage)
    if not had_torch:
        monkeypatch.delitem(sys.modules, "torch")
    with imported("json"):
        del garbage
        gc.collect()
        assert gc.isenabled()
        assert (watched() is None) == had_torch
