"""A log of Megatron-LM or Megatron-DeepSpeed."""

import re
from collections.abc import Iterable

from planner.studies.importing.log import NUMBER, Log, Peak, Report
from planner.studies.importing.megatron.flags import is_known, named, parsed

_ARGUMENT = re.compile(r"(?:^|\s)([A-Za-z]\w{0,80}) \.* (\S.{0,8000})")
_ITERATION = re.compile(rf"iteration +(\d{{1,12}})/.{{0,200}}?elapsed time per iteration \(ms\): *{NUMBER}")
_BATCH = re.compile(r"global batch size: *(\d{1,12}) *\|")
_SKIPPED = re.compile(r"skipped iterations: *(\d{1,12})")
_MEMORY = re.compile(
    rf"\[Rank (\d{{1,9}})\] \(after (\d{{1,12}}) iterations\) memory \(MB\) \| allocated: [\d.]+ \| "
    rf"max allocated: {NUMBER} \| reserved: [\d.]+ \| max reserved: {NUMBER}"
)
_VOCAB = re.compile(r"padded vocab \(size: (\d{1,9})\).{0,60}new size: (\d{1,9})")
_WORLD = re.compile(r"using world size: (\d{1,9})")
_DEEPSPEED = re.compile(r"\b(stage|overlap_comm)=(\w+)")
# As None, as a class with its fields in brackets, or as a dict. A device is 'cpu' or <OffloadDeviceEnum.cpu: 'cpu'>.
_OFFLOAD = re.compile(r"\b(offload_param|offload_optimizer)=(None|\w{0,80}[({][^)}]{0,1000})")
DEEPSPEED_PREFIX = "deepspeed."
"""Of the settings that DeepSpeed prints of its own config."""
TOKENIZER_VOCAB = "tokenizer-vocab-size"


def read_log(lines: Iterable[str]) -> Log:
    log = Log()
    in_dump = False
    for line in lines:
        if "elapsed time per iteration" in line or "memory (MB)" in line:
            _read_progress(line, log)
        elif "-- arguments --" in line:
            if log.is_complete or log.reports:
                is_new = bool(log.reports or log.out_of_memory)
                log = Log(gpu=log.gpu, earlier_runs=log.earlier_runs + is_new)
            in_dump = True
        elif "-- end of arguments --" in line:
            log.is_complete, in_dump = in_dump or log.is_complete, False
        elif in_dump or (" ..." in line and not log.is_complete and not log.reports):
            argument = _ARGUMENT.search(line)
            if argument and "[INFO]" not in line:
                name, is_opposite = named(argument[1])
                value = parsed(argument[2])
                if in_dump or is_known(name):
                    log.add_setting(name, not value if is_opposite else value)
        elif "padded vocab" in line and (vocab := _VOCAB.search(line)):
            log.settings |= {TOKENIZER_VOCAB: int(vocab[1]), "padded-vocab-size": int(vocab[2])}
        elif "using world size" in line and not log.is_complete and (world := _WORLD.search(line)):
            log.add_setting("world-size", int(world[1]))
        elif " zero_config ." in line:
            for name, value in _DEEPSPEED.findall(line):
                log.add_setting(DEEPSPEED_PREFIX + name, parsed(value))
            for name, fields in _OFFLOAD.findall(line):
                device = re.search(r"'(cpu|nvme)'", fields)
                log.add_setting(f"{DEEPSPEED_PREFIX}{name}.device", device[1] if device else "none")
                if ratio := re.search(rf"ratio={NUMBER}", fields):
                    log.add_setting(f"{DEEPSPEED_PREFIX}{name}.ratio", float(ratio[1]))
        else:
            log.read_other(line)
    return log


def _read_progress(line: str, log: Log) -> None:
    """Ranks print at once, so one line may hold several reports."""
    if iteration := _ITERATION.search(line):
        batch, skipped = _BATCH.search(line), _SKIPPED.search(line)
        report = Report(float(iteration[2]) / 1000, int(batch[1]) if batch else None, int(skipped[1]) if skipped else 0)
        log.add_report(int(iteration[1]), report)
    if "memory (MB)" in line:
        for rank, step, allocated_mib, reserved_mib in _MEMORY.findall(line):
            log.add_peak(int(rank), Peak(int(step), float(reserved_mib) / 1024, float(allocated_mib) / 1024))
