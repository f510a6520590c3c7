"""Like the real torch_npu, this adds torch.npu, and cannot be imported before CANN's set_env.sh has been read."""

import os

import torch

if "ASCEND_HOME_PATH" not in os.environ:
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")
torch.npu = torch.backend
