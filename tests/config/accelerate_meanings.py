"""Prints what each launch line in cases.json means to the installed Accelerate, in accel's keys.

Accelerate's own launcher and plugins do the resolving. Only what would start processes, or needs
a GPU or DeepSpeed itself, is replaced. Exits with 77 where Accelerate is not installed.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

try:
    import torch
    from accelerate import Accelerator
    from accelerate.commands import launch
    from accelerate.utils import (
        DeepSpeedPlugin,
        FullyShardedDataParallelPlugin,
        MegatronLMPlugin,
    )
    from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
except ImportError:
    sys.exit(77)

STAGES = ["NO_SHARD", "SHARD_OPTIMIZER", "SHARD_GRAD_OP", "FULL_SHARD"]
# DeepSpeed's own, from deepspeed/runtime/precision_config.py.
FP16_DEFAULTS = {
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "min_loss_scale": 1,
}


class Initialized(Exception):
    """Carries the config that Accelerate hands to DeepSpeed."""


def initialize(config_params, **_):
    raise Initialized(config_params)


def final_deepspeed_config(ranks):
    plugin = DeepSpeedPlugin()
    plugin.set_mixed_precision(os.environ["ACCELERATE_MIXED_PRECISION"])
    accelerator = mock.Mock(
        deepspeed_plugin=plugin,
        parallelism_config=None,
        split_batches=False,
        num_processes=ranks,
        gradient_accumulation_steps=1,
        _prepare_one=lambda loader, first_pass: loader,
    )
    with (
        mock.patch.dict(sys.modules, deepspeed=mock.MagicMock(initialize=initialize)),
        mock.patch.multiple(
            "accelerate.accelerator",
            create=True,
            logger=mock.Mock(),
            DummyOptim=DummyOptim,
            DummyScheduler=DummyScheduler,
        ),
    ):
        try:
            Accelerator._prepare_deepspeed(
                accelerator, torch.nn.Linear(1, 1), torch.utils.data.DataLoader([0])
            )
        except Initialized as done:
            return done.args[0]
    raise AssertionError("Accelerate did not initialize DeepSpeed")


def deepspeed_meaning(ranks):
    config = final_deepspeed_config(ranks)
    zero = config["zero_optimization"]
    meaning = {
        "sharding_strategy": STAGES[zero.get("stage", 0)],
        "gradient_accumulation_steps": config["gradient_accumulation_steps"],
        "gradient_clipping": config.get("gradient_clipping", 0),
        "mixed_precision": next((t for t in ("fp16", "bf16") if config[t]["enabled"]), "no"),
        "offload_optimizer": zero.get("offload_optimizer", {}).get("device") == "cpu",
        "offload_params": zero.get("offload_param", {}).get("device") == "cpu",
    }
    if meaning["mixed_precision"] == "fp16":
        fp16 = FP16_DEFAULTS | config["fp16"]
        meaning |= {
            "scaler_dynamic": fp16["loss_scale"] == 0,
            "scaler_init_scale": fp16["loss_scale"] or 2 ** fp16["initial_scale_power"],
            "scaler_growth_interval": fp16["loss_scale_window"],
            "scaler_backoff_interval": fp16["hysteresis"],
            "scaler_min_scale": fp16["min_loss_scale"],
        }
    return meaning


def fsdp_meaning():
    with (
        mock.patch("accelerate.utils.dataclasses.is_cuda_available", return_value=True),
        mock.patch("torch.cuda.current_device", return_value=0),
    ):
        plugin = FullyShardedDataParallelPlugin()
    if plugin.fsdp_version == 1:
        strategy, offloads = plugin.sharding_strategy.name, plugin.cpu_offload.offload_params
    else:
        strategy = "FULL_SHARD" if plugin.reshard_after_forward else "SHARD_GRAD_OP"
        offloads = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    return {
        "sharding_strategy": strategy,
        "offload_params": offloads,
        "state_dict_type": plugin.state_dict_type.name,
        # False only leaves the model as the program made it.
        "activation_checkpointing": plugin.activation_checkpointing or None,
        "ignored_modules": plugin.ignored_modules,
    }


def megatron_meaning():
    plugin = MegatronLMPlugin()
    return {
        "tp_size": plugin.tp_degree,
        "pp_size": plugin.pp_degree,
        "gradient_clipping": plugin.gradient_clipping,
        "sequence_parallel": plugin.sequence_parallelism,
        "activation_checkpointing": plugin.recompute_activations or None,
        "sharding_strategy": STAGES[plugin.use_distributed_optimizer],
    }


def meaning_in_a_rank(ranks):
    variable = os.environ.get
    meaning = {
        "ranks": ranks,
        "mixed_precision": variable("ACCELERATE_MIXED_PRECISION"),
        "debug": variable("ACCELERATE_DEBUG_MODE") == "true",
        "sharding_strategy": "NO_SHARD",
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,
        "tp_size": int(variable("PARALLELISM_CONFIG_TP_SIZE", 1)),
        "dp_shard_size": int(variable("PARALLELISM_CONFIG_DP_SHARD_SIZE", 1)),
        "dp_replicate_size": int(variable("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", 1)),
    }
    if variable("ACCELERATE_USE_DEEPSPEED"):
        meaning |= deepspeed_meaning(ranks)
    if variable("ACCELERATE_USE_FSDP"):
        meaning |= fsdp_meaning()
    if variable("ACCELERATE_USE_MEGATRON_LM"):
        meaning |= megatron_meaning()
    return meaning


def meaning_of(parser, flags):
    started = []

    def start_alone(args):
        command, environment = launch.prepare_simple_launcher_cmd_env(args)
        started.append(
            (int(command[command.index("-n") + 1]) if "-n" in command else 1, environment)
        )

    def start_with_torchrun(args, environment):
        started.append((int(args.nproc_per_node) * args.num_machines, environment))

    sys.argv = ["accelerate", "launch", *flags, "train.py"]
    with mock.patch.multiple(
        launch,
        simple_launcher=start_alone,
        multi_gpu_launcher=lambda a: start_with_torchrun(a, launch.prepare_multi_gpu_env(a)),
        deepspeed_launcher=lambda a: start_with_torchrun(a, launch.prepare_deepspeed_cmd_env(a)[1]),
    ):
        launch.launch_command(parser.parse_args(sys.argv[2:]))
    [(ranks, environment)] = started
    with mock.patch.dict(os.environ, environment):
        return meaning_in_a_rank(ranks)


def as_shown(value):
    if isinstance(value, str):
        return value
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def main():
    parser = launch.launch_command_parser()
    with mock.patch.multiple(
        "accelerate.utils.launch",
        is_port_in_use=lambda port: False,
        _get_mpirun_args=lambda: ("mpirun", "--hostfile", "-n", "--npernode", ""),
    ):
        meanings = [meaning_of(parser, f) for f in json.loads(Path("cases.json").read_text())]
    shown = [{key: as_shown(value) for key, value in one.items()} for one in meanings]
    Path("meanings.json").write_text(json.dumps(shown))


main()
