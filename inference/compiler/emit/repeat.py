"""A native loop that feeds a compiled step its own result."""

import ctypes
from collections.abc import Callable
from functools import cache

from inference.compiler.emit.machine import Library

_IR = """
define i64 @repeat(ptr %step, ptr %first, ptr %second, ptr %inputs, i64 %width, ptr %noise,
                   i64 %noise_width, ptr %values, ptr %workspace, i64 %count) {
start:
  br label %loop
loop:
  %k = phi i64 [0, %start], [%next, %passed]
  %old = phi ptr [%first, %start], [%new, %passed]
  %new = phi ptr [%second, %start], [%old, %passed]
  %input_offset = mul i64 %k, %width
  %noise_offset = mul i64 %k, %noise_width
  %input = getelementptr double, ptr %inputs, i64 %input_offset
  %draws = getelementptr double, ptr %noise, i64 %noise_offset
  %value = getelementptr double, ptr %values, i64 %k
  %status = call i32 %step(ptr %old, ptr %input, ptr %draws, ptr %new, ptr %value, ptr %workspace)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %stopped, label %passed
passed:
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %finished
stopped:
  ret i64 %k
finished:
  ret i64 %count
}
"""


@cache
def _library() -> Library:
    return Library(_IR)


def repeat_function() -> Callable[..., int]:
    """Runs `step(state, input, noise, new_state, value, workspace)` up to `count` times.

    It returns how many steps passed their guards. The state is then in `second` if that is odd.
    """
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    arguments = [pointer] * 4 + [size, pointer, size, pointer, pointer, size]
    return ctypes.CFUNCTYPE(size, *arguments)(_library().address("repeat"))
