"""Reading bash: against bash itself, and the styles in which launch scripts are written."""

import random
import subprocess

import pytest
from launch_files import H100, SMALL_GPT, imported

from planner import ScenarioError, import_run
from planner.studies.importing.shell import arithmetic
from planner.studies.importing.shell.script import Shell

LAUNCH = f"torchrun --nproc_per_node 8 pretrain_gpt.py {SMALL_GPT}"
SNIPPETS = [
    'A=(--a "b c" # comment\n --f [0]*3+[1]*58 \\\n --z=1); A+=("--k 2"); show "${A[@]}" ${A[@]} ${#A[@]} ${A[1]}',
    ': "${A:=4}"; B=${C:-${A}x}; show $B "${D:-"a b"}" ${A:+--on} ${E:+--off} "${A} ${B}" \'$A\' \\$A ""',
    'S="--a 1 \\\n  --b 2\n --c"; S="$S --d"; S+=" --e"; show $S "x$S"',
    "N=3; show $((N > 2 ? N * 2 : 1)) $(($N*(1+${N})/5)) $(expr $N \\* 4) $[N+1] $(( -7 / 2 )) $((2**N))",
    "M=b; if [ $M = a ]; then X=1; elif [[ $M == b* && 3 -ge 2 ]]; then X=2; else X=3; fi; show $X",
    "M=A3B; case $M in 7B|8B) X=1;; A*) X=2;; *) X=3;; esac; case z in a) Y=1;; *) Y=2;; esac; show $X $Y",
    'X=1; [ -z "$UNSET" ] && X=2; [ 1 -gt 2 ] || Y=3; [ ! -n "" -a 1 -eq 1 ] && Z=4; (( X > 5 )) && X=9; show $X $Y $Z',
    'L=""; for i in 1 2 3; do L="$L $i"; let n=i*2; done; ((n++)); ((n += 2)); show $L $n',
    "P=/a/b.c.d; M=Qwen; show ${P##*/} ${P%.*} ${P%%.*} ${P#*/} ${P//./-} ${M,,} ${#M}",
    'f() { local a=$1; shift; show $a "$@"; }; f 1 "2 3" 4',
    "A=2; f() { local A=8 B=3; g; C=$A; }; g() { local A; A=5; }; f; show $A ${B:-none} $C",
    'C="show --a \\"x y\\" --b"; eval $C',
    'declare -A T=([a]="1 2" [b]="3 4"); T[c]=5; K=b; R=(${T[$K]}); show ${R[1]} ${T[c]}',
    "show --a \\\n  # --b \\\n  --c 1",
    "show --a \\\n\n  --c 1",
    "show --a\\\n  --b 1\\\n --c `# why` \\\n --d",
    "X=1; (X=2); show $X 2>&1 --after",
    'E=(); show "${E[@]}" a "$@" b',
    'if [ "a" != "b" ] && [ 2 -le 2 ]; then X=1; fi; if ! [ 1 -eq 1 ]; then X=2; fi; show $X',
    'cd . && [ 1 = 1 ] && X=5; export A=1 B="x y"; A=2 true; show $X $A $B',
    'A=(a b c d e); unset "A[2]" \'A[-1]\'; A+=(f); i=0; unset A[i]; A[2]=g; show "${A[@]}" ${#A[@]} "${A[0]}" ${A[4]}',
    'X=1; Y=2; unset -v X Y; Y+="a b"; f() { X=5; }; unset -f f; f; show ${X-none} "$Y"',
    "X=0; f() { Y=$X; declare Z=2; declare -g W=3; }; Z=1; X=1 f; V=2 eval 'U=$V'; show $X $Y $Z $W $U",
    "X=1; echo | X=2; { X=3; } | cat; echo 4 | read X; X=5 & bash -c 'X=6'; show $X",
    'M=l-70b-x; P=7?; [[ $M == *"70b"* ]] && A=1; [[ $M == "l*" ]] || B=1; [[ $M != *$P"b"* ]] || C=1; show $A $B $C',
    'M=l-70b; case $M in "l*"|*"8b"*) X=1;; z|*"70b"*) X=2;; esac; '
    '[[ ($M == [^a]*"$M") || $M = l\\-* ]] && Y=1; show $X $Y',
    'M=qwen3-30B; R="^q.*B$"; [[ $M =~ ^(qwen|llama)[[:digit:]]+- ]] && A=1; [[ $M =~ "3.3" ]] || B=1; '
    "[[ $M =~ $R && ! $M =~ 3\\.3 ]] && C=1; show $A $B $C",
    "X=1; (( U > 1 && 0 )) && X=2; (( 1 || $U + 0 )) && Y=3; show $X $Y $(( 1 ? 4 : U ))",
    "[ 1 = 1 ] && export X=2 || export X=3; true && { echo -n; Y=1; } || Y=2; ([ 1 = 2 ]) || Z=1; show $X $Y $Z",
    "f() { [ $1 = a ]; }; g() { return 1; }; X=0; f b && X=1; f a && ! g && Y=1; show $X $Y",
    'f() { while getopts ":t:p:v" o; do case $o in t) T=$OPTARG;; p) P=$OPTARG;; v) V=1;; *) Q=1;; esac; done; '
    'shift $((OPTIND - 1)); show $T $P $V $Q "$@"; }; f -vt4 -x -p 2 -- -t rest',
    "T=1; while getopts t: o; do T=$OPTARG; done; while [[ $# -gt 0 ]]; do T=3; shift; done; show $T",
    "f() { while (( $# )); do case $1 in --tp) T=$2; shift 2;; *) shift;; esac; done; }; f a --tp 4 b; show $T",
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_words_are_those_that_bash_gives(snippet, tmp_path):
    show = 'show() { printf "%s\\0" "$@"; }\n'
    done = subprocess.run(["bash", "-c", show + snippet], capture_output=True, text=True, cwd=tmp_path, env={})
    shell = Shell({}, {}, lambda words: words[0] == "show")
    shell.read(snippet)
    assert [command.words[1:] for command in shell.commands] == [done.stdout.split("\0")[:-1]]


def test_arithmetic_is_that_of_bash():
    generator = random.Random(0)

    def expression(depth):
        if not depth:
            return generator.choice(["1", "2", "7", "N", "-3", "!0", "010"])
        left, right = expression(depth - 1), expression(generator.randrange(depth))
        sign = generator.choice(["+", "-", "*", "/ 3 +", "% 5 -", "<", ">=", "==", "&&", "||", "&", "|", "? 4 :"])
        return generator.choice(["({} {} {})", "{} {} {}"]).format(left, sign, right)

    expressions = [expression(3) for _ in range(300)]
    script = "N=6\n" + "".join(f"echo $(( {text} ))\n" for text in expressions)
    theirs = subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split()
    assert [arithmetic.evaluate(text, lambda _: "6") for text in expressions] == theirs


def test_nothing_is_run_and_no_other_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TP", "4")
    (tmp_path / "other.sh").write_text("TP=2")
    script = (
        f"touch a; X=$(touch b); eval 'touch c'; source other.sh\n{LAUNCH} --tensor-model-parallel-size ${{TP:-1}} >d"
    )
    run = imported(tmp_path, script)
    assert run.scenario.layout.tp == 1
    assert "other.sh: not given" in run.notes[0] and "TP=1" in run.notes[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.sh", "train.sh"]


def test_all_that_is_open_is_asked_for_at_once_and_can_be_answered(tmp_path):
    script = f"""
    GPUS=$(nvidia-smi -L | wc -l)
    if [ "$PR" = fp8 ]; then MORE="--fp8-format hybrid"; fi
    if [ "$LOGS" = yes ]; then LOGGING="--log-throughput --wandb-project x"; fi
    torchrun --nproc_per_node $GPUS --nnodes $NODES --master_addr $ADDR pretrain_gpt.py {SMALL_GPT} $MORE $LOGGING \\
        --data-path $DATA --tensor-model-parallel-size $1 --log-progress $REST
    """
    with pytest.raises(ScenarioError) as error:
        imported(tmp_path, script, {})
    asked = {line.split()[1].removesuffix("=...") for line in str(error.value).splitlines()[1:]}
    assert asked == {"GPUS", "NODES", "PR", "1", "REST", "cluster.system"}
    run = imported(tmp_path, script, H100 | {"layout.tp": 2}, GPUS=8, NODES=2, PR="fp8", REST="", UNUSED=1)
    assert (run.scenario.cluster.gpus, run.scenario.layout.tp, run.scenario.training.precision) == (16, 2, "fp8")
    assert "no effect for UNUSED" in run.notes[-1]


@pytest.mark.parametrize(
    "doubtful",
    [
        "TP=1; if [ -f x ]; then TP=2; fi",
        "TP=1; grep -q a b && TP=2",
        "TP=1; while read line; do TP=2; done < x",
        "TP=1; for ((i=0; i<3; i++)); do TP=$((TP*2)); done",
        "TP=1; read TP",
        "TP=`cat x`",
        "TP=<your degree>",
        "TP=$3",
    ],
)
def test_a_value_that_only_running_would_give_is_asked_for(doubtful, tmp_path):
    script = f"{doubtful}\n{LAUNCH} --tensor-model-parallel-size $TP"
    with pytest.raises(ScenarioError, match="--env TP="):
        imported(tmp_path, script)
    assert imported(tmp_path, script, TP=4).scenario.layout.tp == 4


def test_a_slurm_job_with_defaults_by_node_count(tmp_path):
    script = f"""#!/bin/bash
#SBATCH --nodes=4 # a comment
#SBATCH --gres=gpu:h200:8
##SBATCH --nodes=64
if [[ $SLURM_JOB_NUM_NODES -le 4 ]]; then : "${{TP:=4}}"; else : "${{TP:=8}}"; fi
declare -a RUN=(--nproc_per_node=8 --nnodes=$SLURM_JOB_NUM_NODES --rdzv_endpoint=$(hostname))
srun -l bash -c "python -m torch.distributed.run ${{RUN[*]}} /w/pretrain_gpt.py {SMALL_GPT} \\
    --tensor-model-parallel-size $TP"
"""
    scenario = imported(tmp_path, script, {}).scenario
    assert (scenario.cluster.system, scenario.cluster.gpus, scenario.layout.tp) == ("h200", 32, 4)


def test_a_job_in_a_here_document(tmp_path):
    script = f"""N=${{N:-2}}
sbatch <<EOF
#!/bin/bash
#SBATCH -N $N
#SBATCH --ntasks-per-node=4
PP=2
srun python pretrain_gpt.py {SMALL_GPT} --num-experts 4 --moe-layer-freq [0]*1+[1]*3 \
 --pipeline-model-parallel-size \\$PP
EOF
"""
    scenario = imported(tmp_path, script).scenario
    assert (scenario.cluster.gpus, scenario.layout.pp, scenario.model.dense_layers) == (8, 2, 1)


def test_a_deepspeed_config_that_the_script_writes(tmp_path):
    script = f"""STAGE=3
cat <<EOT > $CONFIG
{{ "train_batch_size": 64,
  "zero_optimization": {{ "stage": $STAGE }} }}
EOT
deepspeed --num_nodes 2 --num_gpus 4 pretrain_gpt.py {SMALL_GPT} --deepspeed --deepspeed_config $CONFIG
"""
    run = imported(tmp_path, script)
    assert (run.framework, run.scenario.layout.sharding, run.scenario.cluster.gpus) == ("megatron-deepspeed", "fsdp", 8)


def test_flags_in_a_variable_that_nothing_starts(tmp_path):
    run = imported(tmp_path, f'export PARAMS="{SMALL_GPT} --data-path <your data>"', H100 | {"cluster.gpus": 8})
    assert run.scenario.model.layers == 4 and "taken from PARAMS" in run.notes[0]


@pytest.mark.parametrize("broken", ["\\\n  # --swiglu \\\n", "\\ \n", "\n"])
def test_flags_after_a_broken_continuation_get_a_note(broken, tmp_path):
    run = imported(tmp_path, f"{LAUNCH} --lr 1 {broken}  --tensor-model-parallel-size 2")
    assert run.scenario.layout.tp == 1 and "before --tensor-model-parallel-size" in run.notes[0]


def test_nodes_of_four_gpus(tmp_path):
    run = imported(tmp_path, f"torchrun --nnodes 2 --nproc_per_node 4 pretrain_gpt.py {SMALL_GPT}")
    assert (run.scenario.cluster.gpus, run.scenario.system.gpus_per_domain) == (8, 4)


def test_a_wrapper_with_arguments_and_a_sourced_model(tmp_path):
    files = {
        "model.sh": f"MODEL_ARGS=({SMALL_GPT})",
        "run.sh": """source "$(dirname $0)/model.sh"
            if [ $1 = small ]; then L=8; elif [ $1 = large ]; then L=16; fi
            cmd="torchrun --nproc_per_node 8 pretrain_gpt.py ${MODEL_ARGS[@]} --num-layers $L \
                --context-parallel-size $CP"
            echo $cmd; eval $cmd""",
        "job.sh": "CP=2 bash ./run.sh small",
    }
    scenario = imported(tmp_path, files).scenario
    assert (scenario.model.layers, scenario.layout.cp, scenario.layout.cp_mode) == (8, 2, "ring")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{LAUNCH}\n{LAUNCH} --swiglu", "several different jobs"),
        (f"if [ $A = 1 ]; then {LAUNCH}; else {LAUNCH} --swiglu; fi", "--env A="),
        (f"bash wrapper.sh {SMALL_GPT}", "wrapper.sh .*may add flags"),
        (f"{LAUNCH} --pipeline-model-parallel-size 4 --tensor-model-parallel-size 8", "--set cluster.gpus"),
        (
            f"{LAUNCH} --num-layers 16 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 3",
            "divide the 8 layers",
        ),
        ("A=1\nls --all", "no command in it starts"),
        (f'A=1\n{LAUNCH} "', "line 2 cannot be read as bash"),
        ("A=1; f() { f; }; f", "more than 16 deep"),
        ("A=xx\n" + "A+=$A\n" * 40, "grows past the limit"),
        ("L='1 2 3 4 5 6 7 8'\n" + "for i in $L; do " * 9 + "A=1" + "; done" * 9, "20,000 statements"),
    ],
)
def test_scripts_that_are_refused(script, message, tmp_path):
    with pytest.raises(ScenarioError, match=message):
        imported(tmp_path, script)


