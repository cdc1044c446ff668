"""Random calls of every primitive. Most are legal often, and none is filtered for legality beforehand."""

import re

import tilewright as tw
from fuzz.programs import DTYPES
from tilewright import script as T
from tilewright.ir.cursor import blocks

_INTRINSIC = """
def desc(A: T.Buffer((2,), dtype), B: T.Buffer((2,), dtype), C: T.Buffer((2,), dtype)):
    for i in range(2):
        C[i] = A[i] + B[i]

def impl(A: T.Buffer((2,), dtype), B: T.Buffer((2,), dtype), C: T.Buffer((2,), dtype)):
    for i in T.vectorized(2):
        C[i] = B[i] + A[i]
"""
for _dtype in set(DTYPES):
    tw.TensorIntrin.register(f"fuzz_add_{_dtype}", **T.parse(_INTRINSIC, {"dtype": _dtype}), override=True)


class Steps:
    """Each public method makes one or two calls on the schedule."""

    def __init__(self, random, sch, dtype):
        self._random, self._sch, self._dtype = random, sch, dtype

    def _pick(self, items):
        if not items:
            raise tw.ScheduleError("nothing to pick")
        return self._random.choice(list(items))

    def _block(self, wanted=lambda block: True):
        found = [cursor.stmt for cursor in blocks(self._sch.func)]
        return self._pick([block for block in found if wanted(block) or self._random.random() < 0.1]).name

    def _reduction(self):
        return self._block(lambda block: block.axes_of("reduce"))

    def _loops(self, block=None):
        return self._sch.get_loops(block or self._block())

    def _loop(self, block=None):
        return self._pick(self._loops(block))

    def _factor(self):
        return self._pick((1, 2, 2, 3, 3, 4, 4, 5, 8))

    def _read(self, block):
        return self._pick(range(len(self._sch.get(block).reads)))

    def _map(self, rank):
        indices = [f"i{n}" for n in range(rank)]
        outputs, factor = self._random.sample(indices, rank), self._factor()
        if outputs:
            first = outputs.pop()
            other = self._pick(outputs or ["1"])
            forms = [
                [first],
                [f"{first} // {factor}", f"{first} % {factor}"],
                [f"{first} + {other}"],
                [f"{first} * 2 + 1"],
            ]
            for part in self._pick([*forms, forms[1], [f"{first} // 2"], [f"{first} ^ ({other} % 2)"]]):
                outputs.insert(self._random.randint(0, len(outputs)), part)
        return f"lambda {', '.join(indices)}: ({''.join(f'{each}, ' for each in outputs)})"

    def split(self):
        if self._sch.func.sizes and self._random.random() < 0.25:
            return self._split_at_run_time()
        a, b = self._factor(), self._factor()
        return self._sch.split(
            self._loop(), self._pick([[None, a], [None, a], [None, a], [a, None], [None, a, b], [a, b]])
        )

    def _split_at_run_time(self):
        size = self._pick(self._sch.func.sizes).name
        self._sch.split(self._loop(), [None, self._pick([size, f"{size} // 2", f"({size} + 2) // 3", f"3 - {size}"])])

    def chunk_reduction(self):
        block = self._reduction()
        finish, loops = self._sch.isolate_reduction(block), self._loops(block)
        count = len(self._sch.get(block).axes_of("spatial"))
        self._sch.reverse_compute_at(finish, self._pick(loops[:count]))
        self._sch.decompose_reduction(block, loop := self._pick(loops[1 : count + 1]))
        chunks = self._sch.chunk_reduction(loop, self._factor(), self._random.random() < 0.5)[0]
        if self._random.random() < 0.5:
            self._sch.reorder(chunks, loops[0])

    def prefetch_next(self):
        loops = self._loops(block := self._block())
        self._sch.prefetch_next(self._pick(loops[1:]), block, self._read(block), loops[:1])

    def stream_stores(self):
        self._sch.stream_stores(self._block(), self._pick((0, 64)))

    def reorder(self):
        loops = self._loops()
        self._sch.reorder(*self._random.sample(loops, self._random.randint(min(2, len(loops)), len(loops))))

    def fuse(self):
        loops = self._loops()
        start = self._pick(range(len(loops) - 1))
        self._sch.fuse(*loops[start : start + self._pick((2, 2, 3))])

    def loop_partition(self):
        self._sch.loop_partition(
            self._loop(), self._pick([[self._factor(), None], [1, 2, None], [None, self._factor()], [1, None, 2]])
        )

    def merge(self):
        self._sch.merge(*self._pick(list(zip(self._loops(), self._loops(), strict=False))))

    def fission(self):
        loop = self._pick([each for each in self._loops() if len(self._sch.get(each).body) > 1])
        self._sch.fission(loop, self._pick((1, 1, 1, 2, 3)))

    def add_unit_loop(self):
        self._sch.add_unit_loop(self._pick([self._block(), self._loop()]))

    def reorder_block_iter_var(self):
        count = len(self._sch.get(block := self._block()).axes)
        self._sch.reorder_block_iter_var(block, self._random.sample(range(count), count))

    def specialize(self):
        self._sch.specialize(f"{self._pick(self._sch.func.sizes).name} <= {self._factor()}")

    def parallel(self):
        self._sch.parallel(self._loop())

    def vectorize(self):
        self._sch.vectorize(self._pick(self._loops()[self._pick((0, -1, -1, -2)) :]))

    def unroll(self):
        loop = self._loop()
        if getattr(self._sch.get(loop).extent, "value", 0) <= 8:
            self._sch.unroll(loop)

    def bind(self):
        self._sch.bind(self._loop(), self._pick(("blockIdx.x", "threadIdx.x")))

    def prefetch(self):
        self._sch.prefetch(self._loop(block := self._block()), block, self._read(block), self._factor())

    def annotate(self):
        self._sch.annotate(
            target := self._pick([self._block(), self._loop()]), "note", [1, 'a"\n', {"ref": 2.5, "dict": {}}]
        )
        if self._random.random() < 0.7:
            self._sch.unannotate(target, "note")

    def cache_read(self):
        self._sch.cache_read(
            block := self._block(), self._read(block), "local", self._pick([None, None, [self._block()]])
        )

    def cache_write(self):
        self._sch.cache_write(self._block(), 0, "local", self._pick([None, None, None, [self._block()]]))

    def cache_inplace(self):
        block = self._block(lambda each: each.loaded & each.stored)
        self._sch.cache_inplace(block, self._pick(self._sch.get(block).writes).name, "local")

    def read_at(self):
        self._sch.read_at(self._loop(block := self._block()), block, self._read(block), self._pick(("local", "shared")))

    def write_at(self):
        self._sch.write_at(self._loop(block := self._block()), block, 0, "local")

    def cache_index(self):
        self._sch.cache_index(self._block(), "local", self._pick((0, 0, 2)))

    def annotate_buffer_access(self):
        """The range is the whole buffer, since a false promise rightly fails when the kernel runs."""
        block = self._block()
        sizes = self._sch.get(block).reads[number := self._read(block)].shape
        self._sch.annotate_buffer_access(block, number, "read", lambda *_: [(0, size) for size in sizes])

    def _windowed(self, block):
        """The block's one consumer is cut into tiles, and the block is computed in each."""
        loops = self._loops(self._pick(self._sch.get_consumers(block)))
        self._sch.compute_at(
            block, self._sch.split(self._pick(loops[:2] + loops[1:2]), [None, self._pick((1, 2, 3))])[0]
        )

    def rolling_buffer(self):
        block = self._block(self._is_local)
        if self._random.random() < 0.8:
            self._windowed(block)
        self._sch.rolling_buffer(block, 0)

    def decompose_padding(self):
        block = self._block(lambda each: "if_then_else" in repr(each))
        if self._random.random() < 0.3:
            self._windowed(block)
        self._sch.decompose_padding(block, self._loop(block))

    def unsafe_set_dtype(self):
        """A type that holds every value, so that the result stays."""
        wide = ("float64",) if "float" in self._dtype else ("int64", "int32", "int8", "float64")
        self._sch.unsafe_set_dtype(self._block(self._is_local), 0, self._pick(wide))

    def reindex(self):
        self._sch.reindex(block := self._block(), self._pick([("write", 0), ("read", self._read(block))]))

    def reindex_cache_read(self):
        self._sch.reindex_cache_read(
            block := self._block(), self._read(block), "local", self._map(len(self._sch.get(block).axes))
        )

    def reindex_cache_write(self):
        self._sch.reindex_cache_write(block := self._block(), 0, "local", self._map(len(self._sch.get(block).axes)))

    def stage_operand(self):
        self._sch.stage_operand(self._block(), self._pick((0, 1)))

    def compute_at(self):
        block = self._block(self._is_local)
        self._sch.compute_at(
            block,
            self._loop(self._pick(self._sch.get_consumers(block))),
            self._random.random() < 0.3,
            self._pick((-1, -1, -2, 0)),
        )

    def reverse_compute_at(self):
        block = self._block(self._has_producer)
        self._sch.reverse_compute_at(
            block, self._loop(self._pick(self._sch.get_producers(block))), self._random.random() < 0.3
        )

    def _is_local(self, block):
        return block.stored.isdisjoint(self._sch.func.buffers)

    def _has_producer(self, block):
        return any((block.loaded - block.stored) & stmt.stored for stmt in self._sch.func.body)

    def compute_inline(self):
        self._sch.compute_inline(self._block(self._is_local))

    def reverse_compute_inline(self):
        self._sch.reverse_compute_inline(self._block(self._has_producer))

    def fuse_reduction_epilogue(self):
        self._sch.fuse_reduction_epilogue(block := self._reduction(), self._pick(self._sch.get_consumers(block)))

    def decompose_reduction(self):
        self._sch.decompose_reduction(block := self._block(lambda each: each.init), self._loop(block))

    def compose_reduction(self):
        self._sch.compose_reduction(self._pick(self._sch.get_producers(block := self._reduction())), block)

    def isolate_reduction(self):
        self._sch.isolate_reduction(self._reduction())

    def rfactor(self):
        block = self._block(lambda each: each.axes_of("reduce") or len(each.writes) > 1)
        self._sch.rfactor(self._pick(self._loops(block)[-2:]), self._pick((0, -1, 1)))

    def transform_layout(self):
        block = self._block(self._is_local)
        rank = len(self._pick(self._sch.get(block).writes[:1]).shape)
        self._sch.transform_layout(block, ("write", 0), self._map(rank), self._pick((None, 0, 7)))

    def transform_block_layout(self):
        self._sch.transform_block_layout(block := self._block(), self._map(len(self._sch.get(block).axes)))

    def pad_einsum(self):
        self._sch.pad_einsum(block := self._block(), [self._factor() for _ in self._sch.get(block).axes])

    def set_scope(self):
        self._sch.set_scope(self._block(self._is_local), 0, "local")

    def storage_align(self):
        self._sch.storage_align(self._block(self._is_local), 0, self._pick((0, -1, -2)), self._factor(), 1)

    def blockize(self):
        self._sch.blockize(self._pick([self._loop(), self._loop(), [self._block()]]))

    def tensorize(self):
        block = self._block(
            lambda each: re.fullmatch(r"\S+\[.*\] = \w+\[[^]]*\] \+ \w+\[[^]]*\]", "".join(map(repr, each.body)))
        )
        if self._random.random() < 0.7 and not self._sch.get(block).axes_of("reduce"):
            self._sch.pad_einsum(block, [2] * len(self._sch.get(block).axes))
        self._sch.tensorize(
            self._sch.split(self._pick(self._loops(block)[-1:]), [None, 2])[1], f"fuzz_add_{self._dtype}"
        )

    def sample_categorical(self):
        self._sch.split(self._loop(), [None, self._sch.sample_categorical([2, 3, 4], [0.5, 0.25, 0.25])])

    def sample_perfect_tile(self):
        self._sch.split(loop := self._loop(), self._sch.sample_perfect_tile(loop, self._pick((2, 3)), 4))

    def sample_partitioned_tile(self):
        self._sch.split(loop := self._loop(), self._sch.sample_partitioned_tile(loop, 3, 1, 2))

    def sample_compute_location(self):
        self._sch.compute_at(block := self._block(self._is_local), self._sch.sample_compute_location(block))


NAMES = [name for name in vars(Steps) if not name.startswith("_")]
_COMMON = {"split": 7, "reorder": 3, "compute_at": 5, "reverse_compute_at": 5, "vectorize": 4, "tensorize": 6}
_COMMON |= dict.fromkeys(("fuse", "parallel", "rfactor", "cache_write", "merge"), 2)
_COMMON |= dict.fromkeys(("fuse_reduction_epilogue", "fission", "chunk_reduction", "rolling_buffer"), 3)
_COMMON |= dict.fromkeys(("compose_reduction", "reverse_compute_inline", "decompose_reduction"), 2)
WEIGHTS = [_COMMON.get(name, 1) for name in NAMES]
