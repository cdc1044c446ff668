"""Irregular loops, as people write them, under random choices of the rules and the primitives that those use.

The long run: `python -m fuzz.irregular COUNT [FIRST_SEED] [PROCESSES]`, from the tests folder.
"""

import contextlib
import itertools
import sys
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np

import tilewright as tw
from fuzz.oracle import run_in_python
from fuzz.runner import run_seeds
from fuzz.trial import GUARD
from tilewright import script as T
from tilewright.autoschedule.knobs import Knobs
from tilewright.backends import backend_for
from tilewright.hardware import host_cpu, target_of
from tilewright.ir.cursor import blocks
from tilewright.testing import assert_structural_equal, verify_trace_roundtrip

SIZES = (0, 1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 32, 40, 67)
ARRAYS = {"A": "mn", "B": "mn", "V": "n", "K": "mn", "Y": "mn", "U": "m", "W": "n", "S": "mm", "H": "h", "At": "m"}


def indented(lines):
    return [f"    {line}" for line in lines]


class Loops:
    """Values are small integers, NaN or infinite, so every order of summation is exact. `K` holds 0 to 5."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.dtype = self.pick(("float32", "float32", "float64", "int32", "int64"))
        self.sizes = {"m": self.pick(SIZES), "n": self.pick(SIZES), "h": 6}
        if random.random() < 0.15:
            self.sizes |= {"m": self.pick((1, 2, 3)), "n": self.pick((150, 300, 513))}
        self.symbolic = [name for name in "mn" if random.random() < 0.25]
        kinds = [self.per_output] * 5 + [self.selection] * 3 + [self.sums] * 2
        self.lines = self.pick([*kinds, self.convolution, self.triangle, self.elimination, self.stages, self.columns])()

    def text(self, in_python=False):
        head = [f"{k} = {'T.int64()' if k in self.symbolic and not in_python else n}" for k, n in self.sizes.items()]
        params = ", ".join(f'{k}: T.Buffer(({", ".join(dims)},), "{self.type_of(k)}")' for k, dims in ARRAYS.items())
        return "\n".join([*head, f"def fuzzed({params}):", *indented(self.lines)])

    def type_of(self, name):
        return {"K": "int32", "At": "int64"}.get(name, self.dtype)

    def number(self, value):
        return f"T.{self.dtype}({value})"

    def near(self, index, size):
        moved = f"{index} + {self.pick((-2, -1, 1, 3))}"
        return self.pick(
            [
                index,
                index,
                f"min(max({moved}, 0), {size} - 1)",
                f"({moved} + {size}) % {size}",
                f"({index} - 1 if {index} > 0 else {size} - 1)",
                f"{size} - 1 - {index}",
                f"min(abs({index} - 2), {size} - 1)",
                f"K[i, j] % {size}",
            ]
        )

    def read(self):
        row, column = self.pick(("i", "i", self.near("i", "m"))), self.near("j", "n")
        return self.pick([f"A[{row}, {column}]", f"B[{row}, {column}]", f"V[{column}]", "A[i, 0]", "V[0]"])

    def test(self):
        return self.pick([f"{self.read()} > 0", f"x < {self.read()}", "j % 3 == 1", "i > 1", "j + i < 9", "c > 1"])

    def statements(self, depth):
        return [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth)]

    def statement(self, depth):
        k, read = f"k{depth}", self.read()
        simple = [[f"x += {read}"], [f"y = T.max(y, {read})"], ["c += 1"], ["x, y = y, x"], [f"t[{depth}] += {read}"]]
        simple += [[f"t[K[i, j] % 3] = {read}"], [f"Y[i, j] = {read}"], [f"y = {read} - y"], ["Y[i, j] -= x"]]
        simple.append(["H[K[i, j]] += 1"])
        if depth == 2 or self.random.random() < 0.4:
            return self.pick(simple[: self.pick((9, 9, 10))])
        inner = indented(self.statements(depth + 1))
        bound = self.pick(("3", "K[i, j]", "j % 4", "min(i, 3)", "c % 3", "11" if depth else "2"))
        limit = self.pick(("K[i, j]", "2", "min(i, 2)", "j % 3"))
        return self.pick(
            [
                [f"if {self.test()}:", *inner],
                [f"if {self.test()}:", *inner, "else:", *indented(self.statements(depth + 1))],
                [f"for {k} in range({bound}):", f"    x += V[min(j + {k}, n - 1)]", *inner],
                [f"for {k} in range(3):", f"    if 0 <= j + {k} - 1 < n:", f"        x += A[i, j + {k} - 1]"],
                [f"{k} = 0", f"while {k} < {limit} and V[{k} % n] != 3:", *inner, f"    {k} += 1"],
                [f"for {k} in range(5):", f"    if {self.test()}:", "        break", *inner],
                ["if 2 * j + 1 < n:", "    x += A[i, 2 * j + 1] - B[i, n - 1 - j]"],
                [f"for {k} in range(4):", f"    y += A[{k} % m, j] + B[i, {k} % n]"],
            ]
        )

    def per_output(self):
        array = [f't = T.alloc_buffer((3,), "{self.dtype}")']
        outside = self.random.random() < 0.3
        body = [*array * (not outside), f"x, y, c = {self.read()}, {self.number(1)}, 0", "for q in range(3):"]
        body += ["    t[q] = q", *self.statements(0), f"total = x + y + t[1] + {self.number('c')}"]
        ends = [["Y[i, j] += total"], ["if c != 1:", "    Y[i, j] = total"], ["U[i] += total"], ["W[j] += total"]]
        ends += [["if c != 1:", "    Y[i, j] += total", f"elif {self.test()}:", "    Y[i, j] = x"]]
        ends += [["if x > y:", "    Y[i, j] = total", "else:", f"    {self.pick(('Y[i, j]', 'W[j]', 'U[i]'))} += y"]]
        pair = ["if 2 * j + 1 < n:", "    Y[i, 2 * j] = x", "    Y[i, 2 * j + 1] = y"]
        heads = ["for i in range(m):", "for j in range(n):"][:: self.pick((1, 1, -1))]
        if self.random.random() < 0.15:
            heads, ends = [each.replace("(n)", "(n // 2)") for each in heads], [[line[4:] for line in pair[1:]]]
        return [*array * outside, heads[0], *indented([heads[1], *indented(body + self.pick([*ends, ends[0]]))])]

    def selection(self):
        op, value = self.pick(("<", "<=", ">", ">=")), self.pick(("A[i, j]", "A[i, j] + V[j]", "v"))
        test = self.pick(("{0} {1} best", "best {1} {0}", "B[i, j] > 0 and {0} {1} best", "{0} {1} best and j != 2"))
        stores = [f"best = {value}", "at = j", *self.pick([[], ["row = i"], ["row += 1"]])]
        self.random.shuffle(stores)
        step = ["v = A[i, j] - B[i, j]", *self.pick([[], [], ["total += v"], ["Y[i, j] = v"], ["Y[i, j] = best"]])]
        step += [f"if {test.format(value, op)}:", *indented(stores)]
        start = [f"best, at, row, total = {self.number(self.pick((-9, 0, 9)))}, -1, -1, {self.number(0)}"]
        inner = [f"for j in range({self.pick(('n', '1, n'))}):", *indented(step)]
        if self.random.random() < 0.6:
            return ["for i in range(m):", *indented([*start, *inner, "U[i] = best + total", "At[i] = at * 99 + row"])]
        ending = ["H[0] = best + total", f"H[1] = {self.number('at')}", f"H[2] = {self.number('row')}"]
        return [*start, "for i in range(m):", *indented(inner), *ending]

    def sums(self):
        updates = ["H[K[i, j]] += A[i, j]", "total += A[i, j]", "total -= V[j]", "U[i] += B[i, j]", "H[5] += 1"]
        updates += ["W[K[i, j] % n] = T.max(W[K[i, j] % n], A[i, j])", "Y[i, K[i, j] % n] += 1", "U[0] += H[1]"]
        step = []
        for update in self.random.sample(updates, self.random.randint(1, 3)):
            step += self.pick([[update], [update], ["if B[i, j] > 0:", f"    {update}"]])
        step += self.pick([[], [], ["if i >= 2 and j > 0:", "    S[i - 2, 0] += 1"]])
        nest = ["for i in range(m):", *indented(["for j in range(n):", *indented(step)])]
        return [f"total = {self.number(1)}", *nest, "H[4] += total"]

    def convolution(self):
        term = self.pick(("B[o, r] * A[r % m, j + r - 1]", "A[0, j + r - 1] * B[o, r]", "V[j + r - 1] * V[r]"))
        step = [f"if {self.pick(('0 <= j + r - 1 < n', 'j + r >= 2 and j + r < n'))}:", f"    total += {term}"]
        body = [f"total = {self.number(0)}", "for r in range(n):", *indented(step), "Y[o, j] = total"]
        return ["for o in range(m):", *indented(["for j in range(n):", *indented(body)])]

    def triangle(self):
        rows, term = (
            self.pick(("i + 1", "i, m", "i", "i + 1, m")),
            self.pick(("A[i, k] * A[j, k]", "A[i, k] * B[j, k]")),
        )
        local = [f"total = {self.number(2)}", "for k in range(n):", f"    total += {term}", "S[i, j] = total"]
        body = self.pick([local, ["for k in range(n):", f"    S[i, j] += {term}"], [*local, "S[j, i] = total"]])
        return ["for i in range(m):", *indented([f"for j in range({rows}):", *indented(body)])]

    def elimination(self):
        solve = ["for i in range(m):", "    for j in range({}):", "        U[i] = T.min(U[i], U[j] + S[i, j])"]
        paths = ["for k in range(min(m, 9)):", "    for i in range(m):", "        for j in range({}):"]
        paths += ["            S[i, j] = T.min(S[i, j], T.max(S[i, k] + S[k, j], -99))"]
        shift = ["for i in range(m):", "    for j in range(n - 2):", f"        v = Y[i, j + {self.pick((0, 1, 2))}]"]
        steps = ["Y[i, j] = v - Y[i, j + 2]", "B[i, j + 1] = Y[i, j + 1]", "A[i, j] = B[i, j + 2] + B[i, j]"]
        shift += indented(indented(self.random.sample(steps, self.random.randint(1, 3))))
        arms = [
            "if B[i, j] > 0:",
            "    Y[i, j + 1] = v",
            "else:",
            f"    Y[i, j + 1] = Y[i, j + {self.pick((0, 1, 2))}] - 1",
        ]
        shift += indented(indented(self.pick([[], arms])))
        lines = self.pick([solve, paths, shift, shift])
        return [line.format(self.pick(("i", "i + 1", "m", "i + 1, m"))) for line in lines]

    def stages(self):
        def stage(target, source):
            rows = self.pick(("m", "m", "1, m")) if target == "Y" else "m"
            value = f"{source}[{self.near('i', 'm')}, j] + {source}[{self.near('i', 'm')}, {self.near('j', 'n')}]"
            store = self.pick([[f"{target}[i, j] = {value}"], [f"{target}[i, j] = 1", f"{target}[i, j] += {value}"]])
            return [f"for i in range({rows}):", *indented(["for j in range(n):", *indented(store)])]

        names = ["A", *["P", "Q"][: self.pick((1, 2))], self.pick(("Y", "Y", "A"))]
        lines = [line for source, target in itertools.pairwise(names) for line in stage(target, source)]
        lines = ["for _ in range(2):", *indented(lines)] if self.random.random() < 0.2 else lines
        return [*(f'{name} = T.alloc_buffer((m, n), "{self.dtype}")' for name in names[1:-1]), *lines]

    def columns(self):
        column = self.pick(("j", "j", "max(j - 1, 0)"))
        step = [f"Y[i, j] = T.max(Y[i - 1, {column}], A[i, j]) - 1", *self.pick([[], [f"B[i, j] = Y[i, {column}]"]])]
        return ["for i in range(1, m):", *indented(["for j in range(n):", *indented(step)])]


class RandomKnobs(Knobs):
    def __init__(self, random):
        super().__init__()
        self.random = random

    def choose(self, name, default, candidates):
        options = sorted({default, *candidates})
        if name not in self.overrides and self.random.random() < 0.6:
            self.overrides[name] = "all" if "all" in options else self.random.choice(options)
        return super().choose(name, default, options)


def random_step(random, sch):
    names = [block.stmt.name for block in blocks(sch.func)]
    name, other = random.choice(names), random.choice(names)
    if not (loops := sch.get_loops(name)):
        return
    loop, reads = random.choice(loops), sch.get(name).reads

    def privatize():
        interleaved = random.random() < 0.5
        part, _ = sch.privatize(loop, random.choice((1, 2, 3, 4, 16)), interleaved)
        random.choice([sch.parallel, sch.vectorize])(part)

    def in_strips():
        strips, _ = sch.split(random.choice(sch.get_loops(other) or loops), [None, random.choice((1, 2, 3, "4"))])
        sch.compute_nest_at(loop, strips)

    steps = [privatize, in_strips, lambda: sch.vectorize(loop), lambda: sch.peel_pivot(loop)] * 2
    steps += [
        lambda: sch.parallel(loop),
        lambda: sch.vectorize(sch.split(loop, [None, random.choice((3, 4, 8))])[1]),
        lambda: sch.cache_accumulator(loop, name),
        lambda: sch.peel_tiles(loop, random.choice(loops), random.choice((1, 2, 5))),
        lambda: sch.absorb_guard(name),
        lambda: sch.hoist_contraction(name),
        lambda: sch.read_at(loop, name, random.randrange(len(reads) or 1), "local"),
    ]
    with sch.transaction():
        random.choice(steps)()


def arguments(program, seed):
    """Each array lies in the middle of a larger block of known bytes."""
    random, made = np.random.default_rng(seed), []
    for name, dims in ARRAYS.items():
        low, high = (0, 6) if name == "K" else (-3, 4)
        values = random.integers(low, high, [program.sizes[dim] for dim in dims]).astype(program.type_of(name))
        if values.dtype.kind == "f" and seed % 3 == 0:
            odd = random.random(values.shape) < 0.02
            values[odd] = random.choice([np.nan, np.inf, -np.inf], odd.sum())
        block = np.full(values.nbytes + 2 * GUARD, 0x5A, np.uint8)
        made.append((block, block[GUARD : GUARD + values.nbytes].view(values.dtype).reshape(values.shape)))
        made[-1][1][...] = values
    return made


def run_trial(seed, name=None):
    random = Random(seed)
    program = Loops(random)
    func = T.parse(program.text())
    older = ("cpu:x86-64", "cpu:haswell") if host_cpu().architecture == "x86_64" else ("cpu:generic",)
    name = name or ("cuda-emulator" if seed % 10 == 9 else random.choice(("cpu", "cpu", "cpu", *older)))
    sch, target = tw.Schedule(func, debug_mask="all"), target_of(name)
    try:
        if name == "cuda-emulator":
            sch = tw.auto_schedule(func, target)
        elif random.random() < 0.5:
            sch = backend_for(replace(target, l2_bytes=random.choice((64, 1 << 20)))).schedule(
                func, 3, RandomKnobs(random)
            )[0]
        else:
            for _ in range(random.randint(2, 10)):
                with contextlib.suppress(tw.ScheduleError):
                    random_step(random, sch)
        expected, made = [array for _, array in arguments(program, seed)], arguments(program, seed)
        run_in_python(program.text(in_python=True), "fuzzed", *expected)
        tw.compile(sch, target)(*(array for _, array in made))
        for label, (block, got), want in zip(ARRAYS, made, expected, strict=True):
            np.testing.assert_array_equal(got, want, err_msg=label)
            assert (block[:GUARD] == 0x5A).all() and (block[-GUARD:] == 0x5A).all(), f"wrote outside {label}"
        if seed % 4 == 0:
            assert_structural_equal(T.parse(sch.func.script()), sch.func)
            verify_trace_roundtrip(sch, func, debug_mask="all")
    except Exception as error:
        error.add_note(f"seed {seed}, target {name}, sizes {program.sizes}\n{program.text()}\n{sch.trace.simplified()}")
        raise
    return Counter(inst.name for inst in sch.trace.insts)


if __name__ == "__main__":
    accepted, failed = run_seeds(run_trial, *map(int, sys.argv[1:]))
    print("Accepted:", ", ".join(f"{name} {count}" for name, count in accepted.most_common()))
    sys.exit(failed)