def _import_script(tmp_path, text, **env):
    (tmp_path / "job.sh").write_text(text)
    return import_run(tmp_path / "job.sh", H100, env=env)


def test_jobs_that_differ_only_in_their_gpus_are_different_jobs(tmp_path):
    on_nodes = LAUNCH.replace("torchrun", "torchrun --nnodes $N")
    with pytest.raises(ScenarioError, match="several different jobs"):
        _import_script(tmp_path, f"for N in 1 2; do {on_nodes}; done")
    with pytest.raises(ScenarioError, match="--env MODE"):
        _import_script(tmp_path, f"N=2; if [ $MODE = debug ]; then {LAUNCH}; else {on_nodes}; fi")


def test_nodes_are_not_taken_for_one_where_torchrun_may_be_told_otherwise(tmp_path):
    text = LAUNCH.replace("torchrun", "torchrun $NODE_ARGS")
    with pytest.raises(ScenarioError, match="--env NODE_ARGS"):
        _import_script(tmp_path, text)
    assert _import_script(tmp_path, text, NODE_ARGS="--nnodes 2").scenario.cluster.gpus == 16
    assert _import_script(tmp_path, f"export PET_NNODES=2\n{LAUNCH}").scenario.cluster.gpus == 16


def test_mpirun_may_take_a_part_of_the_allocation(tmp_path):
    text = f"#SBATCH --nodes=2 --gpus-per-node=8\nmpirun -np 8 python pretrain_gpt.py {SMALL_GPT}"
    with pytest.raises(ScenarioError, match=r"cluster\.gpus"):
        _import_script(tmp_path, text)


