"""Runs accel beside its peers on 2 ranks and prints Markdown tables. Started by `./dev bench`.

Contenders take turns within each round, and a ratio is the median of the rounds' ratios, so that a
machine whose speed drifts favours none of them.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"
# torch.compile cannot make its precompiled header with the toolchain's clang.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CXX": "g++"}

Command = list[str]
Figures = dict[str, float]


def measure(*commands: Command, folder: str | None = None) -> Figures:
    """Run the commands at once, and return the largest value printed for each `name=value`."""
    processes = [
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    figures: Figures = {}
    for process in processes:
        output = process.communicate(timeout=600)[0]
        if process.returncode:
            sys.exit(f"{process.args!r} exited with {process.returncode}")
        for name, value in re.findall(r"(\w+)=([\d.e+-]+)", output):
            figures[name] = max(figures.get(name, 0.0), float(value))
    return figures


def over_slow_link(command: Command) -> Figures:
    """Run the command on the first of two hosts, which a link of 1 Gbit/s joins."""
    hosts = ["bash", str(HERE.parent / "tests/cli/two_hosts.sh")]
    link = ["bash", str(HERE / "slow_link.sh"), "1gbit"]
    with tempfile.TemporaryDirectory() as folder:
        return measure([*hosts, *link, *command], folder=folder)


def peak_mebibytes(command: Command) -> float:
    """Return the peak proportional set size of all its processes, which counts a page once."""
    process = psutil.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command!r} exited with {process.returncode}")
    return peak / 2**20


def count_gpus() -> int:
    script = "import torch; print(f'gpus={torch.cuda.device_count()}')"
    return int(measure([sys.executable, "-c", script])["gpus"])


def peer(script: str, *arguments: str, ranks: int = 2) -> Command:
    if ranks == 1 and "FULL_SHARD" not in arguments:  # Under torchrun, it would pay for DDP.
        return [sys.executable, str(PEERS / script), *arguments]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun.append(f"--nproc-per-node={ranks}")
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*torchrun, *loopback, str(PEERS / script), *arguments]


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def median_of(rounds: list[Figures], name: str) -> str:
    return f"{statistics.median(figures[name] for figures in rounds):.4g}"


def ratio_of(rounds: list[Figures], name: str, other: str) -> str:
    return f"{statistics.median(figures[name] / figures[other] for figures in rounds):.2f}"


@dataclass
class Bench:
    build: Path
    rounds: int
    data: Path
    traces: Path | None

    def launch(self, program: str, *arguments: str, flags: tuple[str, ...] = ()) -> Command:
        launch = [str(self.build / "bin/accel"), "launch", "--cpu", "--num_processes", "2", *flags]
        return [*launch, str(self.build / program), *arguments]

    def step(self, strategy: str = "NO_SHARD", rival: str = "Accelerate") -> None:
        print_header("Step", "accel ms", f"{rival} ms", "Floor ms", "Speed-up", "Over the floor")
        flags = "--sharding_strategy", strategy
        for workload in ("mlp", "gpt", "big"):
            ours = self.launch("benchmarks/step", workload, "accel", flags=flags)
            floor = [str(self.build / "benchmarks/step"), workload, "floor"]
            rounds = [
                {
                    "accel": measure(ours)["ms"],
                    "peer": measure(peer("step.py", workload, strategy))["ms"],
                    "floor": measure(floor, floor)["ms"],
                }
                for _ in range(self.rounds)
            ]
            times = (median_of(rounds, name) for name in ("accel", "peer", "floor"))
            ratios = ratio_of(rounds, "peer", "accel"), ratio_of(rounds, "accel", "floor")
            print_row(workload, *times, *ratios)

    def sharded_step(self) -> None:
        self.step("FULL_SHARD", "FSDP2")

    def exported_step(self) -> None:
        columns = "accel ms", "With compile ms", "Accelerate ms", "With torch.compile ms"
        print_header("Step", *columns, "Over Accelerate", "Over torch.compile", "First steps s")
        for model in ("smollm", "vit_tiny", "resnet18"):
            contenders = {
                name: self.launch(
                    "benchmarks/exported_step", flags=("--sync_batch_norm=false", flag)
                )
                for name, flag in (("plain", "--compile=false"), ("fused", "--compile=true"))
            }
            contenders |= {
                mode: peer("exported_step.py", model, mode) for mode in ("eager", "compile")
            }
            with tempfile.TemporaryDirectory(dir=self.build) as folder:
                measure(
                    [sys.executable, str(PEERS / "exported_step.py"), model, "export"],
                    folder=folder,
                )
                # Only the first round compiles with an empty cache.
                cache = ["env", f"TORCHINDUCTOR_CACHE_DIR={folder}/cache"]
                runs = [
                    {
                        name: measure([*cache, *command], folder=folder)
                        for name, command in contenders.items()
                    }
                    for _ in range(self.rounds)
                ]
            rounds = [{name: figures["ms"] for name, figures in run.items()} for run in runs]
            ratios = (ratio_of(rounds, name, "fused") for name in ("eager", "compile"))
            firsts = ", ".join(f"{figures['first_seconds']:.1f}" for figures in runs[0].values())
            print_row(model, *(median_of(rounds, name) for name in contenders), *ratios, firsts)

    def lora_step(self) -> None:
        print_header("LoRA step", "accel ms", "PEFT ms", "Speed-up", "MiB of weights")
        contenders = {
            flags: self.launch("benchmarks/exported_step", "lora", flags=tuple(flags.split()))
            for flags in (
                "--compile=false",
                "--compile=true",
                "--compile=true --quantize_frozen=nf4",
            )
        }
        contenders["peer"] = peer("exported_step.py", "smollm_lora", "eager")
        with tempfile.TemporaryDirectory(dir=self.build) as folder:
            script = str(PEERS / "exported_step.py")
            measure([sys.executable, script, "smollm_lora", "export"], folder=folder)
            runs = [
                {name: measure(command, folder=folder) for name, command in contenders.items()}
                for _ in range(self.rounds)
            ]
        rounds = [{name: figures["ms"] for name, figures in run.items()} for run in runs]
        for flags in list(contenders)[:-1]:
            times = median_of(rounds, flags), median_of(rounds, "peer")
            print_row(
                flags, *times, ratio_of(rounds, "peer", flags), f"{runs[0][flags]['mib']:.0f}"
            )

    def foreign_step(self) -> None:
        print_header("Step", "From C ms", "From C++ ms", "Ratio")
        with tempfile.TemporaryDirectory(dir=self.build) as folder:
            script = str(PEERS / "exported_step.py")
            measure([sys.executable, script, "vit_tiny", "export"], folder=folder)
            launch = self.launch("benchmarks/foreign_step")
            rounds = [measure(launch, folder=folder) for _ in range(self.rounds)]
        times = median_of(rounds, "c"), median_of(rounds, "cpp")
        print_row("vit_tiny", *times, ratio_of(rounds, "c", "cpp"))

    def products(self) -> None:
        print_header("Rows x inner x columns", "BLAS GFLOP/s", "oneDNN GFLOP/s", "accel GFLOP/s")
        for shape in ("64 784 512", "394 192 768", "256 576 1536"):
            command = [str(self.build / "benchmarks/products"), *shape.split()]
            rounds = [measure(command) for _ in range(self.rounds)]
            rates = [median_of(rounds, library) for library in ("blas", "onednn", "own")]
            print_row(shape.replace(" ", " x "), *rates)

    def compiled_mlp(self) -> None:
        print_header("Step with compile", "accel ms", "Accelerate ms", "Speed-up")
        ours = self.launch("benchmarks/step", "mlp", "accel", flags=("--compile=true",))
        self.compare("mlp", ours, peer("step.py", "mlp", "NO_SHARD"))
        self.fashion_mnist("--compile=true")

    def launch_on(self, device: str, ranks: int) -> Command:
        launch = [str(self.build / "bin/accel"), "launch", "--no_default_config"]
        return [*launch, f"--device={device}", f"--num_processes={ranks}"]

    def gpu_compile(self) -> None:
        if not count_gpus():
            sys.exit("gpu_compile needs a GPU")
        modes = "eager", "compile", "graphs"
        columns = "accel ms", "With compile ms", *(f"{mode} ms" for mode in modes)
        print_header("Step in bf16", *columns, *(f"Over {mode}" for mode in modes))
        launch = [*self.launch_on("cuda", 1), "--mixed_precision=bf16"]
        for model in ("mlp", "gpt", "smollm", "vit_tiny", "resnet18"):
            with tempfile.TemporaryDirectory(dir=self.build) as folder:
                if model in ("mlp", "gpt"):
                    ours = [str(self.build / "benchmarks/step"), model, "accel"]
                    script = peer("step.py", model, "NO_SHARD", "cuda", "bf16", ranks=1)
                    contenders = {mode: [*script, mode] for mode in modes}
                else:
                    ours = [str(self.build / "benchmarks/exported_step")]
                    script = peer("exported_step.py", model, ranks=1)
                    contenders = {mode: [*script, mode, "cuda", "bf16"] for mode in modes}
                    measure([*script, "export"], folder=folder)
                contenders["plain"] = [*launch, *ours]
                contenders["captured"] = [*launch, "--compile=true", *ours]
                rounds = [
                    {name: measure(one, folder=folder)["ms"] for name, one in contenders.items()}
                    for _ in range(self.rounds)
                ]
            times = (median_of(rounds, name) for name in ("plain", "captured", *modes))
            print_row(model, *times, *(ratio_of(rounds, mode, "captured") for mode in modes))

    def gpu_step(self) -> None:
        if not (gpus := count_gpus()):
            sys.exit("gpu_step needs a GPU")
        launch = self.launch_on("cuda", gpus)
        print_header(f"Step on {gpus} GPU(s)", "accel ms", "Accelerate or FSDP2 ms", "Speed-up")
        for strategy in ("NO_SHARD", "FULL_SHARD")[:gpus]:
            for workload in ("mlp", "gpt", "big"):
                program = [str(self.build / "benchmarks/step"), workload, "accel"]
                ours = [*launch, f"--sharding_strategy={strategy}", *program]
                theirs = peer("step.py", workload, strategy, "cuda", ranks=gpus)
                self.compare(f"{workload}, {strategy}", ours, theirs)

    def billion_step(self, rehearses: bool = False) -> None:
        """A rehearsal runs the same commands on CPUs, with the small model."""
        if not (ranks := 2 if rehearses else count_gpus()):
            sys.exit("billion_step needs a GPU")
        device, workload = ("cpu", "gpt") if rehearses else ("cuda", "billion")
        launch = [*self.launch_on(device, ranks), "--mixed_precision=bf16"]
        threads = ["env", f"OMP_NUM_THREADS={max(1, len(os.sched_getaffinity(0)) // ranks)}"]
        program = [str(self.build / "benchmarks/step"), workload, "accel"]
        columns = "accel ms", "Peer ms", "Speed-up", "accel GPU MiB", "Peer GPU MiB"
        print_header(f"{workload} in bf16, {ranks} x {device}", *columns)
        offload = [] if rehearses else ["offload"]  # Only a GPU has anything to offload.
        for label, strategy, features in (
            ("Accelerate", "NO_SHARD", []),
            ("FSDP2, offloaded", "FULL_SHARD", offload),
            ("Accelerate with torch.compile", "NO_SHARD", ["compile"]),
        ):
            flags = [f"--sharding_strategy={strategy}", f"--offload_params={'offload' in features}"]
            flags.append(f"--compile={'compile' in features}")
            trace = [str(self.traces / strategy)] if self.traces else []
            ours = [*threads, *launch, *flags, *program, *trace]
            theirs = [
                *threads,
                *peer("step.py", workload, strategy, device, "bf16", *features, ranks=ranks),
            ]
            rounds = [
                measure(ours) | {f"peer_{name}": value for name, value in measure(theirs).items()}
                for _ in range(self.rounds)
            ]
            times = median_of(rounds, "ms"), median_of(rounds, "peer_ms")
            peaks = (
                f"{rounds[0][name]:.0f}" if name in rounds[0] else ""
                for name in ("gpu_mib", "peer_gpu_mib")
            )
            print_row(label, *times, ratio_of(rounds, "peer_ms", "ms"), *peaks)

    def step_between_hosts(self) -> None:
        columns = "accel ms", "Peer ms", "Speed-up", "Floor ms", "On the link ms", "Hidden share"
        print_header("gpt at 1 Gbit/s", *columns)
        floor = [str(self.build / "benchmarks/step"), "gpt", "floor"]
        for strategy in ("NO_SHARD", "FULL_SHARD"):
            flags = "--mpirun_hostfile", "hosts", "--sharding_strategy", strategy
            ours = self.launch("benchmarks/step", "gpt", "accel", flags=flags)
            theirs = [
                "bash",
                str(HERE / "on_both_hosts.sh"),
                sys.executable,
                str(PEERS / "step.py"),
            ]
            rounds = []
            for _ in range(self.rounds):
                figures = over_slow_link(ours)
                figures["peer"] = over_slow_link([*theirs, "gpt", strategy])["ms"]
                figures["floor"] = measure(floor, floor)["ms"]
                # The program makes 23 steps, and sends the weights once, which is a step of DDP's.
                steps = 23 + (1 if strategy == "NO_SHARD" else 2 / 3)
                figures["link"] = figures["bytes"] * 8 / 1e6 / steps
                figures["hidden"] = figures["floor"] + figures["link"] - figures["ms"]
                rounds.append(figures)
            times = (
                median_of(rounds, "ms"),
                median_of(rounds, "peer"),
                ratio_of(rounds, "peer", "ms"),
            )
            parts = median_of(rounds, "floor"), median_of(rounds, "link")
            print_row(strategy, *times, *parts, ratio_of(rounds, "hidden", "link"))

    def divided_step(self) -> None:
        print_header("Step", "accel ms", "PyTorch ms", "Speed-up")
        for axis, flags in (
            ("tensor", ("--tp_size=2",)),
            ("pipeline", ("--pp_size=2", "--num_micro_batches=4")),
        ):
            ours = self.launch("benchmarks/divided_step", flags=flags)
            self.compare(axis, ours, peer("divided_step.py", axis))

    def traced_step(self) -> None:
        print_header("Step", "First ms", "Second ms", "Second/first")
        tensor, pipeline = ("--tp_size=2",), ("--pp_size=2", "--num_micro_batches=2")
        zero_bubble = (*pipeline, "--pipeline_schedule=ZBH1")
        step = partial(self.launch, "benchmarks/divided_step")
        for label, first, second in (
            ("traced, layers", step("plain", flags=tensor), step("layers", flags=tensor)),
            ("traced, stages", step("plain", flags=pipeline), step("layers", flags=pipeline)),
            ("ZBH1, 1F1B", step("layers", flags=zero_bubble), step("layers", flags=pipeline)),
            ("traced, not", step("tiny", flags=("--recompute_modules=final_norm",)), step("tiny")),
        ):
            self.compare(label, first, second)

    def sparse_step(self) -> None:
        print_header("Sparse step", "accel ms", "DDP ms", "Speed-up")
        for kind in ("sgd", "sparse_adam"):
            ours = self.launch("benchmarks/sparse_step", kind)
            self.compare(kind, ours, peer("sparse_step.py", kind))

    def compare(self, label: str, ours: Command, theirs: Command) -> None:
        rounds = [
            {"accel": measure(ours)["ms"], "peer": measure(theirs)["ms"]}
            for _ in range(self.rounds)
        ]
        times = (median_of(rounds, name) for name in ("accel", "peer"))
        print_row(label, *times, ratio_of(rounds, "peer", "accel"))

    def finetune(self, contender: str, data: str, steps: int, project: str) -> Command:
        if contender == "Accelerate":
            return peer("gpt2.py", data, str(steps), "2", "128", "1", f"{project}/metrics.jsonl")
        flags = "--sharding_strategy", contender, "--project_dir", project
        words = f"--steps {steps} --batch_size 2 --context 128 --dropout 0".split()
        return self.launch("examples/finetune_gpt2", "--data", data, *words, flags=flags)

    def tokens_per_second(self, contender: str, data: str) -> float:
        with tempfile.TemporaryDirectory(dir=self.build) as project:
            measure(self.finetune(contender, data, 6, project))
            (log,) = Path(project).rglob("metrics.jsonl")
            lines = [json.loads(line) for line in log.read_text().splitlines()]
        times = [line["time"] for line in lines if "train/loss" in line.get("values", {})]
        return 2 * 2 * 128 / statistics.median(end - begin for begin, end in pairwise(times))

    def gpt2(self) -> None:
        contenders = "Accelerate", "NO_SHARD", "FULL_SHARD"
        with tempfile.TemporaryDirectory(dir=self.build) as data:
            script, text = HERE.parent / "examples/gpt2/prepare.py", Path(data, "text")
            text.write_text((HERE.parent / "LICENSE").read_text() * 2)
            measure([sys.executable, str(script), str(text), data])
            rounds = [
                {one: self.tokens_per_second(one, data) for one in contenders}
                for _ in range(self.rounds)
            ]
            # In runs of their own, since looking takes a third of a core.
            with tempfile.TemporaryDirectory(dir=self.build) as project:
                peaks = [peak_mebibytes(self.finetune(one, data, 2, project)) for one in contenders]
        print_header("GPT-2", "Tokens/s", "Speed-up", "Peak MiB", "Share of the memory")
        for one, peak in zip(contenders, peaks, strict=True):
            speed = median_of(rounds, one), ratio_of(rounds, one, "Accelerate")
            print_row(one, *speed, f"{peak:.0f}", f"{peak / peaks[0]:.2f}")

    def loader(self) -> None:
        print_header("Batches/s per rank", "Workers", "accel", "Accelerate", "Speed-up")
        with tempfile.TemporaryDirectory(dir=self.build) as folder:
            for index in range(16384):
                Path(folder, str(index)).write_bytes(os.urandom(1 + 3 * 32 * 32))
            os.sync()
            for source, *place in (("tensors",), ("memory",), ("files", folder)):
                for workers in ("0", "2"):
                    ours = self.launch("benchmarks/loader", source, workers, *place)
                    theirs = peer("loader.py", source, workers, *place)
                    rounds = [
                        {"accel": 1e3 / measure(ours)["ms"], "peer": 1e3 / measure(theirs)["ms"]}
                        for _ in range(self.rounds)
                    ]
                    rates = (median_of(rounds, name) for name in ("accel", "peer"))
                    print_row(source, workers, *rates, ratio_of(rounds, "accel", "peer"))

    def resume(self) -> None:
        command = [str(self.build / "benchmarks/loader"), "resume", "100000000"]
        with tempfile.TemporaryDirectory(dir=self.build) as folder:
            rounds = [measure(command, folder=folder) for _ in range(self.rounds)]
        print_header("Resume", "Samples read again", "To the first batch ms", "Bytes per sample")
        read_again = f"{max(figures['read_again'] for figures in rounds):.0f}"
        figures = (median_of(rounds, name) for name in ("ms", "bytes_per_sample"))
        print_row("100 million samples", read_again, *figures)

    def checks(self) -> None:
        columns = "Step ms", "Checks per step", "One check ms", "Threads ms", "Replicas ms", "%"
        print_header("Checks", *columns)
        for strategy in ("NO_SHARD", "FULL_SHARD"):
            launch = self.launch("benchmarks/checks", flags=("--sharding_strategy", strategy))
            rounds = [measure(launch) for _ in range(self.rounds)]
            names = "step", "checks", "check", "threads", "replicas", "percent"
            print_row(strategy, *(median_of(rounds, name) for name in names))

    def memory(self) -> None:
        def for_model(command: Callable[[str], Command]) -> float:
            # The small model stands for what processes take before they hold one.
            return peak_mebibytes(command("big")) - peak_mebibytes(command("mlp"))

        def ours(strategy: str, ranks: int, workload: str) -> Command:
            flags = "--sharding_strategy", strategy, "--num_processes", str(ranks)
            return self.launch("benchmarks/step", workload, "accel", flags=flags)

        alone = for_model(lambda name: [str(self.build / "benchmarks/step"), name, "floor"])
        print_header(f"Share of {alone:.0f} MiB per rank", "2 ranks", "4 ranks")
        for strategy in ("NO_SHARD", "SHARD_OPTIMIZER", "SHARD_GRAD_OP", "FULL_SHARD"):
            needs = (for_model(partial(ours, strategy, ranks)) / ranks for ranks in (2, 4))
            print_row(strategy, *(f"{need / alone:.2f}" for need in needs))
        theirs = for_model(lambda name: peer("step.py", name, "FULL_SHARD")) / 2
        print_row("FSDP2", f"{theirs / alone:.2f}", "")

    def checkpoint_round(self, *flags: str) -> Figures:
        # A temporary folder elsewhere may be in memory.
        with tempfile.TemporaryDirectory(dir=self.build) as folder:
            ours = measure(self.launch("benchmarks/checkpoint", flags=flags), folder=folder)
            return ours | measure(peer("checkpoint.py"), folder=folder)

    def checkpoint(self) -> None:
        columns = {
            "save": "raw",
            "peer_durable": "raw",
            "first_stall": "peer_save",
            "stall": "peer_save",
            "load": "peer_load",
        }
        for strategy, layout in (
            ("NO_SHARD", "FULL_STATE_DICT"),
            ("FULL_SHARD", "FULL_STATE_DICT"),
            ("FULL_SHARD", "SHARDED_STATE_DICT"),
        ):
            flags = "--sharding_strategy", strategy, "--state_dict_type", layout
            rounds = [self.checkpoint_round(*flags) for _ in range(self.rounds)]
            print_header(f"{strategy}, {layout}", "ms", "Against", "ms", "Ratio")
            for name, other in columns.items():
                times = median_of(rounds, name), other, median_of(rounds, other)
                print_row(name, *times, ratio_of(rounds, name, other))

    def all_reduce(self) -> None:
        columns = "In a window ms", "Copied in ms", "MPI ms", "Gloo ms", "MPI/window", "Gloo/window"
        print_header("All-reduce", *columns)
        for label, size in {"4 B": 4, "64 KiB": 2**16, "2 MiB": 2**21, "64 MiB": 2**26}.items():
            rounds = [
                measure(self.launch("benchmarks/all_reduce", str(size)))
                | measure(peer("all_reduce.py", str(size)))
                for _ in range(self.rounds)
            ]
            times = (median_of(rounds, name) for name in ("window", "staged", "mpi", "gloo"))
            ratios = (ratio_of(rounds, name, "window") for name in ("mpi", "gloo"))
            print_row(label, *times, *ratios)

    def fashion_mnist(self, *flags: str) -> None:
        rounds = []
        for _ in range(self.rounds):
            ours = measure(
                self.launch("examples/fashion_mnist", "--data", str(self.data), flags=flags)
            )
            theirs = measure(peer("fashion_mnist.py", str(self.data)))
            rounds.append(ours | {f"peer_{name}": value for name, value in theirs.items()})
        print_header("Fashion-MNIST", "Test images", "Accuracy %", "Training s", "Speed-up")
        for label, prefix in (("accel", ""), ("Accelerate", "peer_")):
            images = f"{rounds[0][prefix + 'images']:.0f}"
            figures = (median_of(rounds, prefix + name) for name in ("accuracy", "seconds"))
            print_row(label, images, *figures, ratio_of(rounds, "peer_seconds", prefix + "seconds"))

    def recompute(self) -> None:
        rounds = [measure([str(self.build / "benchmarks/recompute")]) for _ in range(self.rounds)]
        print_header("Recomputation", "Plain", "Recomputed", "Plain/recomputed", "Recomputed/plain")
        for label, unit in (("Held after forward, MiB", "mib"), ("Step, ms", "ms")):
            names = f"plain_{unit}", f"recomputed_{unit}"
            ratios = ratio_of(rounds, *names), ratio_of(rounds, names[1], names[0])
            print_row(label, *(median_of(rounds, name) for name in names), *ratios)

    def with_hook(self, hook: str) -> Figures:
        flags = "--mpirun_hostfile", "hosts", "--comm_hook", hook
        launch = self.launch("examples/fashion_mnist", "--data", str(self.data), flags=flags)
        figures = over_slow_link(launch)
        figures["mb"] = figures["bytes"] / 1e6
        return {f"{hook}_{name}": value for name, value in figures.items()}

    def hooks(self) -> None:
        hooks = "no", "fp16", "bf16", "power_sgd"
        rounds = [
            {name: value for hook in hooks for name, value in self.with_hook(hook).items()}
            for _ in range(self.rounds)
        ]
        print_header("Hook", "Sent MB", "Accuracy %", "Training s", "Fewer bytes", "Speed-up")
        for hook in hooks:
            figures = (
                median_of(rounds, f"{hook}_{name}") for name in ("mb", "accuracy", "seconds")
            )
            ratios = (
                ratio_of(rounds, f"no_{name}", f"{hook}_{name}") for name in ("mb", "seconds")
            )
            print_row(hook, *figures, *ratios)


BENCHMARKS: dict[str, Callable[[Bench], None]] = {
    "step": Bench.step,
    "sharded_step": Bench.sharded_step,
    "exported_step": Bench.exported_step,
    "foreign_step": Bench.foreign_step,
    "products": Bench.products,
    "compiled_mlp": Bench.compiled_mlp,
    "gpu_step": Bench.gpu_step,
    "gpu_compile": Bench.gpu_compile,
    "billion_step": Bench.billion_step,
    "billion_rehearsal": partial(Bench.billion_step, rehearses=True),
    "step_between_hosts": Bench.step_between_hosts,
    "divided_step": Bench.divided_step,
    "lora_step": Bench.lora_step,
    "traced_step": Bench.traced_step,
    "sparse_step": Bench.sparse_step,
    "gpt2": Bench.gpt2,
    "loader": Bench.loader,
    "resume": Bench.resume,
    "checks": Bench.checks,
    "memory": Bench.memory,
    "checkpoint": Bench.checkpoint,
    "all_reduce": Bench.all_reduce,
    "fashion_mnist": Bench.fashion_mnist,
    "recompute": Bench.recompute,
    "hooks": Bench.hooks,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--traces", type=Path, help="a folder for profiles of billion_step")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    data = arguments.data.resolve()
    bench = Bench(arguments.build.resolve(), arguments.rounds, data, arguments.traces)
    names = arguments.names
    if not names:
        on_gpus = {"gpu_step", "gpu_compile", "billion_step"}
        left_out = {"billion_rehearsal"} | (set() if count_gpus() else on_gpus)
        names = [name for name in BENCHMARKS if name not in left_out]
    for name in names:
        BENCHMARKS[name](bench)


if __name__ == "__main__":
    main()
