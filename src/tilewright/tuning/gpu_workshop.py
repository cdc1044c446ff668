"""Candidates for a GPU: built in worker processes, but run in this one, since CUDA does not survive a fork."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.driver.gpu import GpuKernel, GpuRecipe
from tilewright.driver.gpu_sized import SizedGpuKernel
from tilewright.driver.kernel import Artifact, Kernel
from tilewright.driver.sized import Variant
from tilewright.errors import TargetError, TilewrightError
from tilewright.hardware import GpuTarget
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime.gpu.bindings import driver
from tilewright.runtime.gpu.cuda import CudaDevice, cuda_ordinal
from tilewright.runtime.gpu.device import DeviceError
from tilewright.tuning.spaces import Space
from tilewright.tuning.timer import Timing, interleaved
from tilewright.tuning.worker import Failure
from tilewright.tuning.workshop import Runner, Workshop


@dataclass(frozen=True)
class _GpuArtifact(Artifact):
    host: Sequence[Any]


def _kernel(func: PrimFunc, gpu: GpuTarget, artifact: Artifact) -> GpuKernel:
    assert isinstance(artifact, _GpuArtifact)
    return GpuKernel(GpuRecipe(func, gpu), artifact, artifact.host)


def on_the_host(gpu: GpuTarget, arguments: Any) -> tuple[Any, int]:
    """The example arguments, with those on a GPU copied to the host, and the device to tune on: theirs, or 0."""
    if gpu.emulated:
        raise TargetError("cannot tune for cuda-emulator: its times say nothing of a GPU's")
    driver()
    named = dict(arguments if isinstance(arguments, Mapping) else enumerate(arguments or ()))
    resident = {name: value for name, value in named.items() if cuda_ordinal(value) is not None}
    if not resident:
        return arguments, 0
    device = CudaDevice({str(name): value for name, value in resident.items()})
    with device:
        named |= {name: device.download(value) for name, value in resident.items()}
    return named if isinstance(arguments, Mapping) else list(named.values()), device.ordinal


class _GpuRunner(Runner):
    def __init__(
        self, func: PrimFunc, gpu: GpuTarget, arguments: Sequence[Any], rtol: float | None, ordinal: int
    ) -> None:
        super().__init__(func, lambda artifact: _kernel(func, gpu, artifact), arguments, rtol)
        self._device = CudaDevice({}, ordinal)

    def _uploaded(self, arguments: Sequence[Any]) -> list[Any]:
        return [self._device.upload(each) if isinstance(each, np.ndarray) else each for each in arguments]

    def call(self, kernel: Kernel, *arguments: Any) -> None:
        with self._device:
            kernel(*(resident := self._uploaded(arguments)))
            for param, array, result in zip(self.func.params, arguments, resident, strict=True):
                if param in self.func.outputs:
                    array[...] = self._device.download(result)

    def time(self, kernels: Sequence[Kernel], rounds: int, seconds: float) -> list[Timing]:
        with self._device:
            resident = self._uploaded(self.arguments)
            calls = {index: partial(kernel, *resident) for index, kernel in enumerate(kernels)}
            return list(interleaved(calls, rounds=rounds, seconds=seconds, clock=self._device.time).values())


class GpuWorkshop(Workshop):
    """A running candidate has no time limit."""

    def __init__(
        self,
        func: PrimFunc,
        gpu: GpuTarget,
        threads: int,
        spaces: Sequence[Space],
        arguments: Sequence[Any],
        rtol: float | None,
        ordinal: int,
    ) -> None:
        def compiled(scheduled: PrimFunc, explanation: str) -> Artifact:
            lowered, description, code = GpuRecipe(scheduled, gpu).compiled()
            checks = tuple((check.buffer, check.axis, check.span) for check in lowered.checks)
            return _GpuArtifact(code, checks, explanation, description["host"])

        super().__init__(compiled, threads, spaces)
        self._func, self._gpu = func, gpu
        self._runner = _GpuRunner(func, gpu, arguments, rtol, ordinal)

    def _run(self, *request: Any, limit: float) -> Any:
        try:
            return self._runner(*request)
        except Failure as failure:
            return failure
        except TilewrightError as error:
            return Failure("crashed" if isinstance(error, DeviceError) else "error", error.message)

    def _is_prepared(self) -> bool:
        return hasattr(self._runner, "reference")

    def _discard(self) -> None:
        """Each check has fresh buffers, so nothing can have been spoilt."""

    def kernel(self, func: PrimFunc, artifact: Artifact, scheduled: Callable[[], PrimFunc]) -> Kernel:
        return _kernel(scheduled(), self._gpu, artifact)

    def automatic(self) -> Kernel:
        return GpuRecipe(self._func, self._gpu, automatic=True).kernel()

    def sized(self, general: Artifact, variants: Sequence[Variant]) -> Kernel:
        assert isinstance(general, _GpuArtifact)
        return SizedGpuKernel(
            GpuKernel(GpuRecipe(self._func, self._gpu, automatic=True), general, general.host), variants
        )