def test_a_script_that_prints_a_banner_is_not_a_log(tmp_path):
    run = _import_script(tmp_path, f'echo "---- arguments ----"\n{LAUNCH}')
    assert list(run.files.values()) == ["script"]


@pytest.mark.parametrize("shell", ["bash -e -c", "/bin/bash -euo pipefail -c", "bash --login -cx", "env A=1 sh -c"])
def test_a_job_given_to_a_shell(shell, tmp_path):
    script = f"{shell} '{LAUNCH} --tensor-model-parallel-size $1' job 2"
    assert imported(tmp_path, script).scenario.layout.tp == 2


def test_a_scripts_options_are_its_arguments(tmp_path):
    script = f"TP=1; while getopts t: o; do TP=$OPTARG; done\n{LAUNCH} --tensor-model-parallel-size $TP"
    run = imported(tmp_path, script)
    assert run.scenario.layout.tp == 1 and "--env 1=" in run.notes[0]
    assert imported(tmp_path, script, **{"1": "-t", "2": "4"}).scenario.layout.tp == 4


def test_a_pattern_on_an_unknown_value_asks_for_that_value(tmp_path):
    for condition in ('$M == *"70b"*', "$M =~ 7[0-9]b", "70b == $M", f"$M =~ 70 || {'a' * 40} =~ (a+)+b"):
        script = f"TP=1; if [[ {condition} ]]; then TP=2; fi\n{LAUNCH} --tensor-model-parallel-size $TP"
        with pytest.raises(ScenarioError, match=r"Add:\n  --env M=[^\n]*$"):
            imported(tmp_path, script)
        assert imported(tmp_path, script, M="70b").scenario.layout.tp == 2


