"""Measuring kernels, and searching for faster ones. The search itself is `tw.tune`."""

from tilewright.store.database import StoreWarning, store_path
from tilewright.store.files import StoreError
from tilewright.store.records import export_results, import_results
from tilewright.tuning.errors import TuningError
from tilewright.tuning.results import Trial, TuneResult

__all__ = [
    "StoreError",
    "StoreWarning",
    "Trial",
    "TuneResult",
    "TuningError",
    "export_results",
    "import_results",
    "store_path",
]
