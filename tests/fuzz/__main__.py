"""The long run: `python -m fuzz COUNT [FIRST_SEED] [PROCESSES]`, from the tests folder."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from fuzz.steps import NAMES
from fuzz.trial import run_trial

BATCH = 50


def run_batch(seeds):
    faulthandler.enable()
    gc.set_threshold(50_000)
    accepted, failed = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        for seed in seeds:
            try:
                accepted += run_trial(seed)
            except Exception:
                failed += 1
                print(f"=== seed {seed}\n{traceback.format_exc(limit=-3)}", flush=True)
    return accepted, failed


def main(count=20_000, first=0, processes=None):
    gc.freeze()
    seeds = range(first, first + count)
    accepted, failed = Counter(), 0
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for done, (counts, faults) in enumerate(
            pool.map(run_batch, [seeds[n : n + BATCH] for n in range(0, count, BATCH)]), 1
        ):
            accepted, failed = accepted + counts, failed + faults
            if done % 20 == 0:
                print(f"{done * BATCH} programs, {failed} faults", flush=True)
    print("Accepted:", ", ".join(f"{name} {accepted[name]}" for name in sorted(NAMES, key=accepted.__getitem__)))
    print(f"{count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