@pytest.mark.parametrize("flag", ["--tensor-model-parallel-size $E", '--seq-length="$E"', "--attention-backend $E"])
def test_an_empty_variable_is_named_as_the_cause(flag, tmp_path):
    with pytest.raises(ScenarioError, match=r"^--[a-z-]+ has no value.*empty"):
        imported(tmp_path, f"E=\n{LAUNCH} {flag} --swiglu")


@pytest.mark.parametrize(
    ("asks", "command", "gpus"),
    [
        ("--ntasks-per-node=8", "srun python", 16),
        ("--ntasks-per-node=4", "srun python", 8),
        ("--ntasks=4", "srun -l python -u", 4),
        ("--ntasks-per-gpu=1", "srun python", 16),
        ("--ntasks-per-node=8", "srun --ntasks-per-node 2 python", 4),
        ("--ntasks-per-node=8", "srun -N1 python", 8),
        ("--ntasks-per-node=8", "srun -n 8 bash -c 'python", 8),
        ("--ntasks-per-node=1", "srun deepspeed", 16),
        ("--ntasks-per-node=1", "srun python", None),
        ("--ntasks-per-node=16", "srun python", None),
        ("--exclusive", "srun python", None),
        ("--ntasks-per-node=8", "python", None),
    ],
)
def test_without_a_launcher_each_task_is_a_rank(asks, command, gpus, tmp_path):
    closing = "'" * command.count("'")
    script = f"#SBATCH --nodes=2 --gpus-per-node=8 {asks}\n{command} pretrain_gpt.py {SMALL_GPT}{closing}"
    if gpus is None:
        with pytest.raises(ScenarioError, match=r"--set cluster\.gpus"):
            imported(tmp_path, script)
        return
    run = imported(tmp_path, script)
    assert run.scenario.cluster.gpus == gpus
    assert any("that it asks Slurm for" in note for note in run.notes) == (gpus < 16 and "-N1" not in command)


def test_only_the_requests_that_slurm_reads_count(tmp_path):
    launch = LAUNCH.replace("torchrun", "torchrun --nnodes $SLURM_NNODES")
    job = f"#!/bin/bash\n\n#SBATCH -N 2\nset -e\n#SBATCH -N 4\n{launch}"
    run = imported(tmp_path, job)
    assert run.scenario.cluster.gpus == 16 and "-N 4 is not used" in run.notes[0]
    assert imported(tmp_path, {"job.sh": job, "submit.sh": "sbatch --nodes=1 job.sh"}).scenario.cluster.gpus == 8
    with pytest.raises(ScenarioError, match="--env SLURM_NNODES"):
        imported(tmp_path, {"env.sh": "#SBATCH -N 2\nA=1", "job.sh": f"source env.sh\n{launch}"})
