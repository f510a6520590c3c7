"""Plug a CPU back end into verl 0.9.1; set VERL_USE_EXTERNAL_MODULES=verl_cpu and VERL_PLATFORM=cpu."""

import importlib
import os

# Order matters: verl asks for its platform while the modules that the others need are still loading.
importlib.import_module(".host", __name__)
importlib.import_module(".replica", __name__)
importlib.import_module(".weights", __name__)
# verl sets this for its ranks alone, which spares every other process the slow import of the engines.
if "WG_BACKEND" in os.environ:
    importlib.import_module(".rank", __name__).set_up()
