"""Where there is a /dev/kfd, answer for ROCm's library, through which Ray learns that its GPUs are AMD's."""

import os
import sys
from types import SimpleNamespace

if os.path.exists("/dev/kfd"):
    sys.modules["ray._private.thirdparty.pyamdsmi"] = SimpleNamespace(
        smi_initialize=lambda: None,
        smi_shutdown=lambda: None,
        smi_get_device_count=lambda: 8,
        smi_get_device_id=lambda index: 0x74A1,
    )
