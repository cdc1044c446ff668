"""Checked access to the fields of a `config.json` or of GGUF metadata."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.placement.errors import ModelError
from tilewright.placement.formats import FP8, INT4, INT8, Format


@dataclass(frozen=True)
class Settings:
    source: str
    fields: Mapping[str, Any]

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def number(self, keys: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        """The first of the space-separated `keys` that is set."""
        for key in keys.split():
            if (value := self.get(key)) is not None:
                with contextlib.suppress(ValueError, TypeError, OverflowError):
                    if not isinstance(value, bool) and float(value).is_integer() and least <= float(value) <= most:
                        return int(float(value))
                raise ModelError(
                    f"{self.source}: {key} must be a whole number from {least} to {most}, got {value!r:.40}"
                )
        if default is None:
            raise ModelError(f"{self.source} does not give {keys.split()[0]}")
        return default

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key)) is None:
            return default
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise ModelError(f"{self.source}: {key} must be true or false, got {value!r:.40}")
        return str(value).lower() in ("true", "1")

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key) or [], list | tuple):
            raise ModelError(f"{self.source}: {key} must be a list, got {value!r:.40}")
        return list(value)

    def table(self, key: str) -> Settings:
        if not isinstance(value := self.get(key) or {}, Mapping):
            raise ModelError(f"{self.source}: {key} must be an object, got {value!r:.40}")
        return Settings(self.source, value)


def quantization(config: Settings) -> Format | None:
    """How a checkpoint's matrices are stored. A method whose layout we do not know has 0 bits."""
    settings = config.table("quantization_config")
    if not settings.fields:
        return None
    method = str(settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings.fields else "unnamed"))
    method = method.lower()
    groups = settings.table("config_groups")
    match method:
        case "fp8":
            block = Settings(config.source, dict(zip("rg", settings.items("weight_block_size"), strict=False)))
            return replace(FP8, rows=block.number("r", 0), group=block.number("g", 0))
        case "awq" | "gptq":
            bits, group = settings.number("bits w_bit", most=8), settings.number("group_size q_group_size", 128, -1)
            return Format(f"int{bits}", bits, 16 + bits, group=max(group, 0), index_bits=32 * (method == "gptq"))
        case "bitsandbytes" if settings.flag("load_in_4bit"):
            return replace(INT4, scale_bits=9 if settings.flag("bnb_4bit_use_double_quant") else 32, group=64)
        case "bitsandbytes":
            return replace(INT8, scale_bits=32)
        case "compressed-tensors" if len(groups.fields) == 1:
            weights = groups.table(next(iter(groups.fields))).table("weights")
            bits = weights.number("num_bits", most=8)
            name = f"{'fp' if weights.get('type') == 'float' else 'int'}{bits}"
            scale_bits = 16 + bits * (not weights.flag("symmetric", True))
            return Format(name, bits, scale_bits, group=max(0, weights.number("group_size", 0, -1)))
    return Format(method[:40], 0)
