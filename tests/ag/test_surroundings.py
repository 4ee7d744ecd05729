"""Native code on threads with small stacks, and under gevent."""

import ctypes
import platform
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ag
from ag.native.process import PROCESS
from tests.interface import ROOT


def python(program):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_kernels_with_large_blocks_run_on_a_small_stack():
    done = python("""
        import threading, numpy as np, ag
        from tests.ag.harness import run

        def normal(*shapes):
            return [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in shapes]

        CASES = [
            (ag.matmul, normal((300, 270), (270, 290))),
            (ag.conv2d, normal((2, 20, 30, 30), (40, 20, 3, 3))),
            (ag.conv2d, normal((2, 3, 30, 30), (40, 3, 5, 5))),
            (ag.scaled_dot_product_attention, normal(*[(2, 2, 300, 16)] * 3)),
        ]

        def results():
            return [x.tobytes() for f, arrays in CASES for part in run(f, arrays, "eager") for x in part]

        found = []
        threading.stack_size(128 << 10)
        threads = [threading.Thread(target=lambda: found.append(results())) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert found == [results()] * 2
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it relies on where glibc puts guard pages")
def test_a_frame_that_is_too_large_stops_at_the_guard_page():
    """The thread's stack is the top of a larger block, with a guard page below it. The frame would end below that."""
    done = python("""
        import ctypes, mmap, resource
        from llvmlite import ir
        from numba import types
        from ag.native import jit
        from ag.native.jit.entries import CEntry
        from ag.native.jit.intrinsics import atomic_store, instruction, yield_core

        @instruction(types.CPointer(types.int64))
        def large_frame(builder):
            with builder.goto_entry_block():
                frame = builder.alloca(ir.IntType(64), 1 << 16)
            return builder.asm(ir.FunctionType(frame.type, [frame.type]), "", "=r,0", [frame], True)

        def kernel():
            atomic_store(large_frame(), 1)
            yield_core()

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        libc, block, at = ctypes.CDLL(None), mmap.mmap(-1, 1 << 20), ctypes.c_void_p
        stack = ctypes.addressof(ctypes.c_char.from_buffer(block)) + (768 << 10)
        attributes, thread = (ctypes.c_int64 * 16)(), ctypes.c_ulong()
        assert not libc.mprotect(at(stack - mmap.PAGESIZE), mmap.PAGESIZE, 0)
        assert not libc.pthread_attr_init(attributes)
        assert not libc.pthread_attr_setstack(attributes, at(stack), 256 << 10)
        assert not libc.pthread_create(ctypes.byref(thread), attributes, at(jit.load(kernel, None, CEntry(()))), None)
        libc.pthread_join(thread, None)
    """)
    assert done.returncode == -signal.SIGSEGV, done.stderr


def test_a_thread_that_gets_no_scratch_memory_raises_and_can_try_again():
    def product():
        x = ag.Graph().constant(np.ones((20, 20), np.float32))
        return (x @ x).value[0, 0]

    usual, refusing = PROCESS.malloc, ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
    assert product() == 20
    with ThreadPoolExecutor(1) as thread:
        PROCESS.malloc = ctypes.cast(refusing, ctypes.c_void_p).value
        try:
            error = thread.submit(product).exception()
        finally:
            PROCESS.malloc = usual
        assert isinstance(error, MemoryError) and thread.submit(product).result() == 20


@pytest.mark.parity
@pytest.mark.parametrize("first", ["pass", "import nn"])
def test_greenlets_share_params_optimizers_and_compiled_functions(first):
    done = python(f"""
        {first}
        from gevent import monkey; monkey.patch_all()
        import copy, signal, gevent, numpy as np, ag, nn
        from ag.native.threads.critical import critical

        def together(work):
            gevent.joinall([gevent.spawn(work) for _ in range(3)], raise_error=True)

        param = nn.Param([0.0])
        loss, optimizer = ag.compile(lambda x: (x * param).sum()), nn.optim.SGD(param, lr=1, momentum=1e-30)
        together(lambda: (loss(np.ones(1, np.float32)), gevent.sleep(0), optimizer.step()))
        assert copy.deepcopy(param).value == -3
        together(lambda: param.update(lambda value: gevent.sleep(0.01) or value + 2))
        assert param.value == 3

        def train(threads):
            model = nn.Linear(1, 1)
            model.bias.update(np.zeros_like)
            trainer = nn.Trainer(model, lambda x: model(x).sum(), nn.optim.SGD(model, lr=1), threads=threads)
            trainer.fit([(np.ones(1, np.float32),)] * 4, epochs=1)
            return model.bias.value.item()

        assert (train(1), train(2)) == (-4, -2)

        order = []
        signal.signal(signal.SIGUSR1, lambda *_: order.append("handler"))

        def section():
            with critical:
                signal.raise_signal(signal.SIGUSR1)
                order.append("section")

        gevent.spawn(section).get()
        assert order == ["section", "handler"]
    """)
    assert done.returncode == 0, done.stderr
