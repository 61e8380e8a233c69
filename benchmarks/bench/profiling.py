"""Profiles a server with py-spy while a cell runs."""

import asyncio
import signal
import sysconfig
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

_TOP_FUNCTION_COUNT = 30


@attrs.frozen
class Profiler:
    output_directory: Path
    only_gil: bool

    @asynccontextmanager
    async def record_profile(self, pid: int, label: str) -> AsyncIterator[None]:
        """Save collapsed stacks for speedscope, and print the functions with the most samples."""
        executable = Path(sysconfig.get_path("scripts"), "py-spy")
        stacks_path = self.output_directory / f"{label}.txt"
        options = f"record --pid {pid} --rate 400 --format raw --function --nonblocking"
        options += " --gil" if self.only_gil else ""
        profiler = await asyncio.create_subprocess_exec(
            executable, *options.split(), "--output", stacks_path, stdout=asyncio.subprocess.PIPE
        )
        assert profiler.stdout
        await profiler.stdout.readline()  # py-spy prints a line when sampling starts
        try:
            yield
        finally:
            if profiler.returncode is None:
                profiler.send_signal(signal.SIGINT)
            await profiler.communicate()
        _print_top_functions(stacks_path)


def _print_top_functions(stacks_path: Path) -> None:
    self_samples, total_samples = Counter[str](), Counter[str]()
    for line in stacks_path.read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        functions = stack.split(";")
        self_samples[functions[-1]] += int(samples)
        total_samples.update(dict.fromkeys(functions, int(samples)))
    total = self_samples.total()
    print(f"  self  total  of {total} samples, in {stacks_path}")
    for function, count in self_samples.most_common(_TOP_FUNCTION_COUNT):
        print(f"{count / total:6.1%} {total_samples[function] / total:6.1%}  {function}")
