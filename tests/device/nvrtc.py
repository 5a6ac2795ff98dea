"""Usage: nvrtc.py LIBACCEL. Compiles a kernel in a process that has loaded accel, and not torch.

It needs a build with CUDA but no GPU. Without accel's preloading, NVRTC lacks its built-ins.
"""

import ctypes
import re
import sys
from pathlib import Path

accel = ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_GLOBAL)
accel["_ZN5accel17is_cuda_availableEv"]()  # accel::is_cuda_available()

loaded = re.search(r"/\S*libnvrtc\.so\S*", Path("/proc/self/maps").read_text())
assert loaded, "accel has not loaded NVRTC"
nvrtc = ctypes.CDLL(loaded[0])
program = ctypes.c_void_p()
source = b"__global__ void twice(float* x) { *x *= 2; }"
assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"twice.cu", 0, None, None) == 0
nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
result = nvrtc.nvrtcCompileProgram(program, 0, None)
assert result == 0, nvrtc.nvrtcGetErrorString(result)
print(f"{loaded[0]} compiles")
